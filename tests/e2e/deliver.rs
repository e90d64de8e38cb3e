//! What `get` and `files get` do to whatever is at their target.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, XattrFlags};

use crate::harness::{Outcome, Service, binary, document, skip};

/// Both commands, up to their target. Each fetches "new".
const COMMANDS: [&[&str]; 2] = [&["get", "raw", "--length", "3"], &["files", "get", "named", "in"]];

fn service() -> Service {
    let fields = "backend = 'ram:'; size = '2MiB'; cipher = 'none'";
    let service = Service::with(&document(&[("raw", fields), ("named", fields)]));
    service.write("in", "new");
    service.run(&["put", "raw", "in"]).ok();
    service.run(&["files", "put", "named", "in"]).ok();
    service
}

fn get(service: &Service, command: &[&str], target: &str) -> Outcome {
    service.run(&[command, &[target]].concat())
}

#[test]
fn a_file_is_replaced_by_renaming_and_keeps_its_mode_and_symbolic_links() {
    let service = service();
    let out = service.path("out");
    symlink("out", service.path("link")).unwrap();
    for command in COMMANDS {
        get(&service, command, "link").ok();
        assert_eq!(fs::metadata(&out).unwrap().mode() & 0o7777, 0o600);

        service.write("out", "the old bytes");
        fs::set_permissions(&out, Permissions::from_mode(0o4750)).unwrap();
        let mut reader = fs::File::open(&out).unwrap();
        get(&service, command, "link").ok();
        let mut seen = String::new();
        reader.read_to_string(&mut seen).unwrap();
        assert_eq!(seen, "the old bytes");
        assert_eq!(fs::read_to_string(&out).unwrap(), "new");
        assert_eq!(fs::metadata(&out).unwrap().mode() & 0o7777, 0o750);
        assert!(service.path("link").is_symlink());
        fs::remove_file(&out).unwrap();
    }
    symlink("loop", service.path("loop")).unwrap();
    get(&service, COMMANDS[0], "loop").refused(&["cannot write \"loop\"", "symbolic links"]);
    let mut names = fs::read_dir(service.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    assert!(!names.any(|name| name.to_string_lossy().starts_with(".forebay-")));
}

/// With an ACL, the mode's bits for the group are a mask. Without it, they would let the file's group in.
#[test]
fn a_replaced_file_keeps_its_acl() {
    const NAME: &str = "system.posix_acl_access";
    let service = service();
    // The version, then the tag, rights and ID of the owner, one user, the group, the mask and all others.
    let entries =
        [(1u32, 6u32, u32::MAX), (2, 4, 0), (4, 0, u32::MAX), (0x10, 4, u32::MAX), (0x20, 0, u32::MAX)];
    let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    let acl: Vec<u8> = [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    service.write("out", "old");
    if let Err(errno) = rustix::fs::setxattr(service.path("out"), NAME, &acl, XattrFlags::empty()) {
        return skip(&format!("replacing a file that has an ACL, since none can be set: {errno}"));
    }
    get(&service, COMMANDS[0], "out").ok();
    let mut found = [0; 256];
    let len = rustix::fs::getxattr(service.path("out"), NAME, &mut found[..]).unwrap();
    assert_eq!(found[..len], acl);
}

#[test]
fn pipes_and_descriptors_are_written_where_they_are() {
    let service = service();
    let pipe = service.path("pipe");
    rustix::fs::mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
    for command in COMMANDS {
        let reader = std::thread::spawn({
            let pipe = pipe.clone();
            || fs::read_to_string(pipe).unwrap()
        });
        get(&service, command, "pipe").ok();
        assert!(fs::metadata(&pipe).unwrap().file_type().is_fifo());
        assert_eq!(reader.join().unwrap(), "new");

        let mut shell = Command::new("sh");
        shell
            .args(["-c", "exec 3>held 4<held; \"$@\" /dev/fd/3 && cat <&4", "sh"])
            .arg(binary())
            .args(command);
        shell.current_dir(service.path("")).env("FOREBAY_CONTROL", service.socket());
        assert_eq!(Outcome::of(&mut shell).ok(), "new");
    }
}
