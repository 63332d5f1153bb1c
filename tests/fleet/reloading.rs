//! Files that change under a running worker.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use crate::rig::*;

const NEW_HEADER: &str = "fixed_headers = { edition = 'new' }\n";

fn running(connector_count: usize) -> Fleet {
    let mut fleet = Fleet::new(connector_count);
    fleet.add_worker();
    fleet.wait_until_settled();
    fleet.start_writing(Duration::from_millis(100));
    fleet
}

fn wait_for_new_header(fleet: &Fleet, index: usize) {
    wait_for("a record from the new file", || {
        fleet
            .rig
            .kafka
            .visible_records(&fleet.name(index))
            .iter()
            .any(|record| record.header("edition").is_some())
    });
}

fn walsender(fleet: &Fleet, index: usize) -> String {
    let slot = format!("outfall_{}", fleet.name(index));
    fleet.rig.pg.text(&format!(
        "SELECT coalesce(active_pid, 0)::text FROM pg_replication_slots WHERE slot_name = '{slot}'"
    ))
}

#[test]
fn only_the_connectors_whose_files_have_changed_start_stop_or_restart() {
    let mut fleet = running(3);
    let untouched = walsender(&fleet, 0);
    // The same text, as another editor saves it.
    std::fs::write(fleet.path(0, 0), format!("\u{feff}{}", fleet.file(0).replace('\n', "\r\n"))).unwrap();
    std::fs::write(fleet.path(0, 1), fleet.file(1) + NEW_HEADER).unwrap();
    std::fs::remove_file(fleet.path(0, 2)).unwrap();
    wait_for_new_header(&fleet, 1);
    wait_for("the removed connector to stop", || walsender(&fleet, 2) == "0");
    assert_eq!(fleet.spread()[0], [fleet.name(0), fleet.name(1)].into());

    std::fs::write(fleet.path(0, 2), fleet.file(2)).unwrap();
    fleet.workers[0].bridge.signal(libc::SIGHUP);
    fleet.assert_exactly_once();
    fleet.workers[0].bridge.signal(libc::SIGHUP);
    fleet.workers[0].bridge.wait_for_log("reloaded the files, with 0 changes");
    assert_eq!(walsender(&fleet, 0), untouched);
}

#[test]
fn a_worker_starts_its_valid_files_beside_an_invalid_one_but_not_two_files_for_one_connector() {
    let mut fleet = Fleet::new(2);
    let folder = new_folder("worker");
    let path = |index| folder.join(format!("{}.toml", fleet.name(index)));
    let (valid, invalid) = (path(0), path(1));
    std::fs::write(&valid, fleet.file(0)).unwrap();
    std::fs::write(&invalid, fleet.file(1) + "paylod = 'x'").unwrap();
    let brokers = ["--brokers", &fleet.rig.file.brokers];
    let run =
        |paths: &[&Path]| Bridge::spawn(fleet.rig.outfall().arg("run").args(paths).args(brokers)).finish();
    let copy = new_folder("copy").join(valid.file_name().unwrap());
    std::fs::copy(&valid, &copy).unwrap();
    run(&[&invalid]).exits(2).says(&["paylod"]);
    run(&[&valid, &folder.join("absent.toml")]).exits(2).says(&["absent.toml"]);
    run(&[&valid, &copy]).exits(2).says(&["both have the `name`"]);

    fleet.start_writing(Duration::from_millis(100));
    fleet.add_worker_in(folder, &[]);
    let worker = &fleet.workers[0];
    wait_for("the valid connector", || fleet.spread()[0] == [fleet.name(0)].into());
    worker.bridge.wait_for_log("a connector does not run");
    assert_eq!(worker.gauge("outfall_file_problems"), Some(1));
    assert_eq!(worker.bridge.get("/health/ready").unwrap().0, 503);
    let status = fleet.rig.run_with_brokers(&["status", worker.folder.to_str().unwrap(), "--listen", "off"]);
    status.exits(2).says(&[&format!("{}: streaming", fleet.name(0)), "paylod"]);

    std::fs::write(&invalid, fleet.file(1)).unwrap();
    fleet.wait_until_settled();
    wait_for("the worker to be ready", || worker.bridge.get("/health/ready").unwrap().0 == 200);
    fleet.assert_exactly_once();
}

#[test]
fn a_worker_is_not_ready_while_one_connector_of_a_file_has_a_misspelled_class() {
    let rig = Rig::new();
    let resource = |name: &str, class: &str| {
        let mut config = rig.debezium_config(serde_json::json!({ "slot.name": name }));
        config.as_object_mut().unwrap().retain(|option, _| !["name", "connector.class"].contains(&&**option));
        let spec = serde_json::json!({ "class": format!("io.debezium.connector.postgresql.{class}"), "config": config });
        format!("kind: KafkaConnector\nmetadata: {{ name: {name} }}\nspec: {spec}\n")
    };
    let resources = [resource(&rig.name, "PostgresConnector"), resource("misspelled", "PostgressConnector")];
    let (worker, _) = rig.start_worker(&[&rig.write_file("both.yaml", resources.join("---\n"))]);
    worker.wait_for_state("streaming");
    worker.wait_for_log("a connector does not run");
    assert_eq!(worker.get("/health/ready").unwrap().0, 503);
}

