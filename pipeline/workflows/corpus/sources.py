"""The files of a corpus: on a disk, in an object store or on the Hugging Face hub."""

import glob
import logging
from pathlib import Path, PurePosixPath

import huggingface_hub
from pyarrow import fs

from pipeline.core.errors import InputError, gist
from pipeline.core.files import StoragePath, is_uri

log = logging.getLogger(__name__)

JSON = (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv")
# A folder stands for its files of the first of these kinds that it has. So a list of contents
# beside the texts, or a LICENSE beside a table, is not taken for a part of the corpus.
_KINDS = ((".txt", ".text", ".raw", ".tokens", ".parquet", *JSON), DELIMITED, ("",))
_WIKITEXT = "hf://datasets/Salesforce/wikitext/wikitext-103-raw-v1/train-*.parquet"


def suffix_of(name: str) -> str:
    """In lower case, and without a final .gz. A number, as in part.001, is no suffix."""
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    return "" if suffix[1:].isdigit() else suffix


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
        files = [file for path in paths for file in _within(path)]
    except OSError as error:
        raise InputError(f"{paths[0].name} cannot be listed: {gist(error)}.") from None
    if not files:
        raise InputError(
            f"{corpus}: there is no such file, and no folder of text, CSV, JSON Lines or Parquet. "
            "For the Hugging Face hub, write hf://datasets/OWNER/NAME/PATTERN, or wikitext."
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
    if (kind := path.info().type) != fs.FileType.Directory:
        return [path] if kind == fs.FileType.File else []
    infos = path.system.get_file_info(fs.FileSelector(path.path, recursive=True))
    names = sorted(info.path.removeprefix(path.path).lstrip("/") for info in infos if info.is_file)
    shown = [name for name in names if "/." not in f"/{name}"]
    kinds = ([name for name in shown if suffix_of(name) in suffixes] for suffixes in _KINDS)
    wanted, *others = [found for found in kinds if found] or [[]]
    if others:
        log.warning(
            "%s: files of another kind than %s are left out (%d, such as %s). To choose the "
            "files, give a pattern.",
            path.name,
            wanted[0],
            sum(map(len, others)),
            others[0][0],
        )
    return [path / name for name in wanted]
