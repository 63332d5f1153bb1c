//! `outfall completions` and `outfall man`, which are both generated from the definitions in `arguments.rs`.

use std::path::Path;

use clap::CommandFactory;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::quoted;

use super::arguments::Arguments;
use super::output::{CommandError, Exit, print};

pub fn print_completions(shell: clap_complete::Shell) -> Result<Exit, CommandError> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "outfall", &mut script);
    print(&String::from_utf8_lossy(&script)).map(|_| Exit::Done)
}

pub fn write_man_pages(folder: &Path) -> Result<Exit, CommandError> {
    let written =
        std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Arguments::command(), folder));
    written.map(|()| Exit::Done).map_err(|error| {
        let folder = quoted(folder.as_os_str().as_encoded_bytes());
        Fault::new(
            Code::File,
            format!("could not write to {folder}: {error}"),
            "Name a folder that you may write to.",
        )
        .into()
    })
}
