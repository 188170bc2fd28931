"""Weights & Biases, against a stand-in for its server on loopback."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.processes import running
from tests.support.ranks import CONF, train

_PROJECT = {"name": "p", "entity": {"name": "me"}}
_ANSWERS = {
    "viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
    "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
    "model": _PROJECT | {"bucket": None},
    "upsertBucket": {"bucket": {"id": "1", "name": "run", "displayName": "run", "project": _PROJECT}, "inserted": True},
}


class StartsRunsAndHangs(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(body := self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("file_stream") or self.server.is_silenced(self.server.bodies):
            self.server.released.wait()
            return
        asked = {name: answer for name, answer in _ANSWERS.items() if name.encode() in body}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"data": asked}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StartsRunsAndHangs) as server:
        server.bodies, server.released = [], threading.Event()
        server.is_silenced = lambda bodies: False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def environment(server, tmp_path):
    online = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
    return online | {"WANDB_API_KEY": "0" * 40, "WANDB_FINISH_TIMEOUT": "2", "HOME": str(tmp_path)}


def test_a_server_that_hangs_does_not_keep_the_run_from_its_export(server, environment, toy):
    run = train(*toy, "wandb.project=p", ranks=1, environment=environment, seconds=120)
    assert "has not taken the last data in 2 s" in run.output
    assert run.weights
    assert any(b"tests.support.toys.Regression" in body for body in server.bodies)


@pytest.mark.wide
def test_the_command_exits_though_every_request_hangs(server, environment, toy, tmp_path):
    """Unlike a forked rank, it runs W&B's exit handler."""
    server.is_silenced = lambda bodies: any(b"upsertBucket" in body for body in bodies[:-1])
    arguments = "-m", "trainer", "--config-dir", CONF, *toy, "wandb.project=p"
    with running(sys.executable, *arguments, log=tmp_path / "printed", **environment) as process:
        assert process.wait(300) == 0
    assert "wandb sync" in (tmp_path / "printed").read_text()
    assert (tmp_path / "run" / "export").is_dir()
