//! What a user installs: the binaries, the kits' packages, the man pages and the shell completions.

use crate::rig::*;

#[test]
fn the_man_pages_and_the_completions_know_the_commands() {
    let folder = new_folder("man").join("man1");
    Bridge::spawn(outfall().arg("man").arg(&folder)).finish().succeeds();
    let page = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
    assert!(page("outfall.1").contains("Exit status"));
    assert!(page("outfall-dead-letters-retry.1").contains(r"\-\-payload"));

    // The target is a file, not a folder.
    Bridge::spawn(outfall().arg("man").arg(folder.join("outfall.1")))
        .finish()
        .exits(2)
        .says(&["could not write to"]);

    let script = Bridge::spawn(outfall().args(["completions", "bash"])).finish().succeeds().stdout;
    std::fs::write(folder.join("script"), script).unwrap();
    let complete = r#". ./script; COMP_WORDS=(outfall dead-letters retry --pay) COMP_CWORD=3; _outfall outfall --pay retry; echo "${COMPREPLY[@]}""#;
    assert_eq!(run(command("bash").args(["-c", complete]).current_dir(folder)), "--payload");
}

#[test]
#[ignore = "scripts/package --try runs it"]
fn each_binary_publishes_and_each_kits_package_runs_its_example() {
    let folder = std::env::var("RIG_INSTALLED").unwrap();
    let rig = Rig::new();
    let start = |program: &str, arguments: &[&str]| {
        Bridge::spawn(command(program).args(arguments).current_dir(&folder))
    };
    let url = rig.pg.url();
    let brokers = rig.kafka.brokers();
    let topic = "outbox.event.installed";
    rig.kafka.create_topic(topic, 1, &[]);
    rig.kafka.create_topic("balances.dead-letters", 1, &[]);

    // The binary was installed in three ways. Each copy publishes one payment of 100 cents.
    for (earlier_events, source) in ["archive", "crate", "git"].into_iter().enumerate() {
        let outfall = |arguments: &[&str]| {
            start(&format!("{folder}/{source}/bin/outfall"), arguments).finish().succeeds().stdout
        };
        rig.pg.execute(&outfall(&["sql"]));
        let init = ["init", &url, "--brokers", &brokers, "--table", "outfall.outbox"];
        let file = rig.write_file("shop.toml", outfall(&init));
        let run = ["run", &file, "--until-caught-up", "--listen", "off"];
        outfall(&run);
        rig.pg.execute(r#"SELECT outfall.emit('installed', 'ann', 'Paid', '{"cents": 100}')"#);
        outfall(&run);
        assert_eq!(rig.kafka.records(topic).len(), earlier_events + 1, "{source}");
    }

    // Each example has its own consumer group, and adds all three payments to the same balance.
    rig.pg.execute("CREATE TABLE balances (account text PRIMARY KEY, cents bigint)");
    let _python =
        start(&format!("{folder}/python/bin/python"), &["balances.py", &brokers, "wheel", topic, &url]);
    wait_for("the wheel's example", || rig.pg.column("SELECT cents FROM balances") == ["300"]);
    let jdbc = format!("jdbc:postgresql://127.0.0.1:{}/postgres?user=postgres", rig.pg.port);
    let _java = start("java", &["-cp", "lib/*", "Balances.java", &brokers, "jar", topic, &jdbc]);
    wait_for("the jar's example", || rig.pg.column("SELECT cents FROM balances") == ["600"]);
    let _go = start(&format!("{folder}/balances-go"), &[&brokers, "go", topic, &url]);
    wait_for("the Go module's example", || rig.pg.column("SELECT cents FROM balances") == ["900"]);
    let _node = start("node", &["typescript/balances.js", &brokers, "npm", topic, &url]);
    wait_for("the npm package's example", || rig.pg.column("SELECT cents FROM balances") == ["1200"]);
}
