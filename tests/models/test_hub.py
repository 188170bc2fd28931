"""Models and data from the hub, and a hub that refuses, played by a server on loopback."""

import contextlib
import hashlib
import http.server
import importlib
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import threading
import urllib.parse
from pathlib import Path

import pytest
import torch
from diffusers import StableDiffusionPipeline
from huggingface_hub import constants

from tests.support import ranks, reference, sources, tiny
from tests.support.ranks import command, config_of, train
from trainer import InputError
from trainer.families.base import open_pipeline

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

    def files(self):
        return {f"data/{file.name}": file.read_bytes() for file in self.folder.glob("data/*")}

    def do_GET(self):
        path = urllib.parse.unquote(self.path.split("?")[0])
        files = self.files()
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
    program += "import sys; from tests.support.sources import read\n"
    program += "for name in sys.argv[1:]: print(read(name).fingerprint())\n"
    program += "print(read('someone/images', check='start', shuffle='global').fingerprint())"  # downloaded whole
    names = "someone/images", "hf://datasets/someone/images", "hf://datasets/someone/images/data/train-*.parquet"
    with serving(DataHub) as port:
        assert messages(port, tmp_path, *names, program=program) == [sources.read(images).fingerprint()] * 4


class ModelHub(DataHub):
    """Serves the files of one folder as any model."""

    def files(self):
        return {
            str(file.relative_to(self.folder)): file.read_bytes() for file in self.folder.rglob("*") if file.is_file()
        }


@pytest.fixture
def with_variants(base, tmp_path):
    """As on the hub: each model also in fp16, the UNet alone without its EMA, and files that diffusers never reads."""
    folder = shutil.copytree(base, tmp_path / "served")
    tiny.tiny_pipeline(seed=1).unet.save_pretrained(folder / "unet", variant="non_ema")
    for name, model in reference.modules_of(reference.load(base)).items():
        model.to(torch.float16).save_pretrained(tmp_path / name, variant="fp16")
        shutil.copy(*(tmp_path / name).glob("*.safetensors"), folder / name)
    shutil.copytree(folder / "vae", folder / "vae_decoder")
    (folder / "notes.txt").write_text("about this model")
    return folder


def weight_files(*settings):
    pipeline = open_pipeline(config_of("+experiment=sd_unet_te", "pipeline=sd15", *settings))
    return " ".join(spec.weights.files[0].name.partition(".")[2] for spec in pipeline.specs.values())


def test_a_component_without_the_variant_has_its_usual_weights(with_variants):
    path = f"pipeline.path={with_variants}"
    assert weight_files(path, "pipeline.variant=non_ema") == "non_ema.safetensors safetensors safetensors"
    with pytest.raises(InputError, match="has weights of a variant 'nonema'"):
        weight_files(path, "pipeline.variant=nonema")


def test_a_safety_checker_that_was_never_cached_is_left_out_of_the_export(base, tmp_path):
    index = shutil.copytree(base, tmp_path / "model") / "model_index.json"
    checker = {"safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"]}
    index.write_text(json.dumps(json.loads(index.read_text()) | checker))
    pipeline = open_pipeline(config_of("+experiment=vae", "pipeline=sd15", f"pipeline.path={index.parent}"))
    (export := tmp_path / "export").mkdir()
    for name in pipeline.start_export(export, ["vae"]):
        shutil.copytree(base / name, export / name)
    assert StableDiffusionPipeline.from_pretrained(export).safety_checker is None


def use_the_hub(images, run):
    """Runs in a process whose hub is the test's. Each model name has its own cache."""
    importlib.import_module("tests.support.preload")
    ranks.CONTEXT = multiprocessing.get_context("fork")  # a fork server would import the libraries a second time

    def downloaded(name):
        return sorted(file.parent.name for file in Path(constants.HF_HUB_CACHE).glob(f"*--{name}/**/*.safetensors"))

    settings = "+experiment=vae", "pipeline=sd15", "pipeline.path=someone/vae", f"data.path={images}", "data.workers=0"
    settings = *settings, f"data.resolution={tiny.SIDE}", "sample.every=0", "train.steps=2", f"output_dir={run}"
    train(*settings, "train.stop_at=1", ranks=2)
    output = train(*settings, ranks=1).output
    command("export", run, "--dtype=bf16")
    assert downloaded("vae") == ["vae"]
    exec("\n".join(line.strip() for line in output.partition("Load the model with:")[2].splitlines()), scope := {})
    assert scope["pipe"].vae.config._name_or_path == f"{run}/export/vae"

    assert weight_files("pipeline.path=someone/raw", "pipeline.variant=non_ema").split()[:2] == [
        "non_ema.safetensors",
        "safetensors",
    ]
    assert downloaded("raw") == ["text_encoder", "unet", "vae"]

    StableDiffusionPipeline.download("someone/plain")
    StableDiffusionPipeline.download("someone/half", variant="fp16")
    constants.HF_HUB_OFFLINE = True
    assert weight_files("pipeline.path=someone/plain").split() == ["safetensors"] * 3
    assert weight_files("pipeline.path=someone/half").split() == ["fp16.safetensors"] * 3
    next(Path(constants.HF_HUB_CACHE).glob("*--plain/**/unet/*.safetensors")).unlink()
    with pytest.raises(InputError, match="not cached"):
        weight_files("pipeline.path=someone/plain")
    print("all held")


def test_only_what_a_run_needs_is_downloaded_and_the_cache_of_diffusers_serves_offline(with_variants, images, tmp_path):
    ModelHub.folder = with_variants
    program = "import sys; from tests.models.test_hub import use_the_hub; use_the_hub(*sys.argv[1:])"
    with serving(ModelHub) as port:
        assert messages(port, tmp_path / "home", images, tmp_path / "run", program=program)[-1] == "all held"
