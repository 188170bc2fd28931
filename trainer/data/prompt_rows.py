"""The rows of a language model's job on prompts alone: a `prompt`, and any other columns, which rewards may read."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from trainer.data.dataset import ProgressBar
from trainer.data.listing import Needs
from trainer.data.measured_rows import MeasuredRows
from trainer.data.settings import DataConfig, Source

Row = dict[str, Any]


class PromptRows(MeasuredRows[Row]):
    key_column = "prompt_digest"

    def __init__(self, source: Source, config: DataConfig, measure: Callable[[Row], int], bar: ProgressBar) -> None:
        super().__init__(source, config, Needs(unit="prompt"), measure, bar)

    @cached_property
    def columns(self) -> list[str]:
        forms = self.tables[0].table["form"].unique().to_pylist()
        return list(dict.fromkeys(name for form in forms for name in json.loads(form)))

    def _value(self, row: dict[str, Any], name: str, *, is_checked: bool) -> Row:
        return dict.fromkeys(self.columns) | json.loads(row["text"])
