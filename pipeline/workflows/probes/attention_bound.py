"""How far `k` control rows can turn the output of one attention head.

With them, row i's output points along Y + w, where Y is its output without them, and

    |w| <= k exp(scale |q| K) V / g

for its query q, the sum g of exp(score) over the rows that it sees, and the longest key K and value
V that a control row can have. So a desired output is unreachable if the part of Y at right angles
to it is longer than that. It is the bound of Bhargava et al. (arXiv 2310.04444), with biases and a
mask, and with the query's own length in place of a bound on it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa
from pydantic import PositiveFloat

from pipeline.analysis.charts import Chart, Lines
from pipeline.analysis.rows import ARM, Database, Row, arm_namer
from pipeline.core.errors import InputError
from pipeline.core.settings import setting
from pipeline.models.architectures import blocks_of
from pipeline.settings.study import Lengths
from pipeline.workflows.probes.base import Probe, ProbeTask

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.models.source import ModelInfo
    from pipeline.workflows.probes.blocks import Heads

_DERIVED_FOR = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2")
_PLAIN_ROTATIONS = ("default", "linear", "llama3")  # which keep lengths, at any length of text


class AttentionBound(Probe):
    """Bound how far a prompt can turn each attention head's output."""

    lengths: Lengths = setting((1, 4, 10), "Prompt lengths. Default: 1,4,10.")
    norm: PositiveFloat | None = setting(
        None, "The longest control row. Default: the longest that the block's norm can give."
    )

    table = "attention_bound"
    title = "The self-attention bound"
    columns: ClassVar = {
        "k": pa.int32(),
        "layer": pa.int32(),
        "head": pa.int32(),
        "position": pa.int32(),
        "output_norm": pa.float64(),
        "log10_reach": pa.float64(),
        "log10_ratio": pa.float64(),
        "vacuous": pa.bool_(),
        "widest_turn": pa.float64(),
        "unconditional": pa.bool_(),
    }
    summary = f"""
        SELECT {ARM}, k, count(*) AS heads, count(*) FILTER (vacuous) AS vacuous,
            min(log10_ratio) AS least_log10_ratio, median(log10_ratio) AS median_log10_ratio
        FROM attention_bound WHERE error IS NULL GROUP BY ALL ORDER BY ALL"""

    def check(self, model: ModelInfo) -> None:
        config, reason = model.config, None
        rotation = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
        if config.model_type not in _DERIVED_FOR:
            reason = f"it is a {config.model_type} model"
        elif getattr(config, "sliding_window", None):
            reason = "its attention has a sliding window"
        elif rotation not in _PLAIN_ROTATIONS:
            reason = f"its rotary positions are scaled by {rotation}"
        if reason:
            raise InputError(
                f"The bound does not hold as derived for {model.source.name}: {reason}. "
                "It needs full causal attention on linear maps of normed rows, as in "
                f"{', '.join(_DERIVED_FOR)}."
            )
        if not self.lengths:
            raise InputError("lengths: a prompt of no tokens turns nothing. Give a length above 0.")

    def run(self, task: ProbeTask) -> list[Row]:
        from pipeline.workflows.probes.blocks import control_limits, heads_on

        task.check_fits(max(self.lengths))
        network, rows = task.model.network, []
        limits = [control_limits(network, block, self.norm) for block in blocks_of(network)]
        for k in self.lengths:
            state = heads_on(network, task.model.layout.opening, k, task.ids)
            for layer, (heads, longest) in enumerate(zip(state, limits, strict=True)):
                # In later layers the prompt also changes the state's own rows.
                shared = {"k": k, "layer": layer, "unconditional": layer == 0}
                rows += [shared | row for row in _tightest(heads, log_reach(heads, k, *longest))]
        return rows

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        rows = database.rows(
            f"""SELECT {ARM}, k, layer, min(log10_ratio) AS tightest FROM attention_bound
            WHERE error IS NULL GROUP BY ALL ORDER BY ALL"""
        )
        x, y = ("layer", "layer"), ("tightest", "log10 (reach / output)")
        plot = Lines(rows, x, y, lambda row: f"k = {row['k']}", arm_namer(rows), level=0)
        caption = "Each layer's tightest head. At 0 and above the bound rules nothing out."
        yield Chart("attention_bound", caption, rows, plot)


def log_reach(heads: Heads, k: int, longest_key: Tensor, longest_value: Tensor) -> Tensor:
    """[heads, rows]: the logarithm of the bound on |w|. The bound itself would overflow."""
    alpha = heads.queries.norm(dim=2) * longest_key[:, None]
    reach: Tensor = math.log(k) + alpha + longest_value.log()[:, None]
    return reach - heads.scores.logsumexp(2)


def _tightest(heads: Heads, reach: Tensor) -> Iterator[Row]:
    """Each head, at the position where the bound is least beside the output."""
    norms = heads.outputs.norm(dim=2)
    ratios, positions = (reach - norms.log()).min(1)
    for head, (ratio, at) in enumerate(zip(ratios.tolist(), positions.tolist(), strict=True)):
        yield {
            "head": head,
            "position": at,
            "output_norm": float(norms[head, at]),
            "log10_reach": float(reach[head, at]) / math.log(10),
            "log10_ratio": ratio / math.log(10),
            "vacuous": not ratio < 0,
            "widest_turn": math.degrees(math.asin(math.exp(ratio))) if ratio < 0 else None,
        }
