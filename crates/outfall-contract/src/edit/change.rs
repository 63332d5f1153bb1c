//! The changes that can be made to a field, and the one operation on text that they come down to.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub enum Edit<'a> {
    /// Adds a field of this name after the field. It has the same type, is optional, and has no default value.
    AddCopy(&'a str),
    /// Lets a payload leave the field out in favour of the copy of this name. An Avro field is then null, so its
    /// default moves to the copy, for the payloads that have neither name.
    MakeOptionalFor(&'a str),
    /// Removes the field, after a copy of this name has taken its place. The copy gets its default.
    RemoveFor(&'a str),
}

/// Returns `text` with the bytes in `range` replaced.
pub fn replaced(text: &str, range: Range<usize>, replacement: &str) -> String {
    [&text[..range.start], replacement, &text[range.end..]].concat()
}
