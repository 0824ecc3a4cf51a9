"""A loaded language model, causal or encoder-decoder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pipeline.core.errors import PairError
from pipeline.core.records import Floats
from pipeline.goals.problem import Problem
from pipeline.models.architectures import positions_of
from pipeline.models.layout import Layout
from pipeline.models.vocabulary import Vocabulary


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

    @cached_property
    def parameters(self) -> int:
        return int(self.network.num_parameters())

    @cached_property
    def quantised_share(self) -> float:
        """Of the parameters, those that are not held as floats of 16 bits or more."""
        floats = sum(
            each.numel()
            for each in self.network.parameters()
            if each.is_floating_point() and each.itemsize > 1 and not hasattr(each, "quant_state")
        )
        return float(1 - floats / self.parameters)

    @torch.no_grad()
    def logits_of(self, tokens: list[int]) -> torch.Tensor:
        """[tokens, vocabulary]. An encoder-decoder model is given the tokens on both sides."""
        ids = torch.tensor([tokens], device=self.device)
        decoder = {} if self.causal else {"decoder_input_ids": ids}
        logits: torch.Tensor = self.network(ids, use_cache=False, **decoder).logits[0]
        return logits

    @cached_property
    def opening_loss(self) -> Floats:
        """[vocabulary]: the cross-entropy of each token where nothing stands before it.

        It is that of opening a document. Like loading the model, it is charged to no pair.
        """
        tokenizer, rows = self.vocabulary.tokenizer, self.vocabulary.rows
        ids = tokenizer.bos_token_id, tokenizer.eos_token_id
        marks = [token for token in ids if token is not None and token < rows]
        if not marks:
            return np.full(rows, np.log(rows), np.float32)
        losses: Floats = -self.logits_of(marks[:1])[0].float().log_softmax(0).cpu().numpy()
        return losses

    def check_fits(self, problem: Problem, k: int) -> None:
        """Checks the tokens too, as typed text or a template may bring one that the model lacks."""
        if given := problem.before + problem.after:
            self.layout.check_tokens("model's input", given)
        limit = positions_of(self.network.config)
        if 0 < limit < problem.longest(k):
            raise PairError(
                f"With a prompt of {k} tokens this pair needs {problem.longest(k)} positions, and "
                f"{self.name} has {limit}. Shorten the state or leave out the longest lengths."
            )
