//! Memory and CPU where nothing is compared: at rest, under back-pressure, and in `verify`.

use std::time::{Duration, Instant};

use crate::backlog::{self, Backlog, USUAL};
use crate::meter::Meter;
use crate::report::{Report, short};
use crate::rig::*;

const ROWS: u64 = USUAL.rows;
const CONNECTORS: usize = 50;
const REST: Duration = Duration::from_secs(60);

/// Each connector has a database of its own and has published. One more database is written to all
/// along, so the slots have WAL to move past, as on any server that is in use.
pub fn idle(report: &mut Report) {
    let mut rig = backlog::rig();
    let (stem, server) = (rig.name.clone(), rig.pg.url());
    rig.pg.execute("CREATE DATABASE pattern TEMPLATE postgres");
    let mut clients = Vec::new();
    for number in 0..CONNECTORS {
        rig.name = format!("{stem}_{number}");
        rig.pg.execute(&format!("CREATE DATABASE {} TEMPLATE pattern", rig.name));
        rig.file.url = format!("{}/{}", server.rsplit_once('/').unwrap().0, rig.name);
        clients.push(postgres::Client::connect(&rig.file.url, postgres::NoTls).unwrap());
        rig.path();
    }
    let listen = format!("127.0.0.1:{}", free_port());
    let mut bridge = Bridge::spawn(outfall().args(["run", "--listen", &listen]).arg(&rig.folder));
    bridge.listen = listen;
    let all_have = |words: &str| {
        bridge.get("/status").is_some_and(|(_, status)| status.matches(words).count() == CONNECTORS)
    };
    wait_for("every connector to stream", || all_have("\"streaming\""));
    clients.into_iter().for_each(|mut client| client.batch_execute(&USUAL.insert()).unwrap());
    wait_for("every connector to publish", || all_have("\"events_published\":100,"));
    report.row(["The server", "Peak MB", "% of a core"]);
    for (name, is_written) in [("is quiet", false), ("has another database that commits once a second", true)]
    {
        std::thread::sleep(Duration::from_secs(15));
        let (meter, mut client) = (Meter::start_on(bridge.pid()), rig.pg.client());
        for _ in 0..REST.as_secs() {
            std::thread::sleep(Duration::from_secs(1));
            if is_written {
                client.batch_execute(&USUAL.insert()).unwrap();
            }
        }
        let reading = meter.read(bridge.pid());
        let share = 100.0 * reading.cpu_seconds / reading.seconds;
        report.row([name, &short(reading.memory_mb), &short(share)]);
        report.at_most(&format!("MB where the server {name}"), reading.memory_mb, 250.0);
        report.at_most("% of a core there", share, 2.0);
    }
    bridge.terminate().succeeds().never_says("retrying");
}

/// One transaction, with the brokers cut off for a while in its middle, so that every buffer fills.
pub fn outage(report: &mut Report) {
    let mut rig = backlog::rig();
    let proxy = rig.proxy_kafka();
    let bridge = rig.start();
    report.at_most("Peak MB of one idle connector", bridge.peak_memory_mb(), 64.0);
    Backlog { rows_per_transaction: ROWS, ..USUAL }.write(&rig.pg);
    wait_for("the first part", || bridge.published() > 0);
    proxy.set(Weather::BlackHole);
    std::thread::sleep(Duration::from_secs(5));
    proxy.set(Weather::Clear);
    wait_for("the rest", || bridge.published() == ROWS);
    report.at_most("Peak MB for one transaction of 1M rows", bridge.peak_memory_mb(), 64.0);
    backlog::assert_complete(&rig);
}

/// `verify` on 1M rows, and then on 10M.
pub fn verify(report: &mut Report) {
    let (rig, mut rows, mut rates, mut peak_mb) = (backlog::rig(), 0, Vec::new(), 0f64);
    let bridge = rig.start();
    report.row(["Rows", "Seconds", "Peak MB"]);
    for millions in [1, 10] {
        while rows < millions * ROWS {
            rig.pg.execute(&format!("INSERT INTO outbox (aggregateid, payload) SELECT n, jsonb_build_object('r', random()) FROM generate_series({rows} + 1, {rows} + {ROWS}) n"));
            rows += ROWS;
            wait_for("the rows to be published", || bridge.published() == rows);
        }
        rig.catch_up();
        let (began, mut verify) =
            (Instant::now(), Bridge::spawn(outfall().args(["verify", &rig.path(), "--json"])));
        peak_mb = 0.0;
        while !verify.has_exited() {
            peak_mb = peak_mb.max(verify.peak_memory_mb());
            std::thread::sleep(Duration::from_millis(20));
        }
        let time = began.elapsed().as_secs_f64();
        assert_eq!(verify.finish().succeeds().json()["counts"]["verified"], rows);
        report.row([format!("{millions}M"), short(time), short(peak_mb)]);
        rates.push(time / millions as f64);
    }
    report.at_most("Peak MB at 10M rows", peak_mb, 256.0);
    report.at_most("Time for each row, over that at 1M", rates[1] / rates[0], 1.3);
}
