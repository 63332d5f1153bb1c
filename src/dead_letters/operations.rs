//! `outfall dead-letters`: looking at the events that wait, and sending or discarding them.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{counted, with_commas};
use serde::Serialize;
use serde_json::json;

use super::correction::{self, Correction};
use super::store;
use super::store::admin::{AdminTransaction, Choice, Detail, StoredLetter};
use crate::config::Connector;
use crate::ops::{Proposal, audit_record, wait_for_signal};
use crate::postgres::{Session, schema};

#[derive(Debug, Serialize)]
pub struct Outcome {
    /// How many were chosen.
    pub events: u64,
    /// False: no instance has got to it yet.
    pub is_carried_out: bool,
    pub still_waiting: u64,
}

impl Outcome {
    pub fn of_retry(&self) -> String {
        let events = counted(self.events, "event");
        match (self.is_carried_out, self.still_waiting) {
            (false, _) => format!("Asked for a retry of {events}. It happens once the connector gets to it."),
            (true, 0) => format!("Published {events}."),
            (true, left) => {
                format!(
                    "Tried {events}. Still waiting: {}. `outfall dead-letters list` says why.",
                    with_commas(left)
                )
            }
        }
    }

    pub fn of_discard(&self) -> String {
        let later =
            if self.is_carried_out { "" } else { " What they held goes out once the connector gets to it." };
        format!("Discarded {}.{later}", counted(self.events, "event"))
    }
}

/// `None`: the connector has never kept a dead letter.
async fn connect(connector: &Connector, repairs: bool) -> Result<Option<Session>, Fault> {
    let session = Session::connect(&connector.postgres.conninfo).await?;
    Ok(schema::DEAD_LETTERS.inspect_for(&session, repairs).await?.then_some(session))
}

fn none_chosen() -> Fault {
    Fault::new(
        Code::BadEvent,
        "no dead letter that waits matches",
        format!("`outfall dead-letters list {}` shows them.", Fault::FILE),
    )
}

/// Hands over each that waits, in order, until `each` returns false. Returns how many it has.
pub async fn visit(
    connector: &Connector,
    choice: &Choice,
    detail: Detail,
    mut each: impl FnMut(&StoredLetter) -> bool,
) -> Result<u64, Fault> {
    let Some(session) = connect(connector, false).await? else { return Ok(0) };
    let (mut after, mut count) = (String::new(), 0);
    loop {
        let page = store::admin::page(&session, &connector.postgres.slot, choice, &after, detail).await?;
        count += page.len() as u64;
        match page.last() {
            Some(last) if page.iter().all(&mut each) => after = last.letter.position.clone(),
            _ => return Ok(count),
        }
    }
}

pub async fn retry(
    connector: &Connector,
    choice: &Choice,
    correction: &Correction,
) -> Result<Outcome, Fault> {
    let (session, slot) =
        (connect(connector, true).await?.ok_or_else(none_chosen)?, &connector.postgres.slot);
    let change = AdminTransaction::begin(&session, slot).await?;
    let events = change.request(choice).await?;
    let is_corrected = !correction.is_empty();
    if events == 0 {
        return Err(none_chosen());
    }
    if is_corrected {
        let entry = store::admin::page(&session, slot, choice, "", Detail::WaitingWhole)
            .await?
            .pop()
            .filter(|_| events == 1)
            .ok_or_else(|| {
                Fault::new(
                    Code::File,
                    format!("a correction is for one dead letter, and {events} match"),
                    "Choose it with --id or --position.",
                )
            })?;
        let original = change.original_cells(&entry.letter).await?;
        let corrected = correction::apply(connector, &session, correction, entry.letter, original).await?;
        change.correct(&corrected).await?;
    }
    let details = json!({ "choice": format!("{choice:?}"), "events": events, "corrected": is_corrected });
    let signal = change.commit(&audit_record(connector, "dead-letters retry", details)).await?;
    let is_carried_out = wait_for_signal(connector, &session, signal).await?;
    Ok(Outcome {
        events,
        is_carried_out,
        still_waiting: store::admin::count(&session, slot, choice).await?.0,
    })
}

/// Also returns the position of the last that is meant, so that later ones are spared.
pub async fn propose_discard(connector: &Connector, choice: &Choice) -> Result<(Proposal, String), Fault> {
    let session = connect(connector, true).await?.ok_or_else(none_chosen)?;
    let (events, held, last) = store::admin::count(&session, &connector.postgres.slot, choice).await?;
    if events == 0 {
        return Err(none_chosen());
    }
    let mut warnings = vec![
        "They are never published. Their rows stay in outfall.dead_letters, marked as discarded.".to_owned(),
    ];
    warnings.extend(
        (held > 0).then(|| format!("{} of them are sound, and only held behind another.", with_commas(held))),
    );
    Ok((
        Proposal {
            steps: vec![
                format!("Discard {}.", counted(events, "event")),
                "Publish the events that were held behind them.".into(),
            ],
            warnings,
        },
        last,
    ))
}

pub async fn discard(connector: &Connector, choice: &Choice, last: &str) -> Result<Outcome, Fault> {
    let (session, slot) =
        (connect(connector, true).await?.ok_or_else(none_chosen)?, &connector.postgres.slot);
    let change = AdminTransaction::begin(&session, slot).await?;
    let events = change.discard(choice, last).await?;
    let signal = change
        .commit(&audit_record(
            connector,
            "dead-letters discard",
            json!({ "choice": format!("{choice:?}"), "events": events }),
        ))
        .await?;
    let is_carried_out = wait_for_signal(connector, &session, signal).await?;
    Ok(Outcome {
        events,
        is_carried_out,
        still_waiting: store::admin::count(&session, slot, &Choice::All).await?.0,
    })
}
