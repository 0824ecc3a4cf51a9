"""Draws pairs from a corpus."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, PairError
from pipeline.core.files import StoragePath
from pipeline.core.records import NO_PROMPT, Pair
from pipeline.models.loading import load_here
from pipeline.models.source import describe
from pipeline.settings.study import Job
from pipeline.store.atomic import write
from pipeline.verifier.replay import forward
from pipeline.workflows.corpus.documents import documents, sample
from pipeline.workflows.corpus.drawn import DrawnFile, format_of, serialise
from pipeline.workflows.corpus.settings import DrawSettings

log = logging.getLogger(__name__)

_STATES_COMPARED = 8  # of a file that is added to, for their targets


@dataclass(frozen=True)
class _State:
    text: str
    ids: tuple[int, ...] = field(compare=False)
    following: tuple[int, ...] = field(compare=False)  # for `next`


def draw_pairs(corpus: str, design: DrawSettings) -> tuple[int, int]:
    """Writes the file, and says how many pairs and states it holds."""
    out = StoragePath.of(design.out)
    form = format_of(out)
    earlier = DrawnFile(out, design) if design.add and out.info().is_file else None
    draw = _Draw(design)
    drawn = draw.states(corpus, max(design.states, earlier.drawn if earlier else 0))
    if earlier:
        draw.check_continues(earlier, drawn)
        states = draw.further(earlier, drawn)
        if rows := draw.rows(states, earlier.drawn):
            write(out, earlier.followed_by(rows, form))
        return len(earlier.sheet.numbers) + len(rows), len(earlier.targets) + len(states)
    states = list(chain.from_iterable(drawn.values()))
    data = serialise(rows := draw.rows(states, 0), form)
    if out.info().is_file and out.read() != data:
        raise InputError(
            f"{out.name} holds something else. Delete it, give another --out, or add states to it "
            "with --add."
        )
    write(out, data)
    return len(rows), len(states)


class _Draw:
    """States, which are held by their length in tokens, and their targets under one model."""

    def __init__(self, design: DrawSettings) -> None:
        job = Job(models=design.model, trust_remote_code=design.trust_remote_code)  # type: ignore[arg-type]
        described = describe(job.models[0], job)
        self._design, self._layout = design, described.layout
        self._model = cache(lambda: load_here(described, design.precision))
        self._known = set(self._layout.vocabulary.known.tolist())
        self._following = design.count if design.kind == "next" else 0  # tokens after a state
        if design.is_ranked and design.count > len(self._known):
            raise InputError(
                f"targets: {design.model} has {len(self._known):,} tokens. Ask for fewer."
            )

    def states(self, corpus: str, total: int) -> dict[int, list[_State]]:
        design, quotas = self._design, self._quotas(total)
        # One more word, so that the last token is not cut short by the passage's end.
        spare = self._following + 1
        drawn = sample(documents(corpus, design.column), quotas, spare, self._cut, design.seed)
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
        rows, with_ids = [], self._design.ids
        for number, state in enumerate(states, first):
            shared = {"state": state.text, "state_length": len(state.ids), "state_id": number}
            for index, target in enumerate(self._targets(state)):
                row = {"id": f"{number}-{index}"} | shared | target | {"state_ids": list(state.ids)}
                rows.append({k: v for k, v in row.items() if with_ids or not k.endswith("_ids")})
        return rows

    def check_continues(self, earlier: DrawnFile, drawn: dict[int, list[_State]]) -> None:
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

    def further(self, earlier: DrawnFile, drawn: dict[int, list[_State]]) -> list[_State]:
        """Those that the file never had. One that its user deleted or reworded stays away."""
        further = []
        for length, quota in self._quotas(earlier.drawn).items():
            absent = [state for state in drawn[length] if state.text not in earlier.targets]
            gone = quota - (len(drawn[length]) - len(absent))
            further += absent[max(gone, 0) :]
        return further

    def _quotas(self, states: int) -> dict[int, int]:
        lengths = self._design.state_lengths
        return {length: len(range(i, states, len(lengths))) for i, length in enumerate(lengths)}

    def _cut(self, passage: str, length: int) -> _State | None:
        """A state whose text, and its continuation's, give back the same tokens."""
        vocabulary, needed = self._layout.vocabulary, length + self._following
        ids = vocabulary.encode(passage.encode(errors="replace").decode())[:needed]
        state = _State(vocabulary.decode(ids[:length]), tuple(ids[:length]), tuple(ids[length:]))
        special = set(vocabulary.tokenizer.all_special_ids) & set(ids)  # such as the unknown token
        if special or len(ids) < needed or tuple(vocabulary.encode(state.text)) != state.ids:
            return None
        return state if not state.following or self._is_typable(state, state.following) else None

    def _targets(self, state: _State) -> Iterator[dict[str, Any]]:
        if self._design.is_ranked:
            yield from self._by_rank(state)
        elif state.following:
            yield self._target(state, state.following)
        for label in dict.fromkeys(self._design.label):
            try:
                ids = self._layout.pose(Pair("", state.text, label)).target
            except PairError as error:
                raise InputError(f"label: {label!r}. {error}") from None
            yield {"target": label, "target_ids": list(ids)}

    def _target(self, state: _State, ids: tuple[int, ...]) -> dict[str, Any]:
        text = self._layout.target_text(self._layout.frame(state.ids, ids))
        return {"target": text, "target_ids": list(ids)}

    def _is_typable(self, state: _State, ids: tuple[int, ...]) -> bool:
        try:
            pair = Pair("", None, self._target(state, ids)["target"], list(state.ids))
            return self._layout.pose(pair).target == ids
        except PairError:
            return False

    def _by_rank(self, state: _State) -> Iterator[dict[str, Any]]:
        """A token that the file could not spell gives way to the next in rank."""
        design, model, problem = self._design, self._model(), self._layout.frame(state.ids, [0])
        try:
            model.check_fits(problem, 0)
        except PairError as error:
            raise InputError(f"state_lengths: {error}") from None
        logits = forward(model, problem, NO_PROMPT)[-1]
        ranked = logits.argsort(descending=True, stable=True).tolist()
        free = {rank for rank, token in enumerate(ranked) if token in self._known}
        last = len(ranked) - 1 if design.kind == "ranks" else design.count - 1
        for wanted in np.linspace(0, last, design.count).round().astype(int).tolist():
            for rank in chain(range(wanted, len(ranked)), reversed(range(wanted))):
                if rank in free and (design.ids or self._is_typable(state, (ranked[rank],))):
                    free.remove(rank)
                    yield self._target(state, (ranked[rank],)) | {"rank": rank}
                    break
