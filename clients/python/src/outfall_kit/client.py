"""The two questions that a gate asks of the route map."""

import json
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import quote, urlsplit

from .settings import Settings, SetupError
from .snapshot import Snapshot

_TIMEOUT = 5.0
_RETRY_PAUSE = 0.25
_MAX_REPLY_BYTES = 64 << 20


class Unanswered(Exception):
    pass


@dataclass(frozen=True)
class Sandbox:
    id: str
    group: str
    state: str

    @property
    def has_ended(self) -> bool:
        return self.state in ("closing", "released")


class Client:
    def __init__(self, settings: Settings, urls: str, group: str) -> None:
        # The first is the one to ask. One that fails goes to the back.
        self._urls = [urlsplit(url.strip().rstrip("/")) for url in urls.split(",")]
        if not all(
            url.scheme in ("http", "https") and url.hostname and not url.username for url in self._urls
        ):
            raise SetupError("OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.")
        if settings.token and not (settings.token.isascii() and settings.token.isprintable()):
            raise SetupError("OUTFALL_API_TOKEN is not one word of ASCII.")
        self._service = settings.service or group
        self._headers = {"Authorization": f"Bearer {settings.token}"} if settings.token else {}

    def snapshot(self, topic: str) -> Snapshot:
        reply = self._get(f"snapshot?topic={quote(topic, safe='')}")
        try:
            return Snapshot.parse(reply, self._service, topic)
        except ValueError as error:
            raise self._failure(str(error)) from None

    def sandbox(self, name: str) -> Sandbox:
        reply = self._get(f"sandboxes/{quote(name, safe='')}")
        try:
            found = json.loads(reply)
            return Sandbox(found["sandbox"], found["group"], found["state"])
        except (KeyError, RecursionError, TypeError, ValueError):
            raise self._failure("the reply is not what was asked for") from None

    def resolve(self, name: str, timeout: float) -> Sandbox:
        """A name may be claimed a moment after its consumer starts. An id that has ended never comes back."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                found = self.sandbox(name)
                if found.state in ("open", "draining"):
                    return found
                why, is_final = f"it is {found.state}", found.has_ended and found.id == name
            except Unanswered as error:
                why, is_final = str(error), False
            if is_final or time.monotonic() >= deadline:
                raise SetupError(
                    f"cannot run as the sandbox {name!r} of {self._service!r}: {why}. See `outfall sandbox list`."
                )
            time.sleep(_RETRY_PAUSE)

    def _get(self, path: str) -> bytes:
        url = self._urls[0]
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        try:
            with closing(connect(url.netloc, timeout=_TIMEOUT)) as connection:
                path = f"{url.path}/v1/services/{quote(self._service, safe='')}/{path}"
                connection.request("GET", path, headers=self._headers)
                reply = connection.getresponse()
                body = reply.read(_MAX_REPLY_BYTES)
        except (HTTPException, OSError, ValueError) as error:
            raise self._failure(repr(error)) from None
        if reply.status != 200:
            raise self._failure(f"status {reply.status} {_message(body)!r}")
        return body

    def _failure(self, why: str) -> Unanswered:
        self._urls.append(self._urls.pop(0))
        return Unanswered(why)


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (KeyError, RecursionError, TypeError, ValueError):
        return ""
