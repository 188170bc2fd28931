"""The command line. Nothing heavy is imported until the config is known to be good."""

import argparse
import os
import re
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

from trainer import __version__
from trainer.cli.job import Job, quieten_before_imports
from trainer.cli.launcher import start
from trainer.config import overrides
from trainer.config.compose import choices, compose
from trainer.config.references import as_yaml, remember_typed_secrets
from trainer.config.schema import Config, ValidationConfig
from trainer.distributed.rendezvous import under_torchrun
from trainer.errors import EXIT_ABORTED, EXIT_BAD_INPUT, TRUST_CODE, InputError, RunError
from trainer.fields import allow_imports
from trainer.settings import DTYPES
from trainer.storage.urls import local_path

_SAMPLE_KEYS = (
    "seed",
    "devices",
    "context_parallel",
    "export.ema",
    "backend.name",
    "backend.stall_seconds",
    "precision.compute",
    "data.path",
    "data.resolution",
    "data.mask",
    "data.mask_path",
    "train.micro_batch_size",
    "fsdp.offload",
    "models.*.offload",
    "models.*.resident_blocks",
    "models.*.quantize",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def run_command(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    commands = {"train": _train, "export": _export, "sample": _sample, "plan": _plan}
    command = commands[arguments.pop(0)] if arguments and arguments[0] in commands else _train
    quieten_before_imports()
    for argument in arguments:
        remember_typed_secrets(argument)
    try:
        return command(arguments)
    except RunError as error:
        if under_torchrun() and os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # torchrun ends every rank when one exits, and rank 0 has the same error to print
        else:
            print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return EXIT_ABORTED


def _train(arguments: list[str]) -> int:
    parser = _Parser(prog="python -m trainer", add_help=False, allow_abbrev=False)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--version", action="version", version=f"fsdp-trainer {__version__}")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra users add it to --cfg, which always resolves
    parser.add_argument("-cd", "--config-dir", action="append", type=Path, default=[])
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        groups = {group: ", ".join(choices(group)) for group in ("experiment", "pipeline", "precision", "backend")}
        print(Path(__file__).with_name("help.txt").read_text(encoding="utf-8").format(**groups), end="")
        return 0
    settings = [overrides.parse(setting, sweep=options.multirun) for setting in options.settings]
    if options.multirun:
        from trainer.cli.sweep import sweep

        if options.cfg:
            raise InputError("--cfg prints the config of one run. Leave out -m.")
        return sweep(settings, options.config_dir)
    for setting in settings:
        if setting.key in ("sweeper", "launcher") or (
            setting.key.startswith("hydra") and "searchpath" not in setting.key
        ):
            raise InputError(f"{setting.key} applies only to a sweep, with -m. The run folder is output_dir.")
    config = compose(settings, options.config_dir)
    if options.cfg:
        print(as_yaml(config), end="")
        return 0
    return start(Job(config, given=overrides.keys_of(settings)))


def _gigabytes(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) ?(GB?|GiB|MB|)", text, re.IGNORECASE)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 24GB")
    return float(match[1]) * {"gib": 2**30, "mb": 1e6}.get(match[2].lower(), 1e9)


def _plan(arguments: list[str]) -> int:
    description = "Estimate a run's memory, arithmetic and communication, with no devices and no weights."
    parser = _Parser(prog="python -m trainer plan", description=description, allow_abbrev=False)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="as for training; devices is for each node")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--budget", type=_gigabytes, help="find a layout that fits a card of this size, such as 24GB")
    parser.add_argument("--caption-tokens", type=int, help="of the longest caption (default: the most that is kept)")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("-cd", "--config-dir", action="append", type=Path, default=[])
    options = parser.parse_intermixed_args(arguments)
    for flag, count in ("--nodes", options.nodes), ("--caption-tokens", options.caption_tokens):
        if count is not None and count < 1:
            raise InputError(f"{flag} must be at least 1.")
    settings = [overrides.parse(setting) for setting in options.settings]
    config = compose(settings, options.config_dir)
    allow_imports(config.import_paths)

    from trainer.cli.plan import plan

    given = [setting.key for setting in settings]
    return plan(config, options.nodes, options.budget, options.caption_tokens, given, as_json=options.json)


