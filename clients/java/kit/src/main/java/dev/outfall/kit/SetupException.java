package dev.outfall.kit;

/** The reason why a consumer cannot start. */
public final class SetupException extends RuntimeException {
    private static final long serialVersionUID = 1;

    /** Creates the exception, with a message that gives the cause and the fix. */
    public SetupException(String message) {
        super(message);
    }
}
