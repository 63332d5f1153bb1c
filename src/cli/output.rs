//! Terminal output and exit status. Results go to stdout, and everything else goes to stderr.

use std::io::Write;

use outfall_core::fault::{Code, Fault};

/// Formats a fault for a terminal, as `heading [code]: cause`, with the fix on a second line.
pub fn format_fault(heading: &str, fault: &Fault) -> String {
    format!("{heading} [{}]: {}\n  fix: {}\n", fault.code.name(), fault.cause, fault.fix)
}

/// How a command ended. The greater of two values is the more serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done,
    /// The command failed, or found a problem.
    Failed,
    /// An argument or a file is invalid.
    WrongInput,
    /// The exit status of the child process that `sandbox exec` ran.
    Child(u8),
}

impl Exit {
    /// The exit status of the process.
    pub fn status(self) -> u8 {
        match self {
            Exit::Done => 0,
            Exit::Failed => 1,
            Exit::WrongInput => 2,
            Exit::Child(status) => status,
        }
    }
}

/// The faults that end a command.
pub struct CommandError(pub Vec<Fault>);

impl From<Fault> for CommandError {
    fn from(fault: Fault) -> CommandError {
        CommandError(vec![fault])
    }
}

/// The exit for the most serious of the faults, or [`Exit::Done`] if there are none.
pub fn exit_for(faults: &[Fault]) -> Exit {
    faults
        .iter()
        .map(|fault| if fault.code == Code::File { Exit::WrongInput } else { Exit::Failed })
        .max()
        .unwrap_or(Exit::Done)
}

/// Writes to stdout. Returns `false` if the reader has closed the pipe, as `head` does. That is not an error.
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

/// Writes indented JSON to stdout. The result is that of [`print`].
pub fn print_json(value: &impl serde::Serialize) -> Result<bool, CommandError> {
    print(&(serde_json::to_string_pretty(value).expect("reports have only string keys") + "\n"))
}

/// Writes to stderr. An error is ignored, because there is nowhere left to report it.
pub fn print_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}
