fn main() -> std::process::ExitCode {
    forebay_service::main()
}
