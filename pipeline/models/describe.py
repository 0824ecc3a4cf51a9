"""From a model's name to its source, with the checks that need none of its weights."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging as transformers_logging

from pipeline.core.errors import InputError, gist
from pipeline.models.adapters import base_of, embedding_rows
from pipeline.models.checkpoint import Checkpoint, folder_of
from pipeline.models.in_memory import InMemory
from pipeline.models.layout import Layout
from pipeline.models.modes import standard_modes
from pipeline.models.precision import (
    check_int8,
    check_loadable,
    left_by_the_loader,
    quantised_as,
)
from pipeline.models.source import (
    TOKENIZER,
    ModelInfo,
    Source,
    read_config,
    read_layout,
    read_tokenizer,
)
from pipeline.settings.study import Job, ModelSpec

log = logging.getLogger(__name__)

_ENCODER_DECODERS = ("t5", "mt5", "umt5")
_BY_BITSANDBYTES = ("int8", "nf4", "fp4")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@standard_modes()
def describe(spec: ModelSpec, job: Job | None = None, *, quiet: bool = False) -> ModelInfo:
    """Reads the model's configuration and tokenizer, and refuses a model that cannot be used."""
    job = job or Job(models=(spec,), workers=0)
    transformers_logging.disable_progress_bar()
    for library in ("huggingface_hub", "bitsandbytes"):
        logging.getLogger(library).setLevel(logging.ERROR)
    stored = spec.model is None
    folder = folder_of(spec.folder or spec.name, is_path=bool(spec.folder)) if stored else None
    try:
        source = _source(spec, job, folder)
        config = read_config(source)
        _check_kind(config, spec.name)
        precision, rows = _only_precision(source, config), _resized_rows(source, config)
        source = replace(source, precision=precision, rows=rows)
        layout = read_layout(source, rows or config.get_text_config().vocab_size)
    except InputError:
        raise
    except Exception as error:  # the hub's client and the tokenizers raise many kinds
        raise InputError(f"{spec.name}: {_advice(error, on_hub=stored and not folder)}") from None
    model = ModelInfo(source, config, layout, tuple(_doubts_of_framing(layout, spec.name)))
    for asked in job.precision:
        check_precision(model, asked)
    _check_words(layout, spec.name)
    for warning in () if quiet else model.warnings:
        log.warning("%s", warning)
    return model


def check_precision(model: ModelInfo, precision: str) -> None:
    """Refuses a precision that would be one in name only."""
    source = model.source
    if source.precision and precision not in ("auto", source.precision):
        raise InputError(
            f"precision: the weights of {source.name} are in {source.precision}, so it cannot run "
            f"in {precision}. Leave out precision, or give a model that is in {precision}."
        )
    if precision == "int8" and not source.precision:
        check_int8(source.skeleton(model.config), source.name)


def _source(spec: ModelSpec, job: Job, folder: Path | None) -> Source:
    settings = job.trust_remote_code, job.framing
    if spec.model is not None:
        tokenizer = job.tokenizer if spec.tokenizer is None else spec.tokenizer
        return Source(spec.name, InMemory.of(spec.model, tokenizer, spec.name), None, *settings)
    repository, revision = ("", spec.revision) if folder else _on_hub(spec)
    own, _, of_base = (revision or "").partition("+")
    named = Checkpoint.in_folder(folder) if folder else Checkpoint.on_hub(repository, own or None)
    base = base_of(named, spec.name, of_base or None)
    weights = base or named
    if not weights.commit and not weights.has_weights():
        raise InputError(
            f"{weights.location} holds no weights. Save them there with save_pretrained."
        )
    return Source(spec.name, weights, named if base else None, *settings)


def _on_hub(spec: ModelSpec) -> tuple[str, str | None]:
    """The repository and its revision. A commit pins NAME@REVISION, as a branch may move."""
    repository, at, named = spec.name.partition("@")
    if at and not (repository and named):
        raise InputError(f"{spec.name}: write NAME@REVISION, as in EleutherAI/pythia-14m@step1000.")
    if at and folder_of(repository):
        raise InputError(f"{spec.name}: a folder has no revisions. Name each checkpoint's folder.")
    if at and spec.revision and not _COMMIT.match(spec.revision) and spec.revision != named:
        raise InputError(f"{spec.name} is also given the revision {spec.revision!r}. Keep one.")
    return repository, spec.revision or named


