//! Starts, stops, copies and queries Postgres servers. `OUTFALL_PG` selects the default major version.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;

use postgres::{Client, NoTls, SimpleQueryMessage};

use super::Certificate;
use super::machine::{command, free_port, new_folder, run, servers, signal, wait_for, write_private};

/// The oldest and newest supported versions. `scripts/servers install` fetches both.
pub const OLDEST_POSTGRES: &str = "14";
pub const NEWEST_POSTGRES: &str = "18";

/// Turning fsync off loses nothing here, because tests kill processes and not the machine.
const FAST_SETTINGS: [&str; 2] = ["fsync = off", "shared_buffers = 32MB"];

/// The folder that holds the programs of the default version.
static BIN: LazyLock<String> = LazyLock::new(|| run(servers().arg("pg-bin")));
/// An empty data directory. Copying it is faster than running `initdb` for each test.
static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = new_folder("template");
    run(servers().arg("pg-init").arg(&folder));
    folder
});

/// One Postgres server. Dropping it stops the server and deletes its data.
pub struct Postgres {
    /// The data directory.
    pub folder: PathBuf,
    /// The IP address at which clients reach the server.
    pub address: String,
    pub port: u16,
    /// A program and its arguments through which the server is started, such as `nsenter`. This is usually empty.
    pub launcher: Vec<String>,
    /// The database that [`Postgres::url`] and the query methods use.
    pub database: String,
    /// The folder that holds this version's programs.
    pub bin: String,
    /// `None` while the server is stopped.
    process: Option<Child>,
}

impl Postgres {
    /// Starts a server with these extra lines in `postgresql.conf`.
    pub fn new(settings: &[&str]) -> Postgres {
        let mut pg = Postgres::copy_of(&TEMPLATE);
        pg.configure(&[&FAST_SETTINGS, settings].concat());
        pg.start();
        pg
    }

    /// Starts a server of this version, regardless of `OUTFALL_PG`.
    pub fn of_version(version: &str) -> Postgres {
        let mut pg = Postgres::other_cluster(Some(run(servers().args(["pg-bin", version]))));
        pg.configure(&FAST_SETTINGS);
        pg.start();
        pg
    }

    /// Creates an empty cluster with a new system identifier, and does not start it. `bin` selects the programs of
    /// another version.
    pub fn other_cluster(bin: Option<String>) -> Postgres {
        let folder = new_folder("pg");
        let bin = bin.unwrap_or_else(|| BIN.clone());
        run(servers().env("OUTFALL_PG_BIN", &bin).arg("pg-init").arg(&folder));
        Postgres::stopped(folder, bin)
    }

    fn copy_of(source: &Path) -> Postgres {
        let folder = new_folder("pg").join("data");
        run(command("cp").arg("-a").arg(source).arg(&folder));
        Postgres::stopped(folder, BIN.clone())
    }

    fn stopped(folder: PathBuf, bin: String) -> Postgres {
        Postgres {
            folder,
            address: "127.0.0.1".into(),
            port: free_port(),
            launcher: Vec::new(),
            database: "postgres".into(),
            bin,
            process: None,
        }
    }

    /// Copies the data directory, including the slots, as a disk snapshot would. This server is stopped during the
    /// copy and then restarted. The copy is not started.
    pub fn disk_copy(&mut self) -> Postgres {
        self.stop();
        let mut copy = Postgres::copy_of(&self.folder);
        copy.bin = self.bin.clone();
        self.start();
        copy
    }

    /// Starts a streaming replica that has a copy of the current slots, as it would under Patroni. This restarts
    /// the primary.
    pub fn start_replica_with_slots(&mut self) -> Postgres {
        let mut replica = self.disk_copy();
        replica.follow(self, &[]);
        replica
    }

    /// Starts a streaming replica from a base backup, which includes no slots.
    pub fn start_replica(&self, settings: &[&str]) -> Postgres {
        let mut replica = Postgres::copy_of(&TEMPLATE);
        replica.bin = self.bin.clone();
        // `pg_basebackup` needs an empty folder. Emptying a copy of the template keeps the right owner and mode.
        for entry in replica.folder.read_dir().unwrap() {
            run(command("rm").arg("-r").arg(entry.unwrap().path()));
        }
        run(self
            .tool("pg_basebackup")
            .args(["-d", &self.url(), "--checkpoint=fast", "--no-sync", "-D"])
            .arg(&replica.folder));
        replica.follow(self, settings);
        replica
    }

    /// Starts this server as a replica of `primary`.
    fn follow(&mut self, primary: &Postgres, settings: &[&str]) {
        std::fs::write(self.folder.join("standby.signal"), "").unwrap();
        let conninfo = format!(
            "primary_conninfo = 'host=127.0.0.1 port={} user=postgres dbname=postgres'",
            primary.port
        );
        self.configure(&[&[&*conninfo, "hot_standby_feedback = on"], settings].concat());
        self.start();
    }

