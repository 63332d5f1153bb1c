//! Measures the speed and memory targets on real servers. `scripts/bench` runs this program.
//!
//! The arguments name the benchmarks to run, and the default is the headline ones. `--write` puts the results into
//! the docs. The exit status is 1 if a target is missed.

mod backlog;
mod chart;
mod debezium;
mod drain;
mod fleet;
mod footprint;
mod gates;
mod lanes;
mod latency;
mod meter;
mod network;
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

/// The benchmarks that run by default.
const HEADLINE: [(&str, Benchmark); 4] = [
    ("drain", drain::usual),
    ("changes", tables::changes),
    ("snapshot", tables::snapshot),
    ("latency", latency::compare),
];

/// The further benchmarks that `all` runs.
const FURTHER: [(&str, Benchmark); 20] = [
    ("debezium-heap", drain::debezium_heap),
    ("delay", drain::with_delay),
    ("shapes", drain::other_shapes),
    ("many-topics", drain::many_topics),
    ("avro", drain::under_avro),
    ("ten-million", drain::ten_million),
    ("avro-changes", tables::avro_changes),
    ("large-snapshot", tables::large_snapshot),
    ("gates", gates::compare),
    ("lanes", lanes::compare),
    ("idle", footprint::idle),
    ("small-fleet", fleet::small),
    ("fleet", fleet::large),
    ("row-sizes", fleet::row_sizes),
    ("memory", footprint::outage),
    ("verify", footprint::verify),
    ("verify-table", footprint::verify_table),
    ("restart", recovery::restart),
    ("takeover", recovery::takeover),
    ("quota", quota::share),
];

/// These need a second build. They run only when they are named, and the docs do not show them.
const AGAINST_BASELINE: [(&str, Benchmark); 3] = [
    ("baseline", drain::against_baseline),
    ("tables-baseline", tables::against_baseline),
    ("latency-baseline", latency::against_baseline),
];

fn main() -> ExitCode {
    let (flags, names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with('-'));
    let benchmarks = match choose(&names) {
        Ok(benchmarks) => benchmarks,
        Err(message) => {
            eprintln!("{message}");
            return ExitCode::from(2);
        }
    };
    let mut missed = Vec::new();
    for (name, benchmark) in benchmarks {
        let mut report = Report::default();
        benchmark(&mut report);
        report.notice = network::take_notice();
        println!("\n## {name}\n\n{}", report.markdown());
        let is_on_page = AGAINST_BASELINE.iter().all(|(other, _)| *other != name);
        if is_on_page && flags.iter().any(|flag| flag == "--write") {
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

fn choose(names: &[String]) -> Result<Vec<(&'static str, Benchmark)>, String> {
    if names.is_empty() {
        return Ok(HEADLINE.into());
    }
    if names == ["all"] {
        return Ok([&HEADLINE[..], &FURTHER].concat());
    }
    let known = [&HEADLINE[..], &FURTHER, &AGAINST_BASELINE].concat();
    let find = |name: &String| {
        known.iter().find(|(known_name, _)| known_name == name).copied().ok_or_else(|| {
            let choices: Vec<_> = known.iter().map(|(known_name, _)| *known_name).collect();
            format!(
                "There is no benchmark {name:?}. Give `all` alone, or choose from {}.",
                choices.join(", ")
            )
        })
    };
    names.iter().map(find).collect()
}
