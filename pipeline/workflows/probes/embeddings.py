"""The shape of the input embeddings."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pyarrow as pa

from pipeline.analysis.charts import Chart, Histograms
from pipeline.analysis.rows import ARM, Database, Row, arm_namer, arm_of
from pipeline.workflows.probes.base import Probe, ProbeTask

_ROWS_AT_ONCE = 512  # of the vocabulary-by-vocabulary matrix of distances


class EmbeddingStatistics(Probe):
    """The spread of each dimension, and each token's norm and mean distance to the others.

    With a text, only its tokens are measured.
    """

    table = "embeddings"
    title = "Embeddings"
    needs_text = False
    columns: ClassVar = {
        "dimension": pa.int32(),
        "mean": pa.float64(),
        "spread": pa.float64(),
        "token_id": pa.int32(),
        "token": pa.string(),
        "norm": pa.float64(),
        "mean_distance": pa.float64(),
        "mean_squared_distance": pa.float64(),
    }
    summary = f"""
        SELECT {ARM}, count(norm) AS tokens, avg(spread) AS spread, avg(norm) AS norm,
            avg(mean_distance) AS mean_distance, avg(mean_squared_distance) AS mean_squared_distance
        FROM embeddings GROUP BY ALL ORDER BY ALL"""

    def run(self, task: ProbeTask) -> list[Row]:
        import torch

        from pipeline.engine.kernels import product

        vocabulary = task.model.vocabulary
        known = vocabulary.known
        table = task.embeddings.of(torch.from_numpy(known).to(task.model.device))
        spread, mean = torch.std_mean(table, dim=0, correction=0)
        by_dimension = {"mean": mean.tolist(), "spread": spread.tolist()}
        rows: list[Row] = pa.table({"dimension": range(len(mean))} | by_dimension).to_pylist()

        norms = table.norm(dim=1)
        table -= mean  # Distances stay the same, and their squares round less.
        squares, others = table.square().sum(1), len(table) - 1
        chosen = np.flatnonzero(np.isin(known, task.ids)) if task.ids else np.arange(len(known))
        for batch in np.split(chosen, range(_ROWS_AT_ONCE, len(chosen), _ROWS_AT_ONCE)):
            squared = product(table[batch], table).mul_(-2).add_(squares).add_(squares[batch, None])
            squared[np.arange(len(batch)), batch] = 0
            columns = {
                "token_id": known[batch].tolist(),
                "token": vocabulary.pieces(known[batch]),
                "norm": norms[batch].tolist(),
                "mean_squared_distance": (squared.clamp_(min=0).sum(1) / others).tolist(),
                "mean_distance": (squared.sqrt_().sum(1) / others).tolist(),
            }
            rows += pa.table(columns).to_pylist()
        return rows

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        measures = {
            "spread": "spread of a dimension",
            "norm": "norm of a token",
            "mean_distance": "a token's mean distance",
        }
        rows, name = [], arm_namer(summary)
        for arm in summary:
            for measure in measures:
                sql = f"SELECT list({measure}) AS every FROM embeddings WHERE {measure} IS NOT NULL"
                (found,) = database.rows(f"{sql} AND ({ARM}) = ($1, $2, $3)", *arm_of(arm))
                counts, edges = np.histogram(found["every"] or [], 40)
                bins = pa.table({"from": edges[:-1], "to": edges[1:], "count": counts})
                rows += [{"arm": name(arm), "measure": measure} | row for row in bins.to_pylist()]
        plot = Histograms(rows, lambda row: row["arm"], lambda row: measures[row["measure"]])
        yield Chart("embeddings", "The input embeddings.", rows, plot)
