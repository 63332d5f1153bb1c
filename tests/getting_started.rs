//! Follows `docs/getting-started.md` as a reader would, and compares the event with what the page and the README show.

use std::path::Path;

use crate::rig::*;

const PAGE: &str = include_str!("../docs/getting-started.md");
const README: &str = include_str!("../README.md");

/// The contents of each code block in this language.
fn code_blocks<'a>(markdown: &'a str, language: &str) -> Vec<&'a str> {
    let blocks = markdown.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Replaces the parts of `outfall tail`'s output that differ from run to run: times, the id and the position.
fn without_varying_values(output: &str) -> String {
    let varying =
        r"\d{4}-\d\d-\d\dT\S+|(?<=  id: )[-0-9a-f]{36}|(?<=commit-time: )\d{13}|(?<=position: )[-0-9A-F]{55}";
    fancy_regex::Regex::new(varying).unwrap().replace_all(output, "...").into_owned()
}

/// A reader's shell, with the `outfall` under test on its PATH.
struct Shell {
    folder: std::path::PathBuf,
    variables: Vec<(&'static str, String)>,
    path: String,
    listen: String,
}

impl Shell {
    fn start(&self, script: &str) -> Bridge {
        let mut bash = command("bash");
        bash.env_clear().envs(self.variables.iter().cloned()).env("PATH", &self.path);
        bash.env("OUTFALL_LISTEN", &self.listen).env("AWS_EC2_METADATA_DISABLED", "true");
        // With `exec`, stopping the shell stops the block's last command.
        let (first_commands, last_command) = script.trim_end().rsplit_once('\n').unwrap_or(("", script));
        let exec = if last_command.starts_with("outfall ") { "exec " } else { "" };
        bash.args(["-e", "-o", "pipefail", "-c", &format!("{first_commands}\n{exec}{last_command}")]);
        let mut process = Bridge::spawn(bash.current_dir(&self.folder));
        process.listen = self.listen.clone();
        process
    }

    #[track_caller]
    fn run(&self, script: &str) {
        self.start(script).finish().succeeds().never_says("ERROR").never_says("WARNING");
    }
}

#[test]
fn the_pages_commands_publish_the_event_that_it_shows() {
    let steps =
        Vec::from_iter(PAGE.split("\n## ").filter(|section| section.starts_with(char::is_numeric))).concat();
    let [set_variables, prepare_postgres, create_outbox, run_connector, write_event] =
        code_blocks(&steps, "sh")[..]
    else {
        panic!("the page must have five steps, with one block of commands each");
    };

    // The page's prerequisites. Its topics have fixed names, so the test needs a broker of its own.
    let kafka = Kafka::cluster(1);
    let mut pg = Postgres::new(&["wal_level = replica"]);
    pg.execute(&format!("CREATE ROLE owner LOGIN PASSWORD '{SECRET_MARKER}'"));
    pg.execute("CREATE DATABASE shop OWNER owner");
    pg.restart_with_authentication(None, "host scram-sha-256");

    let host = format!("127.0.0.1:{}", pg.port);
    let variables = vec![
        ("DB_HOST", host.clone()),
        ("DB_PASSWORD", format!("{SECRET_MARKER} it's/@$")),
        ("SUPERUSER_URL", format!("postgres://postgres@{host}/shop")),
        ("ADMIN_URL", format!("postgres://owner:{SECRET_MARKER}@{host}/shop")),
        ("KAFKA_BROKERS", kafka.brokers()),
    ];
    let printed_names =
        set_variables.lines().map(|line| line.strip_prefix("export ").unwrap().split('=').next().unwrap());
    assert_eq!(Vec::from_iter(printed_names), Vec::from_iter(variables.iter().map(|(name, _)| *name)));
    let binary_folder = Path::new(outfall().get_program()).parent().unwrap().display().to_string();
    let mut shell = Shell {
        folder: new_folder("reader"),
        variables,
        path: format!("{binary_folder}:{}:{}", pg.bin, std::env::var("PATH").unwrap()),
        listen: format!("127.0.0.1:{}", free_port()),
    };

    shell.run(prepare_postgres);
    pg.stop();
    pg.start();
    // The page says that no later step needs a superuser.
    shell.variables.retain(|(name, _)| *name != "SUPERUSER_URL");
    shell.run(create_outbox);
    let mut worker = shell.start(run_connector);
    wait_for("the connector to stream", || {
        assert!(!worker.has_exited(), "{}", worker.stdout());
        worker.is_in_state("streaming")
    });

    let shown = code_blocks(&steps, "text").concat();
    let mut tail = shell.start(write_event);
    let record = |output: String| output.find("outbox.event.").map(|start| output[start..].to_owned());
    wait_for("the event to be printed", || {
        assert!(!tail.has_exited());
        record(tail.stdout()).is_some_and(|record| record.ends_with("}\n"))
    });
    let printed = record(tail.stdout()).unwrap();
    assert_eq!(without_varying_values(&printed), without_varying_values(&shown), "{printed}");
    assert_eq!(kafka.records("outbox.event.account").len(), 1);
    worker.terminate().succeeds().never_says("ERROR");

    assert!(write_event.contains(code_blocks(README, "sql")[0]));
    assert_eq!(code_blocks(README, "text")[0], shown);
}
