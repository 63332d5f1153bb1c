//! The `[types]` settings, which choose among the representations that Debezium offers for some Postgres
//! types.

/// How to write the types that have more than one representation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Types {
    pub decimals: Decimals,
    pub times: Times,
    pub binary: Binary,
    /// An interval is ISO 8601 text, instead of a number of microseconds.
    pub intervals_as_text: bool,
    /// An hstore is a map, instead of a string that holds JSON.
    pub hstore_as_map: bool,
    /// Every value has Debezium's form, even where that form stands for another value.
    pub is_lossy: bool,
}

/// How `numeric` and `money` are written. This is Debezium's `decimal.handling.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Decimals {
    /// The unscaled value as bytes, in two's complement.
    #[default]
    Precise,
    Double,
    String,
}

/// How `date`, `time` and `timestamp` are written. This is Debezium's `time.precision.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Times {
    /// Milliseconds if the column has at most three fractional digits, and otherwise microseconds.
    #[default]
    Adaptive,
    /// Like `Adaptive`, except that `time` is always in microseconds.
    AdaptiveTimeMicroseconds,
    /// Kafka Connect's own logical types, which have a precision of milliseconds.
    Connect,
    IsoString,
    Microseconds,
    Nanoseconds,
}

/// How `bytea` is written. This is Debezium's `binary.handling.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binary {
    #[default]
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}
