//! Keeps this worker's announcement in the config topic up to date, and removes those of workers that have died.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outfall_core::fault::Class;
use tokio_util::sync::CancellationToken;

use super::announcement::{Announcement, Announcements, key_of};
use super::state::{Fleet, Roster};
use crate::worker::config_topic::ConfigTopic;
use crate::worker::members::Worker;
use crate::worker::shared_state::StoredRecord;

const INTERVAL: Duration = Duration::from_millis(200);
/// A change of only the figures, such as the lag, is announced at most this often.
const FIGURES_INTERVAL: Duration = Duration::from_secs(5);
/// An announcement is removed once its worker has been out of the group for this long.
const ABSENCE_LIMIT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The pause after a refusal, such as that of a missing permission.
const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(300);

/// Runs until `stop` is cancelled, and then withdraws the announcement.
pub async fn run(worker: &Worker, fleet: &Fleet, config_topic: &ConfigTopic, stop: &CancellationToken) {
    stop.run_until_cancelled(keep_announcing(worker, fleet, config_topic)).await;
    if config_topic.announcements().contains_key(&fleet.instance) {
        let _ = config_topic.write_records(vec![(key_of(&fleet.instance), None)]).await;
    }
}

async fn keep_announcing(worker: &Worker, fleet: &Fleet, config_topic: &ConfigTopic) {
    let mut written_at = Instant::now();
    let mut absent_since = BTreeMap::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        // A worker that is in no group writes nothing, so it needs no permission to.
        let Some(roster) = fleet.roster() else { continue };
        let stored = config_topic.announcements();
        let mut records = removals(fleet, &roster, &stored, &mut absent_since);
        let current = announcement_of(worker);
        let is_due = stored.get(&fleet.instance).is_none_or(|earlier| {
            !earlier.has_same_duties(&current)
                || (written_at.elapsed() >= FIGURES_INTERVAL && to_json(earlier) != to_json(&current))
        });
        if is_due {
            records.push((key_of(&fleet.instance), to_json(&current)));
            written_at = Instant::now();
        }
        if !records.is_empty()
            && let Err(fault) = config_topic.write_records(records).await
        {
            tokio::time::sleep(if fault.class == Class::Retry {
                RETRY_INTERVAL
            } else {
                REFUSED_RETRY_INTERVAL
            })
            .await;
        }
    }
}

fn announcement_of(worker: &Worker) -> Announcement {
    let members = worker.members();
    let entries = members.iter().filter_map(|member| {
        let mut entry = worker.entry(member, member.connector.as_deref()?);
        if let Some(report) = &mut entry.report {
            // Keys are the application's data, and there can be thousands of topics.
            report.hot_keys.clear();
            report.skews.clear();
        }
        Some((member.name.clone(), entry))
    });
    Announcement::new(&worker.id, entries.collect())
}

fn to_json(announcement: &Announcement) -> Option<Vec<u8>> {
    serde_json::to_vec(announcement).ok()
}

/// Returns a tombstone for each worker that has been gone for long. Only the group's first member writes these.
fn removals(
    fleet: &Fleet,
    roster: &Roster,
    stored: &Announcements,
    absent_since: &mut BTreeMap<String, Instant>,
) -> Vec<StoredRecord> {
    let absent = stored.keys().filter(|instance| !roster.members.contains(*instance));
    let since = |instance: &String| {
        (instance.clone(), absent_since.get(instance).copied().unwrap_or_else(Instant::now))
    };
    *absent_since = absent.map(since).collect();
    let is_first = roster.members.first() == Some(&fleet.instance);
    let gone = absent_since.iter().filter(|(_, since)| is_first && since.elapsed() >= ABSENCE_LIMIT);
    gone.map(|(instance, _)| (key_of(instance), None)).collect()
}
