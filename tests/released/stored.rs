//! A service that starts on a release's saved state and volumes.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Outcome, Service};
use crate::releases;

/// A service that has not started yet, and its saved state.
fn restore(release: &Path) -> (Service, Value) {
    let service = Service::new();
    for entry in fs::read_dir(release.join("stored")).unwrap().map(Result::unwrap) {
        let copy = service.path("").join(entry.file_name());
        fs::copy(entry.path(), &copy).unwrap();
        if copy.extension().is_some_and(|extension| extension == "gz") {
            Outcome::of(Command::new("gzip").arg("-d").arg(copy)).ok();
        }
    }
    let state = fs::read_to_string(service.path("state.json")).unwrap();
    let state = state.replace("/FOLDER/", service.path("").to_str().unwrap());
    fs::create_dir(service.path("state")).unwrap();
    service.write("state/state.json", &state);
    (service, serde_json::from_str(&state).unwrap())
}

/// Has `fetch` make each file that the list of sums names, and checks them. Gives their names.
fn verify(service: &Service, folder: &str, fetch: impl Fn(&str, &str)) -> Vec<String> {
    let list = format!("{folder}.sha256");
    let sums = fs::read_to_string(service.path(&list)).unwrap();
    let paths = sums.lines().map(|line| line.split_once("  ").unwrap().1);
    let fetch_one = |path: &str| {
        let name = path.split_once('/').unwrap().1;
        fs::create_dir_all(service.path(path).parent().unwrap()).unwrap();
        fetch(name, path);
        name.to_owned()
    };
    let names = paths.map(fetch_one).collect();
    Outcome::of(Command::new("sha256sum").args(["--check", "--strict", &list]).current_dir(service.path("")))
        .ok();
    names
}

fn verify_volumes(service: &Service) -> Vec<String> {
    verify(service, "volumes", |name, path| drop(service.run(&["get", name, path]).ok()))
}

fn verify_files(service: &Service) -> Vec<String> {
    verify(service, "files", |name, path| drop(service.run(&["files", "get", "files", name, path]).ok()))
}

#[test]
fn the_saved_state_gives_the_same_service() {
    for release in releases() {
        let (mut service, state) = restore(&release);
        service.start();
        let status = service.status();
        assert_eq!(
            (&status["health"], &status["generation"]),
            (&"healthy".into(), &state["generation"]),
            "{status}"
        );
        assert!(status["host_nqn"].as_str().unwrap().ends_with(state["service_id"].as_str().unwrap()));
        let read = |text: &str| forebay_document::parse(text.as_bytes(), Path::new("/")).unwrap().0;
        let mut saved = read(state["document"].as_str().unwrap());
        for (name, volume) in &mut saved.volumes {
            volume.key_fingerprint = state["used"][name]["key_fingerprint"].as_str().map(String::from);
            volume.uuid.take_if(|_| volume.backend == forebay_document::Backend::Ram);
        }
        assert_eq!(read(&service.export()), saved);

        // Only the saved fingerprint can tell this.
        service.stop();
        fs::copy(service.path("second.key"), service.path("first.key")).unwrap();
        service.start();
        assert_eq!(service.volume("xts512")["state"], "locked");
    }
}

#[test]
fn volumes_read_as_they_were_written_and_take_more_writes() {
    for release in releases() {
        let (mut service, _) = restore(&release);
        service.start();
        let names = verify_volumes(&service);
        service.apply(&service.export().replace("read_only = true", "")).ok();
        for name in names {
            if service.volume(&name)["cipher"] == "aes-256-gcm" {
                assert!(service.run(&["scrub", &name]).ok().contains("mended: 0"));
            }
            service.run(&["get", &name, "part", "--offset", "3000", "--length", "20000"]).ok();
            service.run(&["put", &name, "part", "--offset", "3000"]).ok();
        }
        service.stop();
        service.start();
        verify_volumes(&service);
    }
}

#[test]
fn the_catalogue_has_its_files_and_takes_another() {
    for release in releases() {
        let (mut service, _) = restore(&release);
        service.start();
        service.run(&["files", "put", "files", "k.key", "--name", "new"]).ok();
        let mut names = verify_files(&service);
        names.push("new".into());
        names.sort();
        let listed: Value =
            serde_json::from_str(&service.run(&["files", "ls", "files", "--json"]).ok()).unwrap();
        let listed: Vec<_> = listed["files"].as_array().unwrap().iter().map(|file| &file["name"]).collect();
        assert_eq!(listed, names.iter().map(String::as_str).collect::<Vec<_>>());
    }
}
