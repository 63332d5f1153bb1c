"""The settings that tell a gate which version it is, and where the route map is."""

import os
from dataclasses import dataclass, field


class SetupError(Exception):
    """The reason why a consumer cannot start, or why the kit cannot use a connection.

    The message gives the cause and the fix.
    """


@dataclass(frozen=True)
class Settings:
    """Which version of a service this consumer is, and how it reaches the route map."""

    service: str | None = None
    """The service's name in the route map. None means the name of the baseline's consumer group."""
    sandbox: str | None = None
    """The sandbox's id or name. None means that this consumer is the baseline."""
    routes_url: str | None = None
    """The route map's URL, or a comma-separated list of its instances. With None, a baseline handles every
    record, and a sandbox refuses to start.
    """
    token: str | None = field(default=None, repr=False)
    """The route map's API token, if it requires one."""
    start_timeout: float = 60.0
    """How many seconds a starting sandbox waits to appear in the route map."""

    @staticmethod
    def from_env() -> "Settings":
        """Reads the settings from the environment. An empty variable counts as unset."""
        return Settings(
            service=_read_variable("OUTFALL_SERVICE"),
            sandbox=_read_variable("OUTFALL_SANDBOX") or _read_variable("SIGNADOT_SANDBOX_NAME"),
            routes_url=_read_variable("OUTFALL_ROUTES_URL"),
            token=_read_variable("OUTFALL_API_TOKEN"),
        )


def _read_variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
