"""Where a model comes from, and what can be known about it without its weights."""

import hashlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from pipeline.config import Job, ModelSpec
from pipeline.errors import InputError, gist
from pipeline.models.vocabulary import Vocabulary

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_DESCRIPTIONS = ("config.json", "tokenizer*", "vocab*", "merges.txt", "*.model")
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


@dataclass(frozen=True)
class Source:
    """Enough for any worker to load exactly the same model."""

    name: str
    location: str  # a name on the hub, or an absolute folder
    commit: str | None  # on the hub
    trust_remote_code: bool
    bos: bool | None
    special_tokens: bool

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class Description:
    source: Source
    revision: str  # the hub's commit, or a fingerprint of the folder
    config: Any
    vocabulary: Vocabulary


def describe(spec: ModelSpec, job: Job | None = None) -> Description:
    """Reads the model's configuration and tokenizer, and refuses a model that cannot be used."""
    job = job or Job(models=(spec,))
    transformers_logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    folder = _folder(spec)
    location = str(folder) if folder else spec.name
    source = Source(
        spec.name, location, spec.revision, job.trust_remote_code, job.bos, job.special_tokens
    )
    try:
        source = replace(source, commit=None if folder else _commit(source))
        config = AutoConfig.from_pretrained(location, **source.options)
        _check_causal(config, spec.name)
        vocabulary = read_vocabulary(source, config.get_text_config().vocab_size)
    except InputError:
        raise
    except Exception as error:  # the hub's client and the tokenizers raise many kinds
        raise InputError(f"{spec.name}: {_advice(error, folder)}") from None
    return Description(
        source, _fingerprint(folder) if folder else str(source.commit), config, vocabulary
    )


def read_vocabulary(source: Source, rows: int) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(source.location, **source.options)
    vocabulary = Vocabulary(tokenizer, rows, bos=source.bos, special_tokens=source.special_tokens)
    if not vocabulary.encode("a"):
        raise InputError(f"{source.name} has no tokenizer. Save one beside the model.")
    if source.bos and not vocabulary.start:
        raise InputError(f"{source.name} has no beginning-of-sequence token. Leave out bos.")
    return vocabulary


def _folder(spec: ModelSpec) -> Path | None:
    location = spec.folder or spec.name
    folder = Path(location).expanduser()
    looks_like_path = spec.folder or location.startswith((".", "/", "~"))
    if not (folder / "config.json").is_file():
        if not looks_like_path:
            return None
        problem = "it holds no config.json" if folder.exists() else "there is no such folder"
        raise InputError(f"{location}: {problem}. Name a folder written by save_pretrained.")
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise InputError(f"{location} holds no weights. Save them there with save_pretrained.")
    return folder.absolute()


def _commit(source: Source) -> str:
    path = cached_file(source.location, "config.json", revision=source.commit)
    return Path(str(path)).parent.name  # the cache keeps files under snapshots/COMMIT/


def _check_causal(config: Any, name: str) -> None:
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    masked = any(kind.endswith("MaskedLM") for kind in config.architectures or ())
    if (
        config.is_encoder_decoder
        or masked
        or not (remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)
    ):
        raise InputError(
            f"{name} is a {config.model_type} model, not a causal language model. "
            "Choose one that predicts the next token, such as openai-community/gpt2."
        )


def _advice(error: Exception, folder: Path | None) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository. If you trust that, add --trust-remote-code."
    if isinstance(error.__cause__, GatedRepoError):
        return "it is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN."
    if folder:
        return f"its configuration or tokenizer cannot be read ({gist(error)})."
    return (
        "this is not a model's folder, and the Hugging Face hub did not supply it. Check the name "
        f"and the connection; a private model needs HF_TOKEN. ({gist(error)})"
    )


def _fingerprint(folder: Path) -> str:
    """Of the files' contents. A large file is sampled, so that this takes no time."""
    digest = hashlib.sha256()
    for path in sorted(
        {path for pattern in _WEIGHTS + _DESCRIPTIONS for path in folder.glob(pattern)}
    ):
        if path.is_file():
            size = path.stat().st_size
            digest.update(f"{path.name}:{size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{digest.hexdigest()[:16]}"
