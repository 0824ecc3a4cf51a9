"""Warnings, before a run, of questions that answer themselves or are not the ones meant.

Each check yields a message for every pair that it finds at fault, and only the first is shown.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.core.text import fold
from pipeline.goals.problem import Problem
from pipeline.models.layout import Layout
from pipeline.models.source import ModelInfo
from pipeline.models.vocabulary import Vocabulary
from pipeline.settings.framing import PROMPT, STATE, fill, slots_of
from pipeline.settings.study import Study

log = logging.getLogger(__name__)

_STATES_AT_ONCE = 10_000
_POSED_ALIKE = 20  # of the pairs whose texts begin and end alike


def warn_of_questions(pairs: Iterable[Pair], model: ModelInfo, study: Study) -> list[str]:
    """Gives the warnings that it has shown. It goes through `pairs` more than once."""
    name, vocabulary, layout = model.source.name, model.vocabulary, model.layout
    vocabulary.selected(study.goal)  # This refuses a choice of tokens that decides nothing.
    checks = [_lost_characters(pairs, vocabulary, name)]
    if study.among:
        checks.append(_nested_rivals(pairs, vocabulary, name))
    if not model.config.is_encoder_decoder:
        sample = list(_varied(pairs, vocabulary))
        for each in (_last_space, _two_starts, _end_before_target):
            checks.append(each(sample, layout, name))
    warnings = [message for check in checks for message in islice(check, 1)]
    for message in warnings:
        log.warning("%s", message)
    return warnings


def _lost_characters(pairs: Iterable[Pair], vocabulary: Vocabulary, name: str) -> Iterator[str]:
    if vocabulary.has_every_byte:
        return
    typed, first, count = (pair for pair in pairs if not pair.state_ids), None, 0
    while batch := list(islice(typed, _STATES_AT_ONCE)):
        readings = vocabulary.misread(list({pair.state or "" for pair in batch}))
        lossy = [(pair, readings[pair.state]) for pair in batch if pair.state in readings]
        first, count = first or next(iter(lossy), None), count + len(lossy)
    if first:
        pair, reading = first
        yield (
            f"The state {(pair.state or '')[:80]!r} loses characters that are unknown to the "
            f"tokenizer of {name}, so the model reads {reading[:80]!r}. Pairs like this: {count}, "
            f"from {pair.pair_id!r} on."
        )


def _nested_rivals(pairs: Iterable[Pair], vocabulary: Vocabulary, name: str) -> Iterator[str]:
    tokens = lru_cache(maxsize=2**16)(vocabulary.encode_continuation)
    for pair in pairs:
        target = vocabulary.decode(pair.target_ids) if pair.target_ids else pair.target or ""
        folded = fold(target)
        for rival in pair.answers:
            other = fold(rival)
            if not other.startswith(folded) and not folded.startswith(other):
                continue  # Texts are much quicker to compare than to tokenize.
            short, long = sorted((tuple(pair.target_ids or tokens(target)), tokens(rival)), key=len)
            if short != long and long[: len(short)] == short:
                yield (
                    f"In pair {pair.pair_id!r}, one of the target {target!r} and the rival "
                    f"{rival!r} begins the other, in the tokens of {name}. The shorter is then "
                    "the likelier whatever the prompt. End every answer with a mark, such as a "
                    "full stop."
                )


def _varied(pairs: Iterable[Pair], vocabulary: Vocabulary) -> Iterator[Pair]:
    """A few of each kind that the checks below tell apart. Posing every pair would take minutes."""
    start = vocabulary.tokenizer.bos_token or "\0"
    ends = tuple(vocabulary.decode([token]) for token in _end_tokens(vocabulary))
    marks = {vocabulary.tokenizer.bos_token_id, *_end_tokens(vocabulary)}

    def edges(text: str) -> tuple[bool, ...]:
        opens = text.startswith(start), text.startswith(start, len(start))
        return *opens, text.endswith(ends), text[-1:].isspace(), not text

    seen: Counter[object] = Counter()
    for pair in pairs:
        ids = pair.state_ids
        state = [t in marks and t for t in (*ids[:2], ids[-1])] if ids else edges(pair.state or "")
        kind = tuple(state), (pair.target or "")[:1] == " ", *(edges(t) for _, t in pair.cells)
        seen[kind] += 1
        if seen[kind] <= _POSED_ALIKE:
            yield pair


def _last_space(pairs: list[Pair], layout: Layout, name: str) -> Iterator[str]:
    """A line break is a usual ending, unless the target begins with a space."""
    setting = "prefill" if layout.chat else "template"
    slots = slots_of(getattr(layout.framing, setting) or "")
    for pair in pairs:
        last = fill(slots, dict(pair.cells) | {PROMPT: "a", STATE: "a"})[-1:]
        if last.isspace() and (last != "\n" or (pair.target or "").startswith(" ")):
            yield (
                f"The {setting} ends in the white space {last!r}, which {name} reads as a token of "
                f"its own before the target of pair {pair.pair_id!r}. In most text a space is part "
                "of the next word's token. Unless you mean it, remove the white space, and begin "
                "each target with its space."
            )


def _two_starts(pairs: list[Pair], layout: Layout, name: str) -> Iterator[str]:
    tokenizer = layout.vocabulary.tokenizer
    for pair, problem in _posed(pairs, layout):
        if (problem.before + problem.after)[:2] == (tokenizer.bos_token_id,) * 2:
            yield (
                f"{name} reads its start token {tokenizer.bos_token} twice, as in pair "
                f"{pair.pair_id!r}. Remove it from your text, or give --no-bos."
            )


def _end_before_target(pairs: list[Pair], layout: Layout, name: str) -> Iterator[str]:
    for pair, problem in _posed(pairs, layout):
        if _end_tokens(layout.vocabulary).intersection(last := problem.after[-1:]):
            is_added = layout.closing[-1:] == last
            fix = "Use a tokenizer that adds none" if is_added else "Remove it from your text"
            yield (
                f"The end token {layout.vocabulary.decode(last)} stands just before the "
                f"target, as in pair {pair.pair_id!r}, so {name} begins a new text and does not "
                f"continue this one. {fix}, unless you mean it."
            )


def _posed(pairs: list[Pair], layout: Layout) -> Iterator[tuple[Pair, Problem]]:
    for pair in pairs:
        with suppress(PairError):  # The run gives such a pair an error row.
            yield pair, layout.pose(replace(pair, answers=()))


def _end_tokens(vocabulary: Vocabulary) -> set[int]:
    return {*vocabulary.ends, vocabulary.tokenizer.eos_token_id} - {None}
