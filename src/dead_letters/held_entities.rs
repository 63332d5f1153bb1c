//! The entities that have an event waiting as a dead letter.
//!
//! Entities are remembered by hash, so memory does not grow with the keys' size, and a collision only
//! holds one event too many.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use outfall_core::event::{DeadLetter, Entity};

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

#[derive(Clone, Copy)]
struct EntityHash {
    key: u64,
    /// `None`: the event has no legal topic, so it may be meant for any.
    topic: Option<u64>,
}

impl EntityHash {
    /// An event without a key belongs to no entity.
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

    fn contains(&self, EntityHash { key, topic }: EntityHash) -> bool {
        let is_on = |topic| self.keys_on_topics.contains(&(key, topic));
        self.keys.contains(&key) && (topic.is_none() || is_on(topic) || is_on(None))
    }
}

/// What one waiting event holds back.
#[derive(Clone, Copy)]
pub struct Hold {
    /// The entity that it was stored with, and the one that it has now.
    entities: [Option<EntityHash>; 2],
    is_bad: bool,
}

impl Hold {
    pub fn of(letter: &DeadLetter, entity_now: &Entity) -> Hold {
        Hold { entities: [&letter.entity, entity_now].map(EntityHash::of), is_bad: letter.cause.is_some() }
    }
}

#[derive(Default)]
pub struct HeldEntities {
    waiting: EntitySet,
    behind_bad_events: EntitySet,
    /// How many events wait.
    pub count: u64,
    /// How many of those are bad, or behind one that is. The others were behind a discarded event,
    /// and go out when the stream comes to the discard. So only these count towards the limit.
    pub stuck: u64,
}

impl HeldEntities {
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

    pub(super) fn is_stuck(&self, hold: &Hold) -> bool {
        hold.is_bad
            || hold.entities.into_iter().flatten().any(|entity| self.behind_bad_events.contains(entity))
    }

    pub fn holds(&self, entity: &Entity) -> bool {
        self.holds_parts(entity.topic.as_deref().map(str::as_bytes), entity.key.as_deref())
    }

    pub fn holds_parts(&self, topic: Option<&[u8]>, key: Option<&[u8]>) -> bool {
        self.count > 0 && EntityHash::new(topic, key).is_some_and(|entity| self.waiting.contains(entity))
    }
}
