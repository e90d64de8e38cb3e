//! A release's commands, JSON reports, metrics, document fields, and C and CUDA programs.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Outcome, Service};
use crate::prefix::{built, install, source};
use crate::releases;

/// For the script `record`, writes a file that is missing.
fn record(file: &Path, text: &str) {
    if std::env::var_os("FOREBAY_RECORD").is_some() && !file.exists() {
        fs::write(file, text).unwrap();
    }
}

/// Each line of `file` must be among `lines`.
fn assert_kept(file: &Path, lines: &[String]) {
    record(file, &(lines.join("\n") + "\n"));
    let released = fs::read_to_string(file).unwrap();
    let lost: Vec<_> = released.lines().filter(|line| !lines.iter().any(|kept| kept == line)).collect();
    assert!(lost.is_empty(), "{file:?} has these, and the present version does not: {lost:#?}");
}

/// What a script may rely on, a fact to a line.
fn describe(name: &str, command: &clap::Command, facts: &mut Vec<String>) {
    let spell = |argument: &clap::Arg| match argument.get_long() {
        Some(long) => format!("--{long}"),
        None => format!("#{}", argument.get_index().unwrap()),
    };
    let required = command.get_arguments().filter(|argument| argument.is_required_set());
    facts.push(format!("{name} requires [{}]", required.map(spell).collect::<Vec<_>>().join(" ")));
    for argument in command.get_arguments().filter(|argument| argument.get_id() != "help") {
        let mut note = |fact: String| facts.push(format!("{name} {} {fact}", spell(argument)));
        note(format!("takes {}", argument.get_num_args().unwrap()));
        argument.get_short().into_iter().for_each(|short| note(format!("is also -{short}")));
        argument.get_env().into_iter().for_each(|variable| note(format!("is also ${}", variable.display())));
        if argument.get_action().takes_values() {
            argument
                .get_default_values()
                .iter()
                .for_each(|it| note(format!("is by default {}", it.display())));
            argument.get_possible_values().iter().for_each(|it| note(format!("may be {}", it.get_name())));
        }
    }
    for inner in command.get_subcommands().filter(|inner| inner.get_name() != "help") {
        describe(&format!("{name} {}", inner.get_name()), inner, facts);
    }
}

#[test]
fn commands_keep_their_flags_and_defaults() {
    let mut facts = Vec::new();
    for mut program in forebay::programs() {
        program.build();
        describe(program.get_name(), &program, &mut facts);
    }
    releases().iter().for_each(|release| assert_kept(&release.join("commands.txt"), &facts));
}

/// The path of each field, without array indices.
fn fields(path: &str, value: &Value, paths: &mut BTreeSet<String>) {
    paths.insert(path.into());
    match value {
        // Whether these have contents depends on timing.
        _ if path.ends_with("_checkpoints") || path.ends_with(".samples") => {}
        Value::Object(all) => {
            all.iter().for_each(|(name, inner)| fields(&format!("{path}.{name}"), inner, paths))
        }
        Value::Array(all) => all.iter().for_each(|inner| fields(&format!("{path}[]"), inner, paths)),
        _ => {}
    }
}

/// The other commands print a message of `forebay.v1`, which `buf breaking` looks after.
#[test]
fn json_reports_keep_their_fields() {
    let volume = |name, tenant, nsid| {
        format!(
            "{name} = {{ tenant = '{tenant}', nsid = {nsid}, size = '1MiB', scratch = true, backend = 'ram:', cipher = 'none' }}\n"
        )
    };
    let volumes =
        [("d", "a", 1), ("c", "b", 2), ("k", "b", 3)].map(|(name, tenant, nsid)| volume(name, tenant, nsid));
    let service =
        Service::with(&format!("tenants = {{ a = {{}}, b = {{}} }}\n[volumes]\n{}", volumes.concat()));
    service.run(&["files", "put", "d", "k.key"]).ok();
    let mut paths = BTreeSet::new();
    for (command, flags) in [
        ("top", "--count 1 --interval 100ms"),
        ("files ls", "d"),
        ("check", "--cpu"),
        ("bench", "d --cpu --time 100ms --threads 1"),
        ("accept", "--dataset d --checkpoint c --kv k --cpu --checkpoint-io 64KiB --time 200ms"),
    ] {
        let printed = service.run(&format!("{command} {flags} --json").split(' ').collect::<Vec<_>>()).ok();
        fields(command, &serde_json::from_str(&printed).unwrap(), &mut paths);
    }
    releases()
        .iter()
        .for_each(|release| assert_kept(&release.join("json.txt"), &Vec::from_iter(paths.clone())));
}

/// tests/api holds that page to what the service serves.
#[test]
fn metrics_keep_their_names_and_labels() {
    let page = fs::read_to_string(source("docs/monitoring.md")).unwrap();
    let spans = |text: &str| text.split('`').skip(1).step_by(2).map(String::from).collect::<Vec<_>>();
    let mut names = Vec::new();
    for row in page.lines().filter(|line| line.starts_with('|')) {
        // A row ends in its labels and its meaning.
        let cells: Vec<_> = row.rsplitn(4, '|').collect();
        for name in spans(cells[3]).into_iter().filter(|span| span.starts_with("forebay_")) {
            names.extend(spans(cells[2]).iter().map(|label| format!("{name} {label}")));
            names.push(name);
        }
    }
    releases().iter().for_each(|release| assert_kept(&release.join("metrics.txt"), &names));
}

/// Whatever order, spelling and units an export has, it must parse to what the release's own did.
#[test]
fn a_document_with_every_field_means_the_same() {
    let parse = |text: &[u8]| forebay_document::parse(text, Path::new("/FOLDER")).unwrap().0;
    for release in releases() {
        let document = parse(&fs::read(release.join("document.toml")).unwrap());
        let export = release.join("document.export");
        record(&export, &document.to_string());
        assert_eq!(document, parse(&fs::read(export).unwrap()));
        assert_eq!(document, parse(document.to_string().as_bytes()));
    }
}

fn run_program(release: &Path, own_headers: bool) {
    let (service, flags) = install();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-pthread"]).arg(release.join("program.cpp"));
    if own_headers {
        compiler.arg("-I").arg(release.join("include"));
    }
    Outcome::of(&mut built(&service, &mut compiler, &flags)).ok();
    assert_eq!(service.run(&["get", "v", "-", "--offset", "4090", "--length", "12"]).ok(), "from kernels");
}

#[test]
fn a_program_compiles_with_the_present_headers_and_runs() {
    releases().iter().for_each(|release| run_program(release, false));
}

/// As a binary of that time does: the kernels' half of the rings is compiled into it.
#[test]
fn a_program_with_the_released_headers_runs_on_the_present_library_and_service() {
    releases().iter().for_each(|release| run_program(release, true));
}
