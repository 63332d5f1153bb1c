"""Receives spans over OTLP/HTTP on loopback, and appends them to a file: python collector.py PORT FILE"""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    trace_id: str
    span_id: str
    parent_id: str
    service: str
    version: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.service} {self.version}: {self.kind} {self.name}"


def read_spans(path: Path) -> list[Span]:
    # The text after the last newline is a span that is still being written.
    return [Span(**json.loads(line)) for line in path.read_text().split("\n")[:-1]]


def decode_spans(body: bytes) -> Iterator[Span]:
    for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
        resource = {attribute.key: attribute.value.string_value for attribute in batch.resource.attributes}
        for scope in batch.scope_spans:
            for span in scope.spans:
                yield Span(
                    trace_id=span.trace_id.hex(),
                    span_id=span.span_id.hex(),
                    parent_id=span.parent_span_id.hex(),
                    service=resource["service.name"],
                    version=resource["service.version"],
                    kind=span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
                    name=span.name,
                )


class Collector(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with open(sys.argv[2], "a") as file:
            file.writelines(json.dumps(asdict(span)) + "\n" for span in decode_spans(body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


if __name__ == "__main__":
    Path(sys.argv[2]).touch()
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Collector).serve_forever()
