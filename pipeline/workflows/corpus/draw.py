"""Draws pairs from a corpus into a file, or adds them to one that was drawn earlier."""

import logging
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, product
from typing import Any

from pipeline.core.errors import InputError, PairError
from pipeline.core.files import StoragePath
from pipeline.core.records import NO_PROMPT, Pair
from pipeline.execution.executor import Executor
from pipeline.models.describe import describe
from pipeline.models.model import Model
from pipeline.settings.study import Job
from pipeline.store.atomic import write
from pipeline.store.kinds.sql import PASSAGE
from pipeline.verifier.replay import forward
from pipeline.workflows.corpus.documents import documents, files_of, sample
from pipeline.workflows.corpus.drawn_file import EarlierFile, format_of, serialise
from pipeline.workflows.corpus.settings import DrawSettings, Targets
from pipeline.workflows.precision import measured_precision

log = logging.getLogger(__name__)

_STATES_COMPARED = 8  # of a file that is added to, for their targets
_DONORS, _TRIES = 2048, 256  # passages that give the `other` targets, and that one state tries


@dataclass(frozen=True)
class _State:
    text: str
    ids: tuple[int, ...] = field(compare=False)
    following: tuple[int, ...] = field(compare=False)  # what comes next in the corpus


def draw_pairs(corpus: str, design: DrawSettings) -> tuple[int, int]:
    """Writes the file, and says how many pairs and states it holds."""
    out = StoragePath.of(design.out)
    form = format_of(out)
    earlier = EarlierFile(out, design) if design.add and out.info().is_file else None
    draw = _Draw(corpus, design)
    drawn = draw.states(max(design.states, earlier.drawn if earlier else 0))
    if earlier:
        draw.check_continues(earlier, drawn)
        states = draw.further(earlier, drawn)
        if rows := draw.rows(states, earlier.drawn):
            write(out, earlier.followed_by(rows, form))
        texts = {*earlier.targets, *(row["state"] for row in rows)}
        return len(earlier.sheet.numbers) + len(rows), len(texts)
    states = list(chain.from_iterable(drawn.values()))
    data = serialise(rows := draw.rows(states, 0), form)
    if out.info().is_file and out.read() != data:
        raise InputError(
            f"{out.name} holds something else. Delete it, give another --out, or add states to it "
            "with --add."
        )
    write(out, data)
    return len(rows), len({row["state"] for row in rows})