    /// Waits until this replica has replayed all the WAL that `primary` has flushed so far.
    pub fn wait_for_replay_of(&self, primary: &Postgres) {
        let lsn = primary.text("SELECT pg_current_wal_flush_lsn()");
        wait_for("the replica to catch up", || {
            self.text(&format!("SELECT pg_last_wal_replay_lsn() >= '{lsn}'")) == "t"
        });
    }

    pub fn promote(&self) {
        assert_eq!(self.text("SELECT pg_promote(true, 300)"), "t");
    }

    /// Appends lines to `postgresql.conf`. They take effect at the next start or reload.
    pub fn configure(&self, settings: &[&str]) {
        let mut file =
            std::fs::OpenOptions::new().append(true).open(self.folder.join("postgresql.conf")).unwrap();
        writeln!(file, "{}", settings.join("\n")).unwrap();
    }

    /// Restarts the server with TLS if there is a `certificate`, and without TLS otherwise.
    ///
    /// `rule` is a connection type and a method for `pg_hba.conf`, such as `hostssl scram-sha-256`. It applies to
    /// every role except `postgres`, which stays trusted.
    pub fn restart_with_authentication(&mut self, certificate: Option<&Certificate>, rule: &str) {
        let (connection_type, method) = rule.split_once(' ').unwrap();
        let rules = format!(
            "host all postgres 127.0.0.1/32 trust\n{connection_type} all all 127.0.0.1/32 {method}\n"
        );
        self.stop();
        self.write("pg_hba.conf", rules);
        self.configure(&[if certificate.is_some() { "ssl = on" } else { "ssl = off" }]);
        if let Some(certificate) = certificate {
            self.write("server.crt", &certificate.pem);
            self.write("server.key", certificate.key_pem(None));
        }
        self.start();
    }

    /// Writes a file with mode 0600 into the data directory.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        write_private(&self.folder.join(name), content.as_ref());
    }

    /// A command that runs one of Postgres's programs as the owner of the data directory.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = command("env");
        command.args(&self.launcher).arg(servers().get_program()).args(["pg", program]);
        command.env("OUTFALL_PG_BIN", &self.bin);
        command
    }

    /// Compiles a locale such as `ja_JP` in UTF-8, for this server alone, and restarts the server.
    pub fn install_locale(&mut self, name: &str) {
        let folder = self.folder.join("locales");
        std::fs::create_dir_all(&folder).unwrap();
        run(std::process::Command::new("localedef")
            .args(["-f", "UTF-8", "-i", name])
            .arg(folder.join(format!("{name}.UTF-8"))));
        self.stop();
        self.start();
    }

    /// Starts the server, and waits until it accepts connections.
    pub fn start(&mut self) {
        let log = std::fs::OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.folder.with_extension("log"))
            .unwrap();
        let mut server = self.tool("postgres");
        let locales = self.folder.join("locales");
        if locales.exists() {
            server.env("LOCPATH", locales);
        }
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

    /// Does a fast shutdown, which waits for walsenders to finish.
    pub fn stop(&mut self) {
        self.shut_down(libc::SIGINT);
    }

    /// Does an immediate shutdown. Postgres writes no checkpoint, and runs crash recovery at the next start.
    pub fn crash(&mut self) {
        self.shut_down(libc::SIGQUIT);
    }

    pub fn shut_down(&mut self, shutdown_signal: i32) {
        if let Some(process) = &self.process {
            signal(process.id(), shutdown_signal);
            wait_for("Postgres to shut down", || self.has_exited());
            self.process = None;
        }
    }

    fn has_exited(&mut self) -> bool {
        self.process.as_mut().is_none_or(|process| process.try_wait().unwrap().is_some())
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.with_extension("log")).unwrap_or_default())
            .into_owned()
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@{}:{}/{}", self.address, self.port, self.database)
    }

    fn try_client(&self) -> Result<Client, postgres::Error> {
        Client::connect(&self.url(), NoTls)
    }

    pub fn client(&self) -> Client {
        self.try_client().unwrap()
    }

    /// Runs one or more statements, as the superuser, on a new connection.
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.client().batch_execute(sql).unwrap();
    }

    /// Returns the first column of each row as text. NULL becomes the empty string.
    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        let first_column = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
            _ => None,
        };
        self.client().simple_query(sql).unwrap().into_iter().filter_map(first_column).collect()
    }

    /// Returns the first column of the last row. Panics if there is no row.
    #[track_caller]
    pub fn text(&self, sql: &str) -> String {
        self.column(sql).pop().expect(sql)
    }

    /// Like [`Postgres::text`], for an integer.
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
