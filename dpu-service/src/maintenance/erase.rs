//! Destroys the keys in a GCM volume's header, so that nobody can read its data again.

use forebay_block::Device;
use forebay_control::v1::{EraseRequest, EraseResponse};

use super::task::{Maintenance, Task};
use crate::access::Caller;
use crate::error::Error;
use crate::problem::Problem;

impl Maintenance {
    pub async fn erase(&self, caller: &Caller, request: EraseRequest) -> Result<EraseResponse, Error> {
        let task = Task { caller, action: "erase", name: &request.volume };
        let erasing = async {
            let _lock = self.lock(task).await?;
            let snapshot = self.volumes.live.snapshot();
            snapshot.state.check_generation(request.if_generation)?;
            let gcm = task.writable_gcm(&snapshot)?;
            let spec = &snapshot.state.document.volumes[task.name];
            let reply = EraseResponse {
                backend: spec.backend.to_string(),
                tenant: spec.tenant.clone(),
                size_bytes: gcm.info().size_bytes,
                generation: snapshot.state.generation,
            };
            if request.dry_run {
                return Ok(reply);
            }
            let handle = &snapshot.volumes[task.name];
            handle.volume.take_offline().await;
            let erase = |reactor| async move {
                let erased = gcm.erase(&reactor).await;
                // Whatever this fails to flush can no longer be read, unless the erase failed too.
                let _ = gcm.close(&reactor).await;
                erased
            };
            let erased = self.volumes.backends.reactors.run(erase).await;
            // Either way the volume is tried again, and then shows what its back end holds.
            let problem =
                erased.as_ref().map_or_else(Problem::unreachable, |()| Problem::unformatted(task.name));
            self.volumes.close_for_retry(handle, problem).await;
            let remedy = "if the volume comes online again, repeat this, and else the service finishes it";
            erased.map_err(|error| task.refuse(format!("{error}; {remedy}")))?;
            tracing::warn!(volume = task.name, "erased");
            Ok(reply)
        };
        let result = erasing.await;
        if !(request.dry_run && result.is_ok()) {
            self.log(task, &result);
        }
        result
    }
}
