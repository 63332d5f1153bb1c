//! One Postgres server. `OUTFALL_PG` picks its major version.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;

use postgres::{Client, NoTls, SimpleQueryMessage};

use super::Certificate;
use super::machine::{command, free_port, new_folder, run, servers, signal, wait_for, write_private};

/// The ends of the supported range. `scripts/servers install` fetches both.
pub const OLDEST_POSTGRES: &str = "14";
pub const NEWEST_POSTGRES: &str = "18";

/// Tests kill processes and not the machine, so nothing is lost without fsync.
const FAST_SETTINGS: [&str; 2] = ["fsync = off", "shared_buffers = 32MB"];

static BIN: LazyLock<String> = LazyLock::new(|| run(servers().arg("pg-bin")));
static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = new_folder("template");
    run(servers().arg("pg-init").arg(&folder));
    folder
});

pub struct Postgres {
    pub folder: PathBuf,
    pub port: u16,
    pub database: String,
    /// The folder of its programs.
    pub bin: String,
    process: Option<Child>,
}

impl Postgres {
    pub fn new(settings: &[&str]) -> Postgres {
        let mut pg = Postgres::copy_of(&TEMPLATE);
        pg.configure(&[&FAST_SETTINGS, settings].concat());
        pg.start();
        pg
    }

    /// A running server of this version, regardless of `OUTFALL_PG`.
    pub fn of_version(version: &str) -> Postgres {
        let mut pg = Postgres::other_cluster(Some(run(servers().args(["pg-bin", version]))));
        pg.configure(&FAST_SETTINGS);
        pg.start();
        pg
    }

    /// An empty cluster with another system identifier, not yet started.
    pub fn other_cluster(bin: Option<String>) -> Postgres {
        let (folder, bin) = (new_folder("pg"), bin.unwrap_or_else(|| BIN.clone()));
        run(servers().env("OUTFALL_PG_BIN", &bin).arg("pg-init").arg(&folder));
        Postgres { folder, port: free_port(), database: "postgres".into(), bin, process: None }
    }

    fn copy_of(source: &Path) -> Postgres {
        let folder = new_folder("pg").join("data");
        run(command("cp").arg("-a").arg(source).arg(&folder));
        Postgres { folder, port: free_port(), database: "postgres".into(), bin: BIN.clone(), process: None }
    }

    /// A copy of the disk, slots and all, not yet started. The server is stopped for it.
    pub fn disk_copy(&mut self) -> Postgres {
        self.stop();
        let mut copy = Postgres::copy_of(&self.folder);
        copy.bin = self.bin.clone();
        self.start();
        copy
    }

    /// A streaming standby that has the slots as they are now, as Patroni would copy them.
    pub fn standby_with_slots(&mut self) -> Postgres {
        let mut standby = self.disk_copy();
        standby.follow(self, &[]);
        standby
    }

    /// A streaming standby from a base backup, which has no slots.
    pub fn standby(&self, settings: &[&str]) -> Postgres {
        let mut standby = Postgres::copy_of(&TEMPLATE);
        standby.bin = self.bin.clone();
        standby
            .folder
            .read_dir()
            .unwrap()
            .for_each(|entry| drop(run(command("rm").arg("-r").arg(entry.unwrap().path()))));
        run(self
            .tool("pg_basebackup")
            .args(["-d", &self.url(), "--checkpoint=fast", "--no-sync", "-D"])
            .arg(&standby.folder));
        standby.follow(self, settings);
        standby
    }

    fn follow(&mut self, primary: &Postgres, settings: &[&str]) {
        std::fs::write(self.folder.join("standby.signal"), "").unwrap();
        let source = format!(
            "primary_conninfo = 'host=127.0.0.1 port={} user=postgres dbname=postgres'",
            primary.port
        );
        self.configure(&[&[&*source, "hot_standby_feedback = on"], settings].concat());
        self.start();
    }

    pub fn wait_for_replay_of(&self, primary: &Postgres) {
        let lsn = primary.text("SELECT pg_current_wal_flush_lsn()");
        wait_for("the standby to catch up", || {
            self.text(&format!("SELECT pg_last_wal_replay_lsn() >= '{lsn}'")) == "t"
        });
    }

