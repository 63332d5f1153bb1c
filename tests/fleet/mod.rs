//! Several workers with many connectors.
//!
//! - `spreading`: which worker runs which connector, and what each worker says of the others.
//! - `reloading`: files that change under a running worker.
//! - `isolation`: what a standby or a busy connector costs everyone else.
//! - `chart`: the Helm chart.

mod chart;
mod isolation;
mod reloading;
mod spreading;