#[test]
fn an_invalid_file_leaves_the_old_connector_running_and_is_reported_until_it_is_corrected() {
    let mut fleet = running(2);
    let before = [0, 1].map(|index| walsender(&fleet, index));
    let worker = &fleet.workers[0];
    std::fs::write(fleet.path(0, 0), fleet.file(0) + "paylod = 'x'").unwrap();
    // This file sorts first, and wants the name of a running connector.
    let clash = worker.folder.join("a.toml");
    std::fs::write(&clash, format!("name = '{}'\n{}", fleet.name(1), fleet.file(0))).unwrap();
    wait_for("the problems", || worker.gauge("outfall_file_problems") >= Some(2));
    worker.bridge.wait_for_log("paylod");
    assert!(worker.bridge.get("/console/api/overview").unwrap().1.contains("paylod"));
    let good_copy = fleet.rig.write_file(&format!("{}.toml", fleet.name(0)), fleet.file(0));
    let status = fleet.rig.run_with_brokers(&["status", &good_copy, "--listen", &worker.bridge.listen]);
    status.says(&["not in force", "paylod"]);
    assert_eq!([0, 1].map(|index| walsender(&fleet, index)), before);

    std::fs::remove_file(clash).unwrap();
    std::fs::write(fleet.path(0, 0), fleet.file(0) + NEW_HEADER).unwrap();
    wait_for_new_header(&fleet, 0);
    wait_for("the problems to end", || worker.gauge("outfall_file_problems") == Some(0));
    assert_eq!(walsender(&fleet, 1), before[1]);
    fleet.assert_exactly_once();
}

/// Replaces the files of a mounted ConfigMap as the kubelet does.
fn swap_config_map(folder: &Path, version: &str, files: &[(String, String)]) {
    std::fs::create_dir(folder.join(version)).unwrap();
    for (name, text) in files {
        std::fs::write(folder.join(version).join(name), text).unwrap();
    }
    symlink(version, folder.join("..data_tmp")).unwrap();
    std::fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    for (name, _) in files.iter().filter(|(name, _)| !folder.join(name).exists()) {
        symlink(Path::new("..data").join(name), folder.join(name)).unwrap();
    }
}

#[test]
fn a_slip_that_looks_like_a_removal_stops_no_connector() {
    let fleet = running(1);
    let (path, text, worker) = (fleet.path(0, 0), fleet.file(0), &fleet.workers[0]);
    let before = walsender(&fleet, 0);
    std::fs::write(&path, format!("name = 'other'\n{text}")).unwrap();
    worker.bridge.wait_for_log("has given its connector another name");
    std::fs::write(worker.folder.join("renamed.toml"), format!("{text}bad =")).unwrap();
    std::fs::remove_file(&path).unwrap();
    worker.bridge.wait_for_log("may have become the new file");
    assert_eq!((walsender(&fleet, 0), fleet.rig.slot_count()), (before, 1));

    // A Debezium config that is cut short does not look like a config at all.
    std::fs::remove_file(worker.folder.join("renamed.toml")).unwrap();
    let config = serde_json::json!({ "name": fleet.name(1), "config": {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector", "topic.prefix": fleet.name(1),
        "database.hostname": "127.0.0.1", "database.port": fleet.rig.pg.port, "database.user": "postgres",
        "database.dbname": "postgres", "plugin.name": "pgoutput", "table.include.list": "public.outbox_0",
    } }).to_string();
    std::fs::write(worker.folder.join("shop.json"), &config).unwrap();
    worker.bridge.wait_for_log("starting, because its file is new");
    std::fs::write(worker.folder.join("shop.json"), &config[..20]).unwrap();
    worker.bridge.wait_for_log("no longer describes a connector");
}

#[test]
fn a_worker_follows_a_config_map_that_starts_empty() {
    let mut fleet = Fleet::new(1);
    let folder = new_folder("mounted");
    swap_config_map(&folder, "..1", &[]);
    fleet.add_worker_in(folder.clone(), &[]);
    fleet.workers[0].bridge.wait_for_log("listening");
    fleet.start_writing(Duration::from_millis(100));
    let name = fleet.name(0) + ".toml";
    swap_config_map(&folder, "..2", &[(name.clone(), fleet.file(0))]);
    fleet.wait_until_settled();
    swap_config_map(&folder, "..3", &[(name, fleet.file(0) + NEW_HEADER)]);
    wait_for_new_header(&fleet, 0);
    fleet.assert_exactly_once();
}
