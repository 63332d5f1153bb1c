//! Threads that write to the outbox concurrently, as applications would. They mix inserts, `COPY`, savepoints,
//! rollbacks, and rows that are deleted in the transaction that inserted them.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use fastrand::Rng;
use postgres::{Client, NoTls};

use super::Rig;

const THREAD_COUNT: u64 = 3;
/// Writers without a fixed pace slow down once they are this many rows beyond what the test has waited for.
/// Otherwise a slow machine would give them more time to write, which would make the test slower still.
const MAX_ROWS_AHEAD: u64 = 1000;

/// The running writer threads.
pub struct Writers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    port: AtomicU16,
    stop: AtomicBool,
    /// The number of rows whose commit Postgres has confirmed.
    rows: AtomicU64,
    /// The row count that the latest [`Writers::wait_for_more`] waited for.
    awaited_rows: AtomicU64,
    /// A fixed pace, or `None` to adapt to what the test waits for.
    pace: Option<Pace>,
    shares_keys: bool,
}

#[derive(Clone, Copy)]
struct Pace {
    max_rows_per_statement: u64,
    /// The pause after each transaction.
    pause: Duration,
}

impl Pace {
    const FAST: Pace = Pace { max_rows_per_statement: 20, pause: Duration::from_millis(10) };
    const SLOW: Pace = Pace { max_rows_per_statement: 4, pause: Duration::from_millis(60) };
}

impl Writers {
    /// Starts writers that each have their own keys, so that the ids of one key increase in commit order.
    pub fn start(rig: &Rig) -> Writers {
        Writers::spawn(rig, None, false)
    }

    /// Like [`Writers::start`], at a fixed pace. `pause` follows each transaction.
    pub fn at_pace(rig: &Rig, max_rows_per_statement: u64, pause: Duration) -> Writers {
        Writers::spawn(rig, Some(Pace { max_rows_per_statement, pause }), false)
    }

    /// Starts writers that all use the same keys. Only the WAL then has the commit order, so the checker reads it
    /// there.
    pub fn racing(rig: &Rig) -> Writers {
        rig.order_by_wal();
        Writers::spawn(rig, None, true)
    }

    fn spawn(rig: &Rig, pace: Option<Pace>, shares_keys: bool) -> Writers {
        let shared = Arc::new(Shared {
            port: rig.pg.port.into(),
            stop: false.into(),
            rows: 0.into(),
            awaited_rows: 0.into(),
            pace,
            shares_keys,
        });
        let spawn = |number| {
            let shared = shared.clone();
            std::thread::spawn(move || shared.keep_writing(number))
        };
        Writers { threads: (0..THREAD_COUNT).map(spawn).collect(), shared }
    }

    /// Makes the writers use this port when they next reconnect, as after a failover.
    pub fn move_to(&self, port: u16) {
        self.shared.port.store(port, SeqCst);
    }

    /// A lower bound on the committed rows. A commit whose reply was lost is not counted.
    pub fn rows(&self) -> u64 {
        self.shared.rows.load(SeqCst)
    }

    pub fn wait_for_more(&self, rows: u64) {
        let wanted = self.rows() + rows;
        self.shared.awaited_rows.store(wanted, SeqCst);
        super::wait_for("the writers to write", || self.rows() >= wanted);
    }
}

/// Stops the writers, and waits for their last transactions to end.
impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn keep_writing(&self, number: u64) {
        let mut random = Rng::with_seed(number);
        let mut connection = None;
        let key_prefix = if self.shares_keys { "k".to_owned() } else { format!("w{number}-") };
        while !self.stop.load(SeqCst) {
            let pace = self.current_pace();
            if connection.is_none() {
                let url = format!("postgres://postgres@127.0.0.1:{}/postgres", self.port.load(SeqCst));
                connection = Client::connect(&url, NoTls).ok();
            }
            if let Some(client) = &mut connection {
                match self.write_transaction(client, &mut random, &key_prefix, pace.max_rows_per_statement) {
                    Ok(rows) => {
                        self.rows.fetch_add(rows, SeqCst);
                    }
                    // Tests crash and replace the server, so reconnect in the next round.
                    Err(_) => connection = None,
                }
            }
            std::thread::sleep(pace.pause);
        }
    }

    fn current_pace(&self) -> Pace {
        match self.pace {
            Some(pace) => pace,
            None if self.rows.load(SeqCst) < self.awaited_rows.load(SeqCst) + MAX_ROWS_AHEAD => Pace::FAST,
            None => Pace::SLOW,
        }
    }

    /// Runs a transaction of one to three random statements, and returns the number of rows that it committed.
    fn write_transaction(
        &self,
        client: &mut Client,
        random: &mut Rng,
        key_prefix: &str,
        max_rows_per_statement: u64,
    ) -> Result<u64, Box<dyn std::error::Error>> {
        let mut transaction = client.transaction()?;
        let mut rows = 0;
        for _ in 0..random.u32(1..4) {
            let count = random.u64(1..=max_rows_per_statement);
            let first = random.u64(..1000);
            let insert = format!(
                "INSERT INTO outbox (aggregatetype, aggregateid, payload, metadata) \
                 SELECT (ARRAY['account', 'order'])[1 + n % 2], '{key_prefix}' || n % 50, jsonb_build_object('amount', random()), \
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
                2 => {
                    // The deleted row must still be published, so it counts.
                    let insert_and_delete_first = format!(
                        "WITH new AS ({insert} RETURNING id) SELECT set_config('w.first', min(id)::text, true) FROM new; \
                         DELETE FROM outbox WHERE id = current_setting('w.first')::bigint"
                    );
                    transaction.batch_execute(&insert_and_delete_first)?;
                }
                3 | 4 => {
                    let mut copy = transaction.copy_in("COPY outbox (aggregateid, payload) FROM STDIN")?;
                    for n in first..first + count {
                        writeln!(copy, "{key_prefix}{}\t{{\"copied\": {n}}}", n % 50)?;
                    }
                    copy.finish()?;
                }
                _ => transaction.batch_execute(&insert)?,
            }
        }
        if random.u32(..10) == 0 {
            // Dropping the transaction rolls it back.
            return Ok(0);
        }
        transaction.commit()?;
        Ok(rows)
    }
}
