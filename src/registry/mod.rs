//! The client for a schema registry. It uses only the routes of Confluent's API that other registries have
//! too. Every call blocks until the registry has answered.
//!
//! - `settings`: the `[registry]` section of a connector file.
//! - `connection`: sends a request, retries it, and turns a failure into a fault.
//! - `client`: one method for each route.
//! - `subjects`: the names of subjects, and their contexts.
//! - `apicurio`: Apicurio's own routes, for connectors whose records carry its ids.
//! - `references`: converts schemas that span several files to and from the registry's form.
//! - `review`: checks a contract's schema against the earlier versions of its subject.
//! - `register`: registers the schemas that pass the review.
//! - `derived`: gets ids for the schemas that are derived from tables' columns.
//! - `schema_cache`: fetches schemas by id, to decode records that are read back from Kafka.

mod apicurio;
mod client;
mod connection;
mod derived;
mod references;
mod register;
mod review;
mod schema_cache;
mod settings;
mod subjects;

pub use client::Registry;
pub use connection::APICURIO_PATH;
pub use derived::{DerivedSchemas, Standing, parse_derived};
pub use register::unregistered_fault;
pub use review::Review;
pub use schema_cache::{Decoded, SchemaCache};
pub use settings::Settings;
pub use subjects::value_subject;
