"""The folder of a run: what is in it, and who may write to it."""

import errno
import fcntl
import functools
import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from trainer.config.paths import RunPaths, config_file_text, is_model_key, paths_read, refuse_to_write_inputs
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.storage.files import CONFIG_HEADER, OwnedFolder, refuse_in_the_way

_LOCK_WAIT_SECONDS = 2.0  # the ranks of a killed launcher need a moment to notice
_LOCK_TEXT = re.compile(rb"(process \d+ on \S* *)?")
_STEP_FILE = re.compile(r"step-\d{8,}(\.png|\.mp4|-rank-\d+\.json)")
_CHECKED = 100  # of the latest steps' files, at start; `write` still keeps any other that is in the way
_ELSEWHERE = "set another output_dir"

log = logging.getLogger(__name__)


class RunFolder(RunPaths):
    _lock: int | None = None

    @functools.cached_property
    def owned(self) -> OwnedFolder:
        return OwnedFolder(self.path, self._unrecorded)

    def _has_our_config(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADER.encode())

    def _is_run(self) -> bool:
        return self._has_our_config() or any(self.checkpoints.glob("step-*/manifest.json"))

    def _step_files(self) -> list[Path]:
        files = (*self.samples.glob("*"), *self.profile.glob("*"))
        return sorted((file for file in files if _STEP_FILE.fullmatch(file.name)), key=lambda file: file.name)

    def _unrecorded(self) -> Iterator[Path]:
        if self._is_run():
            yield from (self.metrics, self.log, self.wandb_id, *self._step_files())
            if self._has_our_config():
                yield self.config
            if self.report.is_file() and f"<h2>Config</h2><pre>{CONFIG_HEADER}".encode() in self.report.read_bytes():
                yield self.report

    def refuse_inputs_inside(self, config: Config) -> None:
        reads = paths_read(config)
        places = [self.checkpoints, self.export, self.samples]
        refuse_to_write_inputs(places, reads, "Set another output_dir.")
        for key in (key for key in reads if is_model_key(key) and reads[key].resolve() == self.path.resolve()):
            raise InputError(f"output_dir is the folder that {key} reads, {self.path}. Set another output_dir.")

    def claim(self) -> None:
        """Takes a lock that the system releases when this process ends, however it ends."""
        if self._lock is not None:
            return
        try:
            self._refuse_another_kind_of_folder()
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock(self.path / ".lock")
            files = self.config, self.metrics, self.log, self.report, self.wandb_id, *self._step_files()[-_CHECKED:]
            self.owned.require_free(files, _ELSEWHERE)
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}.") from None

    def _refuse_another_kind_of_folder(self) -> None:
        folders = self.checkpoints, self.samples, self.export, self.tensorboard, self.profile
        refuse_in_the_way([folder for folder in folders if os.path.lexists(folder) and not folder.is_dir()], _ELSEWHERE)
        for ours in () if self._is_run() else (self.config, self.metrics, self.checkpoints, self.export):
            if ours.is_file() or any(entry.name != "lost+found" for entry in ours.glob("[!.]*")):
                raise InputError(f"output_dir: {self.path} is not a run folder, and a run would overwrite {ours}.")

    def _take_lock(self, file: Path) -> None:
        refuse_in_the_way([file] if file.is_symlink() or (file.exists() and not file.is_file()) else [], _ELSEWHERE)
        self._lock = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not _try_lock(self._lock):
            if time.monotonic() > deadline:
                owner = os.pread(self._lock, 200, 0).decode(errors="replace").strip()
                raise InputError(f"Another run is using {self.path} ({owner}). Stop it, or {_ELSEWHERE}.")
            time.sleep(0.1)
        if _LOCK_TEXT.fullmatch(os.pread(self._lock, 201, 0)):  # another program's file serves as a lock unchanged
            os.pwrite(self._lock, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode(), 0)

    def write_config(self, config: Config) -> None:
        self.write(self.config, config_file_text(config))
        for growing in (self.metrics, self.log):
            self.owned.record(growing)

    def write(self, file: Path, content: str | bytes) -> None:
        """A file that has come in the way since the start is kept, and is no reason to stop training."""
        if not self.owned.write(file, content):
            log.warning("%s is not written: a file that fsdp-trainer did not write is in its place.", file)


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
