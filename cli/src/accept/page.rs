//! The report as one HTML page, which has no script and loads nothing.

use forebay_document::units::format_size;
use indicatif::{BinaryBytes, HumanCount};

use super::gates::Gate;
use super::isolation::Outcome;
use super::latency::Tail;
use super::mix::{Burst, Reads};
use super::plot::{Chart, Scale};
use super::report::{Report, Verdict};
use super::topology::{Route, Topology};
use super::units::Unit;
use super::workload::Role;
use crate::{output, status};

const HIDDEN: &str = "not shown to a tenant";
const PERCENTILES: [&str; 5] = ["p50", "p90", "p99", "p99.9", "slowest"];

/// Text from elsewhere, for the content of an element. What it has in backticks is set as code.
fn escape(text: &str) -> String {
    let mut rest = output::printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    while rest.matches('`').count() >= 2 {
        rest = rest.replacen('`', "<code>", 1).replacen('`', "</code>", 1);
    }
    rest
}

/// The cells are markup.
fn table<const N: usize>(
    class: &str,
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let row =
        |cells: [String; N]| format!("<tr>{}</tr>\n", cells.map(|cell| format!("<td>{cell}</td>")).concat());
    let (heads, rows) = (heads.map(|head| format!("<th>{head}</th>")).concat(), rows.into_iter().map(row));
    format!(
        "<div class='card'><table class='{class}'><tr>{heads}</tr>\n{}</table></div>",
        rows.collect::<String>()
    )
}

fn badge(held: Option<bool>, text: &str) -> String {
    format!("<span class='badge {}'>{text}</span>", held.map_or("", |held| if held { "good" } else { "bad" }))
}

fn section(title: &str, note: &str, body: &str) -> String {
    format!("<section><h2>{title}</h2><p class='note'>{note}</p>\n{body}</section>\n")
}

pub fn html(report: &Report) -> String {
    let (word, class) = match report.verdict {
        Verdict::Passed => ("Passed", "good"),
        Verdict::SpeedNotJudged => ("No faults; speed not judged", "open"),
        Verdict::Failed => ("Failed", "bad"),
    };
    let topology = &report.topology;
    format!(
        "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'>\n\
         <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
         <title>{word}: Forebay acceptance test, {}</title>\n<style>\n{}</style></head>\n<body><main>\n{}</main></body></html>\n",
        report.started,
        include_str!("page.css"),
        [
            header(report, word, class),
            gates(report),
            readers(report),
            checkpoints(report),
            isolation(report),
            routes(topology),
            versions(topology),
        ]
        .concat()
    )
}

fn header(report: &Report, word: &str, class: &str) -> String {
    let Report { topology, mix, .. } = report;
    let fact = |name, value: String, detail: String| {
        format!(
            "<div class='card'><small>{name}</small><b>{}</b><p>{}</p></div>",
            escape(&value),
            escape(&detail)
        )
    };
    let lanes = |route: &Route| if route.gpu.is_some() { "GPU" } else { "CPU lanes, no GPU" }.into();
    let (kind, place) = match topology.service.loopback {
        Some(place) => {
            ("Private, on this machine", format!("A trial that says nothing of a cluster. Data {place}."))
        }
        None => ("Running service", topology.service.address.clone()),
    };
    let problems: String = report.problems().map(|text| format!("<li>{}</li>", escape(&text))).collect();
    format!(
        "<header><h1>Forebay acceptance test</h1><p class='note'>{} · from {} · {} of mixed load</p>\n\
         <div class='verdict {class}'><b>{word}</b><span>{}</span><ul>{problems}</ul></div>\n<div class='facts'>{}{}{}</div></header>\n",
        report.started.replace('T', " ").replace('Z', " UTC"),
        escape(&topology.client.hostname),
        Unit::Seconds.show(mix.seconds),
        report.grounds(),
        fact("Kernels ran on", topology.of_all(lanes), topology.of_all(|route| route.lanes_detail.clone())),
        fact(
            "Data path",
            topology.of_all(|route| route.path.clone()),
            topology.of_all(|route| route.path_detail.clone())
        ),
        fact("Service", kind.into(), place),
    )
}

fn gates(report: &Report) -> String {
    let row = |gate: &Gate| {
        let [title, measured, bound, result] = gate.cells();
        [title, measured, bound, badge(gate.held, &result)]
    };
    section(
        "Gates",
        "Rates are over the whole run. A p99 is the worse of two: during checkpoints, and between them. \
         Every read was checked against a checksum of what was written.",
        &table("figures", ["Figure", "Measured", "Gate", "Result"], report.gates.iter().map(row)),
    )
}

/// The `keys` of its legend are classes, each with its meaning.
fn figure(title: &str, keys: &[(&str, &str)], gate: Option<&Gate>, chart: Option<Chart>) -> String {
    let key = |class, text: &str| format!("<span><i class='{class}'></i>{text}</span>");
    let mut legend: String = keys.iter().map(|(class, text)| key(*class, text)).collect();
    if let Some(gate) = gate.filter(|gate| gate.bound.is_some()) {
        let far = if chart.as_ref().is_some_and(Chart::has_gate) { "" } else { ", off the chart" };
        legend += &key("gate", &format!("gate: {}{far}", gate.cells()[2]));
    }
    let picture = chart.map_or("<p class='note'>Nothing was measured.</p>".into(), |chart| chart.svg(title));
    format!("<figure class='card'><figcaption><b>{title}</b>{legend}</figcaption>{picture}</figure>\n")
}

