//! The steps of a sandbox's life that somebody asks for. The janitor takes the rest.

use outfall_core::fault::{Code, Fault};
use outfall_core::text::{closest_match, quoted};
use outfall_kit::snapshot::Offsets;
use serde::{Deserialize, Serialize};

use super::ledger::{Sandbox, State};
use super::leftovers::Leftovers;
use super::request::{Creation, Release, Renewal};
use super::route_map::{RouteMap, decode, new_store, now};
use crate::kafka::Range;
use crate::kafka::groups::Group;

/// A sandbox, and from the end of its drain on, what it has left unhandled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    #[serde(flatten)]
    pub leftovers: Leftovers,
}

impl RouteMap {
    pub async fn create(&self, service: &str, creation: &Creation) -> Result<Sandbox, Fault> {
        self.establish(&creation.sandbox(service, false, now())?).await
    }

    /// The group is pinned before any claim begins, and at offsets that are not above the claim's start.
    /// So it reaches every record that it owns.
    pub(super) async fn establish(&self, wanted: &Sandbox) -> Result<Sandbox, Fault> {
        let service = &wanted.service;
        let (earlier, ends) = (self.ledger(service).await?, self.ends(&wanted.topics).await?);
        if let Some((topic, _)) =
            ends.iter().find(|(_, partitions)| partitions.is_empty() && !wanted.is_mirrored)
        {
            return Err(self.no_such_topic(topic).await);
        }
        earlier.require_same_history(&ends)?;
        let begun = self
            .change(service, |ledger| ledger.seal(&ends).and_then(|()| ledger.begin(wanted, now())))
            .await?;
        let open = async {
            if begun.state == State::Pinning {
                Group::open(&self.kafka, begun.group.clone()).await?.start_at_ends(&ranges_to(&ends)).await?;
            }
            self.reclaim(&begun.id, wanted).await
        };
        let outcome = open.await;
        if outcome.is_err() && begun.id == wanted.id {
            let _ = self
                .change(service, |ledger| {
                    ledger.release(&begun.id, 0);
                    Ok(())
                })
                .await;
        }
        outcome
    }

    /// Gives the sandbox the keys, topics and end of `wanted`, from the topics' present ends on.
    pub(super) async fn reclaim(&self, id: &str, wanted: &Sandbox) -> Result<Sandbox, Fault> {
        let ends = self.ends(&wanted.topics).await?;
        self.change(&wanted.service, |ledger| {
            ledger.seal(&ends)?;
            ledger.open(id, wanted)?;
            ledger.find(id).cloned()
        })
        .await
    }

    pub async fn renew(&self, service: &str, name: &str, renewal: &Renewal) -> Result<Sandbox, Fault> {
        let until = renewal.until(now())?;
        self.change(service, |ledger| {
            let old = ledger.find(name)?.clone();
            if old.state != State::Pinning {
                ledger.open(&old.id, &Sandbox { until: old.until.map(|_| until), ..old.clone() })?;
            }
            ledger.find(&old.id).cloned()
        })
        .await
    }

    /// Ends the claims, and leaves the drain to the janitor.
    pub async fn release(&self, service: &str, name: &str, release: &Release) -> Result<Sandbox, Fault> {
        let (until, sandbox) = (release.until(now())?, self.ledger(service).await?.find(name)?.clone());
        let ends = self.ends(&sandbox.topics).await?;
        let released = self.change(service, |ledger| {
            ledger.seal(&ends)?;
            ledger.release(&sandbox.id, until);
            ledger.find(&sandbox.id).cloned()
        });
        released.await.inspect(|_| self.has_work.notify_one())
    }

    pub async fn standing(&self, service: &str, name: &str) -> Result<Standing, Fault> {
        let sandbox = self.ledger(service).await?.find(name)?.clone();
        let stored = if sandbox.state >= State::Closing {
            self.store.abandoned(service, &sandbox.id).await?
        } else {
            None
        };
        Ok(Standing {
            sandbox,
            leftovers: stored.map(|text| decode(service, &text)).transpose()?.unwrap_or_default(),
        })
    }

    /// Of one service, or of all.
    pub async fn list(&self, service: Option<&str>, with_released: bool) -> Result<Vec<Sandbox>, Fault> {
        let mut all = Vec::new();
        for service in self
            .store
            .services(None)
            .await?
            .iter()
            .filter(|name| service.is_none_or(|wanted| wanted == *name))
        {
            let book = self.ledger(service).await?.book;
            all.extend(
                book.sandboxes
                    .iter()
                    .filter(|sandbox| with_released || sandbox.state != State::Released)
                    .cloned(),
            );
        }
        Ok(all)
    }

    pub async fn reset(&self, service: &str) -> Result<(), Fault> {
        let forgotten = self.change(service, |ledger| {
            let book = ledger.book.clone();
            ledger.reset(new_store()).map(|()| book)
        });
        for sandbox in &forgotten.await?.sandboxes {
            self.store.forget_abandoned(service, &sandbox.id).await?;
        }
        tracing::warn!("the service {} has been reset", quoted(service));
        Ok(())
    }

    async fn no_such_topic(&self, topic: &str) -> Fault {
        let all = self.with_metadata_client(async |scout| scout.topics().await).await.unwrap_or_default();
        let fix = closest_match(topic, all.iter().map(|(name, _)| &**name))
            .map_or("Create it first.".into(), |near| format!("Did you mean {}?", quoted(near)));
        Fault::new(Code::NotFound, format!("the topic {} does not exist", quoted(topic)), fix)
    }
}

fn ranges_to(ends: &Offsets) -> Vec<Range> {
    let of_topic =
        |(topic, ends): (&String, &std::collections::BTreeMap<i32, outfall_kit::snapshot::Offset>)| {
            ends.iter()
                .map(|(partition, end)| Range {
                    topic: topic.clone(),
                    partition: *partition,
                    start: 0,
                    end: end.0,
                })
                .collect::<Vec<_>>()
        };
    ends.iter().flat_map(of_topic).collect()
}
