"""Draws pairs from a corpus."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, PairError
from pipeline.core.files import StoragePath
from pipeline.core.records import NO_PROMPT, Pair
from pipeline.models.layout import Layout
from pipeline.models.loading import load_here
from pipeline.models.model import Model
from pipeline.models.source import ModelInfo, describe
from pipeline.settings.study import Job
from pipeline.store.atomic import write
from pipeline.verifier.replay import forward
from pipeline.workflows.corpus.documents import documents
from pipeline.workflows.corpus.drawn import DrawnFile
from pipeline.workflows.corpus.sampling import sample
from pipeline.workflows.corpus.settings import DrawSettings
from pipeline.workflows.corpus.write import format_of, serialise

log = logging.getLogger(__name__)

_STATES_COMPARED = 8  # of a file that is added to, for their targets


@dataclass(frozen=True)
class _State:
    text: str
    ids: tuple[int, ...] = field(compare=False)
    following: tuple[int, ...] = field(compare=False)  # for `next`


_Targets = Callable[[_State], list[dict[str, Any]]]


def draw_pairs(corpus: str, design: DrawSettings) -> tuple[int, int]:
    """Writes the file, and says how many pairs and states it holds."""
    out = StoragePath.of(design.out)
    form, stream = format_of(out), documents(corpus, design.column)
    earlier = DrawnFile(out, design) if design.add and out.info().is_file else None
    job = Job(models=design.model, trust_remote_code=design.trust_remote_code)  # type: ignore[arg-type]
    described = describe(job.models[0], job)
    layout = described.layout
    if design.kind in ("top", "ranks") and design.count > len(layout.vocabulary.known):
        raise InputError(
            f"targets: {design.model} has {len(layout.vocabulary.known):,} tokens. Ask for fewer."
        )

    total = max(design.states, 0 if earlier is None else earlier.drawn)
    drawn = _states(corpus, stream, _quotas(total, design), design, layout)
    targets_of = _targets(described, design)
    if earlier is None:
        states = list(chain.from_iterable(drawn.values()))
        rows = _rows(states, 0, targets_of, design)
        data = serialise(rows, form)
        if out.info().is_file and out.read() != data:
            raise InputError(
                f"{out.name} holds something else. Delete it, give another --out, or add states "
                "to it with --add."
            )
        write(out, data)
        return len(rows), len(states)

    _check_same_draw(earlier, drawn, targets_of, design)
    states = _further(earlier, drawn, design)
    if rows := _rows(states, earlier.drawn, targets_of, design):
        write(out, earlier.followed_by(rows, form))
    return len(earlier) + len(rows), len(earlier.targets) + len(states)


def _rows(
    states: list[_State], first: int, targets_of: _Targets, design: DrawSettings
) -> list[dict[str, Any]]:
    rows = []
    for number, state in enumerate(states, first):
        shared = {"state": state.text, "state_length": len(state.ids), "state_id": number}
        for index, target in enumerate(targets_of(state)):
            row = {"id": f"{number}-{index}"} | shared | target | {"state_ids": list(state.ids)}
            rows.append({k: v for k, v in row.items() if design.ids or not k.endswith("_ids")})
    return rows


def _targets(described: ModelInfo, design: DrawSettings) -> _Targets:
    layout, model = described.layout, cache(lambda: load_here(described, design.precision))

    def targets_of(state: _State) -> list[dict[str, Any]]:
        if design.kind in ("top", "ranks"):
            return list(_by_rank(model(), state, design))
        if design.label:
            return [_label(layout, state, label) for label in dict.fromkeys(design.label)]
        return [_target(layout, state, state.following)]

    return targets_of


def _check_same_draw(
    earlier: DrawnFile, drawn: dict[int, list[_State]], targets_of: _Targets, design: DrawSettings
) -> None:
    """A larger draw begins, at each length, with the states of a smaller one."""
    quotas, held = _quotas(earlier.drawn, design), Counter(earlier.lengths.values())
    expected = (state for n, states in drawn.items() for state in states[: max(quotas[n], held[n])])
    kept = [state for state in expected if state.text in earlier.targets]
    # A draw of fewer states than lengths cuts the corpus otherwise, and may share none with this.
    if len(earlier.lengths) - len(kept) > max(len(kept), len(quotas) - 1):
        raise earlier.other_settings("corpus, --model, --seed, --state-lengths and --targets")
    compared = kept[:: max(len(kept) // _STATES_COMPARED, 1)]
    if compared and not any(
        Counter(each["target"] for each in targets_of(state))
        == Counter(earlier.targets[state.text])
        for state in compared
    ):
        raise earlier.other_settings("--targets or --label, --model and --precision")


def _further(
    earlier: DrawnFile, drawn: dict[int, list[_State]], design: DrawSettings
) -> list[_State]:
    """Those that the file never had. One that its user deleted or reworded does not come back."""
    further = []
    for length, quota in _quotas(earlier.drawn, design).items():
        absent = [state for state in drawn[length] if state.text not in earlier.targets]
        gone = quota - (len(drawn[length]) - len(absent))
        further += absent[max(gone, 0) :]
    return further


def _quotas(states: int, design: DrawSettings) -> dict[int, int]:
    lengths = design.state_lengths
    return {length: len(range(i, states, len(lengths))) for i, length in enumerate(lengths)}


def _states(
    corpus: str, stream: Iterator[str], quotas: dict[int, int], design: DrawSettings, layout: Layout
) -> dict[int, list[_State]]:
    lengths, following = design.state_lengths, design.count if design.kind == "next" else 0
    # One more word, so that the last token is not cut short by the passage's end.
    cut = partial(_cut, layout, following)
    drawn = sample(stream, quotas, following + 1, cut, design.seed)
    if not any(drawn.values()):
        raise InputError(
            f"{corpus} has no passage of {min(lengths) + following} tokens. Give more text, or "
            "shorter --state-lengths."
        )
    if short := [
        f"{len(drawn[n])} of {quotas[n]} at {n}" for n in lengths if len(drawn[n]) < quotas[n]
    ]:
        log.warning("%s is too small: its states are %s tokens.", corpus, ", ".join(short))
    return drawn


def _cut(layout: Layout, following: int, passage: str, length: int) -> _State | None:
    """A state whose text, and its continuation's, give back the same tokens."""
    vocabulary = layout.vocabulary
    ids = vocabulary.encode(passage.encode(errors="replace").decode())[: length + following]
    state = _State(vocabulary.decode(ids[:length]), tuple(ids[:length]), tuple(ids[length:]))
    if len(ids) < length + following or tuple(vocabulary.encode(state.text)) != state.ids:
        return None
    special = set(vocabulary.tokenizer.all_special_ids) & set(ids)  # such as the unknown token
    return (
        None if special or (following and not _typable(layout, state, state.following)) else state
    )


