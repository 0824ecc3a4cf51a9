"""What every probe provides, and what it is given.

`reach --help`, `status` and `report` import every probe. So a probe's file imports torch, and the
modules that need it, only inside the functions that do its work.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa

from pipeline.analysis.charts import Chart
from pipeline.analysis.rows import Database, Row
from pipeline.core.settings import Settings
from pipeline.engine.requests import Steps
from pipeline.search.account import Account
from pipeline.settings.study import Job

if TYPE_CHECKING:
    from pipeline.engine.embeddings import Embeddings
    from pipeline.models.model import Model
    from pipeline.models.source import ModelInfo
    from pipeline.runtime.runtime import Runtime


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
        """That the text does, with `more` tokens before it."""
        self.model.check_fits(self.model.layout.frame(self.ids, [0]), more)


class Probe(Settings):
    """A subclass's fields are its command's flags, and its docstring is the command's help."""

    table: ClassVar[str]  # and the name of its command
    title: ClassVar[str]  # of its section of the report
    columns: ClassVar[pa.Schema]  # beside those that every probe's table has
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
