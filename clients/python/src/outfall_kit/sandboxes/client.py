"""The HTTP client with which a gate talks to the route map."""

import json
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import quote, urlsplit

from ..settings import Settings, SetupError
from .snapshot import Snapshot

_TIMEOUT = 5.0
_RETRY_PAUSE = 0.25
_MAX_REPLY_BYTES = 64 << 20
_MAX_MESSAGE_CHARS = 2000


class RouteMapError(Exception):
    """A request to the route map failed, or its reply could not be used."""


class _ConflictError(RouteMapError):
    """The route map refused a request with the status 409. The text is the route map's own message."""


@dataclass(frozen=True)
class Sandbox:
    id: str
    group: str
    state: str

    @property
    def has_ended(self) -> bool:
        return self.state in ("closing", "released")


class RouteMapClient:
    def __init__(self, settings: Settings, urls: str, group: str) -> None:
        # Requests go to the first instance, and an instance that fails moves to the back.
        self._urls = [urlsplit(url.strip().rstrip("/")) for url in urls.split(",")]
        if not all(
            url.scheme in ("http", "https") and url.hostname and not url.username for url in self._urls
        ):
            raise SetupError("OUTFALL_ROUTES_URL is not a URL. Write it like http://routes:8084.")
        if settings.token and not (settings.token.isascii() and settings.token.isprintable()):
            raise SetupError("OUTFALL_API_TOKEN must be printable ASCII without spaces.")
        self.service = settings.service or group
        self._headers = {"Authorization": f"Bearer {settings.token}"} if settings.token else {}

    def snapshot(self, topic: str) -> Snapshot:
        reply = self._request("GET", f"snapshot?topic={quote(topic, safe='')}")
        try:
            return Snapshot.parse(reply, self.service, topic)
        except ValueError as error:
            raise self._failure(str(error)) from None

    def sandbox(self, name: str, baseline_group: str | None = None) -> Sandbox:
        """With `baseline_group`, the route map also checks that each member of that group has a gate."""
        query = "" if baseline_group is None else f"?baseline_group={quote(baseline_group, safe='')}"
        reply = self._request("GET", f"sandboxes/{quote(name, safe='')}{query}")
        try:
            found = json.loads(reply)
            return Sandbox(found["sandbox"], found["group"], found["state"])
        except (KeyError, RecursionError, TypeError, ValueError):
            raise self._failure("the reply is malformed, or does not match the request") from None

    def report_parked(self, sandbox_id: str, count: int, as_of_us: int) -> None:
        report = json.dumps({"count": count, "as_of": as_of_us}).encode()
        try:
            self._request("POST", f"sandboxes/{quote(sandbox_id, safe='')}/parked", report)
        except RouteMapError as error:
            raise RouteMapError(f"the route map did not accept the count of parked events: {error}") from None

    def resolve(self, name: str, baseline_group: str, timeout: float) -> Sandbox:
        """Waits until the sandbox with this name or id is open or draining.

        A sandbox may be created shortly after its consumer starts, so this retries until `timeout`. It fails
        at once for the id of a sandbox that has ended, because ids are never reused. It also fails at once
        if the baseline's group has members without a gate.
        """
        deadline = time.monotonic() + timeout
        while True:
            try:
                found = self.sandbox(name, baseline_group)
                if found.state in ("open", "draining"):
                    return found
                reason = f"it is {found.state}"
                is_permanent = found.has_ended and found.id == name
            except _ConflictError as error:
                raise SetupError(f"cannot run as the sandbox {name!r} of {self.service!r}: {error}") from None
            except RouteMapError as error:
                reason = str(error)
                is_permanent = False
            if is_permanent or time.monotonic() >= deadline:
                raise SetupError(
                    f"cannot run as the sandbox {name!r} of {self.service!r}: {reason}. "
                    "See `outfall sandbox list`."
                )
            time.sleep(_RETRY_PAUSE)

    def _request(self, method: str, path: str, document: bytes | None = None) -> bytes:
        headers = self._headers | ({} if document is None else {"Content-Type": "application/json"})
        url = self._urls[0]
        connection_class = HTTPSConnection if url.scheme == "https" else HTTPConnection
        try:
            with closing(connection_class(url.netloc, timeout=_TIMEOUT)) as connection:
                path = f"{url.path}/v1/services/{quote(self.service, safe='')}/{path}"
                connection.request(method, path, document, headers)
                reply = connection.getresponse()
                body = reply.read(_MAX_REPLY_BYTES)
        except (HTTPException, OSError, ValueError) as error:
            raise self._failure(repr(error)) from None
        if reply.status == 409:
            raise _ConflictError(_error_message(body) or "status 409")
        if reply.status != 200:
            raise self._failure(f"status {reply.status} {_error_message(body)!r}")
        return body

    def _failure(self, reason: str) -> RouteMapError:
        """Moves on to the next instance, and returns the error to raise."""
        # The list is replaced and not changed, because several threads can make requests.
        urls = self._urls
        self._urls = urls[1:] + urls[:1]
        return RouteMapError(reason)


def _error_message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])[:_MAX_MESSAGE_CHARS]
    except (KeyError, RecursionError, TypeError, ValueError):
        return ""
