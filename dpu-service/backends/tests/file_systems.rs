//! Files on file systems that fill up or lack O_DIRECT. Mounting those takes root.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::{File, FileOptions};
use forebay_block::{Channel, Device, Health, IoBuf, IoError};
use forebay_doubles::skip;
use forebay_reactor::{Threads, allowed_cores};

struct Mounted(tempfile::TempDir);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
    }
}

/// Runs `test` with each engine, on a 4 MiB sparse file in a new file system of 1 MiB.
fn on(kind: &str, test: impl AsyncFn(&File, &dyn Channel) + Copy + Send + 'static) {
    for thread_pool in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let mount =
            Command::new("mount").args(["-t", kind, "-o", "size=1m", kind]).arg(folder.path()).output();
        if !mount.is_ok_and(|output| output.status.success()) {
            return skip(&format!("a {kind} cannot be mounted here"));
        }
        let mounted = Mounted(folder);
        let options = FileOptions { create_bytes: Some(4 << 20), thread_pool, ..FileOptions::default() };
        let file = File::open(&mounted.0.path().join("disk"), &options).unwrap();
        let threads = Threads::start(&allowed_cores().unwrap()[..1], Duration::ZERO).unwrap();
        threads.block_on(async move |reactor| test(&file, &*Arc::clone(&file).channel(&reactor)).await);
    }
}

#[test]
fn a_full_file_system_says_so_and_recovers_after_a_trim() {
    on("tmpfs", async |file, channel| {
        let mut buf = IoBuf::copy_of(&[7; 768 << 10]);
        channel.write(0, &mut buf, true).await.unwrap();
        assert_eq!(channel.write(2 << 20, &mut buf, true).await, Err(IoError::NoSpace));
        assert!(matches!(file.report().health, Health::Degraded(why) if why.contains("no space")));
        buf.fill(0);
        channel.read(0, &mut buf).await.unwrap();
        assert!(*buf == [7; 768 << 10]);
        channel.discard(0, 1 << 20).await.unwrap();
        channel.write(2 << 20, &mut buf, true).await.unwrap();
        assert_eq!(file.report().health, Health::Healthy);
    });
}

#[test]
fn without_o_direct_and_fallocate_the_file_works_and_says_how() {
    on("ramfs", async |file, channel| {
        assert!(file.report().engine.contains("page cache (O_DIRECT failed a trial"));
        let mut buf = IoBuf::copy_of(&[7; 12288]);
        channel.write(0, &mut buf, true).await.unwrap();
        channel.discard(4096, 4096).await.unwrap();
        channel.read(0, &mut buf).await.unwrap();
        assert!(*buf == [[7; 4096], [0; 4096], [7; 4096]].concat());
    });
}
