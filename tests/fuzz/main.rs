//! The binary that `scripts/fuzz` runs. The variable `FUZZ_TARGET` names one of the targets in `src/fuzz.rs`.
#![no_main]

use std::sync::LazyLock;

use outfall::fuzz::{FuzzTarget, TARGETS};

static TARGET: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("FUZZ_TARGET to name a target").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
