//! `forebay files`.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::harness::{Service, document};

fn names(service: &Service) -> Vec<String> {
    let listed: Value = serde_json::from_str(&service.run(&["files", "ls", "v", "--json"]).ok()).unwrap();
    listed["files"].as_array().unwrap().iter().map(|file| file["name"].as_str().unwrap().into()).collect()
}

#[test]
fn files_and_folders_are_stored_replaced_fetched_and_removed() {
    let mut service =
        Service::with(&document(&[("v", "size = '8MiB'; backend = 'file:v.img'; key = 'file:k.key'")]));
    assert!(names(&service).is_empty());
    let weights: Vec<_> = (0..1_000_003u32).map(|at| (at % 251) as u8).collect();
    fs::create_dir_all(service.path("model/sub folder")).unwrap();
    service.write("blob", &weights);
    symlink("../blob", service.path("model/weights")).unwrap();
    service.write("model/sub folder/leer ü", "");
    service.write("model/stale", "old");
    service.run(&["files", "put", "v", "model/"]).ok();
    fs::remove_file(service.path("model/stale")).unwrap();
    service.run(&["files", "put", "v", "model"]).ok();
    service.write("note", "hello");
    service.run(&["files", "put", "v", "note", "--name", "model.txt"]).ok();

    service.kill();
    service.start();
    assert_eq!(names(&service), ["model.txt", "model/sub folder/leer ü", "model/weights"]);
    assert!(!service.run(&["files", "ls", "v", "model"]).ok().contains("model.txt"));
    assert_eq!(service.run(&["files", "get", "v", "model.txt", "-"]).ok(), "hello");
    service.run(&["files", "get", "v", "model", "copy"]).ok();
    service.run(&["files", "get", "v", "model/weights"]).ok();
    for (path, bytes) in
        [("copy/weights", &weights[..]), ("weights", &weights), ("copy/sub folder/leer ü", &[])]
    {
        assert!(fs::read(service.path(path)).unwrap() == bytes, "{path}");
    }
    service.run(&["files", "get", "v", "model", "copy"]).refused(&["copy", "exists"]);
    service.run(&["files", "rm", "v", "model", "absent"]).refused(&["no file or folder", "absent"]);
    service.run(&["files", "rm", "v", "model", "model/weights"]).ok();
    assert_eq!(names(&service), ["model.txt"]);
}

#[test]
fn a_refused_put_changes_nothing() {
    let service = Service::with(&document(&[("v", "size = '1MiB'; backend = 'ram:'; key = 'file:k.key'")]));
    service.write("note", "hello");
    service.run(&["put", "v", "note"]).ok();
    service.run(&["files", "put", "v", "note"]).refused(&["other data", "--erase-volume"]);
    assert_eq!(service.run(&["get", "v", "-", "--length", "5"]).ok(), "hello");
    service.run(&["files", "put", "v", "note", "--erase-volume"]).ok();

    service.write("big", vec![1; 1 << 20]);
    fs::create_dir_all(service.path("loop")).and_then(|()| fs::create_dir(service.path("empty"))).unwrap();
    symlink(".", service.path("loop/again")).unwrap();
    for (args, words) in [
        (&["big", "--name", "note"][..], "no room"),
        (&["note", "--name", "../note"], "cannot be a name"),
        (&["absent"], "No such file"),
        (&["loop"], "a link to a folder that holds it"),
        (&["empty", "--name", "note"], "holds no file"),
        (&["/dev/null"], "neither a regular file nor a folder"),
    ] {
        service.run(&[&["files", "put", "v"], args].concat()).refused(&[words]);
    }
    assert_eq!(names(&service), ["note"]);
    assert_eq!(service.run(&["files", "get", "v", "note", "-"]).ok(), "hello");
}
