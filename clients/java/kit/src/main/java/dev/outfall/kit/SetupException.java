package dev.outfall.kit;

/** Why a consumer must not start. */
public final class SetupException extends RuntimeException {
    private static final long serialVersionUID = 1;

    /** The message gives the cause and the next step. */
    public SetupException(String message) {
        super(message);
    }
}
