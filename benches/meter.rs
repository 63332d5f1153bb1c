//! Measures the time, CPU and memory that a process and the whole machine use, from the files in `/proc`.

use std::time::Instant;

/// `/proc` counts CPU time in clock ticks (`USER_HZ`).
const TICKS_PER_SECOND: f64 = 100.0;

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// Adds up the numbers at these zero-based indexes among the words of `text`.
fn sum_fields(text: &str, indexes: &[usize]) -> f64 {
    let words: Vec<_> = text.split_whitespace().collect();
    indexes.iter().map(|index| words[*index].parse::<f64>().unwrap()).sum()
}

/// The user and system CPU time of a process, including its threads that have exited.
fn cpu_seconds(pid: u32) -> f64 {
    let stat = read(&format!("/proc/{pid}/stat"));
    // The command name can contain spaces, so `utime` and `stime` are counted from its closing parenthesis.
    let (_, after_name) = stat.rsplit_once(')').unwrap();
    sum_fields(after_name, &[11, 12]) / TICKS_PER_SECOND
}

/// The CPU time of a process and of its children, including those that have exited.
pub fn family_cpu_seconds(pid: u32) -> f64 {
    let times = |pid: &str| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (_, after_name) = stat.rsplit_once(')')?;
        Some((sum_fields(after_name, &[1]), sum_fields(after_name, &[11, 12, 13, 14]) / TICKS_PER_SECOND))
    };
    let all =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| times(entry.file_name().to_str()?));
    let children: f64 = all.filter(|(parent, _)| *parent == f64::from(pid)).map(|(_, seconds)| seconds).sum();
    children + times(&pid.to_string()).unwrap().1
}

/// The CPU time of the whole machine: the sum of `user`, `nice`, `system`, `irq` and `softirq`.
fn busy_seconds() -> f64 {
    sum_fields(read("/proc/stat").lines().next().unwrap(), &[1, 2, 3, 6, 7]) / TICKS_PER_SECOND
}

/// The peak resident memory of a process in millions of bytes, or `None` if the process has exited.
fn peak_memory_mb(pid: u32) -> Option<f64> {
    let status = read(&format!("/proc/{pid}/status"));
    let (_, after_label) = status.split_once("VmHWM:")?;
    Some(sum_fields(after_label, &[0]) * 1024.0 / 1e6)
}

/// The counters at the start of a measurement.
pub struct Meter {
    began: Instant,
    busy_seconds: f64,
    cpu_seconds: f64,
}

/// What was used since a [`Meter`] started.
pub struct Reading {
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// The CPU time of the whole machine, which includes Postgres, the broker and the measured process.
    pub machine_seconds: f64,
    pub memory_mb: f64,
}

impl Meter {
    /// Starts measuring a process that is about to be spawned.
    pub fn start() -> Meter {
        Meter { began: Instant::now(), busy_seconds: busy_seconds(), cpu_seconds: 0.0 }
    }

    /// Starts measuring a process that is already running, and resets its peak memory.
    pub fn start_on(pid: u32) -> Meter {
        std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
        Meter { cpu_seconds: cpu_seconds(pid), ..Meter::start() }
    }

    pub fn read(&self, pid: u32) -> Reading {
        self.try_read(pid).expect("a process that still runs")
    }

    /// Returns `None` if the process has exited. It must not have been reaped yet.
    pub fn try_read(&self, pid: u32) -> Option<Reading> {
        Some(Reading {
            seconds: self.began.elapsed().as_secs_f64(),
            cpu_seconds: cpu_seconds(pid) - self.cpu_seconds,
            machine_seconds: busy_seconds() - self.busy_seconds,
            memory_mb: peak_memory_mb(pid)?,
        })
    }
}
