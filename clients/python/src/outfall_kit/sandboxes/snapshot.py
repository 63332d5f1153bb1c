"""The route map's snapshots, and the rule that finds a record's owner in one.

A partition's seal is an end offset that the route map has recorded. A claim starts and ends only at the
current seal, and the seal only rises. The owner of a record below the seal can therefore never change. All
versions of a service agree on that owner, however old their snapshots are.
"""

import json
from dataclasses import dataclass
from typing import Any

BASELINE = "baseline"

# An offset for each partition. A partition that is not listed did not exist yet, so its offset is 0.
Offsets = dict[int, int]


@dataclass(frozen=True, slots=True)
class Claim:
    """Assigns the offsets from `start` up to `end` to a sandbox. `end` is None while the claim is open."""

    sandbox: str
    start: Offsets
    end: Offsets | None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The seals and claims of one topic at one moment."""

    store: str
    """An id that changes when the service is reset."""
    sealed: Offsets
    claims: dict[str, list[Claim]]
    """The claims of each routing key."""

    @staticmethod
    def parse(reply: bytes, service: str, topic: str) -> "Snapshot":
        """Parses the route map's reply. Raises ValueError unless it is a complete snapshot of this service
        and topic.
        """
        try:
            document = json.loads(reply)
            claims: dict[str, list[Claim]] = {}
            # Put the newest claim first, because most lookups are for recent records.
            for claim in reversed(document["claims"]):
                key = claim["key"]
                sandbox = claim["sandbox"]
                start = claim["start"]
                end = claim.get("end")
                if topic in start:
                    end = None if end is None else _parse_offsets(end.get(topic, {}))
                    claims.setdefault(key, []).append(Claim(sandbox, _parse_offsets(start[topic]), end))
            if document["service"] == service:
                return Snapshot(document["store"], _parse_offsets(document["sealed"][topic]), claims)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            pass
        raise ValueError("the reply is malformed, or does not match the request")

    def owner(self, partition: int, offset: int, key: str | None) -> str | None:
        """Returns BASELINE or a sandbox's id, or None if only a newer snapshot can name the owner."""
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


def _parse_offsets(partitions: Any) -> Offsets:
    return {int(partition): int(offset) for partition, offset in partitions.items()}
