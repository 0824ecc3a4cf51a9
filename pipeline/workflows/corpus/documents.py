"""A corpus as a stream of documents, and a seeded sample of them in constant memory."""

import glob
import heapq
import logging
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from pyarrow import fs

from pipeline.core.errors import InputError, gist
from pipeline.core.files import StoragePath, is_uri
from pipeline.pairs import columnar
from pipeline.pairs.columns import Header
from pipeline.pairs.input_file import DELIMITED, JSON, InputFile, suffix_of

log = logging.getLogger(__name__)
T = TypeVar("T")

# A folder stands for its files of the first of these kinds that it has. So a list of contents
# beside the texts, or a LICENSE beside a table, is not taken for a part of the corpus.
_KINDS = ((".txt", ".text", ".raw", ".tokens", *columnar.SUFFIXES, *JSON), DELIMITED, ("",))
_WIKITEXT = "hf://datasets/Salesforce/wikitext/wikitext-103-raw-v1/train-*.parquet"


def documents(files: Iterable[StoragePath], column: str) -> Iterator[str]:
    """A table's rows, or a text's paragraphs."""
    advice = "Name the one with the text in --column."
    header = Header(((column,),), "document", f'{{"{column}": "..."}}', advice, limited=False)
    for path in files:
        yield from InputFile(path, streamed=True).documents(header)


def files_of(corpus: str) -> list[StoragePath]:
    if corpus.lower() in ("wikitext", "salesforce/wikitext") and not Path(corpus).exists():
        corpus = _WIKITEXT
    if corpus.startswith("hf://"):
        paths = _on_the_hub(corpus)
    elif is_uri(corpus) or Path(corpus).expanduser().exists():
        paths = [StoragePath.of(corpus)]
    else:
        paths = [StoragePath.of(path) for path in sorted(glob.glob(corpus))]  # noqa: PTH207
    try:
        exists = len(paths) > 1 or any(path.info().type != fs.FileType.NotFound for path in paths)
        files = [file for path in paths if exists for file in _within(path)]
    except OSError as error:
        raise InputError(f"{paths[0].name} cannot be listed: {gist(error)}.") from None
    if not files:
        raise InputError(
            f"{corpus}: there is no such file, and no folder of text or tables. For the Hugging "
            "Face hub, write hf://datasets/OWNER/NAME/PATTERN, or wikitext."
        )
    return files


def _on_the_hub(address: str) -> list[StoragePath]:
    hub = huggingface_hub.HfFileSystem()
    try:
        paths = sorted(hub.glob(address.removeprefix("hf://")))
    except Exception as error:  # the hub's client raises many kinds
        raise InputError(
            f"{address}: the Hugging Face hub did not supply it ({gist(error)}). Check the name "
            "and the connection; a private data set needs HF_TOKEN."
        ) from None
    system = fs.PyFileSystem(fs.FSSpecHandler(hub))
    return [StoragePath(system, path, f"hf://{path}") for path in paths]


def _within(path: StoragePath) -> list[StoragePath]:
    """A folder's files that are read. A warning names the others, unless they are hidden."""
    if not path.is_folder():
        return [path]
    infos = path.system.get_file_info(fs.FileSelector(path.path, recursive=True))
    found = [info.path for info in infos if info.is_file]
    if path.is_local:  # The listing leaves out a link whose file is missing.
        found += [each.as_posix() for each in Path(path.path).rglob("*") if not each.exists()]
    names = sorted(each.removeprefix(path.path).lstrip("/") for each in found)
    shown = [path / name for name in names if "/." not in f"/{name}"]
    folders = [each.parent for each in shown if each.path.endswith(f"/{columnar.LISTING}")]
    if wanted := [file for folder in folders for file in columnar.saved_files(folder)]:
        shown = [each for each in shown if each.path.rpartition("/")[2] not in columnar.METADATA]
    else:
        kinds = ([each for each in shown if suffix_of(each.path) in kind] for kind in _KINDS)
        wanted = next(filter(None, kinds), [])
    if others := sorted({each.name for each in shown} - {each.name for each in wanted}):
        examples = {suffix_of(name): name.removeprefix(path.name).lstrip("/") for name in others}
        log.warning(
            "%s: files of other kinds are left out (%d, such as %s). To choose the files, give a "
            "pattern.",
            *(path.name, len(others), ", ".join(examples.values())),
        )
    return wanted


def sample(
    documents: Iterable[str],
    quotas: dict[int, int],
    spare: int,
    cut: Callable[[str, int], T | None],
    seed: int,
) -> dict[int, list[T]]:
    """For each length, up to its quota of distinct states, none overlapping another.

    `cut` makes a state of so many tokens from the start of a passage, if it can. Each passage draws
    a lot and the lowest lots win, so only the few that could still win are ever tokenized.
    """
    lots = random.Random(seed)
    held: dict[int, list[tuple[float, int, T]]] = {length: [] for length in quotas}  # heaps
    seen: set[T] = set()
    lengths = [length for length, quota in quotas.items() if quota]
    for number, (length, passage) in enumerate(_passages(documents, lengths, spare)):
        lot, heap = -lots.random(), held[length]
        full = len(heap) == quotas[length]
        if (full and lot < heap[0][0]) or (state := cut(passage, length)) is None or state in seen:
            continue
        seen.add(state)
        (heapq.heapreplace if full else heapq.heappush)(heap, (lot, number, state))
    return {
        length: [each[2] for each in sorted(heap, reverse=True)] for length, heap in held.items()
    }


def _passages(
    documents: Iterable[str], lengths: Sequence[int], spare: int
) -> Iterator[tuple[int, str]]:
    """Runs of words, for each length in turn. A word is a token or more, so they are enough."""
    words = {n: re.compile(rf"(?:\s*+\S{{1,16}}+){{1,{n + spare}}}") for n in lengths}
    turns = cycle(lengths)
    length = next(turns)
    for document in documents:
        position = 0
        while passage := words[length].match(document, position):
            yield length, passage.group()
            position, length = passage.end(), next(turns)
