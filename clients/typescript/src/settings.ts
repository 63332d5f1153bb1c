/** The settings that tell a gate which version it is, and where the route map is. */

export interface Logger {
  info(message: string): void;
  warn(message: string): void;
}

/** Which version of a service this consumer is, and how it reaches the route map. */
export interface Settings {
  /** The service's name in the route map. The default is the name of the baseline's consumer group. */
  service?: string;
  /** The sandbox's id or name. Without it, this consumer is the baseline. */
  sandbox?: string;
  /**
   * The route map's URL, or a comma-separated list of its instances. Without it, a baseline handles every record,
   * and a sandbox refuses to start.
   */
  routesUrl?: string;
  /** The route map's API token, if it requires one. */
  token?: string;
  /** How long a starting sandbox waits to appear in the route map. The default is 60 s. */
  startTimeoutMs?: number;
  /** Where the kit reports outages. The default is `console`. */
  logger?: Logger;
}

/** Reads the settings from the environment. An empty variable counts as unset. */
export function settingsFromEnv(env: Record<string, string | undefined> = process.env): Settings {
  const read = (name: string): string | undefined => env[name]?.trim() || undefined;
  return {
    service: read("OUTFALL_SERVICE"),
    sandbox: read("OUTFALL_SANDBOX") ?? read("SIGNADOT_SANDBOX_NAME"),
    routesUrl: read("OUTFALL_ROUTES_URL"),
    token: read("OUTFALL_API_TOKEN"),
  };
}
