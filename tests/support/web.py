"""A web server on loopback that obeys ranges."""

import contextlib
import functools
import http.server
import re
import threading
from pathlib import Path


class Files(http.server.SimpleHTTPRequestHandler):
    """A web server that counts the bytes that it sends of each file."""

    def do_GET(self):
        file, asked = (
            Path(self.translate_path(self.path)),
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        if not (asked and self.server.has_ranges and file.is_file()):
            self.server.sent.append((file.name, file.stat().st_size if file.is_file() else 0))
            return super().do_GET()
        body = file.read_bytes()[int(asked[1]) : int(asked[2]) + 1]
        self.server.sent.append((file.name, len(body)))
        self.send_response(206)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # a client that finds the usual 5 places taken tries again only after a second


@contextlib.contextmanager
def served(folder, has_ranges=True):
    with Server(("127.0.0.1", 0), functools.partial(Files, directory=folder)) as server:
        server.sent, server.has_ranges = [], has_ranges
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", server.sent
        server.shutdown()
