"""The folder of a run: what is in it, and who may write to it."""

import errno
import fcntl
import os
import socket
import time
from dataclasses import asdict
from pathlib import Path

import yaml

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.files import write_atomically

_CONFIG_HEADER = "# fsdp-trainer: the resolved config of this run\n"
_LOCK_WAIT_SECONDS = 2.0  # the ranks of a killed launcher need a moment to notice


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "train.log"
        self.checkpoints = self.path / "checkpoints"
        self.samples = self.path / "samples"
        self.export = self.path / "export"
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self.report = self.path / "report.html"
        self._lock: int | None = None

    def claim(self) -> None:
        """Takes a lock that the system releases when this process ends, however it ends."""
        if self._lock is not None:
            return
        try:
            self._refuse_foreign_files()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            deadline = time.monotonic() + _LOCK_WAIT_SECONDS
            while not _try_lock(self._lock):
                if time.monotonic() > deadline:
                    owner = os.pread(self._lock, 200, 0).decode(errors="replace").strip()
                    raise InputError(f"Another run is using {self.path} ({owner}). Stop it, or set another output_dir.")
                time.sleep(0.1)
            os.pwrite(self._lock, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode(), 0)
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}.") from None

    def _refuse_foreign_files(self) -> None:
        if self.config.is_file() and self.config.read_bytes().startswith(_CONFIG_HEADER.encode()):
            return
        if any(self.checkpoints.glob("step-*/manifest.json")):
            return
        for ours in (self.config, self.metrics, self.checkpoints, self.export):
            if ours.is_file() or any(ours.glob("[!.]*")):
                raise InputError(f"output_dir: {self.path} is not a run folder, and a run would overwrite {ours}.")

    def write_config(self, config: Config) -> None:
        write_atomically(
            self.config, _CONFIG_HEADER + yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
        )


def _try_lock(descriptor: int) -> bool:
    try:
        # Unlike flock, a POSIX lock works over NFS and is not inherited by loader workers.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # a file system with no locks
            raise
    return True
