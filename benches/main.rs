//! Measures the speed and memory targets on real servers. `scripts/bench` runs this program.
//!
//! The arguments name the benchmarks to run, and the default is all but `baseline`. `--write` puts the results into
//! `docs/performance.md`. The exit status is 1 if a target is missed.

mod backlog;
mod chart;
mod debezium;
mod drain;
mod footprint;
mod gates;
mod lanes;
mod latency;
mod meter;
mod quota;
mod recovery;
mod report;
#[allow(dead_code, unused_imports, reason = "only the tests use some parts of the rig")]
#[path = "../tests/rig/mod.rs"]
mod rig;
mod tables;
mod turns;

use std::process::ExitCode;

use report::Report;

type Benchmark = fn(&mut Report);

/// This benchmark needs a second build, so it runs only when it is named.
const BASELINE: &str = "baseline";

const ALL: [(&str, Benchmark); 23] = [
    ("drain", drain::usual),
    (BASELINE, drain::against_baseline),
    ("single-rows", drain::single_rows),
    ("one-transaction", drain::one_transaction),
    ("large-payloads", drain::large_payloads),
    ("all-metadata", drain::all_metadata),
    ("many-topics", drain::many_topics),
    ("avro", drain::under_avro),
    ("ten-million", drain::ten_million),
    ("changes", tables::changes),
    ("avro-changes", tables::avro_changes),
    ("snapshot", tables::snapshot),
    ("large-snapshot", tables::large_snapshot),
    ("latency", latency::compare),
    ("gates", gates::compare),
    ("lanes", lanes::compare),
    ("idle", footprint::idle),
    ("memory", footprint::outage),
    ("verify", footprint::verify),
    ("verify-table", footprint::verify_table),
    ("restart", recovery::restart),
    ("takeover", recovery::takeover),
    ("quota", quota::share),
];

fn main() -> ExitCode {
    let (flags, wanted): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    if let Some(unknown) = wanted.iter().find(|name| ALL.iter().all(|(known, _)| known != name)) {
        eprintln!("There is no benchmark {unknown:?}. Choose from {:?}.", ALL.map(|(name, _)| name));
        return ExitCode::from(2);
    }
    let mut missed = Vec::<&str>::new();
    let is_wanted = |name: &str| {
        if wanted.is_empty() { name != BASELINE } else { wanted.iter().any(|wanted| wanted == name) }
    };
    for (name, benchmark) in ALL.iter().filter(|(name, _)| is_wanted(name)) {
        let mut report = Report::default();
        benchmark(&mut report);
        println!("\n## {name}\n\n{}", report.markdown());
        if flags.iter().any(|flag| flag == "--write") && *name != BASELINE {
            report.write(name);
        }
        if report.has_miss() {
            missed.push(name);
        }
    }
    if missed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("Targets were missed in {missed:?}.");
    ExitCode::FAILURE
}
