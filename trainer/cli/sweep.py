"""`-m`: Hydra's sweeper chooses the jobs and its launcher places them. Each has its own ranks and folder."""

import contextlib
import csv
import hashlib
import importlib.util
import io
import itertools
import json
import math
import os
import re
import shlex
import sys
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from trainer.cli.job import Job
from trainer.cli.launcher import start
from trainer.config import overrides
from trainer.config.compose import CONF_DIR, compose, hydra_arguments, is_group, peek, reworded_errors
from trainer.config.overrides import Override
from trainer.config.references import remember_secrets
from trainer.config.schema import ValidationConfig
from trainer.distributed.rendezvous import under_torchrun
from trainer.errors import EXIT_ABORTED, EXIT_BAD_INPUT, EXIT_FAILURE, EXIT_UNFINISHED, InputError, RunError
from trainer.patching import replaced
from trainer.redaction import redact, seal, unseal
from trainer.reporting.console import Console
from trainer.reporting.history import latest_rows
from trainer.reporting.run_folder import RunFolder
from trainer.storage.files import OwnedFolder, remove, write_atomically
from trainer.storage.urls import refuse_remote_output

_PLUGINS = {"sweeper": ("hydra_optuna_sweeper", "optuna"), "launcher": ("hydra_submitit_launcher", "submitit")}
_HELD_OUT = Override("", "validation.fraction", "0.1")
_RESULTS = "results.csv"
_LAST_STEPS = 20
_LONGEST_NAME = 120


@dataclass
class Outcome:
    values: dict[str, str]
    folder: str
    status: int
    objective: float | None
    refused: bool
    """Its folder holds an earlier result, of other settings."""


class _Interrupted(BaseException):
    """Passes through Hydra, which catches a job's exceptions."""


def sweep(settings: Sequence[Override], config_dirs: Sequence[Path]) -> int:
    if under_torchrun():
        raise InputError("-m starts the ranks of each job itself. Run it without torchrun.")
    for group, (module, extra) in _PLUGINS.items():
        if any(s.key == group for s in settings) and not _has_plugin(module):
            raise InputError(f"+{group}= needs this package's `{extra}` extra: pip install {module.replace('_', '-')}")
    settings = [_sealed(setting) for setting in settings]
    hydra_arguments(settings, config_dirs)
    varied = [s for s in settings if s.is_sweep]
    fixed = [s for s in settings if not s.is_sweep and not s.key.startswith("hydra")]
    for key in {s.key for s in varied} & {"output_dir", "checkpoint.dir"}:
        raise InputError(f"{key} cannot be swept: it is the folder that holds all jobs.")
    for key in {s.key for s in varied} & {"validation.metric", "validation.goal"}:
        raise InputError(f"{key} cannot be swept: all jobs are ranked by it.")
    first = peek(settings, config_dirs)
    if first.export.push_to_hub:
        raise InputError(
            "export.push_to_hub: each job would replace the last one's upload. Upload the winner afterwards, with "
            "`python -m trainer export RUN_DIR export.push_to_hub=owner/name`."
        )
    ranking = ValidationConfig(metric=first.validation.metric, goal=first.validation.goal)
    maximises = ranking.maximises
    refuse_remote_output(first.output_dir)
    asked = next((s.value for s in settings if s.key == "hydra.sweep.dir"), None)
    folder = Path(asked or first.output_dir).expanduser().resolve()
    if RunFolder(folder).config.exists():
        raise InputError(f"output_dir: {folder} holds a single run. Give the sweep a folder of its own.")
    chose_validation = any(s.key in ("validation.path", "validation.fraction") for s in settings)
    if not (chose_validation or first.validation.path or first.validation.fraction):
        fixed.append(_HELD_OUT)
    chose_batches = first.validation.batch_size or any(s.key == "validation.batch_size" for s in varied)
    if any(s.key == "train.batch_size" for s in varied) and not chose_batches:
        # A contrastive loss is lower in smaller batches, so all jobs are scored on the same ones.
        fixed.append(Override("", "validation.batch_size", str(first.train.batch_size)))
    notes = folder / ".jobs" / uuid.uuid4().hex

    def run_job(_: Any) -> float:
        unresolved: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
        own = [o for o in map(_from_hydra, unresolved) if o.key not in {s.key for s in fixed}]
        return _run_job(fixed, own, _shown_values(own, varied), config_dirs, notes, ranking)

    # Plug-ins rewrite the values that they are given, so Hydra sees only what it must choose from.
    shown = [s for s in settings if s in varied or s.key.startswith("hydra") or is_group(s.key, config_dirs)]
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=."]
    place = f"hydra.sweep.dir={overrides.quote(str(folder))}"
    arguments = [*quiet, *hydra_arguments(shown, config_dirs, implied=False), place]
    arguments += _direction(settings, maximises=maximises)
    owned = _claim(folder, optimises=any("sweeper" in setting.key for setting in settings))
    # `hydra.main` is Hydra's only public way to sweep, and it reads the process's own arguments.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    command_line = [sys.argv[0], "--multirun", *arguments]
    with contextlib.suppress(_Interrupted), replaced(sys, "argv", command_line), reworded_errors():
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(run_job)()
    files = sorted(notes.glob("*.json"))
    outcomes = [Outcome(**json.loads(file.read_text())) for file in files]
    remove(files, within=folder / ".jobs")
    _report(outcomes, owned, Console(), maximises=maximises)
    statuses = {outcome.status for outcome in outcomes} - {0}
    return next(iter(statuses & {EXIT_UNFINISHED, EXIT_ABORTED}), EXIT_FAILURE if statuses else 0)


