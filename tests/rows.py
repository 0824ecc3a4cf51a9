"""Stored outcomes, in a form that two runs can be compared in."""

import pytest

from pipeline import load_outcomes

_ROUNDED = ("margin", "loss", "base_loss")


def rows_of(results):
    order = [(name, "ascending") for name in ("model", "precision", "method", "pair_id", "k")]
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
        assert row == other


def shard_files(results):
    """Each file's bytes, which hold its timings and so change if it is redone."""
    return {path: path.read_bytes() for path in sorted(results.glob("outcomes/*.parquet"))}
