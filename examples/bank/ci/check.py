"""The test that `outfall sandbox test` runs.

It pays into one account three times, and only the second request has the routing key. For each payment, it
checks which version of each consumer handled it, and that its spans form one chain.
"""

import json
import os
import secrets
import sys
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psycopg
from collector import Span, read_spans

PREFIX = os.environ["BANK_PREFIX"]
TIMEOUT_SECONDS = 120


@dataclass
class Payment:
    cents: int
    routing_key: str | None
    expected_version: str
    expected_balance: int
    trace_id: str = field(default_factory=lambda: secrets.token_hex(16))
    caller_span_id: str = field(default_factory=lambda: secrets.token_hex(8))


def send(payment: Payment) -> None:
    headers = {
        "content-type": "application/json",
        "traceparent": f"00-{payment.trace_id}-{payment.caller_span_id}-01",
    }
    if payment.routing_key:
        headers["baggage"] = f"routing-key={payment.routing_key}"
    body = json.dumps({"account": "ana", "cents": payment.cents}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{os.environ['PAYMENTS_PORT']}/payments", body, headers
    )
    urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()


def notifications() -> list[str]:
    with psycopg.connect(f"{os.environ['BANK_SERVER_URL']}/{PREFIX}_notifications") as connection:
        rows = connection.execute("SELECT version, message FROM notifications ORDER BY id")
        return [f"{version}: {message}" for version, message in rows]


def spans_of(payment: Payment) -> list[Span]:
    """Returns the spans of the payment's trace, without FastAPI's inner spans for reading and replying."""
    spans = read_spans(Path(os.environ["SPANS_FILE"]))
    return [span for span in spans if span.trace_id == payment.trace_id and span.kind != "INTERNAL"]


def span_tree(spans: list[Span], parent_id: str, indent: str = "") -> list[str]:
    """Lists the spans below a parent, with each child indented. A span with a missing parent is left out."""
    lines: list[str] = []
    for span in spans:
        if span.parent_id == parent_id:
            lines.append(f"{indent}{span}")
            lines.extend(span_tree(spans, span.span_id, indent + "  "))
    return lines


def wait_for(what: str, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            sys.exit(f"error: timed out after {TIMEOUT_SECONDS} s of waiting for {what}")
        time.sleep(0.2)


def expect(what: str, actual: list[str], expected: list[str]) -> None:
    if actual != expected:
        sys.exit("\n".join([f"error: {what} should be:", *expected, "but found:", *actual]))


def check_trace(payment: Payment) -> None:
    expected = [
        "payments main: SERVER POST /payments",
        f"  ledger {payment.expected_version}: CONSUMER process {PREFIX}.payment",
        f"    notifications {payment.expected_version}: CONSUMER process {PREFIX}.balance",
    ]
    wait_for(f"three spans in the trace {payment.trace_id}", lambda: len(spans_of(payment)) >= len(expected))
    tree = span_tree(spans_of(payment), payment.caller_span_id)
    expect("the trace", tree, expected)
    print(
        f"\n{payment.cents} cents, routing key {payment.routing_key}, trace {payment.trace_id}",
        *tree,
        sep="\n",
    )


def main() -> None:
    # One account's events share a partition. Once the baseline has handled the third payment, it has
    # therefore passed the second one, and would have left a notification if it had handled it.
    payments = [
        Payment(1500, None, expected_version="main", expected_balance=1500),
        Payment(-900, os.environ["OUTFALL_ROUTING_KEY"], expected_version="pr-12", expected_balance=600),
        Payment(-300, None, expected_version="main", expected_balance=300),
    ]
    expected: list[str] = []
    for payment in payments:
        send(payment)
        expected.append(f"{payment.expected_version}: Your balance is {payment.expected_balance} cents.")
        wait_for("the notification", lambda: len(notifications()) >= len(expected))
        expect("the notifications", notifications(), expected)
    for payment in payments:
        check_trace(payment)


if __name__ == "__main__":
    main()
