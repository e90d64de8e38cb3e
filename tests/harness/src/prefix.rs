//! The C library and its headers, installed beside a service, and programs built against them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Outcome, Service, document, skip};

const HEADERS: [&str; 3] =
    ["gpu-client/c/include/forebay.h", "kernels/include/forebay.cuh", "kernels/include/forebay_cpu.h"];

/// `FOREBAY_SOURCE` names the checkout, for a test program that was built elsewhere.
pub fn source(path: &str) -> PathBuf {
    let root = std::env::var_os("FOREBAY_SOURCE");
    root.map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), PathBuf::from).join(path)
}

/// A service whose folder is also a prefix with the library in it. Gives the compiler's flags for that.
pub fn install() -> (Service, Vec<String>) {
    let service = Service::with(&document(&[("v", "backend = 'ram:'; size = '1MiB'; key = 'file:k.key'")]));
    let [prefix, lib, include] = ["", "lib", "include"].map(|name| service.path(name));
    [&lib, &include].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let built = std::env::current_exe().unwrap().with_file_name("libforebay_c.so");
    ["libforebay.so", "libforebay.so.1"].iter().for_each(|name| symlink(&built, lib.join(name)).unwrap());
    for header in HEADERS.map(source) {
        fs::copy(&header, include.join(header.file_name().unwrap())).unwrap();
    }
    let template = fs::read_to_string(source("gpu-client/c/forebay.pc.in")).unwrap();
    let filled =
        template.replace("@PREFIX@", prefix.to_str().unwrap()).replace("@LIBDIR@", lib.to_str().unwrap());
    service.write("forebay.pc", filled.replace("@VERSION@", env!("CARGO_PKG_VERSION")));
    let mut query = Command::new("pkg-config");
    query.args(["--cflags", "--libs", "forebay"]).env("PKG_CONFIG_PATH", &prefix);
    let flags = if query.output().is_ok() {
        Outcome::of(&mut query).ok()
    } else {
        skip("finding the C library with pkg-config, since that is not installed");
        format!("-I{} -L{} -lforebay", include.display(), lib.display())
    };
    (service, flags.split_whitespace().map(String::from).collect())
}

pub fn built(service: &Service, compiler: &mut Command, flags: &[String]) -> Command {
    Outcome::of(compiler.args(flags).arg("-o").arg(service.path("program"))).ok();
    let mut program = Command::new(service.path("program"));
    let others = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [service.path("lib")].into_iter().chain(std::env::split_paths(&others));
    program
        .env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap())
        .env("FOREBAY_CONTROL", service.socket());
    program
}