def _direction(settings: Sequence[Override], *, maximises: bool) -> list[str]:
    """Optuna follows `validation.goal`."""
    key, direction = "hydra.sweeper.direction", "maximize" if maximises else "minimize"
    for typed in (s for s in settings if s.key == key and s.text != direction):
        raise InputError(f"{typed} is against the goal of the ranking. Set validation.metric and validation.goal.")
    is_optuna = any(s.key.endswith("sweeper") and s.text == "optuna" for s in settings)
    return [f"{key}={direction}"] if is_optuna else []


def _sealed(setting: Override) -> Override:
    """Hydra writes down what it is given, and a launcher pickles what the jobs need."""
    for choice in setting.choices:
        remember_secrets(setting.key, choice)
    return replace(setting, value=setting.value and seal(setting.value, only_typed=True))


def _from_hydra(argument: str) -> Override:
    """Hydra writes the text of a `choice(...)` with escapes, in place of its quotes."""
    key, _, value = argument.partition("=")
    if "\\" in value and value[0] not in "'\"[{":
        argument = f"{key}={overrides.quote(str(Override('', key, value).choices[0]))}"
    return overrides.parse(argument)


def _shown_values(own: Sequence[Override], varied: Sequence[Override]) -> dict[str, str]:
    """Choices that differ only in what is hidden are numbered."""
    values = {}
    for setting in own:
        values[setting.key] = redact(unseal(setting.text))
        choices = [str(choice) for other in varied if other.key == setting.key for choice in other.choices]
        chosen = str(next(iter(setting.choices), ""))
        alike = list(dict.fromkeys(each for each in choices if redact(unseal(each)) == redact(unseal(chosen))))
        if len(alike) > 1 and chosen in alike:
            values[setting.key] += f" ({alike.index(chosen) + 1})"
    return values


def _claim(folder: Path, *, optimises: bool) -> OwnedFolder:
    """Hydra and its sweepers write their two files themselves."""
    by_hydra = [folder / "multirun.yaml", folder / "optimization_results.yaml"]
    files, written = (*by_hydra, folder / _RESULTS), by_hydra[: 1 + optimises]
    try:
        owned = OwnedFolder(folder, lambda: files if (folder / ".jobs").is_dir() else ())
        owned.require_free([*written, folder / _RESULTS], "set another output_dir")
        folder.mkdir(parents=True, exist_ok=True)
        for file in written:
            owned.record(file)
        (folder / ".jobs").mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {folder}: {error.strerror}.") from None
    return owned


def _has_plugin(module: str) -> bool:
    return bool(importlib.util.find_spec("hydra_plugins") and importlib.util.find_spec(f"hydra_plugins.{module}"))


