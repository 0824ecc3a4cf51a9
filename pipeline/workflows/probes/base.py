"""What every probe provides and is given, and what those that go through blocks share.

`reach --help`, `status` and `report` import every probe. So a probe's file imports torch, and the
modules that need it, only inside the functions that do its work.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import PositiveFloat, PositiveInt

from pipeline.analysis.charts import Axis, Chart, Lines
from pipeline.analysis.rows import Database, Row, arm_namer
from pipeline.core.errors import InputError
from pipeline.core.settings import Settings, setting
from pipeline.engine.requests import Steps
from pipeline.models.architectures import ARCHITECTURES, has_known_blocks
from pipeline.search.account import Account
from pipeline.settings.study import Job

if TYPE_CHECKING:
    from pipeline.engine.embeddings import Embeddings
    from pipeline.models.model import Model
    from pipeline.models.source import ModelInfo
    from pipeline.runtime.runtime import Runtime

BLOCK_COLUMNS = {"blocks": pa.int32(), "head": pa.bool_(), "untrained": pa.bool_()}


@dataclass
class ProbeTask:
    """One text on one model, and what it has cost."""

    runtime: "Runtime"
    ids: list[int]  # the text's
    rng: np.random.Generator
    account: Account

    @property
    def model(self) -> "Model":
        return self.runtime.model

    @property
    def embeddings(self) -> "Embeddings":
        return self.runtime.embeddings

    def check_fits(self, more: int = 0) -> None:
        """Refuses a text that is too long for the model, with `more` tokens before it."""
        self.model.check_fits(self.model.layout.frame(self.ids, [0]), more)


class Probe(Settings):
    """A subclass's fields are its command's flags, and its docstring is the command's help."""

    table: ClassVar[str]  # and the name of its command
    title: ClassVar[str]  # of its section of the report
    columns: ClassVar[dict[str, pa.DataType]]  # beside those that every probe's table has
    summary: ClassVar[str]  # SQL for a few rows that sum the table up
    text_column: ClassVar[str] = "text"  # and the flag that gives a text
    needs_text: ClassVar[bool] = True

    def check(self, model: "ModelInfo") -> None:
        """Raises `InputError` if the probe cannot run on this model, before it is loaded."""

    @abstractmethod
    def run(self, task: ProbeTask) -> list[Row] | Steps[list[Row]]:
        """One text's rows. A generator may first yield the engine's requests, by `account.ask`."""

    @staticmethod
    @abstractmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        """The report's figures of the table."""

    def label(self, job: Job) -> str:
        """The column `method`: the settings that are not the defaults."""
        changed = self.model_dump(mode="json", exclude_defaults=True)
        changed |= job.model_dump(mode="json", include={"seed"}, exclude_defaults=True)
        words = (key if value is True else f"{key}={value}" for key, value in changed.items())
        return " ".join(words) or "default"

    def precision(self, job: Job) -> str | None:
        """A precision to run in, in place of the job's."""
        return None

    def untrained_seed(self, job: Job) -> int | None:
        """The seed of random weights to run on, in place of the model's."""
        return None


def line_chart(name: str, caption: str, rows: list[Row], x: Axis, y: Axis, **options: Any) -> Chart:
    """With a line for each arm. The `options` are those of `Lines`."""
    return Chart(name, caption, rows, Lines(rows, x, y, arm_namer(rows), **options))


class BlockProbe(Probe):
    """One that goes through a model's first blocks."""

    blocks: PositiveInt | None = setting(None, "How many blocks to go through. Default: all.")
    head: bool = setting(False, "Put the final norm and the head after them.")
    untrained: bool = setting(False, "Use fresh random weights, drawn from the seed.")
    projection: Literal["pinv", "dot", "l2", "cosine"] = setting(
        "pinv", "How vectors are read as tokens: pinv (the default), dot, l2 or cosine."
    )
    optimiser: Literal["adam", "normalised", "plain"] = setting(
        "adam", "adam (the default), normalised or plain gradient descent."
    )
    rate: PositiveFloat | None = setting(None, "The first step's. Default: scaled to the model.")
    distance: Literal["l1", "l2"] = setting("l1", "Between outputs: l1 (the default) or l2.")

    def check(self, model: "ModelInfo") -> None:
        check_blocks(model, self.blocks)

    def untrained_seed(self, job: Job) -> int | None:
        return job.seed if self.untrained else None


def check_blocks(model: "ModelInfo", blocks: int | None = None) -> None:
    name, kind = model.source.name, model.config.model_type
    if not has_known_blocks(model.config):
        raise InputError(
            f"{name} is a {kind} model, and this probe knows the usual blocks of "
            f"{', '.join(ARCHITECTURES)}. Choose one of those."
        )
    if (blocks or 0) > (most := model.config.get_text_config().num_hidden_layers):
        raise InputError(f"blocks: {name} has {most}, not {blocks}. Give at most {most}.")
