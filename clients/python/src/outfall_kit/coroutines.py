"""Lets blocking code and asyncio code share one copy of the kit's logic.

The shared logic is written as coroutines. With an async connection, an event loop runs them. With a blocking
connection, every call that they await blocks and returns without suspending, so `run_blocking` can run them
to their end without an event loop.
"""

from collections.abc import Coroutine
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")


def run_blocking(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs a coroutine that never suspends, and returns its result."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(_Result, finished.value)
    coroutine.close()
    raise RuntimeError("a blocking call of the kit tried to wait for an event loop")
