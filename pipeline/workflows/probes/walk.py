"""Walks away from a text's embeddings that try to leave a block's output as it was."""

from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, ClassVar, Literal

import pyarrow as pa
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from pipeline.analysis.charts import Chart
from pipeline.analysis.rows import ARM, Database, Row
from pipeline.core.errors import InputError
from pipeline.core.settings import setting
from pipeline.settings.study import Job
from pipeline.workflows.probes.base import BLOCK_COLUMNS, BlockProbe, ProbeTask, line_chart

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.workflows.probes.blocks import FirstBlocks

_POINTS = 25


class Walk(BlockProbe):
    """Move the input while trying to keep a block's output."""

    kind: Literal["orthogonal", "clamped", "both"] = setting(
        "both", "orthogonal, clamped or both (the default)."
    )
    steps: PositiveInt = setting(50, "Default: 50.")
    stride: PositiveFloat = setting(0.05, "Of a step, in embedding lengths. Default: 0.05.")
    corrections: NonNegativeInt = setting(10, "Descent steps in a clamped step. Default: 10.")
    float64: bool = setting(False, "Load the model in float64.")

    table = "walk"
    title = "Walks that keep the output"
    columns: ClassVar = {
        **BLOCK_COLUMNS,
        "kind": pa.string(),
        "step": pa.int32(),
        "input_distance": pa.float64(),
        "output_distance": pa.float64(),
        "ratio": pa.float64(),
        "reading": pa.string(),
        "reading_ids": pa.list_(pa.int32()),
    }
    summary = f"""
        WITH ends AS (
            FROM walk WHERE error IS NULL
            QUALIFY step = max(step) OVER (PARTITION BY {ARM}, text_id, kind)
        )
        SELECT {ARM}, kind, step AS steps, avg(input_distance) AS input_distance,
            avg(output_distance) AS output_distance, avg(ratio) AS ratio,
            min_by(reading, text_id) AS first_reading
        FROM ends GROUP BY ALL ORDER BY ALL"""

    def precision(self, job: Job) -> str | None:
        if self.float64 and job.precision != ("auto",):
            raise InputError("--float64 is a precision of its own. Leave out --precision.")
        return "fp64" if self.float64 else None

    def run(self, task: ProbeTask) -> list[Row]:
        from pipeline.workflows.probes.blocks import FirstBlocks

        blocks, rows = FirstBlocks(self, task), []
        walks = {"orthogonal": self.orthogonal, "clamped": self.clamped}
        for kind in walks if self.kind == "both" else [self.kind]:
            for step, vectors in enumerate(walks[kind](task, blocks), 1):
                if (self.steps - step) % max(self.steps // _POINTS, 1):
                    continue
                moved = float(blocks.distance(vectors, blocks.truth))
                changed = float(blocks.distance(blocks(vectors), blocks.wanted))
                (reading,) = blocks.read(vectors).tolist()
                row = {
                    "kind": kind,
                    "step": step,
                    "input_distance": moved,
                    "output_distance": changed,
                    "ratio": moved / changed if changed else None,
                    "reading": task.model.vocabulary.decode(reading),
                    "reading_ids": reading,
                }
                rows.append(blocks.cells | row)
        return rows

    def orthogonal(self, task: ProbeTask, blocks: "FirstBlocks") -> Iterator["Tensor"]:
        """Every position steps at right angles to all gradients of the output's sum."""
        import torch

        vectors, direction = blocks.truth, blocks.noise(blocks.truth[0])
        for _ in range(self.steps):
            with torch.enable_grad():
                point = vectors.detach().requires_grad_()
                (gradients,) = torch.autograd.grad(blocks(point).sum(), point)
            # Of the directions at right angles, the nearest to the last, or it would not get far.
            basis = torch.linalg.qr(gradients.T).Q[:, : len(direction) - 1]
            across = direction - basis @ (basis.T @ direction)
            direction = torch.nn.functional.normalize(across, dim=0)
            vectors = vectors + self.stride * task.embeddings.typical_norm * direction
            yield vectors

    def clamped(self, task: ProbeTask, blocks: "FirstBlocks") -> Iterator["Tensor"]:
        """Noise moves the dimensions from a random one on, and descent on the rest offsets it."""
        vectors = blocks.truth
        # Random steps get as far in all as the same number of straight ones do.
        spread = self.stride * self.steps**0.5 * task.embeddings.spread
        for _ in range(self.steps):
            cut = int(task.rng.integers(1, vectors.shape[1]))
            vectors = vectors.clone()
            vectors[:, cut:] += spread * blocks.noise(vectors[:, cut:])
            points = blocks.descend(vectors, self.stride, self.corrections, slice(cut))
            vectors, _ = min(points, key=lambda point: point[1])
            yield vectors

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        rows = database.rows(
            f"""SELECT {ARM}, kind, step, avg(ratio) AS ratio FROM walk
            WHERE ratio > 0 GROUP BY ALL ORDER BY ALL"""
        )
        x, y = ("step", "step"), ("ratio", "distance, input / output")
        caption, kind = "Above 1, the input has moved further than the output.", itemgetter("kind")
        if rows:
            yield line_chart("walk", caption, rows, x, y, panel=kind, log_y=True, level=1)
