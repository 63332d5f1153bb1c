"""A web service that emits an order event, with the request's baggage, for each POST.

Its arguments are a port and a database URL.
"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg
from opentelemetry import context, propagate
from outfall_kit import set_baggage


class Shop(BaseHTTPRequestHandler):
    def do_POST(self):
        token = context.attach(propagate.extract(self.headers))
        with psycopg.connect(sys.argv[2]) as connection:
            set_baggage(connection)
            connection.execute("SELECT outfall.emit('order', 'o', 'Placed', '{}')")
        context.detach(token)
        self.send_response(201)
        self.end_headers()


HTTPServer(("127.0.0.1", int(sys.argv[1])), Shop).serve_forever()
