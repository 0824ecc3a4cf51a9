"""The settings and checks of the probes that go through a model's first blocks."""

from typing import TYPE_CHECKING, Literal

import pyarrow as pa
from pydantic import PositiveFloat, PositiveInt

from pipeline.core.errors import InputError
from pipeline.core.settings import setting
from pipeline.models.architectures import ARCHITECTURES
from pipeline.settings.study import Job
from pipeline.workflows.probes.base import Probe

if TYPE_CHECKING:
    from pipeline.models.source import ModelInfo

BLOCK_COLUMNS = {"blocks": pa.int32(), "head": pa.bool_(), "untrained": pa.bool_()}


class BlockProbe(Probe):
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
    if kind not in ARCHITECTURES:
        raise InputError(
            f"{name} is a {kind} model, and this probe knows the blocks of "
            f"{', '.join(ARCHITECTURES)}. Choose one of those."
        )
    if (blocks or 0) > (most := model.config.num_hidden_layers):
        raise InputError(f"blocks: {name} has {most}, not {blocks}. Give at most {most}.")
