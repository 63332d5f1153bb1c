//! Which worker runs which connector, and what each worker says of the others.

use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::rig::*;

const PAUSE: Duration = Duration::from_millis(200);

fn settled(connector_count: usize, worker_count: usize) -> Fleet {
    let mut fleet = Fleet::new(connector_count);
    for _ in 0..worker_count {
        fleet.add_worker();
    }
    fleet.wait_until_settled();
    fleet
}

fn reports(worker: &FleetWorker) -> Vec<Value> {
    serde_json::from_str(&worker.bridge.get("/status").unwrap().1).unwrap()
}

#[test]
fn a_new_worker_takes_only_its_share_and_each_connector_keeps_one_standby() {
    let mut fleet = settled(12, 3);
    fleet.start_writing(PAUSE);
    let before = fleet.spread();
    fleet.add_worker();
    fleet.wait_until_settled();
    let after = fleet.spread();
    assert!(before.iter().zip(&after).all(|(before, after)| after.is_subset(before)), "{before:?} {after:?}");
    for worker in &fleet.workers {
        let log = worker.bridge.log();
        assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
    }

    fleet.workers.remove(0).bridge.terminate().succeeds();
    fleet.wait_until_settled();
    drop(fleet.workers.remove(0));
    fleet.wait_until_settled();
    fleet.assert_exactly_once();
}

#[test]
fn a_standby_takes_over_from_a_killed_worker_while_the_group_cannot_rebalance() {
    let mut fleet = Fleet::new(3);
    let proxy = fleet.rig.proxy_kafka();
    for _ in 0..3 {
        fleet.add_worker();
    }
    fleet.wait_until_settled();
    fleet.start_writing(PAUSE);
    proxy.cut_off_group_coordinator();
    drop(fleet.workers.remove(0));
    // By now every worker would try every connector, if the first takeover had waited for that.
    wait_for("the takeover", || fleet.spread().iter().flatten().count() == 3);
    assert!(fleet.workers.iter().all(|worker| !worker.bridge.log().contains("group does not answer")));
    fleet.assert_exactly_once();
}

#[test]
fn workers_survive_an_outage_that_outlasts_a_request_to_the_coordinator() {
    let mut fleet = Fleet::new(2);
    let proxy = fleet.rig.proxy_kafka();
    fleet.add_worker();
    fleet.add_worker();
    fleet.wait_until_settled();
    fleet.start_writing(PAUSE);
    proxy.set(NetworkCondition::Refuse);
    proxy.reset();
    // This is the duration of the outage.
    std::thread::sleep(Duration::from_secs(13));
    proxy.set(NetworkCondition::Normal);
    fleet.assert_exactly_once();
    fleet.wait_until_settled();
    assert!(fleet.workers.iter_mut().all(|worker| !worker.bridge.has_exited()));
}

#[test]
fn a_publication_that_is_made_in_advance_does_not_look_like_a_renamed_neighbour() {
    let mut fleet = Fleet::new(2);
    fleet.rig.pg.execute(&format!("CREATE PUBLICATION outfall_{} FOR TABLE outbox_1", fleet.name(1)));
    for index in 0..2 {
        let path = fleet.rig.write_file(&format!("{}.toml", fleet.name(index)), fleet.file(index));
        fleet.rig.run_with_brokers(&["run", &path, "--until-caught-up", "--listen", "off"]).succeeds();
    }
    fleet.add_worker();
    fleet.wait_until_settled();
}

#[test]
fn every_worker_reports_each_connectors_real_state_and_its_worker() {
    let mut fleet = settled(3, 3);
    // This worker has no file at all.
    fleet.add_worker_in(new_folder("empty"), &[]);
    let spread = fleet.spread();
    let name = fleet.name(0);
    let holder = &fleet.workers[spread.iter().position(|names| names.contains(&name)).unwrap()].bridge.listen;
    for worker in &fleet.workers {
        wait_for("the holder's report", || {
            let status = worker.api().status(&name);
            status["tasks"][0]["state"] == "RUNNING" && status["tasks"][0]["worker_id"] == **holder
        });
        wait_for("all reports", || {
            reports(worker).iter().filter(|it| it["state"] == "streaming").count() == 3
        });
    }

    fleet.workers[3].api().apply_action(&name, "pause");
    for worker in &fleet.workers {
        worker.api().wait_for_state(&name, "PAUSED");
    }
    fleet.rig.pg.execute("ALTER TABLE outbox_0 RENAME payload TO other");
    fleet.workers[3].api().apply_action(&name, "resume");
    for worker in &fleet.workers {
        wait_for("the fault", || {
            worker.api().status(&name)["tasks"][0]["trace"].to_string().contains("payload")
        });
    }
}

