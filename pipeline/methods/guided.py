"""The settings of a method that lowers an objective, and of the gradient that it follows."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from pydantic import Field, NonNegativeFloat

from pipeline.core.records import Ranking
from pipeline.engine.requests import Loss, Objective
from pipeline.search.method import BuiltIn

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.models.source import ModelInfo

log = logging.getLogger(__name__)

Momentum: TypeAlias = Annotated[float, Field(ge=0, lt=1)]
NormScale: TypeAlias = Annotated[float, Field(gt=0, le=1)]


class Guided(BuiltIn):
    """A method that lowers an objective, whose terms the study may choose."""

    loss: Loss = "cross_entropy"
    fluency: NonNegativeFloat = 0.0

    def objective(self) -> Objective:
        return Objective(self.loss, self.fluency)

    def check(self, model: ModelInfo) -> None:
        if self.fluency and "fluency" in self.model_fields_set and model.config.is_encoder_decoder:
            log.warning("%s gives a prompt no likelihood: fluency is left out.", model.source.name)


class ScalesNorms(Guided):
    norm_scale: NormScale = 1.0  # what the gradient is multiplied by at each norm layer

    def objective(self) -> Objective:
        return replace(super().objective(), norm_scale=self.norm_scale)


class Ranks(ScalesNorms):
    """A method that chooses its swaps by `task.ranker`."""

    ranking: Ranking | Literal["auto"] = "embeddings"


def running_mean(gradient: Tensor, mean: Tensor, momentum: float) -> Tensor:
    return mean.lerp(gradient, 1 - momentum)