def _check_kind(config: Any, name: str) -> None:
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    masked = any(kind.endswith("MaskedLM") for kind in config.architectures or ())
    causal = not masked and (remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING)
    if not (config.model_type in _ENCODER_DECODERS if config.is_encoder_decoder else causal):
        raise InputError(
            f"{name} is a {config.model_type} model, not a causal language model or one of the T5 "
            "family. Choose one such as openai-community/gpt2 or google-t5/t5-base."
        )


def _only_precision(source: Source, config: Any) -> str | None:
    """That of a model in memory, or of a checkpoint that is quantised already."""
    precision = quantised_as(config)
    if precision in _BY_BITSANDBYTES and left_by_the_loader(source.skeleton(config)):
        raise InputError(
            f"{source.name} is marked as quantised, but bitsandbytes leaves this architecture's "
            "large layers as they are. Give the name or the folder of the model that it was made "
            "from."
        )
    if isinstance(source.weights, InMemory):
        return source.weights.precision
    if precision:
        check_loadable(config, source.name)
    return precision


def _resized_rows(source: Source, config: Any) -> int | None:
    """The height of the embeddings that an adapter saved, or else what its tokenizer needs."""
    if source.adapter is None:
        return None
    rows = embedding_rows(source.adapter, source.skeleton(config))
    usual = config.get_text_config().vocab_size
    if rows is None and source.adapter.file(TOKENIZER):
        rows = max(len(read_tokenizer(source, config)), usual)
    return None if rows == usual else rows


def _check_words(layout: Layout, name: str) -> None:
    vocabulary, words = layout.vocabulary, layout.framing.vocabulary or ()
    if words and not len(vocabulary.allowed):
        raise InputError(
            f"vocabulary: no word, such as {words[0][:40]!r}, is a token of {name} that the other "
            "settings allow. Give short, common words, one a line and with nothing else on it."
        )


def _doubts_of_framing(layout: Layout, name: str) -> Iterator[str]:
    vocabulary, words = layout.vocabulary, layout.framing.vocabulary or ()
    if unspelt := [word for word in words if not len(vocabulary.spelling([word]))]:
        examples = ", ".join(repr(word[:40]) for word in unspelt[:3])
        yield (
            f"vocabulary: {len(unspelt)} of {len(words)} words are no single token of {name} and "
            f"go unused, such as {examples}."
        )
    for word in layout.framing.ban:
        if not len(vocabulary.spelling([word])):
            ids = vocabulary.encode(word)
            pieces = [vocabulary.partial.get(token) or vocabulary.decode([token]) for token in ids]
            yield f"ban: {word!r} is no token of {name}, whose pieces are {pieces}."
    for setting in ("template", "system", "prefill"):
        text = getattr(layout.framing, setting) or ""
        if "\\n" in text and "\n" not in text:
            yield (
                f"{setting}: \\n is read as a backslash and an n. For a line break, write $'a\\nb' "
                'in a shell, and "a\\nb" in YAML.'
            )
    if layout.chat and (mark := layout.chat.open_thinking()):
        yield (
            f"The chat template of {name} leaves {mark} open, so the target would begin the "
            "model's thinking and not its reply. Turn thinking off, as with --chat-option "
            "enable_thinking=false, or close the block with --prefill."
        )


def _advice(error: Exception, *, on_hub: bool) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository. If you trust that, add --trust-remote-code."
    if isinstance(error.__cause__, GatedRepoError):
        return "it is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN."
    if isinstance(error.__cause__, RevisionNotFoundError):
        return "the hub has no such revision. Give one of the model's branches, tags or commits."
    if not on_hub:
        return f"its configuration or tokenizer cannot be read ({gist(error)})."
    return (
        "this is not a model's folder, and the Hugging Face hub did not supply it. Check the name, "
        f"any revision and the connection; a private model needs HF_TOKEN. ({gist(error)})"
    )
