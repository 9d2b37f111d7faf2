//! The `trainio` program, for `cargo install`. The Python package enters the same `run`.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    trainio_cli::hide_caught_panics();
    ExitCode::from(trainio_cli::run(std::env::args_os()))
}
