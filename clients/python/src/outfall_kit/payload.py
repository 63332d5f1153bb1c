"""Encodes an event's payload as JSON. No error quotes the payload."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import TypeAlias
from uuid import UUID

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


@dataclass(frozen=True, repr=False)
class EncodedJson:
    """JSON that is already encoded, such as the result of Pydantic's `model_dump_json()`. It is used as it
    is.
    """

    text: str | bytes


Payload: TypeAlias = Mapping[str, object] | Sequence[object] | int | float | Decimal | EncodedJson | None
"""What `json.dumps` accepts. Any value in it can also be a Decimal, UUID, date, datetime or EncodedJson."""


def encode(payload: Payload) -> str | None:
    """Returns the payload's JSON, or None for None. Raises TypeError or ValueError if there is no
    such JSON.
    """
    if isinstance(payload, str) and payload.lstrip().startswith(("{", "[")):
        raise TypeError("this string looks like JSON, and would be encoded twice. Pass EncodedJson(text).")
    return None if payload is None else _encode_value(payload)


def _encode_value(value: object) -> str:
    """The `json` module does not do this part, because it cannot write a Decimal as an exact number."""
    match value:
        case str() if "\0" in value:
            raise ValueError("Postgres cannot store the character NUL in JSON. Remove or escape it.")
        case float() | Decimal() if not Decimal(value).is_finite():
            raise ValueError("JSON has no NaN or infinity. Use None or a string.")
        case None | str() | int() | float():
            return _ENCODER.encode(value)
        case Decimal():
            return str(value)
        case UUID():
            return f'"{value}"'
        case date():
            return f'"{value.isoformat()}"'
        case EncodedJson():
            return _validated(value.text)
        case Mapping():
            members = (f"{_encode_name(name)}:{_encode_value(member)}" for name, member in value.items())
            return "{" + ",".join(members) + "}"
        case Sequence() if not isinstance(value, bytes | bytearray | memoryview):
            return "[" + ",".join(_encode_value(item) for item in value) + "]"
    raise TypeError(
        f"a {type(value).__name__} cannot be written as JSON. "
        "Convert it, or encode the payload yourself and pass EncodedJson(text)."
    )


def _encode_name(name: object) -> str:
    if isinstance(name, str):
        return _encode_value(name)
    if name is None or isinstance(name, int | float):
        return f'"{_encode_value(name)}"'
    raise TypeError(f"a {type(name).__name__} cannot be a name in a JSON object. Convert it to a string.")


def _validated(encoded: str | bytes) -> str:
    """Checks the JSON here, because Postgres's error would quote it and abort the transaction."""
    try:
        text = encoded if isinstance(encoded, str) else encoded.decode()
        # The hook encodes NaN and Infinity again, so that they are refused.
        json.loads(text, parse_constant=lambda name: _ENCODER.encode(float(name)))
    except ValueError:
        raise ValueError(
            "the text of an EncodedJson is not valid JSON in UTF-8. Check what encoded it."
        ) from None
    return text
