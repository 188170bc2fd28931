"""The folder of an export, with its model card. A new export replaces the files of the last one, and no others."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from trainer.config.optimizer_rules import learning_rate
from trainer.config.references import stored
from trainer.errors import InputError
from trainer.export.single_file import SINGLE_FILE, SINGLE_FILES, comfyui_notes
from trainer.families.base import Pipeline
from trainer.families.diffusers_folder import DiffusersFolder
from trainer.families.settings import ExportConfig
from trainer.models.lora_files import EXPERT_FILES, KOHYA_FILE
from trainer.models.new_modules import TargetSpec
from trainer.models.settings import WIDTH_OF
from trainer.redaction import ENVIRONMENT_REFERENCE, redact
from trainer.runs.state import RunState
from trainer.storage.files import EXPORT_MARKER, RECORD, OwnedFolder, refuse_in_the_way, remove, sync

CARD = "README.md"
_CLOSING = "The licences and limits of the base models and of the training data apply to these weights.\n"
_STRING_LITERAL = re.compile(r"""(['"])(?:\\.|(?!\1).)*\1""")
# The card of an export that has no record of its files.
_UNEDITED = re.compile(
    r"---\n(base_model:\n(- \S+\n)+)?tags:\n- fsdp-trainer\n(- lora\n)?---\n\n# Model card\n\n"
    r"Trained for \d+ steps of \d+ on \d+ samples, with [\w-]+ \S+(, [\w-]+ [^\s,]+)*\.\n\n"
    r"\| Model \| Mode \| Learning rate \| EMA decay \|\n(\|---){4}\|\n(\| `\w+`( \| \S*){3} \|\n)+\n"
    r"```python\n(.+\n)+```\n\n" + re.escape(_CLOSING)
)
_INDEX, _ADAPTERS = "model_index.json", "pytorch_lora_weights.safetensors"
_COMPONENT_FILE = re.compile(
    r"(diffusion_pytorch_|adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
    r"|((adapter|generation|preprocessor|processor|scheduler|tokenizer)_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map)\.json|(vocab|merges)\.txt|(spiece|tokenizer)\.model"
    r"|chat_template\.jinja"
)
_STAGE = re.compile(r"\.partial-export-[0-9a-f]{32}")
_ELSEWHERE = "export to another folder with `python -m trainer export RUN_DIR -o FOLDER`"


def hide_arguments(pipeline: Pipeline) -> None:
    """An export gives a model's `args` as the checkpoint does, with references for what came from the environment."""
    for name, model in stored(pipeline.config).models.items():
        if isinstance(spec := pipeline.bases[name], TargetSpec):
            given = pipeline.config.models[name].args
            spec.shown_arguments |= {k: v for k, v in model.args.items() if not str(given[k]).startswith(WIDTH_OF)}


def loading_code(pipeline: Pipeline, folder: Path, shown_as: str | None = None) -> str:
    """It reads the environment where the config did."""

    def expanded(literal: re.Match[str]) -> str:
        text = ENVIRONMENT_REFERENCE.sub(r"${\1}", literal[0])
        return text if text == literal[0] else f"os.path.expandvars({text})"

    hide_arguments(pipeline)
    code = redact(pipeline.how_to_load(folder, shown_as))
    reading = _STRING_LITERAL.sub(expanded, code)
    return code if reading == code else f"import os\n{reading}"


def model_card(state: RunState, pipeline: Pipeline, options: ExportConfig, folder: Path) -> str:
    config, bases = state.identity.config, pipeline.hub_ids()
    uses_lora = any(model.mode == "lora" for model in config.models.values())
    header = {"tags": ["fsdp-trainer", *["lora"] * uses_lora], **({"base_model": bases} if bases else {})}
    rows = [
        f"| `{name}` | {'EMA' if model.ema_of else model.mode} | "
        f"{f'{learning_rate(config, name):g}' if model.trained else ''} | "
        f"{f'{model.ema_decay:g}' if model.trained and model.ema and options.ema else ''} |"
        for name, model in config.models.items()
    ]
    versions = ", ".join(f"{library} {version}" for library, version in state.versions.items())
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            "# Model card\n",
            f"Trained for {state.progress.step} steps of {config.train.batch_size} on "
            f"{state.identity.data['samples']} samples, with {versions}.\n",
            *_validation_table(state, options),
            "| Model | Mode | Learning rate | EMA decay |\n|---|---|---|---|",
            *rows,
            f"\n```python\n{loading_code(pipeline, folder, shown_as='THIS_FOLDER')}\n```\n",
            *(f"{note}\n" for note in _notes_on_comfyui(pipeline, folder)),
            _CLOSING,
        ]
    )


def _notes_on_comfyui(pipeline: Pipeline, folder: Path) -> list[str]:
    if not isinstance(pipeline, DiffusersFolder):
        return []
    return pipeline.lora_notes(folder) + (comfyui_notes(pipeline, folder) if (folder / SINGLE_FILE).is_file() else [])


def _validation_table(state: RunState, options: ExportConfig) -> list[str]:
    best = state.progress.best
    is_validated = options.ema or not state.identity.config.ema_decays
    if best.step != state.progress.step or not is_validated:
        return []
    rows = [f"| `{redact(key)}` | {value:.5g} |" for key, value in best.metrics.items()]
    key = redact(state.identity.config.validation.key)
    return [f"No earlier step had a better `{key}`.\n", "| Metric | Value |\n|---|---|", *rows, ""]


def is_weight_file(path: PurePosixPath) -> bool:
    """By the names that exports use."""
    is_model = _COMPONENT_FILE.fullmatch(path.name) or SINGLE_FILES.fullmatch(str(path))
    is_lora = str(path) in (_ADAPTERS, KOHYA_FILE, *EXPERT_FILES)
    return bool(is_model or is_lora) and ".safetensors" in path.name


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
            yield from [self.path / CARD] * bool(_UNEDITED.fullmatch(card))

    def _usual_files(self, *, adapters: bool, single_file: bool | None) -> list[Path]:
        names = [EXPORT_MARKER, _INDEX, *[_ADAPTERS] * adapters, *[SINGLE_FILE] * bool(single_file)]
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
        files = self._usual_files(adapters=adapters, single_file=single_file)
        files += [self.path / name for name in (KOHYA_FILE, *EXPERT_FILES) if adapters]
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
