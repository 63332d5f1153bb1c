//! Outfall's own memory and CPU use: when idle, during a Kafka outage, in `outfall verify`, and in a resync.

use std::time::{Duration, Instant};

use crate::backlog::{self, Backlog, USUAL};
use crate::meter::Meter;
use crate::report::{Report, short};
use crate::rig::*;

const ROWS: u64 = USUAL.rows;
const RESYNC_TIMEOUT: Duration = Duration::from_secs(3600);
const CONNECTORS: usize = 50;
const IDLE_TIME: Duration = Duration::from_secs(60);

/// Measures one worker with many idle connectors. Each has its own database, and has already published.
///
/// The second measurement writes to another database on the same server. The slots then have WAL to move past,
/// as on any server that is in use.
pub fn idle(report: &mut Report) {
    let mut rig = backlog::rig();
    let base_name = rig.name.clone();
    let server_url = rig.pg.url();
    rig.pg.execute("CREATE DATABASE pattern TEMPLATE postgres");
    let mut clients = Vec::new();
    for number in 0..CONNECTORS {
        rig.name = format!("{base_name}_{number}");
        rig.pg.execute(&format!("CREATE DATABASE {} TEMPLATE pattern", rig.name));
        rig.file.url = format!("{}/{}", server_url.rsplit_once('/').unwrap().0, rig.name);
        clients.push(postgres::Client::connect(&rig.file.url, postgres::NoTls).unwrap());
        // This writes the connector's file into the rig's folder.
        rig.connector_path();
    }
    let listen = format!("127.0.0.1:{}", free_port());
    let mut bridge = Bridge::spawn(outfall().args(["run", "--listen", &listen]).arg(&rig.folder));
    bridge.listen = listen;
    let all_connectors_report = |words: &str| {
        bridge.get("/status").is_some_and(|(_, status)| status.matches(words).count() == CONNECTORS)
    };
    wait_for("every connector to stream", || all_connectors_report("\"streaming\""));
    for mut client in clients {
        client.batch_execute(&USUAL.insert()).unwrap();
    }
    wait_for("every connector to publish", || all_connectors_report("\"events_published\":100,"));
    report.row(["Postgres server", "Peak MB", "CPU, % of one core"]);
    for (case, has_writes) in [("No writes", false), ("One commit a second in another database", true)] {
        // Let the worker settle before it is measured.
        std::thread::sleep(Duration::from_secs(15));
        let meter = Meter::start_on(bridge.pid());
        let mut client = rig.pg.client();
        for _ in 0..IDLE_TIME.as_secs() {
            std::thread::sleep(Duration::from_secs(1));
            if has_writes {
                client.batch_execute(&USUAL.insert()).unwrap();
            }
        }
        let reading = meter.read(bridge.pid());
        let cpu_percent = 100.0 * reading.cpu_seconds / reading.seconds;
        report.row([case, &short(reading.memory_mb), &short(cpu_percent)]);
        report.at_most(&format!("{case}, peak MB"), reading.memory_mb, 250.0);
        report.at_most(&format!("{case}, % of one core"), cpu_percent, 2.0);
    }
    bridge.terminate().succeeds().never_says("retrying");
}

/// Measures peak memory for one large transaction. Kafka is cut off partway through, so that every buffer fills.
pub fn outage(report: &mut Report) {
    let mut rig = backlog::rig();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    report.at_most("Peak MB of one idle connector", bridge.peak_memory_mb(), 64.0);
    Backlog { rows_per_transaction: ROWS, ..USUAL }.write(&rig.pg);
    wait_for("the first part", || bridge.published() > 0);
    proxy.set(NetworkCondition::BlackHole);
    std::thread::sleep(Duration::from_secs(5));
    proxy.set(NetworkCondition::Normal);
    wait_for("the rest", || bridge.published() == ROWS);
    report.at_most("Peak MB for one transaction of 1M rows", bridge.peak_memory_mb(), 64.0);
    backlog::assert_complete(&rig);
}

