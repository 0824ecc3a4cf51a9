"""A loaded language model, causal or encoder-decoder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pipeline.errors import PairError
from pipeline.models.layout import Layout
from pipeline.models.vocabulary import Vocabulary
from pipeline.records import Floats, Problem


@dataclass(frozen=True)
class Model:
    name: str
    precision: str
    network: Any  # the Transformers model as it was loaded; nothing may patch it
    layout: Layout

    @property
    def vocabulary(self) -> Vocabulary:
        return self.layout.vocabulary

    @property
    def causal(self) -> bool:
        return not self.network.config.is_encoder_decoder

    @property
    def device(self) -> torch.device:
        return torch.device(self.network.device)

    @property
    def parameters(self) -> int:
        return int(self.network.num_parameters())

    @cached_property
    def opening_loss(self) -> Floats:
        """[vocabulary]: the cross-entropy of each token where nothing stands before it.

        It is that of opening a document. Like loading the model, it is charged to no pair.
        """
        tokenizer, rows = self.vocabulary.tokenizer, self.vocabulary.rows
        marks = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None]
        if not marks:
            return np.full(rows, np.log(rows), np.float32)
        with torch.no_grad():
            logits = self.network(torch.tensor([marks[:1]], device=self.device)).logits[0, 0]
        losses: Floats = -logits.float().log_softmax(0).cpu().numpy()
        return losses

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
