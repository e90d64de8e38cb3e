//! Sets `cfg(loom)` for this package alone, under which the service's files take their atomics and locks from `sync`.
//! It also compiles the device header for the model of a ring.

fn main() {
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rerun-if-changed=models/kernel.cpp");
    println!("cargo::rerun-if-changed=../../kernels/include");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .include("../../kernels/include")
        .flag("-fno-strict-aliasing")
        .flag("-Wno-unknown-pragmas")
        .file("models/kernel.cpp")
        .compile("kernel_model");
}
