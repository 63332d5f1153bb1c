//! Applications that write to the outbox at the same time, in every way that Postgres offers.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use fastrand::Rng;
use postgres::{Client, NoTls};

use super::Rig;

const COUNT: u64 = 3;
/// This many rows past those that the test has waited for, eager writers slow to a trickle. Otherwise a slow machine
/// gives them longer to write, which gives the test more to do, and so on.
const LEAD: u64 = 1000;

pub struct Writers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    port: AtomicU16,
    stop: AtomicBool,
    rows: AtomicU64,
    awaited: AtomicU64,
    /// The most rows in one statement, and the pause between transactions. `None`: they are eager.
    pace: Option<(u64, Duration)>,
    shares_keys: bool,
}

impl Writers {
    /// Each writer keeps to keys of its own, so a key's ids rise in commit order.
    pub fn start(rig: &Rig) -> Writers {
        Writers::spawn(rig, None, false)
    }

    pub fn at_pace(rig: &Rig, burst: u64, pause: Duration) -> Writers {
        Writers::spawn(rig, Some((burst, pause)), false)
    }

    /// All write the same keys, so only the WAL knows their order.
    pub fn racing(rig: &Rig) -> Writers {
        rig.order_by_wal();
        Writers::spawn(rig, None, true)
    }

    fn spawn(rig: &Rig, pace: Option<(u64, Duration)>, shares_keys: bool) -> Writers {
        let shared = Arc::new(Shared {
            port: rig.pg.port.into(),
            stop: false.into(),
            rows: 0.into(),
            awaited: 0.into(),
            pace,
            shares_keys,
        });
        let spawn = |number| {
            let shared = shared.clone();
            std::thread::spawn(move || shared.keep_writing(number))
        };
        Writers { threads: (0..COUNT).map(spawn).collect(), shared }
    }

    pub fn move_to(&self, port: u16) {
        self.shared.port.store(port, SeqCst);
    }

    /// No more than have been committed.
    pub fn rows(&self) -> u64 {
        self.shared.rows.load(SeqCst)
    }

    pub fn wait_for_more(&self, rows: u64) {
        let wanted = self.rows() + rows;
        self.shared.awaited.store(wanted, SeqCst);
        super::wait_for("the writers to write", || self.rows() >= wanted);
    }
}

/// Dropping them waits for their last transactions.
impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn keep_writing(&self, number: u64) {
        let (mut random, mut client) = (Rng::with_seed(number), None);
        let keys = if self.shares_keys { "k".to_owned() } else { format!("w{number}-") };
        while !self.stop.load(SeqCst) {
            let (burst, pause) = self.pace.unwrap_or_else(|| {
                match self.rows.load(SeqCst) < self.awaited.load(SeqCst) + LEAD {
                    true => (20, Duration::from_millis(10)),
                    false => (4, Duration::from_millis(60)),
                }
            });
            let url = format!("postgres://postgres@127.0.0.1:{}/postgres", self.port.load(SeqCst));
            client = client.or_else(|| Client::connect(&url, NoTls).ok()).and_then(|mut client| {
                self.rows.fetch_add(self.transaction(&mut client, &mut random, &keys, burst).ok()?, SeqCst);
                Some(client)
            });
            std::thread::sleep(pause);
        }
    }

    fn transaction(
        &self,
        client: &mut Client,
        random: &mut Rng,
        keys: &str,
        burst: u64,
    ) -> Result<u64, Box<dyn std::error::Error>> {
        let (mut transaction, mut rows) = (client.transaction()?, 0);
        for _ in 0..random.u32(1..4) {
            let (count, first) = (random.u64(1..=burst), random.u64(..1000));
            let insert = format!(
                "INSERT INTO outbox (aggregatetype, aggregateid, payload, metadata) \
                 SELECT (ARRAY['account', 'order'])[1 + n % 2], '{keys}' || n % 50, jsonb_build_object('amount', random()), \
                        CASE WHEN n % 3 = 0 THEN jsonb_build_object('routing-key', 'r' || n % 5) END \
                 FROM generate_series({first} + 1, {first} + {count}) n"
            );
            rows += count;
            match random.u32(..10) {
                0 => {
                    transaction.batch_execute(&format!("SAVEPOINT s; {insert}; ROLLBACK TO s"))?;
                    rows -= count;
                }
                1 => transaction.batch_execute(&format!("SAVEPOINT s; {insert}; RELEASE s"))?,
                2 => transaction.batch_execute(&format!("WITH new AS ({insert} RETURNING id) SELECT set_config('w.first', min(id)::text, true) FROM new; \
                     DELETE FROM outbox WHERE id = current_setting('w.first')::bigint"))?,
                3 | 4 => {
                    let mut copy = transaction.copy_in("COPY outbox (aggregateid, payload) FROM STDIN")?;
                    (first..first + count).try_for_each(|n| writeln!(copy, "{keys}{}\t{{\"copied\": {n}}}", n % 50))?;
                    copy.finish()?;
                }
                _ => transaction.batch_execute(&insert)?,
            }
        }
        if random.u32(..10) == 0 {
            return Ok(0);
        }
        transaction.commit()?;
        Ok(rows)
    }
}
