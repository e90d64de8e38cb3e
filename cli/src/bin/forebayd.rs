//! The service, as `forebay serve` runs it.

fn main() -> std::process::ExitCode {
    forebay_service::main()
}
