"""Refuses pairs whose token ids are not this model's."""

from pipeline.core.errors import InputError
from pipeline.models.vocabulary import Vocabulary
from pipeline.pairs.parse import Pairs

_ROWS_AT_ONCE = 10_000


def check_ids(pairs: Pairs, vocabulary: Vocabulary, model: str) -> None:
    known = frozenset(vocabulary.known.tolist())
    for side in ("state", "target"):
        if pairs.table[f"{side}_ids"].null_count == len(pairs):
            continue
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            part = pairs.table.slice(start, _ROWS_AT_ONCE)
            sequences = [ids or [] for ids in part[f"{side}_ids"].to_pylist()]
            safe = [ids if known.issuperset(ids) else [] for ids in sequences]
            rows = zip(sequences, part[side].to_pylist(), vocabulary.decode_each(safe), strict=True)
            for row, (ids, text, decoded) in enumerate(rows, start):
                if not known.issuperset(ids):
                    problem = f"hold {max(set(ids) - known)}, which is no token of"
                elif ids and text and not same_text(text, decoded):
                    problem = f"read {decoded[:60]!r}, not {text[:60]!r}, under"
                else:
                    continue
                raise InputError(
                    f"{pairs.origin.where(row)}: the {side}'s ids {problem} {model}, "
                    "so they belong to another tokenizer. Use the model that they were made for, "
                    "or remove the id columns so that the text is tokenized."
                )


def same_text(text: str, decoded: str) -> bool:
    """White space aside."""
    return "".join(text.split()) == "".join(decoded.split())
