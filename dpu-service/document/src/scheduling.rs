//! Pools, and what a tenant is promised in them: the model, its reader and its export.

use std::num::{NonZeroU32, NonZeroU64};
use std::ops::RangeInclusive;

use crate::Fault;
use crate::export::{self, inline, quoted};
use crate::read::{BANDWIDTH, OPS};
use crate::table::{Fields, Table, Value};
use crate::units::{format_bandwidth, format_size, parse_bandwidth, parse_count, parse_size};

const POOL: Fields = Fields { known: &["capacity"] };
const RATES: Fields = Fields { known: &["iops", "bandwidth"] };
const CAPS: Fields = Fields { known: &["connections", "queues", "pinned_memory", "pooled_memory"] };

// limit: document.weight
const WEIGHT: RangeInclusive<u32> = 1..=10_000;
// limit: document.count
const COUNT: RangeInclusive<u32> = 1..=1_000_000;
// limit: document.pinned-bytes
const PINNED_BYTES: RangeInclusive<u64> = 128 << 10..=1 << 40;
// limit: document.pooled-bytes
const POOLED_BYTES: RangeInclusive<u64> = 2 << 20..=1 << 30;

/// Back ends that contend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    pub capacity: Rates,
}

/// Operations and bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    pub iops: Option<NonZeroU64>,
    pub bandwidth: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    Latency,
    #[default]
    Standard,
    Bulk,
}

impl Class {
    pub fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Standard => "standard",
            Self::Bulk => "bulk",
        }
    }
}

/// `None` leaves the service's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caps {
    pub connections: Option<u32>,
    pub queues: Option<u32>,
    pub pinned_bytes: Option<u64>,
    /// For each reactor.
    pub pooled_bytes: Option<u64>,
}

/// A tenant's fields beside its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub class: Class,
    pub weight: NonZeroU32,
    /// In each pool in which the tenant has a volume.
    pub reserve: Rates,
    pub caps: Caps,
}

pub(crate) fn show_ops(ops: u64) -> String {
    ops.to_string()
}

impl Pool {
    pub(crate) fn read(value: &Value) -> Result<Self, Fault> {
        Ok(Self { capacity: value.table(&POOL)?.or_default("capacity", Rates::read)? })
    }

    pub(crate) fn fields(&self) -> export::Fields {
        let Self { capacity } = self;
        vec![("capacity", capacity.text())]
    }
}

impl Rates {
    fn read(value: &Value) -> Result<Self, Fault> {
        let table = value.table(&RATES)?;
        let iops = table.optional("iops", |it| it.quantity(parse_count, OPS, show_ops))?;
        let bytes =
            table.optional("bandwidth", |it| it.quantity(parse_bandwidth, BANDWIDTH, format_bandwidth))?;
        Ok(Self { iops: iops.and_then(NonZeroU64::new), bandwidth: bytes.and_then(NonZeroU64::new) })
    }

    fn text(self) -> Option<String> {
        let Self { iops, bandwidth } = self;
        inline(vec![
            ("iops", iops.map(|ops| ops.to_string())),
            ("bandwidth", bandwidth.map(|bytes| quoted(format_bandwidth(bytes.get())))),
        ])
    }
}

impl Caps {
    fn read(value: &Value) -> Result<Self, Fault> {
        let table = value.table(&CAPS)?;
        let count = |field| table.optional(field, |value| value.integer(COUNT));
        let bytes =
            |field, range| table.optional(field, |value| value.quantity(parse_size, range, format_size));
        Ok(Self {
            connections: count("connections")?,
            queues: count("queues")?,
            pinned_bytes: bytes("pinned_memory", PINNED_BYTES)?,
            pooled_bytes: bytes("pooled_memory", POOLED_BYTES)?,
        })
    }

    fn text(self) -> Option<String> {
        let Self { connections, queues, pinned_bytes, pooled_bytes } = self;
        let size = |bytes| quoted(format_size(bytes));
        inline(vec![
            ("connections", connections.map(|count| count.to_string())),
            ("queues", queues.map(|count| count.to_string())),
            ("pinned_memory", pinned_bytes.map(size)),
            ("pooled_memory", pooled_bytes.map(size)),
        ])
    }
}

impl Terms {
    pub(crate) fn read(tenant: &Table) -> Result<Self, Fault> {
        let class = |text: &str| {
            let mut classes = [Class::Latency, Class::Standard, Class::Bulk].into_iter();
            let known = classes.find(|class| class.name().eq_ignore_ascii_case(text));
            known.ok_or("must be \"latency\", \"standard\" or \"bulk\"")
        };
        let weight = tenant.optional("weight", |value| value.integer(WEIGHT))?;
        Ok(Self {
            class: tenant.or_default("class", |value| value.parse(class))?,
            weight: weight.and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MIN),
            reserve: tenant.or_default("reserve", Rates::read)?,
            caps: tenant.or_default("caps", Caps::read)?,
        })
    }

    pub(crate) fn fields(&self) -> export::Fields {
        let Self { class, weight, reserve, caps } = *self;
        vec![
            ("class", (class != Class::default()).then(|| quoted(class.name()))),
            ("weight", (weight.get() > 1).then(|| weight.to_string())),
            ("reserve", reserve.text()),
            ("caps", caps.text()),
        ]
    }
}
