"""The folder of an export. A new export replaces the files of the last one there, and leaves all others alone."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.export.model_card import CARD, is_unedited
from trainer.models.lora_files import KOHYA_FILE
from trainer.storage.files import EXPORT_MARKER, RECORD, sync
from trainer.storage.ownership import OwnedFolder, refuse_in_the_way, remove

_INDEX, _ADAPTERS, _SINGLE_FILE = "model_index.json", "pytorch_lora_weights.safetensors", "single_file.safetensors"
_COMPONENT_FILE = re.compile(
    r"(diffusion_pytorch_|adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
    r"|((adapter|generation|preprocessor|processor|scheduler|tokenizer)_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map)\.json|(vocab|merges)\.txt|(spiece|tokenizer)\.model"
    r"|chat_template\.jinja"
)
_STAGE = re.compile(r"\.partial-export-[0-9a-f]{32}")
_ELSEWHERE = "export to another folder with `python -m trainer export RUN_DIR -o FOLDER`"


class ExportFolder:
    def __init__(self, path: Path, models: Collection[str]) -> None:
        self.path, self._models = path, models

    def marker(self) -> dict[str, Any]:
        return _read_object(self.path / EXPORT_MARKER)

    def _owned(self) -> OwnedFolder:
        return OwnedFolder(self.path, self._unrecorded)

    def _unrecorded(self) -> Iterator[Path]:
        """An export with no record is known by its marker, and its files by the names that exports use."""
        if marker := self.marker():
            card = (self.path / CARD).read_text("utf-8", "replace") if (self.path / CARD).is_file() else ""
            yield from self._usual_files(adapters=_ADAPTERS in card or not card, single_file=marker.get("single_file"))
            yield from [self.path / CARD] * is_unedited(card)

    def _usual_files(self, *, adapters: bool, single_file: bool | None) -> list[Path]:
        names = [EXPORT_MARKER, _INDEX, *[_ADAPTERS] * adapters, *[_SINGLE_FILE] * bool(single_file)]
        components = {*self._models, *(f"{model}_lora" for model in self._models), *_read_object(self.path / _INDEX)}
        folders = [entry for entry in self.path.glob("*") if entry.name in components and not entry.is_symlink()]
        inside = [file for folder in folders for file in folder.glob("*") if _COMPONENT_FILE.fullmatch(file.name)]
        return [*(self.path / name for name in names), *inside]

    def check(self, *, adapters: bool, single_file: bool, is_of_run: bool) -> None:
        """Refuses before any work what can be foreseen. Only a run's own folder may start out with other files."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            refuse_in_the_way([self.path], _ELSEWHERE)
        visible = [entry for entry in self.path.glob("[!.]*") if entry.name != "lost+found"]
        if visible and not (is_of_run or self.marker() or (self.path / RECORD).exists()):
            raise InputError(f"{self.path} exists and is not an export of fsdp-trainer. Choose another folder.")
        files = self._usual_files(adapters=adapters, single_file=single_file) + [self.path / KOHYA_FILE] * adapters
        self._owned().require_free(files, _ELSEWHERE)
        refuse_in_the_way(self._blocked_folders(self.path / model for model in self._models), _ELSEWHERE)

    def _blocked_folders(self, folders: Iterable[Path]) -> list[Path]:
        return sorted({f for f in folders if f != self.path and (f.is_symlink() or (f.exists() and not f.is_dir()))})

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields an empty folder, whose files then become the export. It lies inside, as this may be a mount point."""
        existed, stage = self.path.exists(), self.path / f".partial-export-{uuid.uuid4().hex}"
        for leftover in (entry for entry in self.path.glob(".*") if _STAGE.fullmatch(entry.name)):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            stage.mkdir(parents=True)
            yield stage
            self._commit(stage)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            with contextlib.suppress(OSError):
                if not existed:
                    self.path.rmdir()  # which fails unless the export did

    def _commit(self, stage: Path) -> None:
        """The old marker goes first and the new one comes last, so a kill leaves no mix that passes for an export."""
        owned = self._owned()
        new = {self.path / file.relative_to(stage): file for file in sorted(stage.rglob("*")) if file.is_file()}
        refuse_in_the_way(self._blocked_folders(place.parent for place in new), _ELSEWHERE)
        foreign = [place for place in new if not owned.is_free(place)]
        # A model card is there to be edited, and a file that already has the new content is in nobody's way.
        kept = [p for p in foreign if p.name == CARD or (p.is_file() and filecmp.cmp(p, new[p], shallow=False))]
        refuse_in_the_way([place for place in foreign if place not in kept], _ELSEWHERE)
        old, places = owned.files(), [place for place in new if place not in kept]
        for place in places:
            sync(new[place])
            owned.record(place, new[place])
        remove(sorted(old, key=lambda file: file.name != EXPORT_MARKER), within=self.path)
        for place in sorted(places, key=lambda file: file.name == EXPORT_MARKER):
            place.parent.mkdir(parents=True, exist_ok=True)
            new[place].rename(place)
            sync(place.parent)


def _read_object(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    return {}
