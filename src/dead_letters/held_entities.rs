//! The entities that have an event waiting as a dead letter.
//!
//! Only a hash of each entity is kept, so memory does not grow with the size of the keys. A hash collision is safe:
//! it holds back an event that could have been published, and never lets one through too early.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use outfall_core::event::{DeadLetter, Entity};

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

#[derive(Clone, Copy)]
struct EntityHash {
    key: u64,
    /// `None` if the event has no legal topic. Such an event may be meant for any topic, so it matches all of them.
    topic: Option<u64>,
}

impl EntityHash {
    /// Returns `None` for an event without a key, which belongs to no entity.
    fn new(topic: Option<&[u8]>, key: Option<&[u8]>) -> Option<EntityHash> {
        Some(EntityHash { key: HASHER.hash_one(key?), topic: topic.map(|topic| HASHER.hash_one(topic)) })
    }

    fn of(entity: &Entity) -> Option<EntityHash> {
        EntityHash::new(entity.topic.as_deref().map(str::as_bytes), entity.key.as_deref())
    }
}

#[derive(Default)]
struct EntitySet {
    keys: HashSet<u64>,
    keys_on_topics: HashSet<(u64, Option<u64>)>,
}

impl EntitySet {
    fn insert(&mut self, EntityHash { key, topic }: EntityHash) {
        self.keys.insert(key);
        self.keys_on_topics.insert((key, topic));
    }

    /// An entity without a topic, on either side of the comparison, matches its key on every topic.
    fn contains(&self, EntityHash { key, topic }: EntityHash) -> bool {
        let is_on = |topic| self.keys_on_topics.contains(&(key, topic));
        self.keys.contains(&key) && (topic.is_none() || is_on(topic) || is_on(None))
    }
}

/// The entities whose later events one waiting event holds back.
#[derive(Clone, Copy)]
pub struct Hold {
    /// The entity that the event was stored with, and its current entity. They can differ after a correction, or
    /// after a change to the connector file.
    entities: [Option<EntityHash>; 2],
    is_bad: bool,
}

impl Hold {
    pub fn of(dead_letter: &DeadLetter, current_entity: &Entity) -> Hold {
        Hold {
            entities: [&dead_letter.entity, current_entity].map(EntityHash::of),
            is_bad: dead_letter.cause.is_some(),
        }
    }
}

#[derive(Default)]
pub struct HeldEntities {
    /// The entities of all waiting events.
    waiting: EntitySet,
    /// The entities of the events that `stuck` counts.
    behind_bad_events: EntitySet,
    /// How many events are waiting.
    pub count: u64,
    /// How many of the waiting events are bad, or are held behind a bad one. Only these count towards the limit on
    /// dead letters. The others were held behind an event that has been discarded, and are published as soon as
    /// the stream reaches the discard's signal.
    pub stuck: u64,
}

impl HeldEntities {
    /// Adds a waiting event. `entities` has the entity that the event was stored with, and its current entity.
    pub fn add_event(&mut self, entities: [&Entity; 2], is_bad: bool) {
        self.add(&Hold { entities: entities.map(EntityHash::of), is_bad });
    }

    pub(super) fn add(&mut self, hold: &Hold) {
        let is_stuck = self.is_stuck(hold);
        self.count += 1;
        self.stuck += u64::from(is_stuck);
        for entity in hold.entities.into_iter().flatten() {
            self.waiting.insert(entity);
            if is_stuck {
                self.behind_bad_events.insert(entity);
            }
        }
    }

    /// Returns whether the event is bad, or would be held behind a bad one.
    pub(super) fn is_stuck(&self, hold: &Hold) -> bool {
        hold.is_bad
            || hold.entities.into_iter().flatten().any(|entity| self.behind_bad_events.contains(entity))
    }

    /// Returns whether an event of `entity` is waiting.
    pub fn holds(&self, entity: &Entity) -> bool {
        self.holds_key(entity.topic.as_deref().map(str::as_bytes), entity.key.as_deref())
    }

    /// Like [`HeldEntities::holds`], for a borrowed topic and key. It hashes nothing while no event is waiting.
    pub fn holds_key(&self, topic: Option<&[u8]>, key: Option<&[u8]>) -> bool {
        self.count > 0 && EntityHash::new(topic, key).is_some_and(|entity| self.waiting.contains(entity))
    }
}
