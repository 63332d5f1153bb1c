//! What a process and the machine have used, as Linux counts it.

use std::time::Instant;

const TICKS_PER_SECOND: f64 = 100.0;

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

fn sum(line: &str, places: &[usize]) -> f64 {
    let words: Vec<_> = line.split_whitespace().collect();
    places.iter().map(|at| words[*at].parse::<f64>().unwrap()).sum()
}

/// User and system seconds, of all its threads, living or not.
fn cpu_seconds(pid: u32) -> f64 {
    sum(read(&format!("/proc/{pid}/stat")).rsplit_once(')').unwrap().1, &[11, 12]) / TICKS_PER_SECOND
}

fn busy_seconds() -> f64 {
    sum(read("/proc/stat").lines().next().unwrap(), &[1, 2, 3, 6, 7]) / TICKS_PER_SECOND
}

/// In millions of bytes. `None`: it has ended.
fn peak_memory_mb(pid: u32) -> Option<f64> {
    Some(sum(read(&format!("/proc/{pid}/status")).split_once("VmHWM:")?.1, &[0]) * 1024.0 / 1e6)
}

pub struct Meter {
    began: Instant,
    busy_seconds: f64,
    cpu_seconds: f64,
}

pub struct Reading {
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// Of Postgres, the broker and the reader together.
    pub machine_seconds: f64,
    pub memory_mb: f64,
}

impl Meter {
    /// For a process that is about to be made.
    pub fn start() -> Meter {
        Meter { began: Instant::now(), busy_seconds: busy_seconds(), cpu_seconds: 0.0 }
    }

    /// For one that has done other work. Its peak memory is counted anew.
    pub fn start_on(pid: u32) -> Meter {
        std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
        Meter { cpu_seconds: cpu_seconds(pid), ..Meter::start() }
    }

    pub fn read(&self, pid: u32) -> Reading {
        self.try_read(pid).expect("a process that still runs")
    }

    pub fn try_read(&self, pid: u32) -> Option<Reading> {
        Some(Reading {
            seconds: self.began.elapsed().as_secs_f64(),
            cpu_seconds: cpu_seconds(pid) - self.cpu_seconds,
            machine_seconds: busy_seconds() - self.busy_seconds,
            memory_mb: peak_memory_mb(pid)?,
        })
    }
}
