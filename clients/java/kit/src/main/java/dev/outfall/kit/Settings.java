package dev.outfall.kit;

import java.time.Duration;
import java.util.Optional;
import java.util.function.Function;
import java.util.function.UnaryOperator;

/**
 * What a gate is told by its environment.
 *
 * @param service null for the name of the baseline's group
 * @param sandbox an id or a name; null for the baseline
 * @param routesUrl one route map, or several replicas with commas between them; null lets every record pass
 * @param token null if the route map wants none
 * @param startTimeout how long a sandbox waits for the route map to know it
 */
public record Settings(String service, String sandbox, String routesUrl, String token, Duration startTimeout) {
    /** From this process's variables. */
    public static Settings fromEnv() {
        return from(System::getenv);
    }

    /** From OUTFALL_SERVICE, OUTFALL_SANDBOX or else SIGNADOT_SANDBOX_NAME, OUTFALL_ROUTES_URL and OUTFALL_API_TOKEN. */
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

    @Override
    public String toString() {
        return "Settings[service=" + service + ", sandbox=" + sandbox + "]";
    }
}
