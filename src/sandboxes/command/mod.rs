//! `outfall routes serve`, which runs the route map, and `outfall sandbox`, which is a client of it.
//!
//! | File | Job |
//! |---|---|
//! | `arguments` | The subcommands and their flags |
//! | `serve` | `routes serve` |
//! | `sandbox` | The subcommands of `sandbox`, except for `exec` and `test` |
//! | `exec` | `sandbox exec` |
//! | `test` | `sandbox test` |
//! | `lease` | Keeps a sandbox for `exec` and `test`, and releases it |
//! | `process` | Starts and stops their commands |
//! | `client` | The requests to the route map |
//! | `output` | A sandbox, and the result of a release, as text |

pub mod arguments;
mod client;
mod exec;
mod lease;
mod output;
mod process;
pub mod sandbox;
pub mod serve;
mod test;
