//! The `outfall` binary.

use outfall::{cli, kafka};

fn main() {
    kafka::tune_allocator();
    let status = cli::main();
    kafka::exit_immediately(status)
}
