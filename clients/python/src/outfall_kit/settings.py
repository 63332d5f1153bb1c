"""What a gate is told by its environment."""

import os
from dataclasses import dataclass, field


class SetupError(Exception):
    """Why a consumer must not start."""


@dataclass(frozen=True)
class Settings:
    service: str | None = None
    """None: the name of the baseline's group."""
    sandbox: str | None = None
    """An id or a name. None: the baseline."""
    routes_url: str | None = None
    """One route map, or several replicas with commas between them. None: every record passes."""
    token: str | None = field(default=None, repr=False)
    start_timeout: float = 60.0
    """How many seconds a sandbox waits for the route map to know it."""

    @staticmethod
    def from_env() -> "Settings":
        return Settings(
            service=_read("OUTFALL_SERVICE"),
            sandbox=_read("OUTFALL_SANDBOX") or _read("SIGNADOT_SANDBOX_NAME"),
            routes_url=_read("OUTFALL_ROUTES_URL"),
            token=_read("OUTFALL_API_TOKEN"),
        )


def _read(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None
