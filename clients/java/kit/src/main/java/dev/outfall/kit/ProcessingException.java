package dev.outfall.kit;

/**
 * The reason why a running processor stopped. If the message names a record, its offset was not committed, so Kafka
 * delivers it again after a restart.
 */
public final class ProcessingException extends RuntimeException {
    private static final long serialVersionUID = 1;

    ProcessingException(String message, Throwable cause) {
        super(message, cause);
    }
}
