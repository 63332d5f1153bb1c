fn main() {
    let status = outfall::cli::main();
    // SAFETY: all output is flushed. Exit handlers are skipped, because OpenSSL's would free memory
    // that a Kafka client, still closing on another thread, may be using.
    unsafe { libc::_exit(status.into()) }
}
