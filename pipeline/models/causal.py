"""A loaded causal language model."""

from dataclasses import dataclass
from typing import Any

import torch

from pipeline.errors import PairError
from pipeline.models.vocabulary import Vocabulary
from pipeline.records import Problem


@dataclass(frozen=True)
class CausalModel:
    name: str
    precision: str
    network: Any  # the Transformers model as it was loaded; nothing may patch it
    vocabulary: Vocabulary

    @property
    def device(self) -> torch.device:
        return torch.device(self.network.device)

    @property
    def parameters(self) -> int:
        return int(self.network.num_parameters())

    def check_fits(self, problem: Problem, k: int) -> None:
        config = self.network.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or getattr(
            config, "max_seq_len", None
        )
        if limit and 0 < limit < problem.length(k):
            raise PairError(
                f"With a prompt of {k} tokens this pair needs {problem.length(k)} positions, and "
                f"{self.name} has {limit}. Shorten the state or leave out the longest lengths."
            )
