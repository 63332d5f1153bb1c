//! Shows how far a long command has come, as in "read 1,200,000 records so far, 90,000 a second, about 40 s left".
//!
//! On a terminal this is a spinner, which is erased when the work ends. Otherwise it is a log line every few
//! seconds. The spinner shares stderr with the log, so the log must write through [`LogWriter`].

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar};
use outfall_core::text::{counted, with_commas};

const LOG_INTERVAL: Duration = Duration::from_secs(5);
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);

/// A rate is the mean over about this time.
const RATE_WINDOW: Duration = Duration::from_secs(5);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);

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

/// How fast a count has grown in the last few seconds.
pub struct Rate {
    /// Earlier values of the count, oldest first. There is at least one.
    samples: VecDeque<(Instant, u64)>,
}

impl Rate {
    pub fn starting_at(count: u64) -> Rate {
        Rate { samples: [(Instant::now(), count)].into() }
    }

    /// Takes the count's present value, and returns its growth per second.
    pub fn update(&mut self, count: u64) -> f64 {
        self.update_at(Instant::now(), count)
    }

    fn update_at(&mut self, now: Instant, count: u64) -> f64 {
        while self.samples.get(1).is_some_and(|(at, _)| now - *at >= RATE_WINDOW) {
            self.samples.pop_front();
        }
        if self.samples.back().is_none_or(|(at, _)| now - *at >= SAMPLE_INTERVAL) {
            self.samples.push_back((now, count));
        }
        let (since, earlier) = self.samples[0];
        count.saturating_sub(earlier) as f64 / (now - since).max(SAMPLE_INTERVAL).as_secs_f64()
    }
}

/// Returns the end of a progress line, such as ", 900 a second, about 2 min left". It is empty while nothing moves.
pub fn describe_pace(per_second: f64, remaining: Option<u64>) -> String {
    if per_second < 0.5 {
        return String::new();
    }
    let time_left = remaining.map(|remaining| match (remaining as f64 / per_second).ceil() as u64 {
        seconds @ ..120 => format!(", about {seconds} s left"),
        seconds @ ..7200 => format!(", about {} min left", seconds / 60),
        seconds => format!(", about {} h left", seconds / 3600),
    });
    format!(", {} a second{}", with_commas(per_second.round() as u64), time_left.unwrap_or_default())
}

/// The count of one piece of work. Drop it before printing the result, which erases the spinner.
pub struct Progress {
    verb: &'static str,
    noun: &'static str,
    count: u64,
    /// About what the count will be at the end, if that is known.
    total: Option<u64>,
    rate: Rate,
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
        let mut progress = Progress {
            verb,
            noun,
            count: 0,
            total: None,
            rate: Rate::starting_at(0),
            spinner,
            next_report_at: Instant::now(),
        };
        progress.schedule_report();
        progress
    }

    /// Adds the time that is left to each report.
    pub fn up_to(mut self, total: u64) -> Progress {
        self.total = Some(total);
        self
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
        let pace = describe_pace(
            self.rate.update(self.count),
            self.total.and_then(|total| total.checked_sub(self.count)),
        );
        let text = format!("{} {} so far{pace}", self.verb, counted(self.count, self.noun));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_shows_from_the_first_second_and_falls_to_zero_after_the_work() {
        let mut rate = Rate::starting_at(0);
        let start = rate.samples[0].0;
        let rates = [(1, 100), (2, 200), (4, 400), (6, 400), (9, 400)]
            .map(|(seconds, count)| rate.update_at(start + Duration::from_secs(seconds), count));
        assert_eq!(rates, [100.0, 100.0, 100.0, 60.0, 0.0]);
    }

    #[test]
    fn the_time_left_has_a_fitting_unit() {
        for (per_second, remaining, expected) in [
            (0.0, Some(5), ""),
            (1500.0, None, ", 1,500 a second"),
            (10.0, Some(95), ", 10 a second, about 10 s left"),
            (10.0, Some(6000), ", 10 a second, about 10 min left"),
            (1.0, Some(10_800), ", 1 a second, about 3 h left"),
        ] {
            assert_eq!(describe_pace(per_second, remaining), expected);
        }
    }
}
