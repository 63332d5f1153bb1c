"""The processors, which handle each event once and in order, with retries and dead letters.

`dispatcher` polls Kafka and fills the `work_queue`, whose `window` decides which record may run next. Each
`worker` calls the handler in a transaction, and uses `inbox_store` and `dead_letters`. `pipeline` connects
these parts. `processor` runs the workers on threads, and `async_processor` runs them as asyncio tasks.
"""
