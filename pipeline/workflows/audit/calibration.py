"""`reach calibrate`: the search `exhaustive` at one token, on a sample of a study's states."""

import hashlib
import logging
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.methods.exhaustive import Exhaustive
from pipeline.search.method import Search
from pipeline.search.shard import search_shard
from pipeline.store.arm import Arm, Draw
from pipeline.store.due import Depth
from pipeline.store.inputs import rows_by_shard, rows_by_state
from pipeline.store.kinds.calibration import CALIBRATION, strata_ends
from pipeline.store.results import Results
from pipeline.store.writer import begun_arms
from pipeline.workflows.audit.old_texts import recheck_pair
from pipeline.workflows.audit.stored_study import StoredStudy
from pipeline.workflows.plan import Experiment, Inputs, Plan

log = logging.getLogger(__name__)

_DEPTH = Depth(None, (1,))
_LARGEST_SHARD = 1024  # Stored calibrations rely on it, as on the order of `_ranked_states`.


class Calibration:
    """It has an arm for each model, precision and set of limits that the study has."""

    def __init__(
        self,
        results: Results,
        states: int,
        models: Sequence[str],
        named_goal: Any,
        settings: dict[str, Any],
    ) -> None:
        self._study = study = StoredStudy(results, named_goal, settings)
        self._states, self._seed = states, study.arms[0].seed
        known = sorted({arm.model for arm in study.arms})
        if unknown := [name for name in models if name not in known]:
            raise InputError(f"The study has no model {unknown[0]!r}. It has {', '.join(known)}.")
        specs = {name: spec for name, spec in study.specs.items() if name in (models or known)}
        self._arms = arms = [arm for arm in study.arms if arm.model in specs]
        if held := [name for name in models or known if name not in specs]:
            problem = (
                f"The model {held[0]!r} was in memory, and the results do not hold its weights. "
                "For its miss rate, run the study again with methods='exhaustive' and lengths=[1]."
            )
            if not arms:
                raise InputError(problem)
            log.warning("%s", problem)
        if not any(1 in arm.lengths for arm in arms):
            log.warning("The study has no length 1, so no miss rate. Add 1 to its --lengths.")
        self.job = study.job(specs.values())
        self._models = {name: study.describe(spec) for name, spec in specs.items()}
        self.searches = {_label(arm): self._search(arm) for arm in arms}

    def plan(self, results: Results) -> Plan:
        pairs, rows = self._study.pairs, self._study.searched_rows()
        stored = results.scan(begun_arms(results, CALIBRATION))
        samples = max((each.arm.samples for each in stored), key=len, default=())
        asked = Draw(rows=max([rows, *(each.rows for each in samples)]), states=self._states)
        samples += (asked,) * (asked not in samples)
        ranked = _ranked_states(pairs, self._seed)
        shards = _shards(pairs, ranked, samples)
        # A state that has been begun is finished. Any other of an earlier sample is taken back.
        own = [each for each in stored if each.arm.model in self._models]
        begun = {row for each in own for n in each.whole | each.damaged for row in shards[n]}
        kept = {*_drawn(ranked, asked), *(state for state in ranked if begun.intersection(state))}
        ends = {asked.rows, *strata_ends([*self._study.arms, *(each.arm for each in stored)])}
        for state in _one_for_each_stratum(ranked, kept, sorted(ends), asked.rows):
            picked = Draw(rows=asked.rows, states=1, state=state[0])
            samples += (picked,) * (picked not in samples)
            kept.add(state)
        shards = _shards(pairs, ranked, samples)
        inputs = Inputs(
            lambda _: shards,
            lambda rows: [pairs[row] for row in rows],
            attrgetter("pair_id"),
            withdrawn=frozenset(row for rows in shards for row in rows).difference(*kept),
            samples=samples,
        )
        sweeps = {label: _experiment(search, inputs) for label, search in self.searches.items()}
        arms = [(self._models[a.model], a.precision, sweeps[_label(a)]) for a in self._arms]
        return Plan(
            self.job, CALIBRATION, arms, self._study.shared, self._study.goal, stored=stored
        )

    def _search(self, arm: Arm) -> Search:
        return Search(
            "exhaustive",
            _label(arm),
            Exhaustive(),
            _DEPTH,
            goal=self._study.goal,
            seed=self._seed,
            echo=arm.echo,
            overlap=arm.overlap,
            typed_only=arm.typed_only,
        )


def _label(arm: Arm) -> str:
    return "calibration" if arm.echo else f"calibration, no {'echo' if arm.overlap else 'overlap'}"


def _experiment(search: Search, inputs: Inputs) -> Experiment:
    fixed = {"name": search.name, "echo": search.echo, "overlap": search.overlap}
    work = partial(search_shard, search)
    return Experiment(
        search.label,
        search.method,
        fixed,
        work,
        inputs,
        search.depth,
        provenance=search.provenance,
        recheck=partial(recheck_pair, search),
    )


def _ranked_states(pairs: Sequence[Pair], seed: int) -> list[tuple[int, ...]]:
    """Each state's rows, in a random order that added pairs do not upset."""

    def lot(rows: Sequence[int]) -> bytes:
        return hashlib.sha256(f"calibration:{seed}:{pairs[rows[0]].pair_id}".encode()).digest()

    return sorted(map(tuple, rows_by_state(pairs)), key=lot)


def _drawn(ranked: Iterable[tuple[int, ...]], sample: Draw) -> list[tuple[int, ...]]:
    drawn = (rows for rows in ranked if rows[0] < sample.rows and sample.state in (None, rows[0]))
    return list(islice(drawn, sample.states))


def _one_for_each_stratum(
    ranked: Iterable[tuple[int, ...]], kept: Iterable[tuple[int, ...]], ends: list[int], rows: int
) -> Iterator[tuple[int, ...]]:
    """Further states, for the pairs that no kept state can stand for. See the view `miss_rate`."""

    def strata(state: tuple[int, ...]) -> set[tuple[int, int]]:
        return {(bisect(ends, state[0]), bisect(ends, row)) for row in state if row < rows}

    covered = set[tuple[int, int]]().union(*map(strata, kept))
    for state in ranked:
        if not covered.issuperset(strata(state)):
            covered |= strata(state)
            yield state


def _shards(
    pairs: Sequence[Pair], ranked: Sequence[tuple[int, ...]], samples: Iterable[Draw]
) -> list[list[int]]:
    """A shard is the pairs that one sample adds and that can share a sweep."""
    shards: list[list[int]] = []
    states: list[tuple[int, ...]] = []
    for sample in samples:
        states = list(dict.fromkeys([*states, *_drawn(ranked, sample)]))
        placed, alike = {row for rows in shards for row in rows}, defaultdict(list)
        for row in (row for rows in states for row in rows if row < sample.rows):
            if row not in placed:
                pair = pairs[row]
                alike[tuple(pair.state_ids or ()) or pair.state, pair.cells].append(row)
        shards += [s for rows in alike.values() for s in rows_by_shard([rows], _LARGEST_SHARD)]
    return shards
