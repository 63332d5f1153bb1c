"""Reads a record's routing key and baggage from its headers, and writes baggage as a header.

The routing key is the `routing-key` member of the baggage, or else the `routing-key` header, or else the
`sd-routing-key` member that Signadot sets. Every version of a service must find the same key, so none of
these names can be configured.

OpenTelemetry's parser is not used, because it reads `+` as a space and drops whatever exceeds its limits.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import MappingProxyType
from urllib.parse import quote, unquote

ROUTING_KEY = "routing-key"
BAGGAGE = "baggage"
TRACEPARENT = "traceparent"
TRACESTATE = "tracestate"
_SIGNADOT_KEY = "sd-routing-key"
# The W3C standard's limits for one baggage header.
_MAX_MEMBERS = 64
_MAX_BYTES = 8192
_NAME = r"[-0-9A-Za-z._!#$%&'*+^`|~]+"
# Matches `name=value`. A value has percent escapes and printable ASCII, except space, `"`, `,`, `;` and `\`.
_MEMBER = re.compile(rf"[ \t]*({_NAME})[ \t]*=[ \t]*((?:[!#$&-+\--:<-\[\]-~]|%[0-9A-Fa-f]{{2}})+)[ \t]*")
_NO_MEMBERS: Mapping[str, str] = MappingProxyType({})

Header = tuple[str, bytes | None]


def read(headers: Iterable[Header] | None) -> Mapping[str, str]:
    """Returns a record's baggage members. The routing key is under ROUTING_KEY, whichever header it came
    from.

    Malformed members are ignored, and the last member of each name wins.
    """
    return scan(headers)[0]


def scan(headers: Iterable[Header] | None) -> tuple[Mapping[str, str], bool]:
    """Returns what `read` returns, and whether the record has a traceparent, in one pass over the headers."""
    baggage = key_header = b""
    has_trace = False
    for name, value in headers or ():
        # 7 and 11 are the lengths of the three names. This test rejects most other headers cheaply.
        if len(name) in (7, 11) and value:
            if name == BAGGAGE or (name != ROUTING_KEY and name.isascii() and name.lower() == BAGGAGE):
                baggage = baggage + b"," + value if baggage else value
            elif name == ROUTING_KEY or (name.isascii() and name.lower() == ROUTING_KEY):
                key_header = value
            elif name.lower() == TRACEPARENT:
                has_trace = True
    if not (baggage or key_header):
        return _NO_MEMBERS, has_trace
    if len(baggage) + len(key_header) <= _MAX_BYTES:
        return _parse_cached(baggage, key_header), has_trace
    return _parse(baggage, key_header), has_trace


def _parse(baggage: bytes, key_header: bytes) -> Mapping[str, str]:
    members = {}
    for text in baggage.decode("latin-1").split(","):
        if match := _MEMBER.fullmatch(text.partition(";")[0]):
            members[match[1]] = unquote(match[2])
    if key := key_header.decode(errors="replace") or members.get(_SIGNADOT_KEY):
        members.setdefault(ROUTING_KEY, key)
    return MappingProxyType(members)


_parse_cached = lru_cache(maxsize=1024)(_parse)


def routing_key_of(members: Mapping[str, str]) -> str | None:
    return members.get(ROUTING_KEY) or members.get(_SIGNADOT_KEY) or None


def write(members: Mapping[str, str]) -> str | None:
    """Formats a W3C `baggage` header, or returns None if there is nothing to write.

    The routing key comes first, followed by as many other members as the standard allows.
    """
    key = routing_key_of(members)
    written = [_format_member(ROUTING_KEY, key)] if key else []
    size = sum(len(member) + 1 for member in written)
    for name, value in sorted(members.items()):
        member = _format_member(name, value)
        fits = len(written) < _MAX_MEMBERS and size + len(member) <= _MAX_BYTES
        if fits and value and name != ROUTING_KEY and re.fullmatch(_NAME, name):
            written.append(member)
            size += len(member) + 1
    return ",".join(written) or None


def flatten(headers: Iterable[Header]) -> list[bytes | None]:
    """Returns the headers as `[name, value, name, value, ...]`, which is the form that the SQL functions
    take.
    """
    return [part for name, value in headers for part in (name.encode(), value)]


def _format_member(name: str, value: str) -> str:
    return f"{name}={quote(value, safe='', errors='replace')}"
