//! `forebay rotate`. The service does the re-encryption, so ending this command ends only the wait.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use forebay_control::v1::RotateRequest;

use crate::client::{Control, find_volume};
use crate::output::{print_json, print_lines, progress};

const POLL: Duration = Duration::from_millis(200);
/// How long a volume that is not healthy may make no progress before the wait is given up.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// A GCM volume that is online
    volume: String,
    /// Where the service finds the new key; `forebay key new` makes one
    #[arg(long, value_name = "file:PATH|exec:COMMAND")]
    key: String,
    /// Return once new writes are under the new key; `forebay status` shows the re-encryption of the rest
    #[arg(long)]
    no_wait: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { volume, key, no_wait, json, control }: Args) -> Result<()> {
    let folder = std::env::current_dir().context("cannot find the current folder")?;
    let folder =
        folder.into_os_string().into_string().map_err(|folder| anyhow!("{folder:?} is not UTF-8"))?;
    let request = RotateRequest { volume: volume.clone(), key, folder };
    let reply = control.call(async |client| client.rotate(request).await)?;
    if json {
        print_json(&reply)?;
    } else {
        print_lines([
            format!("Volume {volume} now opens only with {}.", reply.key),
            "Put that in your documents, also in those of services that read the volume.".into(),
        ])?;
    }
    if no_wait {
        return Ok(());
    }
    wait(&control, &volume)
        .context("the key has changed, and the service will finish the re-encryption when it can")?;
    if json { Ok(()) } else { print_lines(["Its data has been re-encrypted.".into()]) }
}

fn wait(control: &Control, name: &str) -> Result<()> {
    let progress = progress("re-encrypting", Some(0));
    let mut last_advance = Instant::now();
    loop {
        let status = control.status()?;
        let volume = find_volume(&status, name)?;
        match volume.reencrypted_bytes {
            None if volume.state == "online" => return Ok(()),
            Some(done_bytes) if done_bytes != progress.position() => {
                progress.set_length(volume.size_bytes);
                progress.set_position(done_bytes);
                last_advance = Instant::now();
            }
            _ => {}
        }
        let is_stuck = volume.health != "healthy" && last_advance.elapsed() > PATIENCE;
        ensure!(!is_stuck, "{name} is {}: {}", volume.health, volume.reason);
        std::thread::sleep(POLL);
    }
}
