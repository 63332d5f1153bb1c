//! Finds the number of each column in a `Relation` message, which has only names and types.
//!
//! Postgres never reorders columns, and adds new ones only at the end. So the message lists a rising sequence of
//! numbers, and the readings before and after it limit which ones. Names are not trusted, because a migration can
//! swap them. They count only for a column that nothing has altered between the two readings.
//!
//! Usually one sequence is left. If a column was dropped and another was added, there may be several: between
//! `(id, ssn)` and `(id, note)`, the second column of a message may be either.

use super::definition::{Attribute, TableDefinition, precedes};
use crate::pgoutput::RelationColumn;

/// The readings around a change. `before` is `None` if there is no earlier one, and `after` if the table is dropped.
#[derive(Clone, Copy)]
pub(super) struct Bounds<'a> {
    pub before: Option<&'a TableDefinition>,
    pub after: Option<&'a TableDefinition>,
}

/// The numbers that one column of the message may have. Both lists are empty if nothing is known of the table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Candidates {
    /// Every number that the readings allow. Whether the column is withheld depends on all of them.
    pub possible: Vec<u16>,
    /// Those that also fit the order of the transaction ids and the names. The first is the best guess.
    pub likely: Vec<u16>,
}

/// Whether the message has the column with a certain number.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Never,
    Always,
    Maybe,
    /// The column may not have been added yet. In that case the message has no higher number either.
    OnceAdded,
}

#[derive(Clone, Copy)]
struct Slot<'a> {
    presence: Presence,
    /// The name and the type that the column must have, if they are known.
    pinned: Option<&'a Attribute>,
}

/// Returns the candidates for each of `columns`, which the transaction `xid` has written.
pub(super) fn align(columns: &[RelationColumn], bounds: Bounds<'_>, xid: u32) -> Vec<Candidates> {
    // With only one reading, nothing can be proved. A message that equals it is taken at its word.
    if let (Some(only), None) | (None, Some(only)) = (bounds.before, bounds.after)
        && is_exactly(columns, only)
    {
        let single = |attribute: &Attribute| vec![attribute.number];
        let numbers = only.streamed_attributes().map(single);
        return numbers.map(|number| Candidates { possible: number.clone(), likely: number }).collect();
    }
    if bounds.before.is_none() && bounds.after.is_none() {
        return vec![Candidates::default(); columns.len()];
    }

    let slots = slots(bounds, columns.len());
    // A publication's column list can leave out any column, and after a restore the readings may be out of order.
    let optional = Vec::from_iter(slots.iter().map(|slot| Slot { presence: Presence::Maybe, ..*slot }));
    let possible = solve(columns, &slots)
        .or_else(|| solve(columns, &optional))
        .unwrap_or_else(|| vec![Vec::from_iter(1..=slots.len() as u16); columns.len()]);
    let by_xid = solve(columns, &narrow_by_xid(slots, bounds, xid)).unwrap_or_else(|| possible.clone());

    let mut candidates = Vec::new();
    for ((column, possible), mut likely) in columns.iter().zip(possible).zip(by_xid) {
        let has_name = |number: &u16| {
            let mut known =
                [bounds.before, bounds.after].into_iter().filter_map(|side| side?.attribute(*number));
            known.any(|attribute| attribute.column.name == column.name)
        };
        if likely.iter().any(has_name) {
            likely.retain(has_name);
        }
        candidates.push(Candidates { possible, likely });
    }
    candidates
}

/// Whether the message has exactly the columns of `definition`.
pub(super) fn is_exactly(columns: &[RelationColumn], definition: &TableDefinition) -> bool {
    let attributes = definition.streamed_attributes();
    attributes.clone().count() == columns.len() && attributes.zip(columns).all(|(a, b)| is_same(a, b))
}

fn is_same(attribute: &Attribute, column: &RelationColumn) -> bool {
    attribute.column.name == column.name && has_type(attribute, column)
}

pub(super) fn has_type(attribute: &Attribute, column: &RelationColumn) -> bool {
    attribute.type_oid == column.type_oid && attribute.type_modifier == column.modifier
}

