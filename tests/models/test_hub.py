"""Models and data from the hub, and a hub that refuses, played by a server on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import urllib.parse

from tests.support import sources

PROGRAM = """
import sys
from trainer.errors import InputError
from trainer.models.hub import Location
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


def messages(port, tmp_path, *names, program=PROGRAM):
    variables = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
    return subprocess.check_output([sys.executable, "-c", program, *names], env=variables, text=True).splitlines()


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_gated_and_unknown_models(tmp_path):
    with serving(Hub) as port:
        gated, unknown = messages(port, tmp_path, "someone/gated", "someone/unknown")
    assert "accept its terms" in gated
    assert "no such public model" in unknown


def test_unreachable_hub(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        [message] = messages(closed.getsockname()[1], tmp_path, "someone/model")
    assert "The hub is unreachable" in message


class DataHub(Hub):
    """Serves the files of one folder as the data set someone/images."""

    folder = None
    COMMIT = "a" * 40

    def do_GET(self):
        path = urllib.parse.unquote(self.path.split("?")[0])
        files = {f"data/{file.name}": file.read_bytes() for file in self.folder.glob("data/*")}
        entries = [{"type": "file", "path": name, "size": len(data), "oid": "b" * 40} for name, data in files.items()]
        entries.append({"type": "directory", "path": "data", "oid": "c" * 40})
        if "/resolve/" in path:
            body = files.get(path.split("/resolve/")[1].partition("/")[2])
        elif "/tree/" in path:
            under = path.split("/tree/")[1].partition("/")[2]
            recursive = "recursive=true" in self.path.lower()
            listed = [e for e in entries if e["path"].rpartition("/")[0] == under or (recursive and not under)]
            body = json.dumps(listed).encode() if listed else None
        elif "/paths-info/" in path:
            asked = urllib.parse.unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = json.dumps(
                [entry for entry in entries if entry["type"] == "file" and entry["path"] in asked]
            ).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "someone/images", "sha": self.COMMIT, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": self.COMMIT, "ETag": f'"{hashlib.sha1(path.encode()).hexdigest()}"'}
        headers |= {"X-Error-Code": "EntryNotFound"} if body is None else {"Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET


def test_a_hub_data_set_is_the_same_data(images, tmp_path):
    DataHub.folder = tmp_path / "served"
    sources.parquet(sources.rows_of(images), DataHub.folder)
    program = "import datasets; datasets.config.USE_PARQUET_EXPORT = False\n"  # which would ask a second server
    program += "from tests.support.sources import read; print(read('someone/images').fingerprint())"
    with serving(DataHub) as port:
        assert messages(port, tmp_path, program=program) == [sources.read(images).fingerprint()]