class _Draw:
    """States, which are held by their length in tokens, and their targets under one model."""

    def __init__(self, corpus: str, design: DrawSettings) -> None:
        self._corpus, self._files = corpus, files_of(corpus)
        given: Any = {"models": design.model, "trust_remote_code": design.trust_remote_code}
        self._design, self._job = design, Job(**given, workers=0)
        self._described = describe(self._job.models[0], self._job)
        self._layout = self._described.layout
        self._known = set(self._layout.vocabulary.known.tolist())
        self._following = max((each.tokens for each in design.kinds), default=0)  # after a state
        known = len(self._known)
        for ranks in (each.ranks(known) for each in design.kinds):
            if len(ranks) > known or (ranks and ranks[-1] >= known):
                raise InputError(
                    f"targets: {design.model} has {known:,} tokens. Ask for fewer, or lower ranks."
                )

    def states(self, total: int) -> dict[int, list[_State]]:
        corpus, quotas = self._corpus, self._quotas(total)
        drawn = self._sample(quotas, self._design.seed)
        if not any(drawn.values()):
            raise InputError(
                f"{corpus} has no passage of {min(quotas) + self._following} tokens. Give more "
                "text, or shorter --state-lengths."
            )
        short = [f"{len(drawn[n])} of {q} at {n}" for n, q in quotas.items() if len(drawn[n]) < q]
        if short:
            log.warning("%s is too small: its states are %s tokens.", corpus, ", ".join(short))
        return drawn

    def rows(self, states: list[_State], first: int) -> list[dict[str, Any]]:
        rows, design = [], self._design
        for number, longest in enumerate(states, first):
            both = product(self._nest(longest), self._targets(longest))
            for index, (state, target) in enumerate(both):
                row: dict[str, Any] = {"id": f"{number}-{index}", "state": state.text}
                row |= {"state_length": len(state.ids), "state_id": number}
                row |= {PASSAGE: number} if design.nested else {}
                row |= target | {"state_ids": list(state.ids)}
                rows.append({k: v for k, v in row.items() if design.ids or not k.endswith("_ids")})
        return rows

    def check_continues(self, earlier: EarlierFile, drawn: dict[int, list[_State]]) -> None:
        """A larger draw begins, at each length, with the states of a smaller one."""
        quotas, held = self._quotas(earlier.drawn), Counter(earlier.lengths.values())
        expected = (state for n in drawn for state in drawn[n][: max(quotas[n], held[n])])
        kept = [state for state in expected if state.text in earlier.targets]
        # A draw of fewer states than lengths cuts the corpus otherwise, and may share none.
        if len(earlier.lengths) - len(kept) > max(len(kept), len(quotas) - 1):
            raise earlier.other_settings("corpus, --model, --seed, --state-lengths and --targets")
        if kept and not any(
            Counter(each["target"] for each in self._targets(state)) == earlier.targets[state.text]
            for state in kept[:: max(len(kept) // _STATES_COMPARED, 1)]
        ):
            raise earlier.other_settings("--targets or --label, --model and --precision")

    def further(self, earlier: EarlierFile, drawn: dict[int, list[_State]]) -> list[_State]:
        """Those that the file never had. One that its user deleted or reworded stays away."""
        further = []
        for length, quota in self._quotas(earlier.drawn).items():
            absent = [state for state in drawn[length] if state.text not in earlier.targets]
            gone = quota - (len(drawn[length]) - len(absent))
            further += absent[max(gone, 0) :]
        return further

    @cached_property
    def _model(self) -> Model:
        """Only ranked targets need the weights."""
        with Executor(self._job) as executor:
            precision: str = self._design.precision
            if precision == "auto":
                precision = measured_precision(self._described, executor)
            return executor.worker.hold(self._described.source, precision).model

    @cached_property
    def _donors(self) -> list[_State]:
        """A draw of their own, so that adding states changes no earlier one's target."""
        length = min(self._design.drawn_lengths)
        return self._sample({length: _DONORS}, self._design.seed + 2**32)[length]

    def _sample(self, quotas: dict[int, int], seed: int) -> dict[int, list[_State]]:
        # One more word, so that the last token is not cut short by the passage's end.
        texts, spare = documents(self._files, self._design.column), self._following + 1
        return sample(texts, quotas, spare, self._cut, seed)

    def _nest(self, state: _State) -> list[_State]:
        """The states that a passage gives, which all end where this one does."""
        if not self._design.nested:
            return [state]
        ends = (state.ids[-length:] for length in self._design.state_lengths)
        return [_State(self._layout.vocabulary.decode(ids), ids, state.following) for ids in ends]

    def _quotas(self, states: int) -> dict[int, int]:
        lengths = self._design.drawn_lengths
        return {length: len(range(i, states, len(lengths))) for i, length in enumerate(lengths)}

    def _cut(self, passage: str, length: int) -> _State | None:
        """A state whose text, and its continuation's, give back the same tokens."""
        vocabulary, needed = self._layout.vocabulary, length + self._following
        ids = vocabulary.encode(passage.encode(errors="replace").decode())[:needed]
        state = _State(vocabulary.decode(ids[:length]), tuple(ids[:length]), tuple(ids[length:]))
        special = set(vocabulary.tokenizer.all_special_ids) & set(ids)  # such as the unknown token
        if special or len(ids) < needed:
            return None
        if any(tuple(vocabulary.encode(each.text)) != each.ids for each in self._nest(state)):
            return None
        return state if not state.following or self._is_typable(state, state.following) else None

    def _targets(self, state: _State) -> Iterator[dict[str, Any]]:
        kinds = self._design.kinds
        for kind in kinds:
            marks: dict[str, Any] = {"target_kind": kind.name} if len(kinds) > 1 else {}
            if kind.tokens:
                ids = state.following if kind.kind == "next" else self._other(state, kind.tokens)
                yield self._target(state, ids[: kind.tokens]) | marks
            else:
                yield from (each | marks for each in self._by_rank(state, kind))
        for label in dict.fromkeys(self._design.label):
            try:
                ids = self._layout.pose(Pair("", state.text, label)).target
            except PairError as error:
                raise InputError(f"label: {label!r}. {error}") from None
            yield {"target": label, "target_ids": list(ids)}

    def _other(self, state: _State, tokens: int) -> tuple[int, ...]:
        """What follows another passage. It begins unlike the true continuation, and with none of
        the state's tokens, which a model would be ready to repeat.
        """
        donors, expected = self._donors, {*state.ids, state.following[0]}
        lots = random.Random(f"{self._design.seed} {state.text}")
        for donor in lots.choices(donors, k=_TRIES) if donors else ():
            ids = donor.following[:tokens]
            if ids[0] not in expected and self._is_typable(state, ids):
                return ids
        raise InputError(
            f"targets: no other passage of {self._corpus} gives a target for {state.text!r}. "
            "Give more text."
        )

    def _target(self, state: _State, ids: tuple[int, ...]) -> dict[str, Any]:
        text = self._layout.target_text(self._layout.frame(state.ids, ids))
        return {"target": text, "target_ids": list(ids)}

    def _is_typable(self, state: _State, ids: tuple[int, ...]) -> bool:
        try:
            pair = Pair("", None, self._target(state, ids)["target"], list(state.ids))
            return self._layout.pose(pair).target == ids
        except PairError:
            return False

    def _by_rank(self, state: _State, targets: Targets) -> Iterator[dict[str, Any]]:
        """A token that the file could not spell gives way to the next in rank."""
        design, model, problem = self._design, self._model, self._layout.frame(state.ids, [0])
        try:
            model.check_fits(problem, 0)
        except PairError as error:
            raise InputError(f"state_lengths: {error}") from None
        logits = forward(model, problem, NO_PROMPT)[-1]
        ranked = logits.argsort(descending=True, stable=True).tolist()
        free = {rank for rank, token in enumerate(ranked) if token in self._known}
        for wanted in targets.ranks(len(ranked)):
            for rank in chain(range(wanted, len(ranked)), reversed(range(wanted))):
                if rank in free and (design.ids or self._is_typable(state, (ranked[rank],))):
                    free.remove(rank)
                    yield self._target(state, (ranked[rank],)) | {"rank": rank}
                    break
