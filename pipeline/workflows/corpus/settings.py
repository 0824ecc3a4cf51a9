"""The settings of `reach pairs`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, model_validator

from pipeline.core.settings import Settings, Text, listed, setting
from pipeline.pairs.sheet import MOST_ROWS
from pipeline.settings.study import Lengths, Precision

_NUMBER = r"[1-9]\d{0,6}"
_TARGETS = re.compile(
    rf"labels|next|other|(next|other|top|ranks):{_NUMBER}|ranks:(tens|(\d{{1,7}}, ?)+\d{{0,7}})"
)


@dataclass(frozen=True)
class Targets:
    """One value of `--targets`."""

    name: str

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def tokens(self) -> int:
        """Of a target that is cut from the corpus. Any other has 0."""
        return int(self.name.partition(":")[2] or 1) if self.kind in ("next", "other") else 0

    def ranks(self, vocabulary: int) -> Sequence[int]:
        """Those that are asked for, among so many tokens."""
        given = self.name.partition(":")[2]
        if self.kind not in ("top", "ranks"):
            return []
        if self.kind == "top":
            return range(int(given))
        if given == "tens":
            return [0, *(10**power for power in range(len(str(vocabulary - 1))))]
        if "," in given:
            return sorted(set(map(int, re.findall(r"\d+", given))))
        return list(np.linspace(0, vocabulary - 1, int(given)).round().astype(int).tolist())


def _check_targets(targets: str) -> str:
    if not _TARGETS.fullmatch(targets):
        raise ValueError(
            "Give next, next:N, other, other:N, top:N, ranks:N, ranks:tens, a list such as "
            "ranks:0,5,50, or labels with --label"
        )
    return targets


_EachTargets = Annotated[Text, AfterValidator(_check_targets)]
_USUAL_VOCABULARY = 50_000  # tokens, to count targets by before the model is known


class DrawSettings(Settings):
    model: Text = setting(..., "Whose tokens count the lengths and rank the targets.")
    out: Text = setting(..., "A file that ends in .parquet, .jsonl, .csv or .tsv.")
    targets: Annotated[tuple[_EachTargets, ...], BeforeValidator(listed)] = setting(
        (),
        "next (the default) or next:N, the true continuation; other or other:N, another "
        "passage's; top:N, the likeliest tokens; ranks:N, tokens spread evenly over all ranks; "
        "ranks:tens; or ranks:0,5,50. Repeatable.",
    )
    label: Annotated[tuple[Text, ...], BeforeValidator(listed)] = setting(
        (), "A target for every state, in place of --targets. Repeatable."
    )
    states: PositiveInt = setting(100, "How many, over all lengths. Default: 100.")
    add: bool = setting(False, "Add states to the file that --out names, until it has --states.")
    state_lengths: Lengths = setting((8, 10, 16, 22, 32), "In tokens. Default: 8,10,16,22,32.")
    nested: bool = setting(
        False, "Cut every length from each of --states passages, all ending at one place."
    )
    column: Text = setting("text", "Of a table, the one with the text. Default: text.")
    ids: bool = setting(False, "Add token ids, which tie the file to this tokenizer.")
    seed: NonNegativeInt = setting(0, "Default: 0.")
    precision: Precision = setting("auto", "For ranking targets.")
    trust_remote_code: bool = setting(False, "Run code from the model's repository.")

    @property
    def kinds(self) -> list[Targets]:
        """None under `label`."""
        return [] if self.label else list(map(Targets, dict.fromkeys(self.targets or ["next"])))

    @property
    def is_ranked(self) -> bool:
        return any(not each.tokens for each in self.kinds)

    @property
    def drawn_lengths(self) -> tuple[int, ...]:
        """A nested state is the end of the longest one."""
        return (max(self.state_lengths),) if self.nested else self.state_lengths

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.targets and (
            self.targets != ("labels",) if self.label else "labels" in self.targets
        ):
            raise ValueError("Give either --targets, such as next or top:N, or --label")
        if not self.state_lengths:
            raise ValueError("A state needs a token at least. Give --state-lengths above 0")
        targets = len(self.label) + sum(len(t.ranks(_USUAL_VOCABULARY)) or 1 for t in self.kinds)
        if self.states * targets * (len(self.state_lengths) if self.nested else 1) > MOST_ROWS:
            raise ValueError(f"That makes over {MOST_ROWS:,} pairs. Ask for fewer --states")
        return self
