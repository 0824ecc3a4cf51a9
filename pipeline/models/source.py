"""Where a model comes from, and what can be known about it without its weights."""

import json
import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer
from transformers.utils import logging as transformers_logging

from pipeline.core.errors import InputError, PairError, gist
from pipeline.core.settings import listed
from pipeline.goals.goal import Goal
from pipeline.models.adapters import base_of, embedding_rows
from pipeline.models.architectures import names_hub_kernel, positions_of
from pipeline.models.checkpoint import GENERATION_CONFIG, Checkpoint, folder_of
from pipeline.models.in_memory import InMemory
from pipeline.models.layout import EncoderDecoderLayout, Layout
from pipeline.models.modes import standard_modes
from pipeline.models.precision import (
    check_int8,
    check_loadable,
    left_by_the_loader,
    quantised_as,
    skeleton,
)
from pipeline.models.vocabulary import Vocabulary
from pipeline.settings.framing import Framing
from pipeline.settings.study import Job, ModelSpec

log = logging.getLogger(__name__)

_ENCODER_DECODERS = ("t5", "mt5", "umt5")
_BY_BITSANDBYTES = ("int8", "nf4", "fp4")
_END, _TOKENIZER = "eos_token_id", "tokenizer_config.json"
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Source:
    """Enough for any worker to load exactly the same model. Other weights make another source."""

    name: str
    weights: Checkpoint | InMemory
    adapter: Checkpoint | None
    trust_remote_code: bool
    framing: Framing
    precision: str | None = None  # the only one there is, if it is quantised already or in memory
    untrained: int | None = None  # the seed of fresh weights, to stand in for the stored ones
    rows: int | None = None  # of the embeddings, where an adapter has resized them

    @property
    def location(self) -> str:
        """What the user named: a name on the hub or an absolute folder. Empty in memory."""
        return getattr(self.adapter or self.weights, "location", "")

    @property
    def commit(self) -> str | None:
        return getattr(self.adapter or self.weights, "commit", None)

    @property
    def identity(self) -> object:
        """Equal for the same stored weights. None in memory, where they may change at any time."""
        stored = isinstance(self.weights, Checkpoint)
        return (self.weights, self.adapter, self.untrained, self.rows) if stored else None

    def skeleton(self, config: Any) -> Any:
        return skeleton(config, self.name, self.trust_remote_code)

    def options(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return {"revision": checkpoint.commit, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class ModelInfo:
    source: Source
    config: Any
    layout: Layout

    @property
    def revision(self) -> str:
        """The hub's commit or a digest. An adapter's is followed by its base model's."""
        parts = dict.fromkeys([self.source.adapter, self.source.weights])
        return "+".join(part.revision for part in parts if part)

    @cached_property
    def behaviour(self) -> dict[str, Any]:
        """What shapes a study's rows and is not in the revision, which its file names hold."""
        weights = self.source.weights
        facts: dict[str, Any] = {"eos_token_id": sorted(self.vocabulary.ends)}
        if isinstance(weights, InMemory):
            return facts | weights.behaviour
        has_code = hasattr(self.config, "auto_map")
        for files in filter(None, (weights, self.source.adapter)):
            facts |= files.other_fingerprints(with_code=has_code)
        return facts

    def check_goal(self, goal: Goal, longest: int = 0) -> None:
        """Refuses a goal that means nothing for this model, with prompts of up to `longest`."""
        name, limit = self.source.name, positions_of(self.config)
        if goal.max_perplexity and self.config.is_encoder_decoder:
            raise InputError(
                f"max_perplexity: {name} is an encoder-decoder model, and gives a prompt no "
                "perplexity. Leave out the limit or the model."
            )
        if (places := goal.horizon_places) and 0 < limit <= places[-1] + longest:
            raise InputError(
                f"horizon: {places[-1]} tokens after a prompt of {longest} leave no room for "
                f"a pair in the {limit} positions of {name}. Give a shorter horizon."
            )

    @property
    def digests(self) -> dict[str, str]:
        """Of the whole files in its folders."""
        parts = {"the checkpoint": self.source.weights, "the adapter": self.source.adapter}
        return {
            n: part.digest
            for n, part in parts.items()
            if isinstance(part, Checkpoint) and part.digest
        }

    @property
    def vocabulary(self) -> Vocabulary:
        return self.layout.vocabulary


@standard_modes()
def describe(spec: ModelSpec, job: Job | None = None) -> ModelInfo:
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
    model = ModelInfo(source, config, layout)
    for asked in job.precision:
        check_precision(model, asked)
    _check_words(layout, spec.name)
    _warn_of_framing(layout, spec.name)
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


def read_config(source: Source) -> Any:
    if isinstance(source.weights, InMemory):
        return source.weights.network.config
    config = AutoConfig.from_pretrained(source.weights.location, **source.options(source.weights))
    # Flash attention comes from the hub too, unless its package is installed.
    if names_hub_kernel(config) or "flash" in str(config._attn_implementation):
        config._attn_implementation = config._experts_implementation = None
    return config


def read_layout(source: Source, rows: int) -> Layout:
    """Caches the last stored model's layout, as a worker in this process needs it again."""
    read = _layout if isinstance(source.weights, InMemory) else _last_layout
    return read(replace(source, untrained=None), rows)


def _layout(source: Source, rows: int) -> Layout:
    name, framing, config = source.name, source.framing, read_config(source)
    tokenizer = _tokenizer(source, config)
    vocabulary = Vocabulary(tokenizer, rows, framing, _end_tokens(source, config))
    if not vocabulary.encode("a"):
        raise InputError(f"{name} has no tokenizer. Save one beside the model.")
    if framing.bos and tokenizer.bos_token_id is None:
        raise InputError(f"{name} has no beginning-of-sequence token. Leave out bos.")
    if framing.chat and (config.is_encoder_decoder or not tokenizer.chat_template):
        raise InputError(f"{name} has no chat template. Leave out chat, or use an instruct model.")
    try:
        if config.is_encoder_decoder:
            start = getattr(config, "decoder_start_token_id", None)
            start = config.pad_token_id if start is None else start
            layout: Layout = EncoderDecoderLayout(vocabulary, framing, start)
        else:
            layout = Layout(vocabulary, framing)
    except PairError as error:
        raise InputError(f"{name}: {error}") from None
    if (last := max(layout.opening + layout.closing, default=0)) >= rows:
        raise InputError(
            f"{name} has no embedding for {vocabulary.decode([last])!r} (token {last}, of {rows}), "
            f"which its {'chat template' if framing.chat else 'tokenizer'} adds to every state. "
            "Use the tokenizer that the model was trained with, or resize its embeddings."
        )
    return layout


_last_layout = lru_cache(maxsize=1)(_layout)


def _tokenizer(source: Source, config: Any) -> Any:
    if isinstance(source.weights, InMemory):
        return source.weights.tokenizer
    adapter = source.adapter
    files = adapter if adapter and adapter.file(_TOKENIZER) else source.weights
    # An adapter's folder has no configuration to say what kind of tokenizer it holds.
    return AutoTokenizer.from_pretrained(files.location, config=config, **source.options(files))


def _end_tokens(source: Source, config: Any) -> frozenset[int]:
    stated = [getattr(each, _END, None) for each in (config, config.get_text_config())]
    if isinstance(source.weights, InMemory):
        stated.append(getattr(source.weights.network.generation_config, _END))
    else:
        paths = (c.file(GENERATION_CONFIG) for c in (source.weights, source.adapter) if c)
        stated += [json.loads(path.read_bytes()).get(_END) for path in paths if path]
    return frozenset(end for ends in stated for end in listed(ends) if end is not None)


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
    if rows is None and source.adapter.file(_TOKENIZER):
        rows = max(len(_tokenizer(source, config)), usual)
    return None if rows == usual else rows


def _check_words(layout: Layout, name: str) -> None:
    vocabulary, words = layout.vocabulary, layout.framing.vocabulary or ()
    if words and not len(vocabulary.allowed):
        raise InputError(
            f"vocabulary: no word, such as {words[0][:40]!r}, is a token of {name} that the other "
            "settings allow. Give short, common words, one a line and with nothing else on it."
        )
    if unspelt := [word for word in words if not len(vocabulary.spelling([word]))]:
        message = "vocabulary: %d of %d words are no single token of %s and go unused, such as %s."
        examples = ", ".join(repr(word[:40]) for word in unspelt[:3])
        log.warning(message, len(unspelt), len(words), name, examples)


def _warn_of_framing(layout: Layout, name: str) -> None:
    vocabulary = layout.vocabulary
    for word in layout.framing.ban:
        if not len(vocabulary.spelling([word])):
            ids = vocabulary.encode(word)
            pieces = [vocabulary.partial.get(token) or vocabulary.decode([token]) for token in ids]
            log.warning("ban: %r is no token of %s, whose pieces are %s.", word, name, pieces)
    for setting in ("template", "system", "prefill"):
        text = getattr(layout.framing, setting) or ""
        if "\\n" in text and "\n" not in text:
            log.warning(
                "%s: \\n is read as a backslash and an n. For a line break, write $'a\\nb' in a "
                'shell, and "a\\nb" in YAML.',
                setting,
            )
    if layout.chat and (mark := layout.chat.open_thinking()):
        log.warning(
            "The chat template of %s leaves %s open, so the target would begin the model's "
            "thinking and not its reply. Turn thinking off, as with --chat-option "
            "enable_thinking=false, or close the block with --prefill.",
            name,
            mark,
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