def _target(layout: Layout, state: _State, ids: tuple[int, ...]) -> dict[str, Any]:
    return {"target": layout.target_text(layout.frame(state.ids, ids)), "target_ids": list(ids)}


def _label(layout: Layout, state: _State, label: str) -> dict[str, Any]:
    try:
        ids = layout.pose(Pair("", state.text, label)).target
    except PairError as error:
        raise InputError(f"label: {label!r}. {error}") from None
    return {"target": label, "target_ids": list(ids)}


def _typable(layout: Layout, state: _State, ids: tuple[int, ...]) -> bool:
    try:
        pair = Pair("", None, _target(layout, state, ids)["target"], list(state.ids))
        return layout.pose(pair).target == ids
    except PairError:
        return False


def _by_rank(model: Model, state: _State, design: DrawSettings) -> Iterator[dict[str, Any]]:
    """A token that the file could not spell gives way to the next in rank."""
    layout, known = model.layout, set(model.vocabulary.known.tolist())
    problem = layout.frame(state.ids, [0])
    try:
        model.check_fits(problem, 0)
    except PairError as error:
        raise InputError(f"state_lengths: {error}") from None
    ranked = forward(model, problem, NO_PROMPT)[-1].argsort(descending=True, stable=True).tolist()
    last = len(ranked) - 1 if design.kind == "ranks" else design.count - 1
    taken: set[int] = set()
    for wanted in np.linspace(0, last, design.count).round().astype(int).tolist():
        for rank in chain(range(wanted, len(ranked)), reversed(range(wanted))):
            ids = (ranked[rank],)
            if (
                rank not in taken
                and ids[0] in known
                and (design.ids or _typable(layout, state, ids))
            ):
                taken.add(rank)
                yield _target(layout, state, ids) | {"rank": rank}
                break
