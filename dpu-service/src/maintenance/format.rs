//! Writes a GCM header on storage that a document would not format by itself.

use std::collections::BTreeSet;
use std::sync::Arc;

use forebay_block::Device;
use forebay_cipher::{CipherError, Contents, Gcm, GcmInfo};
use forebay_control::v1::{FormatRequest, FormatResponse};
use forebay_document::units::format_size;
use forebay_stack::Encryption;
use serde_json::json;
use uuid::Uuid;

use crate::access::caller::Caller;
use crate::access::policy::{self as guard, Need};
use crate::live::snapshot::Live;
use crate::secrets::cache::Keys;
use crate::state::usage::format_of;
use crate::volumes::opener::open_waiting;
use crate::volumes::{self, Placement, Problem, Request, Slot, Supplies, Takeover, takeover};
use crate::{Error, Service};

pub(crate) async fn format(
    service: &Service,
    caller: &Caller,
    request: FormatRequest,
) -> Result<FormatResponse, Error> {
    let result = format_waiting(service, caller, &request).await;
    match &result {
        Ok(_) if request.dry_run => {
            service.audit.dry_run(caller, json!({ "of": "format", "volume": request.volume }))
        }
        Ok(reply) => {
            service.audit.done(caller, "format", json!({ "volume": request.volume, "device": reply }))
        }
        Err(error) => service.audit.refused(caller, "format", error),
    }
    result
}

async fn format_waiting(
    service: &Service,
    caller: &Caller,
    request: &FormatRequest,
) -> Result<FormatResponse, Error> {
    let name = &request.volume;
    let refuse = |reason: String| Error::CannotFormat { volume: name.clone(), reason };
    let _lock = service.volumes.locks.lock(name).await;
    guard::judge(service, caller, Need::Admin)?;
    let live = service.live();
    live.state.check_generation(request.if_generation)?;
    let unknown = || Error::NoVolume(crate::error::clip(name));
    let spec = live.state.document.volumes.get(name).ok_or_else(unknown)?;
    if !format_of(&spec.cipher).needs_formatting() {
        return Err(refuse("its cipher has no header, so it needs no formatting".into()));
    } else if spec.read_only {
        return Err(refuse("it is read-only here; format it on the service that writes it".into()));
    } else if live.volumes[name].is_online() {
        return Err(refuse("it is formatted and online; to lose its data, run `forebay erase` first".into()));
    }

    let keys = Keys::default();
    let gather = || Supplies::gather(service, &live, &keys, name, spec);
    let writing = async {
        let supplies = gather().await?;
        let encryption = supplies.encryption.clone();
        let placement =
            volumes::locate(service, Request { dry_run: true, ..Request::as_saved(name, &live) }, supplies);
        let placement = Arc::new(placement.await?);
        let written = write_header(service, &live, request, &placement, encryption).await;
        let flushed = placement.release(service).await;
        written.and_then(|reply| flushed.map(|()| reply).map_err(Problem::unreachable))
    };
    let reply = writing.await.map_err(|problem| refuse(problem.reason))?;
    if !request.dry_run {
        tracing::info!(volume = name, "formatted");
        let opened = open_waiting(service, name, gather().await).await;
        opened.map_err(|problem| refuse(format!("its header is written, but {}", problem.reason)))?;
    }
    Ok(reply)
}

async fn write_header(
    service: &Service,
    live: &Live,
    request: &FormatRequest,
    placement: &Arc<Placement>,
    encryption: Encryption,
) -> Result<FormatResponse, Problem> {
    let spec = &live.state.document.volumes[&request.volume];
    let key = encryption.key().expect("a format with a header has one").clone();
    key.check_new().map_err(Problem::bad_key)?;
    placement.check_fits()?;
    service.volumes.claims.admission(&live.state.document, &BTreeSet::new()).claim(placement)?;
    let place = takeover::may_write(service, placement, encryption.format(), Takeover::Refused, None).await?;
    let site = volumes::site_of(&placement.store, spec, false).await?;
    volumes::check_unheld(&live.state, placement, &site, &placement.extent)?;
    check_replaceable(service, placement.slice()?, encryption.clone()).await?;
    if !request.dry_run {
        takeover::take_place(service, placement, &place).await?;
        // Another service may have formatted it until now.
        check_replaceable(service, placement.slice()?, encryption).await?;
    }
    let (contents, holds_data) = describe_contents(service, placement.slice()?).await?;
    if !request.dry_run {
        let uuid = start_over(service, &request.volume).await.map_err(Problem::unreachable)?;
        let slice = placement.slice()?;
        service
            .on_reactor(move |reactor| async move { Gcm::format(&reactor, &slice, &key, uuid, None).await })
            .await?;
    }
    Ok(FormatResponse {
        backend: spec.backend.to_string(),
        offset_bytes: placement.extent.start,
        length_bytes: placement.extent.end - placement.extent.start,
        contents,
        holds_data,
        generation: live.state.generation,
    })
}

/// Saves that the volume has given up the data that it had, and gives the UUID for the new header.
async fn start_over(service: &Service, name: &str) -> Result<Uuid, Error> {
    let turn = service.turn().await?;
    let mut after = Live::clone(&service.live());
    let spec = after.state.document.volumes[name].clone();
    if !after.state.used.contains_key(name) {
        return Ok(spec
            .uuid
            .filter(|uuid| !after.state.vacated.has_uuid(*uuid))
            .unwrap_or_else(Uuid::new_v4));
    }
    after.state.give_up_data(name, &spec);
    service.state_dir.save(&after.state).await?;
    let stand_in = Slot::new(name, None);
    stand_in.wait(Problem::unformatted(name));
    after.volumes.insert(name.into(), stand_in);
    after.update_tenants();
    turn.publish(after);
    Ok(Uuid::new_v4())
}

/// Refuses to format a volume that its key opens, or that cannot be read to find out.
async fn check_replaceable(
    service: &Service,
    slice: Arc<dyn Device>,
    encryption: Encryption,
) -> Result<(), Problem> {
    let examine = |reactor| async move { forebay_stack::examine(&reactor, slice, &encryption).await };
    match service.on_reactor(examine).await {
        Err(
            CipherError::NotFormatted
            | CipherError::Erased
            | CipherError::DamagedHeader
            | CipherError::WrongKey,
        ) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => {
            Err(Problem::unreachable("it is formatted already; `forebay status` says why it is not online"))
        }
    }
}

/// What the slice holds, in words, and whether that is data.
async fn describe_contents(service: &Service, slice: Arc<dyn Device>) -> Result<(String, bool), Problem> {
    let contents = service.on_reactor(|reactor| async move { Gcm::inspect(&reactor, &slice).await }).await?;
    Ok(match contents {
        Contents::Blank => ("no data was found: its ends and the places sampled are all zeros".into(), false),
        Contents::Erased => ("a GCM volume that has been erased".into(), false),
        Contents::Data => ("IT HOLDS DATA".into(), true),
        Contents::Gcm(GcmInfo { uuid, size_bytes, writer, .. }) => {
            let held =
                writer.map(|writer| format!(", held for writing by {:?}", writer.name)).unwrap_or_default();
            let size = format_size(size_bytes);
            (format!("IT HOLDS DATA: the GCM volume {uuid} of {size}, under another key{held}"), true)
        }
    })
}
