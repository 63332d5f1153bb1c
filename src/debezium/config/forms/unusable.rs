//! The error for a file that has no usable config.

pub struct Unusable {
    /// Completes a sentence that starts with the file's name.
    pub cause: String,
    pub fix: &'static str,
}

impl From<String> for Unusable {
    fn from(cause: String) -> Unusable {
        let fix =
            "Correct the file. It must be in a form that Kafka Connect, Strimzi or Debezium Server accepts.";
        Unusable { cause, fix }
    }
}
