//! The error for a file that has no usable config.

pub struct FormError {
    /// Completes a sentence that starts with the file's name.
    pub cause: String,
    pub fix: &'static str,
}

impl From<String> for FormError {
    fn from(cause: String) -> FormError {
        let fix =
            "Correct the file. It must be in a form that Kafka Connect, Strimzi or Debezium Server accepts.";
        FormError { cause, fix }
    }
}
