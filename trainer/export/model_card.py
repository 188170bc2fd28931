"""The README.md of an export, in the form that the Hugging Face Hub shows. It names no local path."""

import re
from pathlib import Path

import yaml

from trainer.config.optimizer_rules import learning_rate
from trainer.config.references import stored
from trainer.families.base import Pipeline
from trainer.families.settings import ExportConfig
from trainer.models.new_modules import TargetSpec
from trainer.models.settings import WIDTH_OF
from trainer.redaction import ENVIRONMENT_REFERENCE, redact
from trainer.runs.state import RunState

CARD = "README.md"
_CLOSING = "The licences and limits of the base models and of the training data apply to these weights.\n"
_STRING_LITERAL = re.compile(r"""(['"])(?:\\.|(?!\1).)*\1""")
_UNEDITED = re.compile(
    r"---\n(base_model:\n(- \S+\n)+)?tags:\n- fsdp-trainer\n(- lora\n)?---\n\n# Model card\n\n"
    r"Trained for \d+ steps of \d+ on \d+ samples, with [\w-]+ \S+(, [\w-]+ [^\s,]+)*\.\n\n"
    r"\| Model \| Mode \| Learning rate \| EMA decay \|\n(\|---){4}\|\n(\| `\w+`( \| \S*){3} \|\n)+\n"
    r"```python\n(.+\n)+```\n\n" + re.escape(_CLOSING)
)


def is_unedited(card: str) -> bool:
    """For an export that has no record of its files."""
    return bool(_UNEDITED.fullmatch(card))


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
            "| Model | Mode | Learning rate | EMA decay |\n|---|---|---|---|",
            *rows,
            f"\n```python\n{loading_code(pipeline, folder, shown_as='THIS_FOLDER')}\n```\n",
            _CLOSING,
        ]
    )
