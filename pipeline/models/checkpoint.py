"""A model's or an adapter's files, in a folder or on the Hugging Face hub."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers.utils.hub import cached_file

from pipeline.core.digests import digest_of, file_digest
from pipeline.core.errors import InputError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_DESCRIPTIONS = (CONFIG, "tokenizer*", "vocab*", "merges.txt", "*.model", "*.jinja")
_VERSIONED = (*_WEIGHTS, ADAPTER_CONFIG, "adapter_model.bin", *_DESCRIPTIONS)
_TOKENS, _CODE = ("added_tokens.json", "special_tokens_map.json"), ("*.py",)
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


@dataclass(frozen=True)
class Checkpoint:
    location: str  # a name on the hub, or an absolute folder
    commit: str | None = None  # on the hub
    # Of a folder:
    fingerprint: str | None = None  # of samples of its files. It names the results' files.
    digest: str | None = None  # of the same files, whole
    written: int | None = None  # when they, or others that shape the model, were written

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        files = _files(folder, _VERSIONED)
        digest = digest_of([(path.name, file_digest(path)) for path in files])
        return cls(str(folder), None, _fingerprint(files), digest, _written(folder))

    @classmethod
    def on_hub(cls, name: str, revision: str | None) -> Self:
        path = _hub_file(name, CONFIG, revision) or _hub_file(name, ADAPTER_CONFIG, revision)
        if path is None:
            raise FileNotFoundError(f"It has neither {CONFIG} nor {ADAPTER_CONFIG}")
        return cls(name, commit=path.parent.name)  # the cache keeps files under snapshots/COMMIT/

    @property
    def revision(self) -> str:
        return str(self.commit or self.fingerprint)

    def file(self, name: str) -> Path | None:
        if self.commit:
            return _hub_file(self.location, name, self.commit, optional=True)
        path = Path(self.location, name)
        return path if path.is_file() else None

    def has_weights(self) -> bool:
        """Whether the folder holds a whole model's weights, and not only an adapter's."""
        files = _files(Path(self.location), _WEIGHTS)
        return any(not path.name.startswith("adapter_model") for path in files)

    def has_changed(self) -> bool:
        folder = Path(self.location)
        touched = not self.commit and folder.is_dir() and _written(folder) != self.written
        return touched and self.in_folder(folder).digest != self.digest

    def other_fingerprints(self, *, with_code: bool) -> dict[str, str]:
        """By name, of the files in a folder that shape the model and are not in its revision."""
        files = [] if self.commit else _files(Path(self.location), _TOKENS + _CODE * with_code)
        return {path.name: _fingerprint([path]) for path in files}


def folder_of(location: str, *, is_path: bool = False) -> Path | None:
    """None for what may be a name on the hub."""
    folder = Path(location).expanduser()
    if (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file():
        return folder.absolute()
    if not is_path and not location.startswith((".", "/", "~")):
        return None
    problem = "it holds no config.json" if folder.exists() else "there is no such folder"
    raise InputError(f"{location}: {problem}. Name a folder written by save_pretrained.")


def _hub_file(name: str, file: str, revision: str | None, optional: bool = False) -> Path | None:
    path = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=not optional,
    )
    return Path(path) if path else None


def _files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _written(folder: Path) -> int:
    files = map(Path.stat, _files(folder, (*_VERSIONED, *_TOKENS, *_CODE, GENERATION_CONFIG)))
    return hash(tuple((file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files))


def _fingerprint(files: list[Path]) -> str:
    """A large file is sampled. Stored studies hold it, so it must never change."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(f"{path.name}:{size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{digest.hexdigest()[:16]}"
