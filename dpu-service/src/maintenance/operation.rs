//! Rotating, scrubbing and erasing a GCM volume that is online. Each holds the volume's lock or the volume,
//! so that it is not closed under it.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use forebay_block::Device;
use forebay_cipher::{Gcm, Scrubbed};
use forebay_control::v1::*;
use forebay_document::{Cipher, Document, Secret};
use forebay_volume::Background;
use serde_json::json;
use tokio::sync::oneshot;

use crate::access::caller::Caller;
use crate::access::policy::{self as guard, Need};
use crate::error::clip;
use crate::live::snapshot::Live;
use crate::secrets::cache::Keys;
use crate::support::locks::Lock;
use crate::volumes::Problem;
use crate::{Error, Service};

/// What is being done to which volume.
#[derive(Clone, Copy)]
struct Task<'a> {
    action: &'static str,
    name: &'a str,
}

impl Task<'_> {
    fn refuse(self, reason: impl Display) -> Error {
        Error::Upkeep { action: self.action, volume: self.name.into(), reason: reason.to_string() }
    }

    /// The volume's lock, if `caller` is still an admin after the changes that went before.
    async fn lock(self, service: &Service, caller: &Caller) -> Result<Lock, Error> {
        let lock = service.volumes.locks.lock(self.name).await;
        guard::judge(service, caller, Need::Admin).map(|_| lock)
    }

    fn find(self, live: &Live) -> Result<Arc<Gcm>, Error> {
        let unknown = || Error::NoVolume(clip(self.name));
        let cipher = &live.state.document.volumes.get(self.name).ok_or_else(unknown)?.cipher;
        let slot = &live.volumes[self.name];
        match (slot.gcm(), slot.problem().filter(|_| cipher.has_header())) {
            (Some(gcm), _) => Ok(gcm),
            (None, Some(Problem { state, reason, .. })) => {
                Err(self.refuse(format!("it is {state}: {reason}")))
            }
            (None, None) => Err(self.refuse(format!("its cipher is {cipher}, and this takes aes-256-gcm"))),
        }
    }

    fn find_writable(self, live: &Live) -> Result<Arc<Gcm>, Error> {
        match self.find(live)? {
            gcm if gcm.geometry().read_only => {
                Err(self.refuse("it is read-only here; ask the service that writes it"))
            }
            gcm => Ok(gcm),
        }
    }

    fn audit(self, service: &Service, caller: &Caller, result: &Result<impl serde::Serialize, Error>) {
        match result {
            Ok(reply) => {
                service.audit.done(caller, self.action, json!({ "volume": self.name, "result": reply }))
            }
            Err(error) => service.audit.refused(caller, self.action, error),
        }
    }
}

/// Both keys open the volume while the state is saved, so a crash at any point leaves it with the key
/// that the state names. [`crate::maintenance::rekeying`] then re-encrypts it.
pub(crate) async fn rotate(
    service: &Service,
    caller: &Caller,
    request: RotateRequest,
) -> Result<RotateResponse, Error> {
    let task = Task { action: "rotate", name: &request.volume };
    let rotating = async {
        let _lock = task.lock(service, caller).await?;
        let gcm = task.find_writable(&service.live())?;
        let secret = set_key(&mut service.live().state.document.clone(), task, &request)?;
        let key = Keys::default().get(&secret).await.map_err(|problem| task.refuse(problem.reason))?;
        key.check_new().map_err(|error| task.refuse(error))?;

        let adding = gcm.clone();
        let added_key = key.clone();
        let added =
            service.on_reactor(|reactor| async move { adding.add_key(&reactor, &added_key).await }).await;
        added.map_err(|error| task.refuse(error))?;
        let turn = service.turn_for(caller).await?;
        let mut after = Live::clone(&service.live());
        set_key(&mut after.state.document, task, &request)?;
        after.state.generation += 1;
        let details = json!({ "volume": task.name, "key": secret.to_string() });
        turn.save_change(&after.state, caller, task.action, details).await?;
        let generation = after.state.generation;
        turn.publish(after);
        drop(turn);
        let switched =
            service.on_reactor(|reactor| async move { gcm.switch_key(&reactor, &key).await }).await;
        switched.map_err(|error| {
            task.refuse(format!(
                "the new key is recorded, but the old one works until the header can be written: {error}"
            ))
        })?;
        tracing::info!(volume = task.name, "rotated the key");
        Ok(RotateResponse { key: secret.to_string(), generation })
    };
    rotating.await.inspect_err(|error| service.audit.refused(caller, task.action, error))
}

