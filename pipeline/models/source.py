"""Where a model comes from, and what can be known about it without its weights."""

import json
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from pipeline.core.errors import InputError, PairError
from pipeline.core.settings import listed
from pipeline.goals.goal import Goal
from pipeline.models.architectures import names_hub_kernel, positions_of
from pipeline.models.checkpoint import GENERATION_CONFIG, Checkpoint
from pipeline.models.in_memory import InMemory
from pipeline.models.layout import EncoderDecoderLayout, Layout
from pipeline.models.precision import (
    skeleton,
)
from pipeline.models.vocabulary import Vocabulary
from pipeline.settings.framing import Framing

TOKENIZER = "tokenizer_config.json"
_END = "eos_token_id"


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
    warnings: tuple[str, ...] = ()  # about its framing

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
    tokenizer = read_tokenizer(source, config)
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


def read_tokenizer(source: Source, config: Any) -> Any:
    if isinstance(source.weights, InMemory):
        return source.weights.tokenizer
    adapter = source.adapter
    files = adapter if adapter and adapter.file(TOKENIZER) else source.weights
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
