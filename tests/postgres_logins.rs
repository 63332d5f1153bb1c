//! TLS and logins to Postgres. Outfall must behave as `psql` does with the same server and connection string.

use std::sync::LazyLock;

use crate::rig::*;

/// Outfall follows the `psql` of Postgres 15 and later. That of 14 ignores `HOME`, and the IP addresses in a certificate.
static PSQL: LazyLock<String> = LazyLock::new(|| run(servers().args(["pg-bin", NEWEST_POSTGRES])) + "/psql");
const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
/// The names for which a valid server certificate is issued.
const LOCAL: &[&str] = &["127.0.0.1", "db.shop.test"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Refused,
    Clear,
    Encrypted,
}
use Outcome::*;

/// Returns a rig with the role `bridge`. Postgres logs each login, and Outfall logs at the trace level, so that
/// the rig's search for secrets covers every message.
fn rig() -> Rig {
    let mut rig = Rig::with(&["log_connections = on"]);
    rig.pg.execute(&format!(
        "SET password_encryption = 'scram-sha-256'; CREATE ROLE bridge SUPERUSER LOGIN PASSWORD '{SECRET_MARKER}'"
    ));
    rig.file.kafka = CHECKPOINTS_IN_POSTGRES.into();
    rig.variables.push(("OUTFALL_LOG_LEVEL", "trace".into()));
    rig
}

/// Returns the outcome of each successful login of the role `bridge` that Postgres logged after byte `log_start`.
fn logins_since(rig: &Rig, log_start: usize) -> Vec<Outcome> {
    let log = rig.pg.log();
    let lines = log[log_start..].lines().filter(|line| line.contains("connection authorized: user=bridge"));
    lines.map(|line| if line.contains("SSL enabled") { Encrypted } else { Clear }).collect()
}

/// Adds `parameters` to the connection string, and connects with `psql` and with `outfall status`. The latter opens
/// a SQL connection and a replication connection. Asserts that all three have the same outcome.
///
/// Returns that outcome, and what Outfall printed.
#[track_caller]
fn compare(rig: &mut Rig, parameters: &str) -> (Outcome, String) {
    rig.file.url = format!("host=127.0.0.1 port={} dbname=postgres user=bridge {parameters}", rig.pg.port);
    let log_start = rig.pg.log().len();
    let mut psql = command(&PSQL);
    psql.env_clear().envs(rig.variables.iter().cloned()).env("HOME", &rig.folder).args([
        "-X",
        "-w",
        "-c",
        "SELECT",
        &rig.file.url,
    ]);
    let psql = psql.output().unwrap();
    let expected = if psql.status.success() { logins_since(rig, log_start)[0] } else { Refused };

    let log_start = rig.pg.log().len();
    let status = rig.command("status", &[]);
    let seen = if status.status.success() { logins_since(rig, log_start) } else { vec![Refused; 2] };
    assert_eq!(
        seen,
        [expected; 2],
        "{parameters}\npsql: {}\noutfall: {}",
        String::from_utf8_lossy(&psql.stderr),
        status.output()
    );
    (expected, status.output())
}

#[test]
fn each_sslmode_accepts_and_refuses_the_certificates_that_psql_does() {
    let mut rig = rig();
    let ca = Certificate::authority("CA");
    let other_ca = Certificate::authority("Other CA");
    let self_signed = Certificate::self_signed("127.0.0.1", LOCAL);
    let bundle = rig.write_file(
        "bundle.pem",
        format!("# Two of them.\r\n{}{}", self_signed.pem, ca.pem.replace('\n', "\r\n")),
    );
    let roots = [
        String::new(),
        format!("sslrootcert={}", rig.write_file("ca.pem", &ca.pem)),
        format!("sslrootcert={bundle}"),
    ];
    // `expected` says whether `require`, `verify-ca` and `verify-full` accept the certificate when the bundle is
    // the root file. The other combinations need only agree with `psql`.
    for (certificate, expected) in [
        (None, [false; 3]),
        (Some(ca.issue("db", LOCAL)), [true; 3]),
        (Some(ca.intermediate("Middle").issue("db", LOCAL)), [true; 3]),
        (Some(ca.issue("127.0.0.1", &[])), [true; 3]),
        (Some(self_signed), [true; 3]),
        (Some(ca.issue("db", &["elsewhere.test"])), [true, true, false]),
        (Some(other_ca.issue("db", LOCAL)), [false; 3]),
        (Some(ca.issue_expired("db", LOCAL)), [false; 3]),
    ] {
        rig.pg.restart_with_authentication(certificate.as_ref(), "host trust");
        let [without_root, _with_ca, with_bundle] = roots
            .each_ref()
            .map(|root| MODES.map(|mode| compare(&mut rig, &format!("sslmode={mode} {root}")).0));
        assert_eq!(with_bundle[3..], expected.map(|passes| if passes { Encrypted } else { Refused }));
        // Without a root file, `require` accepts any certificate.
        assert_eq!(without_root[3], if certificate.is_some() { Encrypted } else { Refused });
    }
}

