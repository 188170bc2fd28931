"""An HTTP proxy on loopback that fails as networks and object stores do."""

import contextlib
import http.client
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

FAULTS = ("drop the request", "drop the answer", "cut the answer", "delay", "503")
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.choose(self.command, self.path)
        self.server.counts[fault] += 1
        self.close_connection = True
        if fault == "drop the request":
            return
        if fault == "delay":
            time.sleep(0.1)
        if fault == "503":
            status, headers, content = 503, [("Content-Length", len(_SLOW_DOWN))], _SLOW_DOWN
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                upstream.request(self.command, self.path, body, sent)
                answer = upstream.getresponse()
                status, headers, content = answer.status, answer.getheaders(), answer.read()
        if fault == "drop the answer":
            return
        self.send_response_only(status)
        for name, value in {**dict(headers), "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut the answer" else content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward


class Proxy(ThreadingHTTPServer):
    """`choose(method, path)` gives one of `FAULTS` or None, and may be replaced at any time."""

    request_queue_size = 128  # a client that finds the usual 5 places taken tries again only after a second

    def __init__(self, endpoint, choose):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.choose, self.counts = urlsplit(endpoint).netloc, choose, Counter()
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that is killed leaves a broken pipe."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def at_random(rate, seed):
    rng = random.Random(seed)
    return lambda method, path: rng.choice(FAULTS) if rng.random() < rate else None