/// One step for each sample, in front of the checkpoints.
fn timeline(report: &Report, title: &str, gate: &Gate, scale: Scale, steps: &[(f64, Option<f64>)]) -> String {
    let values: Vec<_> = steps.iter().filter_map(|(_, value)| *value).collect();
    let chart = Chart::new(report.mix.seconds, scale, gate.unit, &values, gate.limit()).map(|mut chart| {
        for Burst { start_seconds, drain_seconds, restore_seconds } in &report.mix.checkpoints {
            let drained = start_seconds + drain_seconds;
            chart.bar("drain band", *start_seconds, drained, None);
            chart.bar("restore band", drained, drained + restore_seconds, None);
        }
        let starts = [0.0].into_iter().chain(steps.iter().map(|(end, _)| *end));
        let step =
            |(start, (end, value)): (f64, &(f64, Option<f64>))| value.map(|it| [(start, it), (*end, it)]);
        chart.line("series", starts.zip(steps).filter_map(step).flatten());
        chart.label_time();
        chart
    });
    figure(title, &[("drain band", "drain"), ("restore band", "restore")], Some(gate), chart)
}

fn latencies(tail: &Tail) -> [f64; 5] {
    [tail.p50_seconds, tail.p90_seconds, tail.p99_seconds, tail.p999_seconds, tail.max_seconds]
}

/// Each with its class and its meaning.
fn tails(reads: &Reads) -> impl Iterator<Item = (&'static str, &'static str, Tail)> {
    [
        ("series", "between checkpoints", reads.between_checkpoints),
        ("busy", "during checkpoints", reads.during_checkpoints),
    ]
    .into_iter()
    .filter_map(|(class, when, tail)| Some((class, when, tail?)))
}

fn percentiles(title: &str, reads: &Reads) -> String {
    let values: Vec<_> = tails(reads).flat_map(|(.., tail)| latencies(&tail)).collect();
    let places = [0.5, 1.5, 2.5, 3.5, 4.5];
    let chart = Chart::new(5.0, Scale::Logarithmic, Unit::Seconds, &values, None).map(|mut chart| {
        for (class, _, tail) in tails(reads) {
            let points = places.into_iter().zip(latencies(&tail));
            chart.line(class, points.clone());
            points.for_each(|point| chart.dot(class, point));
        }
        places.into_iter().zip(PERCENTILES).for_each(|(x, name)| chart.label(x, name));
        chart
    });
    figure(title, &tails(reads).map(|(class, when, _)| (class, when)).collect::<Vec<_>>(), None, chart)
}

fn readers(report: &Report) -> String {
    let dataset_bytes = report.topology.workloads[Role::Dataset as usize].io_bytes as f64;
    let both = [(Role::Dataset, &report.mix.dataset, dataset_bytes), (Role::Kv, &report.mix.kv, 1.0)];
    let columns = both.map(|(role, reads, factor)| {
        let title = |what| format!("{}: {what}", role.title());
        let gate = |what| report.gate(&format!("{}_{what}", role.name()));
        let (rates, p99s): (Vec<_>, Vec<_>) = (reads.samples.iter())
            .map(|it| {
                ((it.end_seconds, Some(it.operations_per_second * factor)), (it.end_seconds, it.p99_seconds))
            })
            .unzip();
        format!(
            "<div>{}{}{}</div>",
            timeline(report, &title("rate"), gate("rate"), Scale::Linear, &rates),
            timeline(report, &title("p99 latency"), gate("p99"), Scale::Logarithmic, &p99s),
            percentiles(&title("latency by percentile"), reads)
        )
    });
    let rows = both.into_iter().flat_map(|(role, reads, _)| {
        tails(reads).map(move |(_, when, tail)| {
            let [p50, p90, p99, p999, max] = latencies(&tail).map(|seconds| Unit::Seconds.show(seconds));
            [
                format!("{} {when}", role.title()),
                HumanCount(tail.operations).to_string(),
                p50,
                p90,
                p99,
                p999,
                max,
            ]
        })
    });
    let [p50, p90, p99, p999, max] = PERCENTILES;
    section(
        "Reads and fetches",
        &format!(
            "Both ran throughout, at random offsets. Latency is {}. Reads no slower than the p99 fill 99&nbsp;% of \
             the time spent waiting, so a stall counts for as long as it lasts. Percentiles are rounded by up to 6&nbsp;%.",
            report.topology.timing()
        ),
        &format!(
            "<div class='pair'>{}</div>{}",
            columns.concat(),
            table("figures", ["Latency", "Reads", p50, p90, p99, p999, max], rows)
        ),
    )
}

