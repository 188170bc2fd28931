"""Models and data from the hub, and a hub that refuses, played by a server on loopback."""

import http.server
import os
import socket
import subprocess
import sys
import threading

PROGRAM = """
import sys
from trainer.errors import InputError
from trainer.pipelines.hub import Location
for name in sys.argv[1:]:
    try:
        Location("pipeline.path", name)
    except InputError as error:
        print(error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def messages(port, tmp_path, *names):
    variables = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
    return subprocess.check_output([sys.executable, "-c", PROGRAM, *names], env=variables, text=True).splitlines()


def test_gated_and_unknown_models(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        gated, unknown = messages(server.server_port, tmp_path, "someone/gated", "someone/unknown")
        server.shutdown()
    assert "accept its terms" in gated
    assert "no such public model" in unknown


def test_unreachable_hub(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        [message] = messages(closed.getsockname()[1], tmp_path, "someone/model")
    assert "The hub is unreachable" in message
