//! The `outfall` binary.

fn main() {
    outfall::tune_allocator();
    let status = outfall::main();
    outfall::exit_immediately(status)
}
