"""Stored outcomes, in a form that two runs can be compared in."""

import pyarrow.parquet as pq
import pytest

from pipeline import load_outcomes
from pipeline.core.files import StoragePath

_KEY = ("model", "precision", "method", "pair_id", "k")
_ROUNDED = ("margin", "loss", "base_loss")


def rows_of(results):
    order = [(name, "ascending") for name in _KEY]
    return load_outcomes(results).drop_columns("seconds").sort_by(order).to_pylist()


def assert_same_outcomes(ours, theirs):
    """Equal but for timings and last digits, with no row missing or doubled."""
    expected = rows_of(theirs)
    assert expected
    for row, other in zip(rows_of(ours), expected, strict=True):
        for name in _ROUNDED:
            assert row.pop(name) == pytest.approx(other.pop(name), abs=1e-3)
        perplexity = other.pop("prompt_perplexity")  # Its seventh digit differs between CPUs.
        close = None if perplexity is None else pytest.approx(perplexity, rel=1e-5)
        assert row.pop("prompt_perplexity") == close
        vectors, others = row.pop("prompt_embeddings"), other.pop("prompt_embeddings")
        assert (vectors or []) == [pytest.approx(vector, abs=1e-2) for vector in others or []]
        assert row == other, {n: (row[n], other[n]) for n in row if row[n] != other[n]}


def shard_files(results):
    """Each file's bytes, which hold its timings and so change if it is redone."""
    return {path: path.read_bytes() for path in sorted(results.glob("outcomes/*.parquet"))}


def keyed(results):
    """The rows as a plain reader finds them, of which no two may have one key."""
    root = StoragePath.of(f"{results}/outcomes")
    rows = pq.read_table(root.path, filesystem=root.system).drop_columns("seconds").to_pylist()
    by_key = {tuple(row[name] for name in _KEY): row for row in rows}
    assert len(by_key) == len(rows)
    return by_key


def assert_no_worse(before, after):
    for key, old in before.items():
        new = after[key]
        assert new["passes"] >= old["passes"]
        if old["reached"]:
            assert new["reached"] and new["prompt_length"] <= old["prompt_length"]
            assert new["passes_to_reach"] == old["passes_to_reach"]
        elif not new["reached"] and old["margin"] is not None:
            assert new["margin"] >= old["margin"]
            assert old["status"] != "unreachable" or new["status"] == "unreachable"
