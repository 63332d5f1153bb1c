//! Lists, retries and discards dead letters, for `outfall dead-letters` and for the console.

use std::time::{Duration, Instant};

use outfall_core::event::LetterKind;
use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, with_commas};
use serde::Serialize;
use serde_json::json;

use super::correction::{self, Correction};
use super::store;
use super::store::admin::{AdminTransaction, Choice, Detail, StoredDeadLetter};
use crate::config::Connector;
use crate::ops::{Proposal, RESTART_PAUSE, audit_record, wait_for_signal};
use crate::pipeline::signal::Signal;
use crate::postgres::{Session, schema};

/// How long a retry waits for the connector to read the rows of ordinary tables.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const READ_POLL_INTERVAL: Duration = Duration::from_millis(100);
const DISCARDED_ROWS: &str = "The topic then differs from the table for each discarded row, until the row is published \
    whole again. `outfall resync` does that.";

/// The result of a retry or a discard. `--json` prints these fields under their own names.
#[derive(Debug, Serialize)]
pub struct Outcome {
    /// How many dead letters were selected.
    pub events: u64,
    /// Whether the connector has acted on the request. If not, the request is stored, and takes effect later.
    pub is_carried_out: bool,
    /// After a retry, how many of the selected dead letters are still waiting. After a discard, how many of all the
    /// connector's dead letters are.
    pub still_waiting: u64,
    /// How many dead letters have been published as a result, including those that were held behind the selected ones.
    pub published: u64,
    /// How many of the selected dead letters are rows of ordinary tables.
    pub rows: u64,
}

impl Outcome {
    pub fn describe_retry(&self) -> String {
        let (events, published) = (counted(self.events, "event"), counted(self.published, "event"));
        if !self.is_carried_out {
            format!("Asked for a retry of {events}. The connector retries when it reaches the request.")
        } else if self.still_waiting == 0 {
            format!("Published {published}.")
        } else {
            let still_waiting = with_commas(self.still_waiting);
            format!(
                "Tried {events}. Still waiting: {still_waiting}. Published {published}. The list of dead letters says why."
            )
        }
    }

    /// Whether a retry has left some of its events unpublished.
    pub fn has_retry_failed(&self) -> bool {
        self.is_carried_out && self.still_waiting > 0
    }

    pub fn describe_discard(&self) -> String {
        let mut text = format!("Discarded {}.", counted(self.events, "event"));
        if self.rows > 0 {
            text = format!("{text} {DISCARDED_ROWS}");
        }
        if !self.is_carried_out {
            text += " The connector publishes any held events when it reaches the request.";
        } else if self.published > 0 {
            text += &format!(" Published {}.", counted(self.published, "held event"));
        }
        text
    }
}

/// Calls `visitor` with each selected dead letter after the position `after`, in order, until it returns false. Returns how many dead letters
/// were read, which includes the rest of the page if the visitor ends the listing early.
pub async fn visit(
    connector: &Connector,
    choice: &Choice,
    detail: Detail,
    mut after: String,
    mut visitor: impl FnMut(&StoredDeadLetter) -> bool,
) -> Result<u64, Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    if !schema::DEAD_LETTERS.inspect(&session).await? {
        return Ok(0);
    }
    let mut count = 0;
    loop {
        let page = store::admin::page(&session, &connector.postgres.slot, choice, &after, detail).await?;
        count += page.len() as u64;
        let Some(last) = page.last() else { return Ok(count) };
        if !page.iter().all(&mut visitor) {
            return Ok(count);
        }
        after = last.letter.position.clone();
    }
}

/// Returns how many of the connector's waiting dead letters are bad, and how many are held.
pub async fn count(connector: &Connector) -> Result<(u64, u64), Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    if !schema::DEAD_LETTERS.inspect(&session).await? {
        return Ok((0, 0));
    }
    let (all, held, _) =
        store::admin::count_waiting(&session, &connector.postgres.slot, &Choice::All).await?;
    Ok((all - held, held))
}

/// Requests a retry of the selected dead letters, and waits for the result if the connector is running. A failure
/// before the commit changes nothing.
pub async fn retry(
    connector: &Connector,
    choice: &Choice,
    correction: &Correction,
) -> Result<Outcome, Fault> {
    let session = connect_for_change(connector).await?;
    let slot = &connector.postgres.slot;
    let (waiting_before, _, last_waiting) = store::admin::count_waiting(&session, slot, &Choice::All).await?;
    let transaction = AdminTransaction::begin(&session, slot).await?;
    let events = transaction.request_retry(choice).await?;
    if events == 0 {
        return Err(nothing_waits(&session, slot, choice).await?);
    }
    let rows = store::admin::count_rows(&session, slot, choice).await?;
    let is_corrected = !correction.is_empty();
    if is_corrected {
        let mut page = store::admin::page(&session, slot, choice, "", Detail::WaitingWithCells).await?;
        let Some(stored) = page.pop().filter(|_| events == 1) else {
            return Err(Fault::new(
                Code::File,
                format!("a correction is for one dead letter, and {events} match"),
                "Select one with --id or --position.",
            ));
        };
        if stored.letter.kind == LetterKind::Row {
            return Err(Fault::new(
                Code::File,
                format!(
                    "the dead letter is a row of {}, and has nothing to correct",
                    stored.letter.shape.table
                ),
                "Correct the row in the table, and retry without --payload and --set.",
            ));
        }
        let original = transaction.original_cells(&stored.letter).await?;
        let corrected = correction::apply(connector, &session, correction, stored.letter, original).await?;
        transaction.save_correction(&corrected).await?;
    }
    let details = json!({ "choice": choice, "events": events, "corrected": is_corrected });
    let signal_lsn = transaction.commit(&audit_record(connector, "dead-letters retry", details)).await?;
    let is_carried_out = wait_for_signal(connector, &session, signal_lsn).await?
        && (rows == 0 || wait_for_rows(connector, &session, choice).await?);
    let (still_waiting, ..) = store::admin::count_waiting(&session, slot, choice).await?;
    let published = waiting_before
        .saturating_sub(store::admin::count_waiting_through(&session, slot, &last_waiting).await?);
    Ok(Outcome { events, is_carried_out, still_waiting, published, rows })
}

