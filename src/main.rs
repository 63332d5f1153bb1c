fn main() {
    // librdkafka makes seven small allocations for each record and frees them on another thread. With
    // glibc's fast bins that costs a fifth more CPU. Other allocators gain the same, in 25 MB more.
    #[cfg(target_env = "gnu")]
    // SAFETY: no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_MXFAST, 0);
    }
    let status = outfall::cli::main();
    // SAFETY: all output is flushed. Exit handlers are skipped, because OpenSSL's would free memory
    // that a Kafka client, still closing on another thread, may be using.
    unsafe { libc::_exit(status.into()) }
}
