//! The roles of certificates in a document, and documents without a folder.

use std::path::Path;

use forebay_document::*;

const SAMPLE: &str = r#"[access]
admins = ["Fleet.example.com", "spiffe://example.com/Ops"]
viewers = ["monitor.example.com"]
[tenants.a]
clients = ["a.example.com"]
[tenants.b]
clients = ["b.example.com"]
"#;

fn read(text: &str) -> Result<Document, Error> {
    parse(text.as_bytes(), Path::new("")).map(|(document, _)| document)
}

#[test]
fn roles_are_read_exported_and_compared() {
    let document = read(SAMPLE).unwrap();
    assert_eq!(document.access.admins, ["fleet.example.com", "spiffe://example.com/Ops"]);
    assert_eq!(read(&document.to_string()).as_ref(), Ok(&document));
    let changes =
        document.changes_to(&read(&SAMPLE.replace("monitor", "m").replace("b.ex", "c.ex")).unwrap());
    assert_eq!(changes.iter().map(|it| it.kind).collect::<Vec<_>>(), ["access", "tenant"]);
}

#[test]
fn a_name_is_bare_exact_and_has_one_role() {
    for (name, words) in [
        ("A.example.com", "also in tenants.a.clients"),
        ("fleet.example.com", "also in access.admins"),
        ("*.example.com", "wildcards"),
        ("CN=b.example.com", "alone: \"b.example.com\""),
        (" ", "1 to 2048"),
    ] {
        let error = read(&SAMPLE.replace("b.example.com", name)).unwrap_err();
        assert!(error.line == Some(7) && error.message.contains(words), "{error}");
    }
}

#[test]
fn without_a_folder_paths_are_absolute_and_commands_run_at_the_root() {
    let with = |backend| read(&format!("{SAMPLE}[volumes.v]\ntenant='a'\nbackend='{backend}'\nkey='exec:k'"));
    assert!(with("file:v.img").unwrap_err().message.contains("must be absolute"));
    assert!(with("file:/v.img").unwrap().to_string().contains("exec_dir = \"/\""));
}
