"""`export.push_to_hub`, through the real client, against a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from tests.support.ranks import command, train
from trainer.errors import TRUST_CODE

TOKEN = "hf_" + "a1" * 17
PUSH = "export.push_to_hub=me/model"


class Hub(BaseHTTPRequestHandler):
    """One repository. Its weights go through LFS."""

    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            status = 200 if hub.private is None else 409
            asked = json.loads(body)
            hub.private = hub.private if status == 409 else asked.get("private", asked.get("visibility") == "private")
            return self.answer({"url": f"{hub.url}/me/model"}, status)
        if "/tree/" in path:
            return self.answer([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files])
        if "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            return self.answer({"files": [{"path": n, "uploadMode": modes[n], "shouldIgnore": False} for n in names]})
        if path.endswith("/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{hub.url}/blobs/new"}}}
            return self.answer({"objects": [blob | actions for blob in json.loads(body)["objects"]]})
        if "/commit/" in path:
            return self.commit(map(json.loads, body.splitlines()))
        return self.answer({"id": "me/model", "private": hub.private})

    do_POST = do_PUT = do_GET

    def commit(self, lines):
        hub = self.server
        if hub.is_full:
            return self.answer({"error": "Storage limit reached"}, 403)
        for kind, entry in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del hub.files[entry["path"]]
            elif kind != "header":
                content = hub.blobs[entry["oid"]] if kind == "lfsFile" else base64.b64decode(entry["content"])
                hub.files[entry["path"]] = content
        return self.answer({"commitUrl": f"{hub.url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40})

    def answer(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.private, server.files, server.blobs, server.is_full = None, {}, {}, False
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        without_xet(0, monkeypatch.setattr)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def without_xet(rank, set_attribute=setattr):
    from huggingface_hub import constants

    set_attribute(constants, "HF_HUB_DISABLE_XET", True)


def files_of(folder):
    files = [file for file in folder.rglob("[!.]*") if file.is_file() and file.name != "notes.txt"]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_a_run_uploads_its_export_in_private_and_nothing_else(hub, toy, tmp_path):
    hub.is_full = True
    failed = train(*toy, PUSH, ranks=1, prepare=without_xet, status=1)
    assert "is whole. The same command tries again" in failed.output
    hub.is_full, export = False, failed.folder / "export"
    (export / "notes.txt").write_text("mine")
    (export / "README.md").write_text("My own card")
    run = train(*toy, PUSH, prepare=without_xet)
    assert f"Uploaded to {hub.url}/me/model" in run.output
    assert (hub.private, hub.files) == (True, files_of(export))
    assert not any(TOKEN.encode() in content for content in files_of(run.folder).values())

    theirs = {"LICENSE": b"theirs", "last/model.fp16.safetensors": b"theirs too"}
    hub.files |= theirs | {"single_file.safetensors": b"of an earlier step"}
    before, sharded = dict(hub.files), ("export.shard_megabytes=0.00001", "-o", tmp_path / "sharded")
    command("export", run.folder, TRUST_CODE, *sharded)
    assert hub.files == before  # a checkpoint's own config uploads nothing
    command("export", run.folder, TRUST_CODE, PUSH, *sharded)
    assert "last/model.safetensors" not in hub.files
    assert hub.files == files_of(tmp_path / "sharded") | theirs
    (export / "README.md").unlink()
    (export / "README.md").symlink_to(export / "notes.txt")
    assert "lacks README.md, or has a link there" in train(*toy, PUSH, ranks=1, prepare=without_xet, status=2).output


def test_a_wrong_token_and_a_public_repository_are_refused_before_training(hub, toy):
    denied = train(*toy, PUSH, ranks=1, status=2, environment={"HF_TOKEN": "hf_wrong"})
    assert "hf auth login" in denied.output
    hub.private, hub.files = True, {"model.safetensors": b"theirs"}
    assert "no export of ours" in train(*toy, PUSH, ranks=1, status=2).output
    hub.private, hub.files = False, {}
    assert "add export.private=false" in train(*toy, PUSH, ranks=1, status=2).output
    assert not denied.folder.exists()
    run = train(*toy, PUSH, "export.private=false", ranks=1, prepare=without_xet)
    assert hub.files == files_of(run.folder / "export")
