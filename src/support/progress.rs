//! Shows how far a long command has come, as in "read 1,200,000 records so far".
//!
//! On a terminal this is a spinner, which is erased when the work ends. Otherwise it is a log line every few
//! seconds. The spinner shares stderr with the log, so the log must write through [`LogWriter`].

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar};
use outfall_core::text::counted;

const LOG_INTERVAL: Duration = Duration::from_secs(5);
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

/// The spinners on the terminal. It is set only if spinners are enabled.
static SPINNERS: OnceLock<MultiProgress> = OnceLock::new();

/// Shows progress as a spinner from now on, if stderr is a terminal that can draw one.
/// Call this only if the log is text.
pub fn enable_spinners() {
    let spinners = MultiProgress::new();
    if !spinners.is_hidden() {
        SPINNERS.get_or_init(|| spinners);
    }
}

/// Writes to stderr. It erases any spinner first, and draws it again afterwards.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let write_line = || io::stderr().write_all(line);
        match SPINNERS.get() {
            Some(spinners) => spinners.suspend(write_line)?,
            None => write_line()?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// The count of one piece of work. Drop it before printing the result, which erases the spinner.
pub struct Progress {
    verb: &'static str,
    noun: &'static str,
    count: u64,
    /// `None` if progress goes to the log.
    spinner: Option<ProgressBar>,
    next_report_at: Instant,
}

impl Progress {
    /// Starts at zero. `verb` is in the past tense and `noun` is singular, such as "read" and "record".
    /// Work that ends before the first report is due shows nothing.
    pub fn new(verb: &'static str, noun: &'static str) -> Progress {
        let spinners = SPINNERS.get().filter(|_| tracing::enabled!(tracing::Level::INFO));
        let spinner = spinners.map(|spinners| spinners.add(ProgressBar::new_spinner()));
        let mut progress = Progress { verb, noun, count: 0, spinner, next_report_at: Instant::now() };
        progress.schedule_report();
        progress
    }

    pub fn increment(&mut self) {
        self.set(self.count + 1);
    }

    /// Sets the count. Unless a report is due, this only reads the clock.
    pub fn set(&mut self, count: u64) {
        self.count = count;
        if Instant::now() >= self.next_report_at {
            self.report();
        }
    }

    fn report(&mut self) {
        let text = format!("{} {} so far", self.verb, counted(self.count, self.noun));
        match &self.spinner {
            Some(spinner) => {
                spinner.set_message(text);
                spinner.tick();
            }
            None => tracing::info!("{text}"),
        }
        self.schedule_report();
    }

    fn schedule_report(&mut self) {
        let interval = if self.spinner.is_some() { REDRAW_INTERVAL } else { LOG_INTERVAL };
        self.next_report_at = Instant::now() + interval;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(spinner) = &self.spinner {
            spinner.finish_and_clear();
        }
    }
}
