//! The `rewarm` command as a standalone program.

fn main() -> std::process::ExitCode {
    rewarm_cli::run(std::env::args_os()).into()
}