#[test]
fn names_in_certificates_match_as_they_do_for_psql() {
    let mut rig = rig();
    let ca = Certificate::authority("CA");
    let mut accepted = Vec::new();
    let root = rig.write_file("ca.pem", &ca.pem);
    for (name, alternative_names) in [
        ("db", &["*.shop.test"][..]),
        ("DB.shop.test", &[]),
        ("db.shop.test", &["x.test"]),
        ("db", &["d*.shop.test"]),
    ] {
        rig.pg.restart_with_authentication(Some(&ca.issue(name, alternative_names)), "host trust");
        for host in ["db.shop.test", "a.db.shop.test", "shop.test"] {
            let parameters = format!("host={host} hostaddr=127.0.0.1 sslmode=verify-full sslrootcert={root}");
            let (outcome, output) = compare(&mut rig, &parameters);
            if outcome == Refused {
                assert!(output.contains("[tls]"), "{output}");
                assert!(output.contains(&format!("not for \"{host}\"")), "{output}");
            } else {
                accepted.push((name, host));
            }
        }
    }
    assert_eq!(accepted, [("db", "db.shop.test"), ("DB.shop.test", "db.shop.test")]);
}

#[test]
fn allow_and_prefer_try_the_other_way_when_pg_hba_refuses_the_first() {
    let mut rig = rig();
    let certificate = Certificate::self_signed("db", LOCAL);
    for (rule, expected) in [
        ("hostssl trust", [Refused, Encrypted, Encrypted, Encrypted, Refused, Refused]),
        ("hostnossl trust", [Clear, Clear, Clear, Refused, Refused, Refused]),
    ] {
        rig.pg.restart_with_authentication(Some(&certificate), rule);
        assert_eq!(MODES.map(|mode| compare(&mut rig, &format!("sslmode={mode}")).0), expected);
    }
}

#[test]
fn client_certificates_work_as_they_do_for_psql() {
    let mut rig = rig();
    let ca = Certificate::authority("CA");
    rig.pg.write("clients.pem", &ca.pem);
    rig.pg.configure(&["ssl_ca_file = 'clients.pem'"]);
    rig.pg.restart_with_authentication(Some(&ca.issue("db", LOCAL)), "hostssl cert");
    let good = ca.intermediate("Middle").issue("bridge", &[]);
    let untrusted = Certificate::authority("Other").issue("bridge", &[]);
    let other_user = ca.issue("somebody", &[]);
    let expired = ca.issue_expired("bridge", &[]);
    for (certificate, key, parameters, expected_error) in [
        (&good, good.key_pem(None), "", None),
        (&good, good.key_pem(Some(SECRET_MARKER)), &*format!("sslpassword={SECRET_MARKER}"), None),
        (
            &good,
            good.key_pem(Some(SECRET_MARKER)),
            &format!("sslpassword={SECRET_MARKER}2"),
            Some("its password is wrong"),
        ),
        (&good, other_user.key_pem(None), "", Some("does not belong to the certificate")),
        (&good, SECRET_MARKER.into(), "", Some("does not hold a private key")),
        (&other_user, other_user.key_pem(None), "", Some("certificate authentication failed")),
        (&untrusted, untrusted.key_pem(None), "", Some("[tls]")),
        (&expired, expired.key_pem(None), "", Some("[tls]")),
    ] {
        let files = format!(
            "sslcert={} sslkey={}",
            rig.write_file("own.pem", &certificate.pem),
            rig.write_file("own.key", key)
        );
        let (outcome, output) = compare(&mut rig, &format!("sslmode=require {files} {parameters}"));
        match expected_error {
            Some(error) => assert!(output.contains(error), "{error:?}: {output}"),
            None => assert_eq!(outcome, Encrypted, "{output}"),
        }
    }
    assert!(compare(&mut rig, "").1.contains("requires a valid client certificate"));

    // Without parameters that name them, the files are read from libpq's default folder.
    std::fs::create_dir(rig.folder.join(".postgresql")).unwrap();
    rig.write_file(".postgresql/root.crt", &ca.pem);
    rig.write_file(".postgresql/postgresql.crt", &good.pem);
    let key = rig.write_file(".postgresql/postgresql.key", good.key_pem(None));
    assert_eq!(compare(&mut rig, "sslmode=verify-full").0, Encrypted);
    std::fs::set_permissions(key, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    assert!(compare(&mut rig, "sslmode=verify-full").1.contains("is open to other users"));
}

#[test]
fn channel_binding_that_is_required_fails_closed() {
    let mut rig = rig();
    let certificate = Certificate::self_signed("db", LOCAL);
    for (has_tls, rule, expected) in [
        (true, "host scram-sha-256", [Encrypted; 3]),
        (false, "host scram-sha-256", [Clear, Clear, Refused]),
        (true, "host password", [Encrypted, Encrypted, Refused]),
        (true, "host trust", [Encrypted, Encrypted, Refused]),
    ] {
        rig.pg.restart_with_authentication(has_tls.then_some(&certificate), rule);
        let outcomes = ["disable", "prefer", "require"]
            .map(|setting| compare(&mut rig, &format!("password={SECRET_MARKER} channel_binding={setting}")));
        assert_eq!(outcomes.each_ref().map(|(outcome, _)| *outcome), expected);
        assert_eq!(outcomes[2].1.contains("channel_binding is require, but"), expected[2] == Refused);
    }
}

#[test]
fn the_password_file_is_read_as_psql_reads_it() {
    let mut rig = rig();
    rig.pg.restart_with_authentication(None, "host scram-sha-256");
    for (text, expected_error) in [
        (
            format!(
                "# A comment.\r\nother:*:*:*:no\r\n127.0.0.1:{}:postgres:bridge:{SECRET_MARKER}\r\n",
                rig.pg.port
            ),
            None,
        ),
        (
            format!("*:*:*:*:{SECRET_MARKER}x\n*:*:*:*:{SECRET_MARKER}"),
            Some("password authentication failed"),
        ),
        (format!("*:1:*:*:{SECRET_MARKER}"), Some("has no line for this login")),
    ] {
        rig.write_file(".pgpass", text);
        let (outcome, output) = compare(&mut rig, "");
        match expected_error {
            Some(error) => assert!(output.contains(error), "{output}"),
            None => assert_eq!(outcome, Clear, "{output}"),
        }
    }
    let path = rig.write_file("elsewhere", format!("*:*:*:*:{SECRET_MARKER}"));
    rig.variables.push(("PGPASSFILE", path.clone()));
    assert_eq!(compare(&mut rig, "").0, Clear);
    // A password in the connection string takes precedence over the file.
    assert_eq!(compare(&mut rig, &format!("password={SECRET_MARKER}x")).0, Refused);
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o640)).unwrap();
    assert!(compare(&mut rig, "").1.contains("chmod 600"));
}

