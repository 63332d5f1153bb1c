//! A record's header, before it is part of a batch.

#[derive(Clone, Debug)]
pub struct Header {
    pub name: String,
    /// `None` is a null value.
    pub value: Option<Vec<u8>>,
}
