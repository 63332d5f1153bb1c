//! Sandboxes that emit from a database of their own, and a downstream baseline whose guard must not be disturbed.
//!
//! The real events and the sandboxes' events are for the same accounts, so their sequence numbers collide.

use serde_json::json;

use crate::rig::*;

const ACCOUNTS: usize = 3;

pub struct OwnDatabase<'a> {
    /// The connector of the real database.
    real: &'a Rig,
    /// The sandboxes' database, with its own connector.
    sandboxed: Rig,
    downstream: Bank<'a>,
    bridge: Bridge,
    _consumer: Driver,
}

impl<'a> OwnDatabase<'a> {
    /// The connector of `map`'s rig must publish `outfall.outbox` to the map's topic.
    pub fn start(map: &RouteMap<'a>) -> OwnDatabase<'a> {
        let mut sandboxed = Rig::new();
        sandboxed.install_sql();
        sandboxed.file.table = "outfall.outbox".into();
        sandboxed.file.outbox = format!("topic = '{}'", map.topic);
        let service = format!("{}-downstream", map.rig.name);
        let downstream =
            Bank::on(map.rig, &service, &map.topic, json!({ "inbox": true, "guard": true, "workers": 2 }));
        OwnDatabase {
            real: map.rig,
            bridge: sandboxed.start(),
            _consumer: downstream.start(Kit::Rust),
            sandboxed,
            downstream,
        }
    }

    /// Emits `count` real events for each account.
    pub fn emit_real_events(&self, count: usize) {
        self.real.pg.execute(&emit_for_each_account(count));
    }

    /// Emits `count` tagged events for each account, whose numbers start at `first`.
    pub fn emit_test_events(&self, routing_key: &str, first: usize, count: usize) {
        self.sandboxed.pg.execute(&format!(
            "BEGIN; LOCK outfall.sequences; UPDATE outfall.sequences SET last_sequence = {first} - 1;
             SELECT outfall.set_baggage('routing-key={routing_key}'); {}; COMMIT",
            emit_for_each_account(count)
        ));
    }

    pub fn wait_until_published(&self) {
        let emitted = self.sandboxed.pg.number("SELECT count(*) FROM outfall.outbox") as u64;
        assert!(emitted > 0);
        wait_for("the sandboxes' events to be published", || self.bridge.published() >= emitted);
    }

    /// Asserts that the downstream baseline has applied every real event, in order.
    pub fn assert_no_real_event_is_held(&self) {
        self.downstream.wait_until_caught_up();
        let emitted = "SELECT id::text FROM outfall.outbox ORDER BY aggregateid, sequence";
        let applied =
            "SELECT id FROM journal WHERE account ^@ 'account-' AND routing_key IS NULL ORDER BY account, n";
        assert_eq!(self.real.pg.column(applied), self.real.pg.column(emitted));
        let tagged = "SELECT count(*) FROM journal WHERE account ^@ 'account-' AND routing_key IS NOT NULL";
        assert!(self.real.pg.number(tagged) > 0);
    }
}

fn emit_for_each_account(count: usize) -> String {
    format!(
        "SELECT outfall.emit('account', 'account-' || n % {ACCOUNTS}, 'Moved', '{{}}') FROM generate_series(1, {}) n",
        count * ACCOUNTS
    )
}