#[test]
fn a_worker_with_an_older_file_or_without_one_is_not_left_holding_a_connector() {
    let mut fleet = settled(4, 2);
    fleet.start_writing(PAUSE);
    let hour = Duration::from_secs(3600);
    let write = |path, text: String, age: Duration| {
        std::fs::write(&path, text).unwrap();
        std::fs::File::options()
            .write(true)
            .open(path)
            .unwrap()
            .set_modified(SystemTime::now() - age)
            .unwrap();
    };
    for index in 0..3 {
        write(fleet.path(0, index), fleet.file(index), 2 * hour);
        write(fleet.path(1, index), fleet.file(index) + "fixed_headers = { edition = 'new' }", hour);
    }
    std::fs::remove_file(fleet.path(0, 3)).unwrap();
    wait_for("the newer files to run", || fleet.spread()[1].len() == 4);

    // The older files are better than none.
    drop(fleet.workers.remove(1));
    fleet.stop_writing();
    for index in 0..3 {
        fleet.wait_for_rows(index);
    }
}

#[test]
fn an_owner_that_cannot_run_a_connector_leaves_it_to_the_others() {
    let mut fleet = Fleet::new(3);
    fleet.rig.pg.execute("CREATE ROLE locked");
    // All have the same files, and only the last worker's variable names a role that can log in.
    for user in ["locked", "locked", "postgres"] {
        let folder = new_folder("worker");
        for index in 0..3 {
            let text = fleet.file(index).replace("postgres@", "${env:DB_USER}@");
            std::fs::write(folder.join(fleet.name(index) + ".toml"), text).unwrap();
        }
        fleet.rig.variables = vec![("DB_USER", user.into())];
        fleet.add_worker_in(folder, &[]);
    }
    fleet.start_writing(PAUSE);
    wait_for("the fleet to form", || {
        fleet.workers.iter().all(|it| it.gauge("outfall_fleet_workers") == Some(3))
    });
    wait_for("the real states", || reports(&fleet.workers[0]).iter().all(|it| it["state"] == "streaming"));
    fleet.assert_exactly_once();
    assert!(!fleet.workers[2].bridge.log().contains("handing over"));
}

#[test]
fn workers_contend_without_the_right_to_the_group_and_spread_with_the_rights_that_policy_prints() {
    let secure = SecureKafka::shared();
    let mut rig = secure.rig();
    rig.variables.clear();
    let logins = rig.write_file("logins.toml", &rig.file.kafka);
    let mut fleet = Fleet::on(rig, 2);
    let folder = new_folder("worker");
    let grant = |fleet: &mut Fleet, flags: &[&str]| {
        for index in 0..2 {
            std::fs::write(folder.join(fleet.name(index) + ".toml"), fleet.file(index)).unwrap();
            let (name, topic) = (fleet.name(index), format!("topic = '{}'", fleet.name(index)));
            let own_name = std::mem::replace(&mut fleet.rig.name, name);
            fleet.rig.file.outbox = topic;
            secure.apply_policy(&fleet.rig, flags);
            fleet.rig.name = own_name;
        }
    };
    let start = |fleet: &mut Fleet| {
        fleet.workers.clear();
        for _ in 0..2 {
            fleet.add_worker_in(folder.clone(), &["--logins", &logins]);
        }
    };
    grant(&mut fleet, &[]);
    start(&mut fleet);
    fleet.start_writing(PAUSE);
    fleet.workers[0].bridge.wait_for_log("connectors are not spread");
    wait_for("both connectors", || fleet.spread().iter().flatten().count() == 2);
    assert_eq!(fleet.workers[0].gauge("outfall_fleet_workers"), Some(1));

    let (brokers, topic) = (fleet.rig.file.brokers.clone(), fleet.shared_topic());
    fleet.rig.variables.push(("OUTFALL_CONNECTORS_TOPIC", topic));
    grant(&mut fleet, &["--brokers", &brokers]);
    start(&mut fleet);
    fleet.wait_until_settled();
    fleet.assert_exactly_once();
}