/// Returns what the readings prove about each number, counted from 1.
fn slots(bounds: Bounds<'_>, column_count: usize) -> Vec<Slot<'_>> {
    let last_before = bounds.before.map_or(0, TableDefinition::last_number);
    let last = match bounds.after {
        Some(after) => after.last_number().max(last_before),
        None => last_before.saturating_add(column_count as u16),
    };
    let slot = |number: u16| {
        let old = bounds.before.and_then(|before| before.attribute(number));
        let new = bounds.after.and_then(|after| after.attribute(number));
        let presence = match (old, new) {
            (None, _) if number <= last_before => Presence::Never,
            // The stream has a generated column only if the publication asks for it.
            _ if old.or(new).is_some_and(|attribute| attribute.is_generated) => Presence::Maybe,
            (Some(_), Some(_)) => Presence::Always,
            (None, Some(_)) => Presence::OnceAdded,
            (_, None) => Presence::Maybe,
        };
        let pinned = new.filter(|new| old.is_some_and(|old| old.xid == new.xid));
        Slot { presence, pinned }
    };
    (1..=last).map(slot).collect()
}

/// Adds the assumption that transactions took effect in the order of their ids. That is nearly always so, but a long
/// transaction can write after one that began later.
fn narrow_by_xid<'a>(mut slots: Vec<Slot<'a>>, bounds: Bounds<'a>, xid: u32) -> Vec<Slot<'a>> {
    let Some(after) = bounds.after else { return slots };
    for attribute in after.attributes.iter().filter(|attribute| precedes(attribute.xid, xid)) {
        let slot = &mut slots[usize::from(attribute.number) - 1];
        slot.pinned = Some(attribute);
        if slot.presence == Presence::OnceAdded {
            slot.presence = Presence::Always;
        }
    }
    for dropped in &after.dropped_columns {
        let slot = &mut slots[usize::from(dropped.number) - 1];
        let old = bounds.before.and_then(|before| before.attribute(dropped.number));
        if precedes(dropped.xid, xid) {
            slot.presence = Presence::Never;
        } else if dropped.xid != xid && slot.presence == Presence::Maybe {
            slot.presence = match old {
                Some(old) if old.is_generated => Presence::Maybe,
                Some(_) => Presence::Always,
                None => Presence::OnceAdded,
            };
        }
    }
    slots
}

/// Returns, for each column, every number that it has in some sequence that fits `slots`. Returns `None` if no
/// sequence fits.
fn solve(columns: &[RelationColumn], slots: &[Slot<'_>]) -> Option<Vec<Vec<u16>>> {
    let count = columns.len();
    // In both closures, `used` columns of the message have been given lower numbers than `slot`.
    let can_take = |slot: &Slot<'_>, used: usize| {
        used < count
            && slot.presence != Presence::Never
            && slot.pinned.is_none_or(|attribute| is_same(attribute, &columns[used]))
    };
    let can_skip = |slot: &Slot<'_>, used: usize| match slot.presence {
        Presence::Never | Presence::Maybe => true,
        Presence::OnceAdded => used == count,
        Presence::Always => false,
    };

    // `reachable[index]` lists how many columns the slots before `index` can have used.
    let mut reachable = vec![vec![0]];
    for (index, slot) in slots.iter().enumerate() {
        let mut next = Vec::new();
        for &used in &reachable[index] {
            if can_skip(slot, used) {
                next.push(used);
            }
            if can_take(slot, used) {
                next.push(used + 1);
            }
        }
        next.dedup();
        reachable.push(next);
    }
    if !reachable[slots.len()].contains(&count) {
        return None;
    }

    // Going backwards, `complete` lists the counts from which the remaining slots can use up the message.
    let mut numbers = vec![Vec::new(); count];
    let mut complete = vec![count];
    for (index, slot) in slots.iter().enumerate().rev() {
        let mut earlier = Vec::new();
        for &used in &reachable[index] {
            let is_taken = can_take(slot, used) && complete.binary_search(&(used + 1)).is_ok();
            if is_taken {
                numbers[used].push(index as u16 + 1);
            }
            if is_taken || (can_skip(slot, used) && complete.binary_search(&used).is_ok()) {
                earlier.push(used);
            }
        }
        complete = earlier;
    }
    for candidates in &mut numbers {
        candidates.reverse();
    }
    Some(numbers)
}

#[cfg(test)]
mod tests;
