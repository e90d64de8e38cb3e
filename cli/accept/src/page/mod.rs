//! The report as one HTML page, which has no script and loads nothing.

mod chart;
mod figures;

use std::slice;

use forebay_admin::describe;
use forebay_units::format_size;
use indicatif::{BinaryBytes, HumanCount};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::figures::{PERCENTILES, bars, latency_series, percentiles, timeline};
use crate::isolation::Outcome;
use crate::mix::Sample;
use crate::report::{Report, Verdict};
use crate::topology::{Machine, Route, Topology};
use crate::units::Unit;
use crate::workload::Kind;

const HIDDEN: &str = "not shown to a tenant";

pub fn render(report: &Report) -> Markup {
    let (verdict, class) = match report.verdict {
        Verdict::Passed => ("Passed", "good"),
        Verdict::SpeedNotJudged => ("No faults; speed not judged", "open"),
        Verdict::Failed => ("Failed", "bad"),
    };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (verdict) ": Forebay acceptance test, " (report.started) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                main {
                    header { (summary(report, verdict, class)) }
                    section { (gates(report)) }
                    section { (readers(report)) }
                    section { (checkpoints(report)) }
                    section { (isolation(report)) }
                    section { (routes(&report.topology)) }
                    section { (versions(&report.topology)) }
                }
            }
        }
    }
}

/// Text from elsewhere. What it has between backticks is set as code.
fn prose(text: &str) -> Markup {
    match describe::printable(text).splitn(3, '`').collect::<Vec<_>>()[..] {
        [before, quoted, after] => html! { (before) code { (quoted) } (prose(after)) },
        _ => html! { (describe::printable(text)) },
    }
}

fn table(class: &str, heads: &[&str], rows: Markup) -> Markup {
    html! { div.card { table class=(class) { tr { @for head in heads { th { (head) } } } (rows) } } }
}

fn cells(texts: &[&str]) -> Markup {
    html! { @for text in texts { td { (prose(text)) } } }
}

fn badge(held: Option<bool>, text: &str) -> Markup {
    html! { td { span.badge.good[held == Some(true)].bad[held == Some(false)] { (text) } } }
}

fn card(topic: &str, name: &str, lines: &[String]) -> Markup {
    html! { div.card { small { (topic) } b { (prose(name)) } @for line in lines { p { (prose(line)) } } } }
}

fn summary(report: &Report, verdict: &str, class: &str) -> Markup {
    let Report { topology, mix, .. } = report;
    let started = report.started.replace('T', " ").replace('Z', " UTC");
    let duration = Unit::Seconds.show(mix.seconds);
    let lanes = topology.of_all(|route| if route.gpu.is_some() { "GPU" } else { "CPU lanes, no GPU" });
    let trial = |place| format!("A trial that says nothing of a cluster. Data {place}.");
    html! {
        h1 { "Forebay acceptance test" }
        p.note { (started) " · from " (prose(&topology.client.hostname)) " · " (duration) " of mixed load" }
        div.verdict.(class) {
            b { (verdict) }
            span { (report.grounds()) }
            ul { @for problem in report.problems() { li { (prose(&problem)) } } }
        }
        div.facts {
            (card("Kernels ran on", &lanes, &[topology.of_all(|it| &it.lanes_detail)]))
            (card("Data path", &topology.of_all(|it| &it.path), &[topology.of_all(|it| &it.path_detail)]))
            @match topology.service.loopback {
                Some(place) => (card("Service", "Private, on this machine", &[trial(place)])),
                None => (card("Service", "Running service", slice::from_ref(&topology.service.address))),
            }
        }
    }
}

fn gates(report: &Report) -> Markup {
    html! {
        h2 { "Gates" }
        p.note {
            "Rates are over the whole run. A p99 is the worse of two: during checkpoints, and between them. "
            "Every read was checked against a checksum of what was written."
        }
        (table("figures", &["Figure", "Measured", "Gate", "Result"], html! {
            @for gate in &report.gates {
                @let [title, measured, bound, result] = gate.cells();
                tr { (cells(&[&title, &measured, &bound])) (badge(gate.held, &result)) }
            }
        }))
    }
}