    pub fn promote(&self) {
        assert_eq!(self.text("SELECT pg_promote(true, 300)"), "t");
    }

    pub fn configure(&self, settings: &[&str]) {
        let mut file =
            std::fs::OpenOptions::new().append(true).open(self.folder.join("postgresql.conf")).unwrap();
        writeln!(file, "{}", settings.join("\n")).unwrap();
    }

    /// Restarts with this certificate, or without TLS, and with this rule for all but the role `postgres`.
    /// `rule` is a line of `pg_hba.conf` without its database, user and address.
    pub fn secure(&mut self, certificate: Option<&Certificate>, rule: &str) {
        let (kind, method) = rule.split_once(' ').unwrap();
        let rules = format!("host all postgres 127.0.0.1/32 trust\n{kind} all all 127.0.0.1/32 {method}\n");
        self.stop();
        self.write("pg_hba.conf", rules);
        self.configure(&[if certificate.is_some() { "ssl = on" } else { "ssl = off" }]);
        if let Some(certificate) = certificate {
            self.write("server.crt", &certificate.pem);
            self.write("server.key", certificate.key_pem(None));
        }
        self.start();
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        write_private(&self.folder.join(name), content.as_ref());
    }

    /// One of Postgres's programs, run as the owner of its files.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = servers();
        command.env("OUTFALL_PG_BIN", &self.bin).args(["pg", program]);
        command
    }

    pub fn start(&mut self) {
        let log = std::fs::OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.folder.with_extension("log"))
            .unwrap();
        let mut server = self.tool("postgres");
        server
            .arg("-D")
            .arg(&self.folder)
            .args(["-p", &self.port.to_string()])
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        self.process = Some(server.spawn().unwrap());
        wait_for("Postgres to start", || {
            assert!(!self.has_exited(), "Postgres did not start: {}", self.log());
            self.try_client().is_ok()
        });
    }

    /// A fast shutdown, which waits for walsenders.
    pub fn stop(&mut self) {
        self.shut_down(libc::SIGINT);
    }

    /// An immediate shutdown: no checkpoint, and recovery at the next start.
    pub fn crash(&mut self) {
        self.shut_down(libc::SIGQUIT);
    }

    pub fn shut_down(&mut self, how: i32) {
        if let Some(process) = &self.process {
            signal(process.id(), how);
            wait_for("Postgres to shut down", || self.has_exited());
            self.process = None;
        }
    }

    fn has_exited(&mut self) -> bool {
        self.process.as_mut().is_none_or(|process| process.try_wait().unwrap().is_some())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.with_extension("log")).unwrap_or_default())
            .into_owned()
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{}", self.port, self.database)
    }

    fn try_client(&self) -> Result<Client, postgres::Error> {
        Client::connect(&self.url(), NoTls)
    }

    pub fn client(&self) -> Client {
        self.try_client().unwrap()
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.client().batch_execute(sql).unwrap();
    }

    /// The first column of each row, with NULL as the empty text.
    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        let first = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
            _ => None,
        };
        self.client().simple_query(sql).unwrap().into_iter().filter_map(first).collect()
    }

    #[track_caller]
    pub fn text(&self, sql: &str) -> String {
        self.column(sql).pop().expect(sql)
    }

    #[track_caller]
    pub fn number(&self, sql: &str) -> i64 {
        self.text(sql).parse().unwrap()
    }

    pub fn major_version(&self) -> i64 {
        self.number("SHOW server_version_num") / 10_000
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().map(|line| line.chars().take(300).collect::<String>()).collect();
            eprintln!(
                "--- the end of Postgres's log\n{}",
                lines[lines.len().saturating_sub(12)..].join("\n")
            );
        }
        if let Some(mut process) = self.process.take() {
            signal(process.id(), libc::SIGQUIT);
            let _ = process.wait();
        }
        let _ = std::fs::remove_dir_all(&self.folder);
    }
}
