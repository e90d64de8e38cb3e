//! Writes a GCM header on storage that a document would not format by itself.

use forebay_control::v1::{FormatRequest, FormatResponse};
use serde_json::json;
use uuid::Uuid;

use crate::caller::Caller;
use crate::keys::Keys;
use crate::live::Live;
use crate::retry::open_waiting;
use crate::volumes::{Batch, Problem, Supplies, cipher};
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
    let turn = service.turn_for(caller).await?;
    let live = service.live();
    live.state.check_generation(request.if_generation)?;
    let unknown = || Error::NoVolume(crate::error::clip(name));
    let spec = live.state.document.volumes.get(name).ok_or_else(unknown)?;
    if !spec.cipher.has_header() {
        return Err(refuse("its cipher has no header, so it needs no formatting".into()));
    } else if spec.read_only {
        return Err(refuse("it is read-only here; format it on the service that writes it".into()));
    } else if live.volumes[name].problem().is_none() {
        return Err(refuse("it is formatted and online; to lose its data, run `forebay erase` first".into()));
    }

    let keys = Keys::default();
    let gather = || Supplies::gather(service, &live, &keys, name, spec);
    let mut batch = Batch::new(service, &live, true);
    let written = async { write_header(service, &live, &mut batch, request, gather().await?).await }.await;
    let flushed = batch.finish(&live).await;
    let reply = written.map_err(|problem| refuse(problem.reason))?;
    if !request.dry_run {
        flushed.map_err(|error| refuse(error.to_string()))?;
        tracing::info!(volume = name, "formatted");
        let opened = open_waiting(service, &turn, name, gather().await).await;
        opened.map_err(|problem| refuse(format!("its header is written, but {}", problem.reason)))?;
    }
    Ok(reply)
}

async fn write_header(
    service: &Service,
    live: &Live,
    batch: &mut Batch<'_>,
    request: &FormatRequest,
    supplies: Supplies,
) -> Result<FormatResponse, Problem> {
    let name = &request.volume;
    let spec = &live.state.document.volumes[name];
    let key = supplies.key.as_ref().expect("the caller has seen that there is one");
    batch.adopt(&supplies);
    let placement = batch.locate(&live.state, name, &supplies).await?;
    placement.check_fits()?;
    cipher::check_replaceable(service, placement.slice()?, key).await?;
    let (contents, holds_data) = cipher::inspect(service, placement.slice()?).await?;
    if !request.dry_run {
        cipher::format(service, placement.slice()?, key, spec.uuid.unwrap_or_else(Uuid::new_v4)).await?;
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
