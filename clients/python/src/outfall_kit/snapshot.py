"""Who owns a record.

The route map places the ends of a claim only at its seal, and the seal only rises. So what a snapshot says
of an offset below its seal is final, and all versions agree, however old their snapshots are.
"""

import json
from dataclasses import dataclass
from typing import Any

BASELINE = "baseline"

Offsets = dict[int, int]


@dataclass(frozen=True, slots=True)
class Claim:
    sandbox: str
    start: Offsets
    end: Offsets | None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Of one topic. A partition that is not listed did not exist yet, so it stood at zero."""

    store: str
    sealed: Offsets
    claims: dict[str, list[Claim]]

    @staticmethod
    def parse(reply: bytes, service: str, topic: str) -> "Snapshot":
        """Raises ValueError unless the reply is a whole snapshot of this service and topic."""
        try:
            found = json.loads(reply)
            claims: dict[str, list[Claim]] = {}
            # The newest first, since most records are new.
            for claim in reversed(found["claims"]):
                key, sandbox, start, end = claim["key"], claim["sandbox"], claim["start"], claim.get("end")
                if topic in start:
                    end = None if end is None else _offsets(end.get(topic, {}))
                    claims.setdefault(key, []).append(Claim(sandbox, _offsets(start[topic]), end))
            if found["service"] == service:
                return Snapshot(found["store"], _offsets(found["sealed"][topic]), claims)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            pass
        raise ValueError("the reply is not what was asked for")

    def owner(self, partition: int, offset: int, key: str | None) -> str | None:
        """BASELINE or a sandbox's id. None: the record is not sealed, and a newer snapshot will tell."""
        if key is None:
            return BASELINE
        if offset >= self.sealed.get(partition, 0):
            return None
        for claim in self.claims.get(key, ()):
            if claim.start.get(partition, 0) <= offset and (
                claim.end is None or offset < claim.end.get(partition, 0)
            ):
                return claim.sandbox
        return BASELINE


EMPTY = Snapshot("", {}, {})


def _offsets(partitions: Any) -> Offsets:
    return {int(partition): int(offset) for partition, offset in partitions.items()}