fn checkpoints(report: &Report) -> String {
    let bursts = &report.mix.checkpoints;
    let bars = |title, name, part: fn(&Burst) -> f64| {
        let (gate, values) = (report.gate(name), bursts.iter().map(part).collect::<Vec<_>>());
        let chart = Chart::new(values.len() as f64, Scale::Linear, gate.unit, &values, gate.limit()).map(
            |mut chart| {
                for (index, seconds) in values.iter().enumerate() {
                    let middle = index as f64 + 0.5;
                    let half_width = (values.len() as f64 / 16.0).min(0.35);
                    chart.bar(name, middle - half_width, middle + half_width, Some(*seconds));
                    if values.len() <= 5 {
                        chart.label(middle, &format!("#{}: {}", index + 1, gate.unit.show(*seconds)));
                    } else if index.is_multiple_of(values.len().div_ceil(10)) {
                        chart.label(middle, &format!("#{}", index + 1));
                    }
                }
                chart
            },
        );
        figure(title, &[], Some(gate), chart)
    };
    let size = BinaryBytes(report.topology.workloads[Role::Checkpoint as usize].span_bytes);
    section(
        "Checkpoints",
        &format!(
            "Each is {size} of new data, written and flushed, and then read back and verified, beside both readers."
        ),
        &format!(
            "<div class='pair'>{}{}</div>",
            bars("Drain time", "drain", |burst| burst.drain_seconds),
            bars("Restore time", "restore", |burst| burst.restore_seconds)
        ),
    )
}

fn isolation(report: &Report) -> String {
    let rows = report.unauthorized_reads.iter().map(|it| {
        let outcome = match it.outcome {
            Outcome::Refused => "refused",
            Outcome::OwnVolume => "own volume",
            Outcome::Skipped => "skipped",
            Outcome::Leaked => "LEAKED",
            Outcome::Unclear => "UNCLEAR",
        };
        let [volume, owner] = [&it.volume, &it.owner].map(|name| name.as_deref().map_or("-".into(), escape));
        let (tenant, detail) = (escape(&it.tenant), escape(&it.detail));
        [tenant, volume, owner, it.nsid.to_string(), detail, badge(it.held(), outcome)]
    });
    section(
        "Unauthorized reads",
        "Before the mix, tenants sent the service reads with the NSIDs of each other's volumes, and with one that no volume has.",
        &table("", ["Tenant", "Volume", "Owner", "NSID", "The answer", "Result"], rows),
    )
}

fn routes(topology: &Topology) -> String {
    let stop = |kind: &str, name: &str, lines: &[String]| {
        let lines: String = lines.iter().map(|line| format!("<p>{}</p>", escape(line))).collect();
        format!("<div class='card'><small>{kind}</small><b>{}</b>{lines}</div>", escape(name))
    };
    let route = |it: &Route| {
        let work = format!("{} threads × {}", it.threads, format_size(it.io_bytes));
        let mut link = vec![it.link.clone(), format!("{} rings of depth {}", it.queues, it.depth)];
        for (bytes, path) in [(it.direct_bytes, "direct"), (it.staged_bytes, "staged")] {
            link.extend(
                bytes.filter(|bytes| *bytes > 0).map(|bytes| format!("{} {path}", BinaryBytes(bytes))),
            );
        }
        let terms = [
            format!("{} class, weight {}", it.class, it.weight),
            format!("limits: {}", status::limits(it.limits)),
        ];
        let volume = [
            format!("cipher {}", it.cipher),
            format!("NSID {}", it.nsid),
            format!("{} used", BinaryBytes(it.span_bytes)),
        ];
        let engine = if it.backend.is_empty() { HIDDEN } else { &it.engine };
        let places =
            if it.fabric_paths.is_empty() { std::slice::from_ref(&it.backend) } else { &it.fabric_paths };
        let stops = [
            stop(it.workload.title(), it.gpu.as_deref().unwrap_or("CPU lanes"), &[work]),
            stop("Path", &it.path, &link),
            stop("Tenant", &it.tenant, &terms),
            stop("Volume", &it.volume, &volume),
            stop("Back end", engine, places),
        ];
        format!("<div class='route'>{}</div>\n", stops.join("<span aria-hidden='true'>→</span>"))
    };
    section(
        "Topology",
        "Each workload's way from its kernels to its storage. The bytes on a path are the service's own count.",
        &topology.workloads.iter().map(route).collect::<String>(),
    )
}

fn versions(Topology { client, service, .. }: &Topology) -> String {
    let known = [
        (
            "Service",
            format!("Forebay {}, {} at the start; cores: {}", service.version, service.health, service.cores),
        ),
        ("Configuration", service.generation.map_or(HIDDEN.into(), |it| format!("generation {it}"))),
        (
            "Client",
            format!(
                "Forebay {} on Linux {}, {}; cores: {}",
                client.version, client.linux, client.architecture, client.cores
            ),
        ),
    ];
    let found = client.findings.iter().map(|it| (it.topic, it.found.clone()));
    section(
        "Versions and machine",
        "The rows below the client's are what <code>forebay check</code> finds on its machine.",
        &table(
            "",
            ["Part", "Found"],
            known.into_iter().chain(found).map(|(part, text)| [part.into(), escape(&text)]),
        ),
    )
}
