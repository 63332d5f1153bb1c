//! Runs the tests that each kit has in its own language, and that need servers.

use super::for_each_kit;
use crate::rig::*;

for_each_kit!([python Python, java Java, go Go, typescript TypeScript]: the_kits_tests_pass_on_real_servers);

fn the_kits_tests_pass_on_real_servers(kit: Kit) {
    let rig = Rig::new();
    rig.install_sql();
    // Asking for the driver builds the kit.
    drop(kit.command());
    run(command(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kits"))
        .args(["servers", &format!("{kit:?}").to_lowercase()])
        .env("OUTFALL_TEST_DATABASE", rig.pg.url())
        .env("OUTFALL_TEST_BROKERS", rig.kafka.brokers()));
}
