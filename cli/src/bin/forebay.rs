//! The command line.

fn main() -> std::process::ExitCode {
    forebay::main(std::env::args_os(), &[])
}
