//! Decides whether the producer or the consumers must deploy first after a schema change.

use super::difference::Difference;
use super::finding::Verdict;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeploymentOrder {
    Any,
    ConsumersFirst,
    ProducerFirst,
    NoneIsSafe,
    CannotTell,
}

impl DeploymentOrder {
    /// Finds the order that is safe for all of these differences.
    pub fn of(differences: &[Difference]) -> DeploymentOrder {
        if differences.iter().any(Difference::changes_meaning) {
            return DeploymentOrder::NoneIsSafe;
        }
        let backward = Verdict::worst(differences.iter().flat_map(|difference| &difference.backward));
        let forward = Verdict::worst(differences.iter().flat_map(|difference| &difference.forward));
        match (backward, forward) {
            (Verdict::Compatible, Verdict::Compatible) => DeploymentOrder::Any,
            (Verdict::Compatible, _) => DeploymentOrder::ConsumersFirst,
            (_, Verdict::Compatible) => DeploymentOrder::ProducerFirst,
            (Verdict::Incompatible, Verdict::Incompatible) => DeploymentOrder::NoneIsSafe,
            _ => DeploymentOrder::CannotTell,
        }
    }

    /// The value of `deployment` in the JSON output of `outfall contracts diff`.
    pub fn name(self) -> &'static str {
        match self {
            DeploymentOrder::Any => "any",
            DeploymentOrder::ConsumersFirst => "consumers-first",
            DeploymentOrder::ProducerFirst => "producer-first",
            DeploymentOrder::NoneIsSafe => "none",
            DeploymentOrder::CannotTell => "cannot-tell",
        }
    }

    pub fn advice(self) -> &'static str {
        match self {
            DeploymentOrder::Any => "Producers and consumers can deploy in any order.",
            DeploymentOrder::ConsumersFirst => "Deploy every consumer first, and then the producer.",
            DeploymentOrder::ProducerFirst => {
                "Deploy the producer first, and each consumer once it has read the old events."
            }
            DeploymentOrder::NoneIsSafe => {
                "No order of deployment is safe. Add a new field, or a new version of the event."
            }
            DeploymentOrder::CannotTell => "Cannot tell which side must deploy first.",
        }
    }
}
