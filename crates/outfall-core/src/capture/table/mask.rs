//! Masks, which publish something else in place of a column's value.

use crate::secret::Secret;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mask {
    /// A hash of the value with this salt.
    Hash(Secret),
    /// The value's first characters, up to this many.
    Truncate(usize),
    /// This text in place of every value.
    Replace(String),
}
