"""Ranks tokens by what they write into attention, as `Embeddings` does by their embeddings.

A prompt's token reaches later positions through its values in each layer. A gradient at the
embedding must also linearise the token's own way through every MLP, which is far from linear. The
table holds that way's result for every token, so only the rest is linearised.

A token's *features* are its values in every layer, and its input to the head, which counts where
the prompt ends the input. The table keeps their principal components.

A token writes other values where it opens the input, so each *context* has a block of the table's
columns. A gradient is zero outside the block of its own position.
"""

from collections.abc import Callable, Generator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Ids, Tokens
from pipeline.engine.batcher import Batcher
from pipeline.engine.embeddings import Ranker
from pipeline.engine.kernels import guiding_type, product, unit_product
from pipeline.engine.packed import PackedForward
from pipeline.models.device import upload
from pipeline.models.layout import Layout
from pipeline.models.model import Model

MOST_BYTES = 450_000_000  # of a table, and of the sample that its axes are found from
_COMPONENTS = 512
_SAMPLE, _SCALING = 4096, 256  # tokens, that give the components and each layer's variance
# `python -m benchmarks.ablation` measures what this is worth.
_NEARNESS = 0.05  # what a squared distance costs, beside a product with a gradient of length 1
_TOKENS_AT_ONCE = 2048  # the fewest between two reports of progress


def contexts_of(layout: Layout) -> list[Ids]:
    """What stands before each token as the table is built: nothing, if a prompt may open the
    input, and last a common word, which stands for any text.
    """
    later = (*layout.opening[:1], layout.vocabulary.encode(" the")[-1] % layout.vocabulary.rows)
    return [(), later] if layout.opens_with_prompt else [later]


def table_tokens(layout: Layout) -> int:
    """About how many tokens go through the model to build its table."""
    known = len(layout.vocabulary.known)
    return len(contexts_of(layout)) * (known + min(known, _SAMPLE))


class AttentionTable(Ranker):
    def __init__(self, model: Model, rows: Tensor, axes: Tensor) -> None:
        super().__init__(model)
        self.rows = rows.to(model.device)  # [vocabulary, contexts, components], about 1 long each
        self.axes = axes.to(model.device)  # [contexts, components, features]

    def compress(self, gradient: Tensor, positions: Tokens) -> Tensor:
        """[rows, columns], from the gradient [rows, features] at these positions of the input."""
        contexts = np.arange(len(self.axes))
        own = upload(np.minimum(positions, contexts[-1])[:, None] == contexts, gradient.device)
        blocks = unit_product(gradient, self.axes.flatten(0, 1)).unflatten(1, self.axes.shape[:2])
        return torch.flatten(blocks * own[..., None], 1)

    def falls(self, gradient: Tensor) -> Tensor:
        return unit_product(-gradient, self.rows.flatten(1))

    def merits(self, prompt: Tensor, gradient: Tensor, mean: Tensor) -> Tensor:
        # The squared distance from the present token is expanded, so that one product serves.
        weights = gradient.unflatten(1, self.axes.shape[:2]).any(2) * _NEARNESS  # [rows, contexts]
        present = (self.rows[prompt] * weights[..., None]).flatten(1)
        steep = -_unit(gradient)
        directions = torch.stack([-_unit(mean), steep, steep + 2 * present], 1)
        merits = product(directions.to(self.rows.dtype), self.rows.flatten(1)).float()
        merits[:, -1].sub_(weights @ self._squares)
        return merits

    @cached_property
    def _squares(self) -> Tensor:
        """[contexts, vocabulary]"""
        return torch.cat([part.float().square().sum(2) for part in self.rows.split(8192)]).T


def _unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows, eps=1e-30)


def sizes(contexts: int, rows: int, features: int, kind: torch.dtype) -> tuple[int, int]:
    """A table's components, and the tokens that they are found from, within `MOST_BYTES` each."""
    numbers = MOST_BYTES // kind.itemsize
    components = min(_COMPONENTS, features, numbers // (contexts * (rows + features)))
    return components, min(_SAMPLE, numbers // features)


class TableBuilder:
    def __init__(self, model: Model, forward: PackedForward, batch_tokens: int) -> None:
        self._model, self._forward, self._batcher = model, forward, Batcher(model, batch_tokens)
        self._kind = guiding_type(model.device)

    @torch.no_grad()
    def build(self) -> Generator[float, None, dict[str, Tensor]]:
        """Yields the share that is done, and returns the tensors of an `AttentionTable`."""
        device, vocabulary = self._model.device, self._model.vocabulary
        contexts, known = contexts_of(self._model.layout), vocabulary.known
        features = sum(self._forward.widths)
        components, sampled = sizes(len(contexts), vocabulary.rows, features, self._kind)
        sample = np.random.default_rng(0).permutation(known)[:sampled]
        shape = len(contexts), min(components, len(sample))
        rows = torch.zeros(vocabulary.rows, *shape, dtype=self._kind, device=device)
        axes = rows.new_zeros(*shape, features)
        step = max(_TOKENS_AT_ONCE, self._batcher.tokens)
        for number, context in enumerate(contexts):
            yield number / len(contexts)
            project, axes[number] = self._fit(context, sample, shape[1])
            for start in range(0, len(known), step):
                yield (number + start / len(known)) / len(contexts)
                tokens = known[start : start + step]
                rows[upload(tokens, device), number] = self._map(project, context, tokens)
        return {"rows": rows, "axes": axes}

    def _fit(
        self, context: Ids, sample: Tokens, components: int
    ) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """What gives a token's row from its features, and the axes that a gradient is taken along.

        They span the sample's principal components, once every layer has the same variance.
        """
        first, widths = self._map(torch.clone, context, sample[:_SCALING]), self._forward.widths
        mean = first.mean(0)
        parts = (first - mean).split(widths, 1)
        variances = torch.cat([part.square().mean().expand(part.shape[1]) for part in parts])
        scale = (len(variances) * variances).sqrt().clamp(min=1e-12)

        def standardised(features: Tensor) -> Tensor:
            return features.sub_(mean).div_(scale).to(self._kind)

        points = self._map(standardised, context, sample)
        basis = points[:components]
        for _ in range(2):  # subspace iteration
            spanning = product(product(basis, points), points.T)
            basis = torch.linalg.qr(spanning.float().T)[0].T.to(self._kind).contiguous()
        return lambda each: product(standardised(each), basis), basis * (scale / scale.max())

    def _map(self, function: Callable[[Tensor], Tensor], context: Ids, tokens: Tokens) -> Tensor:
        def run(rows: slice) -> Tensor:
            features = self._forward.features(context, tokens[rows])
            return function(features.float().nan_to_num_(0, 0, 0))

        # The features of eight layers take about as much memory as a forward does.
        weight = 1 + len(context) + len(self._forward.widths) // 8
        return torch.cat(self._batcher.map(run, np.full(len(tokens), weight)))
