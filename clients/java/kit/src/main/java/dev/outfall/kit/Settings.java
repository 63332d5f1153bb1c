package dev.outfall.kit;

import java.time.Duration;
import java.util.Optional;
import java.util.function.Function;
import java.util.function.UnaryOperator;

/**
 * Which version of a service this consumer is, and how it reaches the route map.
 *
 * @param service the service's name in the route map, or null for the name of the baseline's consumer group
 * @param sandbox the sandbox's id or name, or null for the baseline
 * @param routesUrl the route map's URL, or a comma-separated list of its instances. With null, a baseline handles every
 * record, and a sandbox refuses to start.
 * @param token the route map's API token, or null if it requires none
 * @param startTimeout how long a starting sandbox waits to appear in the route map
 */
public record Settings(String service, String sandbox, String routesUrl, String token, Duration startTimeout) {
    /** Reads the variables that {@link #from} lists from this process's environment. */
    public static Settings fromEnv() {
        return from(System::getenv);
    }

    /**
     * Looks up OUTFALL_SERVICE, OUTFALL_SANDBOX, OUTFALL_ROUTES_URL and OUTFALL_API_TOKEN. An empty variable counts as
     * unset. SIGNADOT_SANDBOX_NAME is used if OUTFALL_SANDBOX is unset.
     */
    public static Settings from(UnaryOperator<String> variables) {
        Function<String, Optional<String>> read =
                name -> Optional.ofNullable(variables.apply(name)).map(String::strip).filter(text -> !text.isEmpty());
        return new Settings(
                read.apply("OUTFALL_SERVICE").orElse(null),
                read.apply("OUTFALL_SANDBOX").or(() -> read.apply("SIGNADOT_SANDBOX_NAME")).orElse(null),
                read.apply("OUTFALL_ROUTES_URL").orElse(null),
                read.apply("OUTFALL_API_TOKEN").orElse(null),
                Duration.ofSeconds(60));
    }

    /** Omits the token and the URL, so that the settings can be logged. */
    @Override
    public String toString() {
        return "Settings[service=" + service + ", sandbox=" + sandbox + "]";
    }
}
