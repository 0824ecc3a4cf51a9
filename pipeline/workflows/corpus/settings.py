"""The settings of `reach pairs`."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from pipeline.core.settings import Settings, Text, listed, setting
from pipeline.pairs.sheet import MOST_ROWS
from pipeline.settings.study import Lengths, Precision


def _check_targets(targets: str) -> str:
    if not re.fullmatch(r"next|labels|(next|top|ranks):[1-9]\d{0,6}", targets):
        raise ValueError("Give next, next:N, top:N or ranks:N, or labels with --label")
    return targets


class DrawSettings(Settings):
    model: Text = setting(..., "Whose tokens count the lengths and rank the targets.")
    out: Text = setting(..., "A file that ends in .parquet, .jsonl, .csv or .tsv.")
    targets: Annotated[Text, AfterValidator(_check_targets)] | None = setting(
        None,
        "next (the default) or next:N, the true continuation; top:N, the likeliest tokens; or "
        "ranks:N, tokens spread evenly over all ranks.",
    )
    label: Annotated[tuple[Text, ...], BeforeValidator(listed)] = setting(
        (), "A target for every state, in place of --targets. Repeatable."
    )
    states: PositiveInt = setting(100, "How many, over all lengths. Default: 100.")
    add: bool = setting(False, "Add states to the file that --out names, until it has --states.")
    state_lengths: Lengths = setting((8, 10, 16, 22, 32), "In tokens. Default: 8,10,16,22,32.")
    column: Text = setting("text", "Of a table, the one with the text. Default: text.")
    ids: bool = setting(False, "Add token ids, which tie the file to this tokenizer.")
    seed: NonNegativeInt = setting(0, "Default: 0.")
    precision: Precision = setting("auto", "For ranking targets.")
    trust_remote_code: bool = setting(False, "Run code from the model's repository.")

    @property
    def kind(self) -> str:
        return "labels" if self.label else (self.targets or "next").partition(":")[0]

    @property
    def is_ranked(self) -> bool:
        return self.kind in ("top", "ranks")

    @property
    def count(self) -> int:
        """Of tokens for `next`, and of targets otherwise."""
        return len(self.label) or int((self.targets or "").partition(":")[2] or 1)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.targets is not None and (self.targets == "labels") != bool(self.label):
            raise ValueError("Give either --targets next, top:N or ranks:N, or --label")
        if not self.state_lengths:
            raise ValueError("A state needs a token at least. Give --state-lengths above 0")
        if self.states * (1 if self.kind == "next" else self.count) > MOST_ROWS:
            raise ValueError(f"That makes over {MOST_ROWS:,} pairs. Ask for fewer --states")
        return self