fn set_key(document: &mut Document, task: Task<'_>, request: &RotateRequest) -> Result<Secret, Error> {
    let folder = Path::new(&request.folder);
    if !folder.is_absolute() {
        return Err(Error::RelativeFolder(clip(&request.folder)));
    }
    // A document has one folder for all its commands.
    let old = document.volumes[task.name].cipher.key().expect("it is a GCM volume");
    let exec_dir = document.secrets().filter(|it| !std::ptr::eq(*it, old)).find_map(Secret::exec_dir);
    let secret = Secret::parse(&request.key, folder, exec_dir.unwrap_or(folder))
        .and_then(|secret| secret.check_holds_no_key().map(|()| secret))
        .map_err(|reason| task.refuse(format!("the new key: {reason}")))?;
    let cipher = &mut document.volumes.get_mut(task.name).expect("found").cipher;
    *cipher = Cipher::Gcm { key: secret.clone(), cache_bytes: cipher.cache_bytes() };
    // The state holds the export, and the next start must be able to read it.
    forebay_document::parse(document.to_string().as_bytes(), folder)
        .map_err(|error| task.refuse(error.message))?;
    Ok(secret)
}

pub(crate) async fn scrub(
    service: &Service,
    caller: &Caller,
    request: ScrubRequest,
) -> Result<ScrubResponse, Error> {
    let result = scrub_step(service, caller, &request).await;
    // A step changes something only if it mends.
    if !result.as_ref().is_ok_and(|reply| reply.mended_copies == 0) {
        Task { action: "scrub", name: &request.volume }.audit(service, caller, &result);
    }
    result
}

async fn scrub_step(
    service: &Service,
    caller: &Caller,
    request: &ScrubRequest,
) -> Result<ScrubResponse, Error> {
    let task = Task { action: "scrub", name: &request.volume };
    let lock = task.lock(service, caller).await?;
    let gcm = task.find(&service.live())?;
    let volume = service.live().volumes[task.name].volume.clone();
    let (size_bytes, mut found) =
        (gcm.info().size_bytes, Scrubbed { position: request.position, ..Scrubbed::default() });
    let (is_held, held) = oneshot::channel();
    let step = |reactor| async move {
        let background = Background::new(&reactor, &volume);
        let hold = background.hold().ok_or("it has gone offline")?;
        let _ = is_held.send(());
        let leave = async |len_bytes| hold.piece(len_bytes).await;
        gcm.scheduled_scrub_step(&reactor, &mut found, leave).await.map_err(|error| error.to_string())?;
        drop((hold, gcm));
        background.pay(found.checked_bytes).await;
        Ok::<_, String>(found)
    };
    // The step waits for the pool, which must not hold up an apply.
    let (found, ()) = tokio::join!(service.on_reactor(step), async move {
        let _ = held.await;
        drop(lock);
    });
    let Scrubbed { position, checked_bytes, damaged_blocks, damaged, mended_copies } =
        found.map_err(|error| task.refuse(error))?;
    let damaged = damaged
        .into_iter()
        .map(|bytes| ByteRange { offset_bytes: bytes.start, length_bytes: bytes.end - bytes.start });
    Ok(ScrubResponse {
        position,
        size_bytes,
        checked_bytes,
        damaged_blocks,
        damaged: damaged.collect(),
        mended_copies,
    })
}

pub(crate) async fn erase(
    service: &Service,
    caller: &Caller,
    request: EraseRequest,
) -> Result<EraseResponse, Error> {
    let task = Task { action: "erase", name: &request.volume };
    let erasing = async {
        let _lock = task.lock(service, caller).await?;
        let live = service.live();
        live.state.check_generation(request.if_generation)?;
        let gcm = task.find_writable(&live)?;
        let spec = &live.state.document.volumes[task.name];
        let reply = EraseResponse {
            backend: spec.backend.to_string(),
            tenant: spec.tenant.clone(),
            size_bytes: gcm.info().size_bytes,
            generation: live.state.generation,
        };
        if request.dry_run {
            return Ok(reply);
        }
        let slot = &live.volumes[task.name];
        slot.volume.take_offline().await;
        let erase = |reactor| async move {
            let erased = gcm.erase(&reactor).await;
            // Whatever this fails to flush can no longer be read, unless the erase failed too.
            let _ = gcm.close(&reactor).await;
            erased
        };
        let erased = service.on_reactor(erase).await;
        // Either way the volume is tried again, and then shows what its back end holds.
        let problem = erased.as_ref().map_or_else(Problem::unreachable, |()| Problem::unformatted(task.name));
        let _ = slot.close(service, problem).await;
        service.live().announce(task.name);
        erased.map_err(|error| {
            task.refuse(format!(
                "{error}; if the volume comes online again, repeat this, and else the service finishes it"
            ))
        })?;
        tracing::warn!(volume = task.name, "erased");
        Ok(reply)
    };
    let result = erasing.await;
    if !(request.dry_run && result.is_ok()) {
        task.audit(service, caller, &result);
    }
    result
}