def _folder(text: str) -> Path:
    if (path := local_path(text)) is None:
        raise argparse.ArgumentTypeError("it must be a folder on a disk, not a URL")
    return path


def _saved_run_parser(command: str, description: str, output: str) -> _Parser:
    parser = _Parser(prog=f"python -m trainer {command}", description=description, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN_DIR", help="a run folder, its checkpoint.dir, or one checkpoint")
    parser.add_argument("--step", type=int, help="a kept step (default: the best, or else the newest)")
    default = f"default: RUN_DIR/{output}, or ./{output} for a checkpoint.dir"
    parser.add_argument("-o", "--output", type=_folder, help=default)
    parser.epilog = f"For a run with a task, a family or a model of your own, add {TRUST_CODE}."
    return parser


def _export(arguments: list[str]) -> int:
    parser = _saved_run_parser("export", "Write a checkpoint as a folder that stock libraries load.", "export")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="export.* keys, or pipeline.path if it moved")
    parser.add_argument("--dtype", choices=DTYPES, help="default: as trained, and frozen models as they came")
    options = parser.parse_intermixed_args(arguments)
    dtype = [f"export.dtype={options.dtype}"] if options.dtype else []
    settings = [overrides.parse(setting) for setting in (*options.settings, *dtype)]
    if any(setting.key == "export.every_checkpoint" for setting in settings):
        raise InputError("export.every_checkpoint is a setting of training. Export one kept step with --step.")

    from trainer.cli.saved_run import export_run, open_saved_run

    export_run(open_saved_run(options.run, options.step, settings, ["export.*"]), options.output)
    return 0


def _sample(arguments: list[str]) -> int:
    parser = _saved_run_parser("sample", "Make images or videos with the weights of a checkpoint.", "samples")
    words = f"prompts (default: the run's), and KEY=VALUE for sample.*, {', '.join(_SAMPLE_KEYS)}"
    parser.add_argument("words", nargs="*", metavar="PROMPT", help=words)
    options = parser.parse_intermixed_args(arguments)
    settings = [overrides.parse(word) for word in options.words if overrides.is_setting(word)]
    prompts = [word for word in options.words if not overrides.is_setting(word)]

    from trainer.cli.saved_run import open_saved_run

    needs = "task.*", "sample.negative_prompt" if prompts else "sample.*"
    run = open_saved_run(options.run, options.step, settings, ["sample.[!e]*", *_SAMPLE_KEYS], needs)
    run.config.sample.prompts = prompts or run.config.sample.prompts
    given = {setting.key for setting in settings}
    if "data.path" in given:
        _forget_training_data(run.config, given)
    for model in run.config.models.values():
        model.compile = False  # a few images do not repay it
        if "fsdp.offload" in given:  # a saved config has no references left
            model.offload = run.config.fsdp.offload
    paths = {"checkpoint": str(run.checkpoint), "output": str(options.output or (run.folder or Path()) / "samples")}
    return start(Job(run.config, "sample", paths))


def _forget_training_data(config: Config, given: Collection[str]) -> None:
    """Other images to start samples from need no masks, and with prompts no captions."""
    data = config.data
    data.sources, data.mask_column, config.validation = {}, None, ValidationConfig()
    data.mask = data.mask if "data.mask" in given else None
    data.mask_path = data.mask_path if "data.mask_path" in given else None
    if config.sample.prompts:
        data.default_caption = config.sample.prompts[0]


def train(*settings: str, config_dir: str | Path | None = None) -> Path:
    """Does what `python -m trainer *settings` does, and returns the run folder.

    Raises InputError for a bad config or input, and RunError if the run fails or is stopped by a signal.
    """
    parsed = [overrides.parse(setting) for setting in settings]
    config = compose(parsed, [Path(config_dir)] if config_dir else [])
    if status := start(Job(config, given=overrides.keys_of(parsed))):
        kind = InputError if status == EXIT_BAD_INPUT else RunError
        raise kind(f"The run in {config.output_dir} ended with status {status}, for the reason printed above.")
    return Path(config.output_dir).expanduser()