/// Measures `outfall verify` on 1M rows, and then on 10M.
pub fn verify(report: &mut Report) {
    let rig = backlog::rig();
    let mut rows = 0;
    let mut seconds_per_million = Vec::new();
    let mut peak_mb = 0f64;
    let bridge = rig.start();
    report.row(["Rows", "Seconds", "Peak MB"]);
    for millions in [1, 10] {
        while rows < millions * ROWS {
            rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) SELECT n, jsonb_build_object('r', random()) FROM generate_series({rows} + 1, {rows} + {ROWS}) n"));
            rows += ROWS;
            wait_for("the rows to be published", || bridge.published() == rows);
        }
        rig.catch_up();
        let (seconds, peak, result) = measure_verify(&rig);
        peak_mb = peak;
        assert_eq!(result["counts"]["verified"], rows);
        report.row([format!("{millions}M"), short(seconds), short(peak_mb)]);
        seconds_per_million.push(seconds / millions as f64);
    }
    report.at_most("Peak MB at 10M rows", peak_mb, 256.0);
    report.at_most(
        "Time per row at 10M rows relative to 1M rows",
        seconds_per_million[1] / seconds_per_million[0],
        1.3,
    );
}

/// Measures `outfall verify` and a resync on an ordinary table of 1M rows, and then of 10M.
pub fn verify_table(report: &mut Report) {
    let mut rig = backlog::rig();
    rig.pg.execute("CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint, note text)");
    rig.file.table.clear();
    rig.file.extra_sections = "[[table]]\ntable = 'accounts'".into();
    rig.file.create_topics = true;
    let mut rows = 0;
    report.row(["Rows", "Verify seconds", "Verify peak MB", "Resync seconds", "Resync peak MB"]);
    let [small, large] = [1, 10].map(|millions| {
        let bridge = rig.start();
        let earlier_rows = rows;
        while rows < millions * ROWS {
            rig.pg.execute(&format!("INSERT INTO accounts SELECT n, n % 1000, md5(n::text) FROM generate_series({rows} + 1, {rows} + {ROWS}) n"));
            rows += ROWS;
            wait_for("the rows to be published", || bridge.published() == rows - earlier_rows);
        }
        bridge.terminate();
        let (resync_seconds, resync_mb) = measure_resync(&mut rig);
        // This also proves that the resync has deleted the keys.
        let (seconds, peak_mb, result) = measure_verify(&rig);
        assert_eq!(result["tables"][0]["counts"]["verified"], rows / 10 * 9);
        report.row([format!("{millions}M"), short(seconds), short(peak_mb), short(resync_seconds), short(resync_mb)]);
        (peak_mb, resync_mb)
    });
    report.at_most("Peak memory of verify at 10M rows relative to 1M rows", large.0 / small.0, 1.1);
    report.at_most("Peak memory of a resync at 10M rows relative to 1M rows", large.1 / small.1, 1.1);
}

/// Deletes a tenth of the accounts without publishing that, and lets a new worker repair the topic. Returns the resync's
/// seconds, and the worker's peak memory in MB.
fn measure_resync(rig: &mut Rig) -> (f64, f64) {
    let section = rig.file.extra_sections.clone();
    rig.file.extra_sections += "\noperations = ['insert']";
    rig.pg.execute("DELETE FROM accounts WHERE id % 10 = 0");
    rig.catch_up();
    rig.file.extra_sections = section;
    let bridge = rig.start();
    let began = Instant::now();
    rig.command("resync", &["--table", "accounts", "--no-wait", "--yes"]).succeeds();
    wait_within(RESYNC_TIMEOUT, "the resync", || bridge.log().contains("has deleted"));
    let figures = (began.elapsed().as_secs_f64(), bridge.peak_memory_mb());
    bridge.terminate();
    rig.catch_up();
    figures
}

/// Runs `outfall verify`, which must pass. Returns its seconds, its peak memory in MB, and its report.
fn measure_verify(rig: &Rig) -> (f64, f64, serde_json::Value) {
    let began = Instant::now();
    let mut verify = Bridge::spawn(outfall().args(["verify", &rig.connector_path(), "--json"]));
    let mut peak_mb = 0f64;
    while !verify.has_exited() {
        peak_mb = peak_mb.max(verify.peak_memory_mb());
        std::thread::sleep(Duration::from_millis(20));
    }
    (began.elapsed().as_secs_f64(), peak_mb, verify.finish().succeeds().json())
}
