//! Notices a first start that is really a renamed file. The old slot would be left behind with the events
//! that wait in it, or the two connectors would both publish during a rolling deploy.

use super::{CheckpointPlace, Connector, Survey, peek};
use crate::event::text::{printable, quoted};
use crate::event::{Code, Fault};
use crate::kafka::CHECKPOINT_TOPIC_PREFIX;
use crate::kafka::checkpoints::Reading;
use crate::postgres::{Session, publication};

/// For a connector that has no slot yet.
pub async fn check_not_renamed(
    connector: &Connector,
    session: &Session,
    survey: &Survey,
) -> Result<(), Fault> {
    if !connector.origin.is_named_by_file {
        return Ok(());
    }
    let tables = Vec::from_iter(survey.all_tables().cloned());
    for (slot, table, is_active) in publication::other_slots(session, &connector.postgres, &tables).await? {
        if is_active && !feeds_same_topics(connector, session, &slot).await {
            continue;
        }
        let (name, table) = (quoted(&connector.name), printable(table.as_bytes()));
        let cause = format!(
            "the connector is called {name} after its file and has no slot, but the slot {} of an Outfall connector \
             already covers {table}, so the file may have been renamed",
            quoted(&slot)
        );
        let fix = format!(
            "To carry on with that slot and the events that wait in it, set `name` to the file's old name, without its extension. \
             If this is a second connector, set `name = {name}`."
        );
        return Err(Fault::new(Code::NameClash, cause, fix));
    }
    Ok(())
}

/// Whether the connector of `slot` has written to topics of this one. False if its checkpoint cannot be found.
async fn feeds_same_topics(connector: &Connector, session: &Session, slot: &str) -> bool {
    let name = slot.strip_prefix("outfall_").unwrap_or(slot);
    let mut other = connector.clone();
    other.postgres.slot = slot.to_owned();
    for name in [name.to_owned(), name.replace('_', "-")] {
        if connector.checkpoints == CheckpointPlace::Kafka {
            other.kafka.checkpoint_topic = format!("{CHECKPOINT_TOPIC_PREFIX}{name}");
        }
        if let Ok(Some(checkpoint)) = peek(&other, session, None, Reading::Latest).await {
            let is_ours = |topic: &String| connector.kafka.event_topics.iter().any(|it| it.matches(topic));
            return checkpoint.source.slot == slot && checkpoint.partitions.keys().any(is_ours);
        }
    }
    false
}
