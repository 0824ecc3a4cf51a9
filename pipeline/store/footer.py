"""What a shard's file says of itself, in its Parquet footer."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.store.arm import Arm
from pipeline.store.checksum import with_checksum
from pipeline.store.due import Bookmark, Depth
from pipeline.store.kinds.kind import TableKind

_NAME, _ARM, _PROVENANCE, _INPUTS, _BOOKMARKS, _NOTES = (
    f"llm-reachability.{key}"
    for key in ("file", "arm", "provenance", "inputs", "bookmarks", "notes")
)
# In a provenance: the share of first choices that the precision rounds into ties, if it is large.
TIES = "ties"
FORWARD, FAST = "forward", "fast"  # likewise, the engine's forward, and the usual one


@dataclass(frozen=True)
class Footer:
    provenance: Sequence[Mapping[str, str]] = ()  # each way in which some of the rows were made
    inputs: int | None = None  # that the shard has, with rows or not yet
    bookmarks: Mapping[str, Bookmark] = field(default_factory=dict)


def ties_in_words(model: str, precision: str, share: str) -> str:
    return (
        f"{precision} rounds about {share} of the first choices of {model} into ties, "
        "which are not reached, so its curve is too pessimistic. Use fp32 where it fits."
    )


def warnings_in(provenance: Mapping[str, str], model: str, precision: str) -> Iterator[str]:
    if ties := provenance.get(TIES):
        yield ties_in_words(model, precision, ties)
    if provenance.get("bf16") == "emulated":
        yield f"{provenance['device']} only emulates bf16, which is slow. Use auto, fp16 or fp32."


def serialise(table: pa.Table, name: str, arm: Arm, footer: Footer) -> bytes:
    """`name` is the file's path from the results' folder."""
    entries = {_NAME: name, _ARM: arm.without_words().model_dump_json()}
    entries[_PROVENANCE] = json.dumps(list(map(dict, footer.provenance)))
    if footer.inputs is not None:
        entries[_INPUTS] = str(footer.inputs)
        entries[_BOOKMARKS], entries[_NOTES] = _to_json(footer.bookmarks)
    return with_checksum(table, entries)


class ShardFile:
    """A file whose checksum matches."""

    def __init__(self, data: bytes) -> None:
        self._file = pq.ParquetFile(pa.BufferReader(data))
        self._footer = self._file.metadata.metadata

    @property
    def name(self) -> str | None:
        """The path that it was written to."""
        return self._entry(_NAME)

    @property
    def arm(self) -> Arm | None:
        entry = self._entry(_ARM)
        return Arm.model_validate_json(entry) if entry else None

    @property
    def columns(self) -> list[str]:
        return list(self._file.schema_arrow.names)

    def footer(self, *, notes: bool = False) -> Footer:
        marks = _from_json(self._entry(_BOOKMARKS) or "[]", (notes and self._entry(_NOTES)) or "{}")
        inputs = self._entry(_INPUTS)
        return Footer(
            json.loads(self._entry(_PROVENANCE) or "[]"), int(inputs) if inputs else None, marks
        )

    def read(self, *columns: str) -> pa.Table:
        """Those of the columns that it has. By default all."""
        present = self.columns
        wanted = [name for name in columns or present if name in present]
        return self._file.read(wanted, use_threads=False)

    def _entry(self, key: str) -> str | None:
        return self._footer.get(key.encode(), b"").decode() or None


def bookmarks_of_rows(kind: TableKind, rows: pa.Table, depth: Depth) -> dict[str, Bookmark]:
    """For rows that came with none, as a probe's do."""
    ids = kind.names(rows)
    failed = set(ids.filter(rows["error"].is_valid()).to_pylist())
    missed: set[str] = set()
    if kind.has_outcomes:
        open_rows = pc.and_(pc.equal(rows["status"], "not_found"), pc.greater(rows["k"], 0))
        missed = set(ids.filter(open_rows).to_pylist())
    return {n: Bookmark(depth, n not in missed, n in failed) for n in ids.unique().to_pylist()}


def _to_json(bookmarks: Mapping[str, Bookmark]) -> tuple[str, str]:
    """The bookmarks, each kind once with its ids, and apart from them their notes."""
    alike = defaultdict(list)
    for name, bookmark in bookmarks.items():
        alike[bookmark].append(name)
    kinds = [
        vars(kind.depth)
        | {"final": kind.final, "failed": kind.failed, "unfinished": kind.unfinished, "ids": ids}
        | {"old_texts": kind.old_texts}
        for kind, ids in alike.items()
    ]
    notes = {name: bookmark.notes for name, bookmark in bookmarks.items() if bookmark.notes}
    return json.dumps(kinds, separators=(",", ":")), json.dumps(notes, separators=(",", ":"))


def _from_json(kinds: str, notes: str = "{}") -> dict[str, Bookmark]:
    bookmarks: dict[str, Bookmark] = {}
    for kind in json.loads(kinds):
        depth = Depth(kind["budget"], tuple(kind["lengths"]))
        flags = kind["final"], kind["failed"], kind["unfinished"], kind.get("old_texts", True)
        bookmark = Bookmark(depth, *flags)
        bookmarks |= dict.fromkeys(kind["ids"], bookmark)
    noted = {name: replace(bookmarks[name], notes=own) for name, own in json.loads(notes).items()}
    return bookmarks | noted
