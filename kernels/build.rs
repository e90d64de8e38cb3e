fn main() {
    println!("cargo::rerun-if-changed=builtin");
    println!("cargo::rerun-if-changed=include");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(2)
        .include("include")
        .flag("-fno-strict-aliasing")
        .flag("-Wno-unknown-pragmas")
        .file("builtin/cpu.cpp")
        .compile("forebay_kernels");
}
