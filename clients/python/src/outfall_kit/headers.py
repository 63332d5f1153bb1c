"""How a record's headers carry a routing key.

Every version of a service must read the same key, so nothing here can be configured. OpenTelemetry's own
parser is not used: it reads + as a space, and drops all that is beyond its limits.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import MappingProxyType
from urllib.parse import quote, unquote

ROUTING_KEY = "routing-key"
BAGGAGE = "baggage"
_SIGNADOT_KEY = "sd-routing-key"
_MAX_MEMBERS = 64
_MAX_BYTES = 8192
_NAME = r"[-0-9A-Za-z._!#$%&'*+^`|~]+"
_MEMBER = re.compile(rf"[ \t]*({_NAME})[ \t]*=[ \t]*((?:[!#$&-+\--:<-\[\]-~]|%[0-9A-Fa-f]{{2}})+)[ \t]*")
_NONE: Mapping[str, str] = MappingProxyType({})

Header = tuple[str, bytes | None]


def read(headers: Iterable[Header] | None) -> Mapping[str, str]:
    """The members of a record's baggage, with its routing key under ROUTING_KEY wherever it came from."""
    baggage = plain = b""
    for name, value in headers or ():
        if len(name) in (7, 11) and value:
            if name == BAGGAGE or (name != ROUTING_KEY and name.isascii() and name.lower() == BAGGAGE):
                baggage = baggage + b"," + value if baggage else value
            elif name == ROUTING_KEY or (name.isascii() and name.lower() == ROUTING_KEY):
                plain = value
    if not (baggage or plain):
        return _NONE
    return (_parse_cached if len(baggage) + len(plain) <= _MAX_BYTES else _parse)(baggage, plain)


def _parse(baggage: bytes, plain: bytes) -> Mapping[str, str]:
    members = {}
    for text in baggage.decode("latin-1").split(","):
        if match := _MEMBER.fullmatch(text.partition(";")[0]):
            members[match[1]] = unquote(match[2])
    if key := plain.decode(errors="replace") or members.get(_SIGNADOT_KEY):
        members.setdefault(ROUTING_KEY, key)
    return MappingProxyType(members)


_parse_cached = lru_cache(maxsize=1024)(_parse)


def key_of(members: Mapping[str, str]) -> str | None:
    return members.get(ROUTING_KEY) or members.get(_SIGNADOT_KEY) or None


def write(members: Mapping[str, str]) -> str | None:
    """A W3C baggage header: the routing key, and then as many other members as the standard allows."""
    key = key_of(members)
    written = [_encode(ROUTING_KEY, key)] if key else []
    size = sum(len(member) + 1 for member in written)
    for name, value in sorted(members.items()):
        member = _encode(name, value)
        fits = len(written) < _MAX_MEMBERS and size + len(member) <= _MAX_BYTES
        if fits and value and name != ROUTING_KEY and re.fullmatch(_NAME, name):
            written.append(member)
            size += len(member) + 1
    return ",".join(written) or None


def _encode(name: str, value: str) -> str:
    return f"{name}={quote(value, safe='', errors='replace')}"