#[test]
fn a_new_password_and_a_new_authority_need_no_restart() {
    let mut rig = rig();
    let mut bridge = None;
    rig.file.kafka.clear();
    for round in 0..3 {
        let ca = Certificate::authority("CA");
        let password = format!("{SECRET_MARKER} @/%{round}");
        let root = rig.write_file("ca.pem", &ca.pem);
        rig.write_file("password", format!("{password}\r\n"));
        rig.pg.execute(&format!(
            "SET password_encryption = 'scram-sha-256'; ALTER ROLE bridge PASSWORD '{password}'"
        ));
        rig.pg.restart_with_authentication(Some(&ca.issue("db", LOCAL)), "hostssl scram-sha-256");
        rig.file.url = format!(
            "postgres://bridge:${{file:password}}@127.0.0.1:{}/postgres?sslmode=verify-full&sslrootcert={root}&channel_binding=require",
            rig.pg.port
        );
        // One worker serves all rounds. Each restart of Postgres makes it log in again.
        bridge.get_or_insert_with(|| rig.start());
        rig.insert(3000);
        rig.wait_for_exactly_once();
    }
    bridge.unwrap().terminate().succeeds();
}

#[test]
fn the_more_useful_of_two_refusals_is_reported() {
    let mut rig = rig();
    let ca = Certificate::authority("CA");
    rig.pg.write("clients.pem", &ca.pem);
    rig.pg.configure(&["ssl_ca_file = 'clients.pem'"]);
    for (rule, cause) in [
        ("hostssl scram-sha-256", "password authentication failed"),
        ("hostnossl scram-sha-256", "password authentication failed"),
        ("hostssl cert", "requires a valid client certificate"),
    ] {
        rig.pg.restart_with_authentication(Some(&ca.issue("db", LOCAL)), rule);
        for mode in ["allow", "prefer"] {
            let (_, said) = compare(&mut rig, &format!("sslmode={mode} password=wrong"));
            assert!(said.contains(cause), "{rule}, {mode}: {said}");
        }
    }
}

#[test]
fn a_role_that_may_not_log_in_or_connect_is_told_what_to_run() {
    let mut rig = rig();
    rig.pg.execute("ALTER ROLE bridge NOSUPERUSER NOLOGIN; REVOKE CONNECT ON DATABASE postgres FROM PUBLIC");
    for fix in ["ALTER ROLE bridge LOGIN;", "GRANT CONNECT ON DATABASE postgres TO bridge;"] {
        let (outcome, said) = compare(&mut rig, "");
        assert!(outcome == Refused && said.contains(fix), "{said}");
        rig.pg.execute(fix);
    }
}

#[test]
fn a_stop_cancels_the_creation_of_a_slot_over_tls() {
    let mut rig = rig();
    rig.pg.restart_with_authentication(Some(&Certificate::self_signed("db", LOCAL)), "hostssl trust");
    rig.file.url = format!("postgres://bridge@127.0.0.1:{}/postgres?sslmode=require", rig.pg.port);
    rig.file.kafka.clear();
    let mut blocker = rig.pg.client();
    blocker.batch_execute("BEGIN; SELECT pg_current_xact_id()").unwrap();
    let bridge = rig.spawn();
    wait_for("the temporary slot", || rig.slot_count() == 1);
    bridge.terminate().succeeds();
    wait_for("the walsender to go", || rig.slot_count() == 0);
}