def _folder_name(values: dict[str, str]) -> str:
    """From the job's values and not its number, so that a sweep that grows finds its earlier jobs."""
    exact = ",".join(f"{key}={value}" for key, value in sorted(values.items())) or "job"
    safe = re.sub(r"[^\w.,=+-]", "_", exact, flags=re.ASCII)[:_LONGEST_NAME]
    return safe if safe == exact else f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


def _run_job(
    fixed: list[Override],
    own: list[Override],
    values: dict[str, str],
    config_dirs: Sequence[Path],
    notes: Path,
    ranking: ValidationConfig,
) -> float:
    """A launcher may run it in another process, so its outcome goes into a file in `notes`."""
    folder = notes.parents[1] / _folder_name(values)
    Console().say(f"\nJob {folder.name}", "bold")
    had_run = any(latest_rows(RunFolder(folder).metrics))
    try:
        config = replace(compose([*fixed, *own], config_dirs), output_dir=str(folder))
        if (config.validation.key, config.validation.maximises) != (ranking.key, ranking.maximises):
            raise InputError("This job has another validation.metric or goal than the first, and cannot be ranked.")
        if config.checkpoint.dir:
            config.checkpoint.dir = f"{config.checkpoint.dir.rstrip('/')}/{folder.name}"
        status = start(Job(config, given=overrides.keys_of([*fixed, *own]), in_sweep=True))
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.exit_status
    objective = None if status else _objective(RunFolder(folder), config.validation)
    refused = status == EXIT_BAD_INPUT and had_run
    outcome = Outcome(values, str(folder), status, objective, refused)
    notes.mkdir(exist_ok=True)
    write_atomically(notes / f"{folder.name}.json", json.dumps(asdict(outcome)))
    if status in (EXIT_UNFINISHED, EXIT_ABORTED):
        raise _Interrupted
    worst = -math.inf if ranking.maximises else math.inf
    return worst if objective is None else objective


def _objective(folder: RunFolder, options: ValidationConfig) -> float | None:
    """The best `validation.metric`; or the last validation loss; or the mean of the last training losses."""
    if options.keeps_best:
        values = [row[options.key] for row in latest_rows(folder.metrics, having=options.key)]
        return (max if options.maximises else min)((value for value in values if value is not None), default=None)
    if validated := next(latest_rows(folder.metrics, having="validation_loss"), None):
        return validated["validation_loss"]
    rows = itertools.islice(latest_rows(folder.metrics), _LAST_STEPS)
    losses = [row["loss"] for row in rows if row["loss"] is not None]
    return fmean(losses) if losses else None


def _report(outcomes: list[Outcome], owned: OwnedFolder, console: Console, *, maximises: bool) -> None:
    keys = list(dict.fromkeys(key for outcome in outcomes for key in outcome.values))
    words = {0: "finished", EXIT_UNFINISHED: "stopped", EXIT_ABORTED: "stopped"}
    sign = -1 if maximises else 1
    ranked = sorted(outcomes, key=lambda outcome: math.inf if outcome.objective is None else sign * outcome.objective)
    header = ["rank", "objective", "status", *keys, "folder"]
    rows = [
        [
            *(("", "") if outcome.objective is None else (str(place), f"{outcome.objective:.6g}")),
            "refused" if outcome.refused else words.get(outcome.status, "failed"),
            *(outcome.values.get(key, "") for key in keys),
            Path(outcome.folder).name,
        ]
        for place, outcome in enumerate(ranked, 1)
    ]
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([header, *([_as_text(cell) for cell in row] for row in rows)])
    console.table(header, rows)
    folder, file = owned.path, owned.path / _RESULTS
    is_refused = any(outcome.refused for outcome in outcomes)
    if file.exists() and (is_refused or not owned.is_free(file) or all(o.objective is None for o in outcomes)):
        console.say(f"{file} is left as it was.")
        file = next(f for n in itertools.count(2) if not os.path.lexists(f := folder / f"results-{n}.csv"))
    owned.write(file, table.getvalue())
    console.say(
        f"The table is in {file}\n"
        f"To skip finished jobs and resume the others, run the same command with output_dir={shlex.quote(str(folder))}"
    )


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that looks like a formula."""
    return f"'{cell}" if re.match(r"[=+@\t\r]|-(?![\d.e-]+$)", cell) else cell
