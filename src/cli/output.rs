//! Terminal output and exit status. Results go to stdout, and everything else goes to stderr.

use std::io::Write;

use outfall_core::fault::{Code, Fault};

pub fn problem(heading: &str, fault: &Fault) -> String {
    format!("{heading} [{}]: {}\n  fix: {}\n", fault.code.name(), fault.cause, fault.fix)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done,
    Failed,
    WrongInput,
    /// That of a command that was run.
    Passed(u8),
}

/// Faults that end a command.
pub struct CommandError(pub Vec<Fault>);

impl From<Fault> for CommandError {
    fn from(fault: Fault) -> CommandError {
        CommandError(vec![fault])
    }
}

pub fn exit_for(faults: &[Fault]) -> Exit {
    faults
        .iter()
        .map(|fault| if fault.code == Code::File { Exit::WrongInput } else { Exit::Failed })
        .max()
        .unwrap_or(Exit::Done)
}

/// Writes to stdout. False: its reader has gone, as `head` does, which is no error.
pub fn print(text: &str) -> Result<bool, CommandError> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Fault::new(
            Code::Internal,
            format!("could not write the output: {error}"),
            "Send it somewhere else.",
        )
        .into()),
        Ok(()) => Ok(true),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<bool, CommandError> {
    print(&(serde_json::to_string_pretty(value).expect("reports have only string keys") + "\n"))
}

/// Writes to stderr.
pub fn print_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}
