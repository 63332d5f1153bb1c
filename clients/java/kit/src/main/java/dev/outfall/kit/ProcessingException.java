package dev.outfall.kit;

/** Why a processor has stopped. The record that it names has not been committed. */
public final class ProcessingException extends RuntimeException {
    private static final long serialVersionUID = 1;

    ProcessingException(String message, Throwable cause) {
        super(message, cause);
    }
}
