// Stands in for kernel-builder's main.rs, with only the three commands that we run. Each is the crate's own code.
mod check_abi;
mod pyproject;
mod util;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
enum Command {
    CheckAbi(check_abi::CheckAbiArgs),
    CheckConfig {
        kernel_dir: PathBuf,
    },
    CreatePyproject {
        kernel_dir: PathBuf,
        #[arg(long)]
        unique_id: String,
    },
}

fn main() -> eyre::Result<()> {
    match Command::parse() {
        Command::CheckAbi(args) => check_abi::run_check_abi(args),
        Command::CheckConfig { kernel_dir } => util::parse_and_validate(kernel_dir).map(drop),
        Command::CreatePyproject { kernel_dir, unique_id } => {
            pyproject::create_pyproject(Some(kernel_dir), None, false, Some(unique_id))
        }
    }
}
