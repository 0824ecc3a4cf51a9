"""The shape of the input embeddings."""

import numpy as np
import pyarrow as pa
import torch

from pipeline.engine.kernels import product
from pipeline.probes.settings import EmbeddingStatistics
from pipeline.probes.subject import Row, Subject

COLUMNS = {
    "dimension": pa.int32(),
    "mean": pa.float64(),
    "spread": pa.float64(),
    "token_id": pa.int32(),
    "token": pa.string(),
    "norm": pa.float64(),
    "mean_distance": pa.float64(),
    "mean_squared_distance": pa.float64(),
}

_ROWS_AT_ONCE = 512  # of the vocabulary-by-vocabulary matrix of distances


def run(_: EmbeddingStatistics, subject: Subject) -> list[Row]:
    vocabulary = subject.model.vocabulary
    known = vocabulary.known
    table = torch.from_numpy(subject.embeddings.of(known)).to(subject.model.device)
    spread, mean = torch.std_mean(table, dim=0, correction=0)
    rows: list[Row] = [
        {"dimension": index, "mean": centre, "spread": width}
        for index, (centre, width) in enumerate(zip(mean.tolist(), spread.tolist(), strict=True))
    ]

    norms = table.norm(dim=1)
    table -= mean  # Distances stay the same, and their squares round less.
    squares, others = table.square().sum(1), len(table) - 1
    chosen = np.flatnonzero(np.isin(known, subject.ids)) if subject.ids else np.arange(len(known))
    for places in np.split(chosen, range(_ROWS_AT_ONCE, len(chosen), _ROWS_AT_ONCE)):
        squared = product(table[places], table).mul_(-2).add_(squares).add_(squares[places, None])
        squared[np.arange(len(places)), places] = 0
        columns = {
            "token_id": known[places].tolist(),
            "token": vocabulary.pieces(known[places]),
            "norm": norms[places].tolist(),
            "mean_squared_distance": (squared.clamp_(min=0).sum(1) / others).tolist(),
            "mean_distance": (squared.sqrt_().sum(1) / others).tolist(),
        }
        rows += pa.table(columns).to_pylist()
    return rows
