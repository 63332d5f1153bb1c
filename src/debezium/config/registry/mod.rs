//! Translates the converters that keep their schemas in a registry.
//!
//! Each of their options gives the same bytes in Outfall, or is refused.
//!
//! - `confluent` and `apicurio` know the options of each maker's converters.
//! - `options` reads the options of one converter.
//! - `section` collects the keys of `[registry]`.
//! - `converter` is what a converter comes down to.

pub mod apicurio;
pub mod confluent;
mod converter;
mod options;
mod section;
#[cfg(test)]
mod tests;

pub use converter::RegistryConverter;
pub use options::ConverterOptions;
