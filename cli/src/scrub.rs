//! `forebay scrub`. The service keeps nothing between steps, so ending this command ends the scrub.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forebay_cipher::Scrubbed;
use forebay_control::v1::{ScrubRequest, ScrubResponse};
use forebay_document::units::parse_bandwidth;
use indicatif::HumanBytes;

use crate::client::Control;
use crate::output::{print_json, print_lines, progress};

#[derive(clap::Args)]
pub struct Args {
    /// A GCM volume that is online
    volume: String,
    /// The most to read from the back end, at least 1MB/s. It is charged to no tenant
    #[arg(long, default_value = "200MB/s", value_parser = rate)]
    rate: u64,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

fn rate(text: &str) -> Result<u64> {
    let rate = parse_bandwidth(text)?;
    // limit: scrub.rate
    ensure!(rate >= 1_000_000, "must be at least 1MB/s");
    Ok(rate)
}

fn add(total: &mut ScrubResponse, step: ScrubResponse) {
    (total.position, total.size_bytes) = (step.position, step.size_bytes);
    total.checked_bytes += step.checked_bytes;
    total.damaged_blocks += step.damaged_blocks;
    total.mended_copies += step.mended_copies;
    total.damaged.extend(step.damaged);
    total.damaged.truncate(Scrubbed::MAX_RANGES);
}

pub fn run(Args { volume, rate, json, control }: Args) -> Result<()> {
    let progress = progress("scrubbing", Some(0));
    let found = control.call(async |client| {
        let mut total = ScrubResponse::default();
        loop {
            let (start, request) =
                (Instant::now(), ScrubRequest { volume: volume.clone(), position: total.position });
            let step = client.scrub(request).await?.into_inner();
            let next = start + Duration::from_secs_f64(step.checked_bytes as f64 / rate as f64);
            add(&mut total, step);
            if total.position >= total.size_bytes {
                return Ok(total.into());
            }
            progress.set_length(total.size_bytes);
            progress.set_position(total.position);
            tokio::time::sleep_until(next.into()).await;
        }
    });
    progress.finish_and_clear();
    let found: ScrubResponse = found?;
    if json {
        print_json(&found)?;
    } else {
        let damaged = found
            .damaged
            .iter()
            .map(|it| format!("damaged: {} bytes at offset {}", it.length_bytes, it.offset_bytes));
        print_lines(damaged.chain([format!(
            "Checked {} of {volume}. Damaged blocks: {}. Copies of the header and the map mended: {}.",
            HumanBytes(found.checked_bytes),
            found.damaged_blocks,
            found.mended_copies
        )]))?;
    }
    ensure!(
        found.damaged_blocks == 0,
        "{volume} has damaged blocks; write them again from a good copy, or trim them"
    );
    Ok(())
}