fn readers(report @ Report { mix, topology, .. }: &Report) -> Markup {
    // The dataset's rate is in bytes, and that of KV fetches in operations.
    let dataset_bytes = topology.workloads[Kind::Dataset as usize].io_bytes as f64;
    let readers = [(Kind::Dataset, &mix.dataset, dataset_bytes), (Kind::Kv, &mix.kv, 1.0)];
    let title = |kind: Kind, what| format!("{}: {what}", kind.title());
    let gate = |kind: Kind, what| report.gate(&format!("{}_{what}", kind.name()));
    html! {
        h2 { "Reads and fetches" }
        p.note {
            "Both ran throughout, at random offsets. Latency is " (topology.timing()) ". Reads no slower than the "
            "p99 fill 99\u{a0}% of the time spent waiting, so a stall counts for as long as it lasts. "
            "Percentiles are rounded by up to 6\u{a0}%."
        }
        div.pair {
            @for (kind, reads, factor) in readers {
                @let rate = |sample: &Sample| Some(sample.operations_per_second * factor);
                div {
                    (timeline(&title(kind, "rate"), mix, reads, gate(kind, "rate"), rate))
                    (timeline(&title(kind, "p99 latency"), mix, reads, gate(kind, "p99"), |it| it.p99_seconds))
                    (percentiles(&title(kind, "latency by percentile"), &latency_series(reads)))
                }
            }
        }
        (table("figures", &[&["Latency", "Reads"][..], &PERCENTILES].concat(), html! {
            @for (kind, reads, _) in readers {
                @for series in latency_series(reads) {
                    tr {
                        td { (kind.title()) " " (series.when) }
                        td { (HumanCount(series.operations)) }
                        @for seconds in series.seconds { td { (Unit::Seconds.show(seconds)) } }
                    }
                }
            }
        }))
    }
}

fn checkpoints(report: &Report) -> Markup {
    html! {
        h2 { "Checkpoints" }
        p.note {
            "Each is " (BinaryBytes(report.topology.workloads[Kind::Checkpoint as usize].span_bytes))
            " of new data, written and flushed, and then read back and verified, beside both readers."
        }
        div.pair {
            (bars("Drain time", &report.mix, report.gate("drain"), |it| it.drain_seconds))
            (bars("Restore time", &report.mix, report.gate("restore"), |it| it.restore_seconds))
        }
    }
}

fn isolation(report: &Report) -> Markup {
    let word = |outcome| match outcome {
        Outcome::Refused => "refused",
        Outcome::OwnVolume => "own volume",
        Outcome::Skipped => "skipped",
        Outcome::Leaked => "LEAKED",
        Outcome::Unclear => "UNCLEAR",
    };
    html! {
        h2 { "Unauthorized reads" }
        p.note {
            "Before the mix, tenants sent the service reads with the NSIDs of each other's volumes, and with one "
            "that no volume has."
        }
        (table("", &["Tenant", "Volume", "Owner", "NSID", "The answer", "Result"], html! {
            @for read in &report.unauthorized_reads {
                @let [volume, owner] = [&read.volume, &read.owner].map(|name| name.as_deref().unwrap_or("-"));
                tr {
                    (cells(&[&read.tenant, volume, owner, &read.nsid.to_string(), &read.detail]))
                    (badge(read.held(), word(read.outcome)))
                }
            }
        }))
    }
}

fn routes(topology: &Topology) -> Markup {
    html! {
        h2 { "Topology" }
        p.note {
            "Each workload's way from its kernels to its storage. The bytes on a path are the service's own count."
        }
        @for route in &topology.workloads {
            @let [first, rest @ ..] = hops(route);
            div.route { (first) @for hop in rest { span aria-hidden="true" { "→" } (hop) } }
        }
    }
}

fn hops(it: &Route) -> [Markup; 5] {
    let work = [format!("{} threads × {}", it.threads, format_size(it.io_bytes))];
    let mut link = vec![it.link.clone(), format!("{} rings of depth {}", it.queues, it.depth)];
    for (bytes, path) in [(it.direct_bytes, "direct"), (it.staged_bytes, "staged")] {
        link.extend(bytes.filter(|bytes| *bytes > 0).map(|bytes| format!("{} {path}", BinaryBytes(bytes))));
    }
    let share = format!("{} class, weight {}", it.class, it.weight);
    let used = format!("{} used", BinaryBytes(it.span_bytes));
    let places = if it.fabric_paths.is_empty() { slice::from_ref(&it.backend) } else { &it.fabric_paths };
    [
        card(it.workload.title(), it.gpu.as_deref().unwrap_or("CPU lanes"), &work),
        card("Path", &it.path, &link),
        card("Tenant", &it.tenant, &[share, format!("limits: {}", describe::limits(it.limits))]),
        card("Volume", &it.volume, &[format!("cipher {}", it.cipher), format!("NSID {}", it.nsid), used]),
        card("Back end", if it.backend.is_empty() { HIDDEN } else { &it.engine }, places),
    ]
}

fn versions(Topology { client, service, .. }: &Topology) -> Markup {
    let at_start =
        format!("Forebay {}, {} at the start; cores: {}", service.version, service.health, service.cores);
    let generation = service.generation.map_or(HIDDEN.into(), |it| format!("generation {it}"));
    let Machine { version, linux, architecture, cores, findings, .. } = client;
    html! {
        h2 { "Versions and machine" }
        p.note { "The rows below the client's are what " code { "forebay check" } " finds on its machine." }
        (table("", &["Part", "Found"], html! {
            tr { (cells(&["Service", &at_start])) }
            tr { (cells(&["Configuration", &generation])) }
            tr { (cells(&["Client", &format!("Forebay {version} on Linux {linux}, {architecture}; cores: {cores}")])) }
            @for finding in findings { tr { (cells(&[finding.topic, &finding.found])) } }
        }))
    }
}