/// Waits until the connector has read the selected rows of ordinary tables, which it does after the signal, and until
/// Kafka has committed or refused their records. Returns false if the connector stops or takes too long.
async fn wait_for_rows(connector: &Connector, session: &Session, choice: &Choice) -> Result<bool, Fault> {
    let slot = &connector.postgres.slot;
    let began = Instant::now();
    let mut answered_at = began;
    while began.elapsed() < READ_TIMEOUT {
        let ping_lsn = Signal::Ping.send(session, slot).await?;
        if wait_for_signal(connector, session, ping_lsn).await? {
            answered_at = Instant::now();
            if !store::admin::has_unfinished_row_retry(session, slot, choice, ping_lsn).await? {
                return Ok(true);
            }
        } else if answered_at.elapsed() >= RESTART_PAUSE {
            break;
        }
        tokio::time::sleep(READ_POLL_INTERVAL).await;
    }
    Ok(false)
}

/// Which dead letters to discard.
pub struct Discard {
    pub choice: Choice,
    /// Whether to discard the valid events among them too, which only wait behind a bad one.
    pub includes_held: bool,
}

/// Returns the plan for a discard, and the position of the last dead letter in the plan. Pass that position to
/// [`discard`], so that it keeps any dead letter that arrives while the operator reads the plan.
pub async fn propose_discard(connector: &Connector, request: &Discard) -> Result<(Proposal, String), Fault> {
    let Discard { choice, includes_held } = request;
    let session = connect_for_change(connector).await?;
    let slot = &connector.postgres.slot;
    let (events, held, last_position) = store::admin::count_waiting(&session, slot, choice).await?;
    if events == 0 {
        return Err(nothing_waits(&session, slot, choice).await?);
    }
    let bad = events - held;
    if bad == 0 && !includes_held {
        return Err(Fault::new(
            Code::BadEvent,
            "the selected events are valid, and are only held",
            "A running connector publishes them once the bad event before them is retried or discarded. To give them up for good, add --include-held.",
        ));
    }
    let mut steps = Vec::new();
    if bad > 0 {
        steps.push(format!("Discard {}.", counted(bad, "bad event")));
    }
    steps.push(match choice {
        _ if *includes_held && held > 0 => {
            format!(
                "Discard {}. A held event is valid, and would otherwise be published.",
                counted(held, "held event")
            )
        }
        Choice::All if held > 0 => format!("Publish {}.", counted(held, "held event")),
        _ => "Publish any held events that then have no bad event before them.".to_owned(),
    });
    let mut warnings = vec![
        "Discarded events are never published. Their rows stay in outfall.dead_letters, marked as discarded."
            .to_owned(),
    ];
    if store::admin::count_rows(&session, slot, choice).await? > 0 {
        warnings.push(DISCARDED_ROWS.to_owned());
    }
    Ok((Proposal { steps, warnings }, last_position))
}

/// Discards the selected dead letters up to and including `last_position`. If the connector is running, waits until
/// it has published the events that were held behind them.
pub async fn discard(
    connector: &Connector,
    request: &Discard,
    last_position: &str,
) -> Result<Outcome, Fault> {
    let Discard { choice, includes_held } = request;
    let session = connect_for_change(connector).await?;
    let slot = &connector.postgres.slot;
    let transaction = AdminTransaction::begin(&session, slot).await?;
    let rows = store::admin::count_rows(&session, slot, choice).await?;
    let events = transaction.discard(choice, last_position, *includes_held).await?;
    if events == 0 {
        return Err(nothing_waits(&session, slot, choice).await?);
    }
    let (left, _, last_waiting) = store::admin::count_waiting(&session, slot, &Choice::All).await?;
    let details = json!({ "choice": choice, "includes_held": includes_held, "events": events });
    let signal_lsn = transaction.commit(&audit_record(connector, "dead-letters discard", details)).await?;
    let is_carried_out = wait_for_signal(connector, &session, signal_lsn).await?;
    let published =
        left.saturating_sub(store::admin::count_waiting_through(&session, slot, &last_waiting).await?);
    let (still_waiting, ..) = store::admin::count_waiting(&session, slot, &Choice::All).await?;
    Ok(Outcome { events, is_carried_out, still_waiting, published, rows })
}

/// Returns the fault for a selection in which nothing waits. It says what has become of the event, if that is known.
async fn nothing_waits(session: &Session, slot: &str, choice: &Choice) -> Result<Fault, Fault> {
    let mut fault = no_match();
    if matches!(choice, Choice::Id(_) | Choice::Position(_))
        && let Some(is_published) = store::admin::is_latest_published(session, slot, choice).await?
    {
        let fate = if is_published { "published" } else { "discarded" };
        fault.cause += &format!(", because the event has already been {fate}");
    }
    Ok(fault)
}

/// Connects, and checks that the role may change dead letters. If the tables do not exist, no dead letter can match.
async fn connect_for_change(connector: &Connector) -> Result<Session, Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    if !schema::DEAD_LETTERS.inspect_for(&session, true).await? {
        return Err(no_match());
    }
    Ok(session)
}

fn no_match() -> Fault {
    Fault::new(
        Code::BadEvent,
        "no dead letter that is waiting matches the selection",
        format!("List the waiting dead letters with `outfall dead-letters list {}`.", Fault::FILE),
    )
}
