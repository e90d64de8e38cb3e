//! The calls and their replies. postcard encodes a variant by its position, so add new ones at the end.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::key::Key;
use crate::name::MAX_NAME_BYTES;

/// The most that a call and the room for its reply take together.
pub const MAX_CALL_BYTES: usize = 128 << 10;
/// Room for any error, and for one file of a listing.
pub const MIN_REPLY_BYTES: usize = MAX_NAME_BYTES + 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Files and values that stay until they are removed.
    Objects,
    /// Values that may be evicted.
    Cache,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Objects { "files" } else { "a cache" })
    }
}

/// Values that are counted together. Those of one model are cleared together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    #[serde(with = "postcard::fixint::le")]
    pub model: u32,
    #[serde(with = "postcard::fixint::le")]
    pub layout: u32,
}

impl Group {
    /// For the values of hosts and of kernels.
    pub const NONE: Self = Self { model: 0, layout: 0 };

    /// For a rank's KV blocks of release 0.1, which may be any model's.
    pub fn released(rank: u32) -> Self {
        Self { model: 0, layout: rank.saturating_add(1) }
    }

    pub fn is_released(self) -> bool {
        self.model == 0 && self != Self::NONE
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// Makes a blank volume a store. With `erase`, it also replaces anything else, and empties a cache.
    Open {
        kind: Kind,
        erase: bool,
    },
    /// Makes the volume blank, whatever it holds. If that is `for_blocks`, its `kind` must allow those.
    Erase {
        for_blocks: bool,
    },
    /// Gets [`Reply::Usage`], or [`Reply::Done`] from a blank volume.
    Usage,
    /// Makes everything durable that has been published.
    Sync,

    /// Keeps objects from eviction and from removal. A hold is a number of the caller's choice. It stops at the first
    /// key that is missing. A `lasting` hold also outlasts a restart of the service.
    Hold {
        hold: u64,
        keys: Vec<Key>,
        lasting: bool,
    },
    /// Lets go of these keys or, with none, of all.
    Release {
        hold: u64,
        keys: Option<Vec<Key>>,
    },
    Abandon {
        drafts: Vec<Key>,
    },

    /// The file `name`, or the files of that folder or, without a name, all. They follow the name `after`.
    List {
        name: String,
        after: String,
    },
    /// Makes drafts of these sizes.
    Create {
        drafts: Vec<(Key, u64)>,
    },
    Grow {
        draft: Key,
        size_bytes: u64,
    },
    /// Adds to the `earlier` steps of a change, and with `commit` takes them all at once.
    Change {
        change: u64,
        earlier: u64,
        steps: Vec<Step>,
        commit: bool,
    },

    /// Counts the keys that are stored, from the first on, and marks them as used.
    Lookup {
        keys: Vec<Key>,
    },
    /// For each key and draft in turn, holds the key's value or else makes the draft, for as long as there is room.
    Reserve {
        hold: u64,
        group: Group,
        size_bytes: u64,
        values: Vec<(Key, Key)>,
    },
    /// Stores each of those drafts under its key, unless that has a value by now.
    Publish {
        values: Vec<(Key, Key)>,
    },
    Clear {
        model: u32,
    },
    /// How many values the group has, with those that release 0.1 has stored for the rank, and how many of this size fit.
    Count {
        group: Group,
        rank: u32,
        size_bytes: u64,
    },
    /// The keys that were dropped from the event `next` on. Without one, it only learns of the next.
    Evictions {
        next: Option<u64>,
    },
    /// Stores a cache's draft as the value of `key`. `options` are those of NVMe's Store.
    Commit {
        draft: Key,
        key: Key,
        options: u16,
    },
}

/// One step of a change to the names of files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Names a draft, and replaces a file of that name. A draft may get several names.
    Put { name: String, draft: Key },
    /// Removes a file, or a folder with all that lies in it.
    Remove { name: String },
    /// Removes the folder, if there is one.
    Vacate { folder: String },
    /// Renames a file or a folder. Only a file replaces another.
    Rename { from: String, to: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Usage(Usage),
    Held(Vec<Stat>),
    /// `generation` changes with any name.
    Files {
        files: Vec<FileInfo>,
        has_more: bool,
        generation: u64,
    },
    Found(u64),
    Reserved(Vec<Placement>),
    Count {
        values: u64,
        capacity: u64,
    },
    /// `has_gap` says that events are missing before these.
    Evictions {
        keys: Vec<Key>,
        next: u64,
        has_gap: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: String,
    pub key: Key,
    pub size_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub size_bytes: u64,
    /// Tells a value from others that its key has had. A file's is zero, since its key is never reused.
    pub version: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    Stored,
    /// The draft is there to be written.
    Drafted,
}

/// The counters start when the volume opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub kind: Kind,
    /// The blocks of objects, those that are being written too.
    pub used_bytes: u64,
    /// What a new object can take, with no eviction. The index has the rest of the volume.
    pub free_bytes: u64,
    pub files: u64,
    pub values: u64,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

impl Call {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("it has no type that postcard lacks")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    /// Whether it takes the right to write the volume.
    pub fn is_change(&self) -> bool {
        match self {
            Self::Open { erase, .. } => *erase,
            Self::Erase { .. } | Self::Clear { .. } | Self::Grow { .. } | Self::Commit { .. } => true,
            Self::Create { .. } | Self::Change { .. } | Self::Reserve { .. } | Self::Publish { .. } => true,
            Self::Usage | Self::Sync | Self::Hold { .. } | Self::Release { .. } => false,
            Self::Abandon { .. } | Self::List { .. } | Self::Lookup { .. } => false,
            Self::Count { .. } | Self::Evictions { .. } => false,
        }
    }
}

impl Reply {
    /// Writes an outcome to the start of `room`, and gives its length, if it fits.
    pub fn encode(outcome: &Result<Self, Error>, room: &mut [u8]) -> Option<usize> {
        postcard::to_slice(outcome, room).ok().map(|used| used.len())
    }

    /// Ignores the bytes that follow it.
    pub fn decode(bytes: &[u8]) -> Option<Result<Self, Error>> {
        postcard::from_bytes(bytes).ok()
    }
}
