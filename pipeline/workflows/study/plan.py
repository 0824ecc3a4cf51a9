"""`reach run`: a study's checks, which need nothing stored, and its plan, given what is."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.core.settings import SettingError
from pipeline.core.text import printable
from pipeline.goals.registry import goal_in
from pipeline.models.describe import describe
from pipeline.models.source import ModelInfo
from pipeline.pairs.read import Pairs, check_ids
from pipeline.search.method import Search
from pipeline.search.shard import search_shard
from pipeline.search.universal import split_by_state, universal_shard
from pipeline.settings.study import Study
from pipeline.store.arm import FIRST_VALUES
from pipeline.store.due import Depth
from pipeline.store.folder import PAIRS
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.universal import UNIVERSAL
from pipeline.store.results import Results
from pipeline.store.writer import begun_arms
from pipeline.workflows.audit.old_texts import recheck_length, recheck_pair
from pipeline.workflows.plan import Experiment, Inputs, Plan
from pipeline.workflows.study.growth import never_begun, with_stored_columns, with_stored_pairs
from pipeline.workflows.study.questions import warn_of_questions
from pipeline.workflows.study.ranking import check_ranking, choose_ranking, mean_tokens
from pipeline.workflows.study.sharding import cut_into_shards, cut_into_units

_UNIVERSAL_BUDGET, _LEAST_UNIVERSAL_BUDGET = 6000, 20  # beside the replays
_SAMPLE = 1000  # pairs, whose length stands for all


class Planner:
    def __init__(self, study: Study, searches: list[Search], pairs: Pairs) -> None:
        self._study, self._pairs = study, pairs
        sample = range(0, len(pairs), len(pairs) // _SAMPLE + 1)
        self._tokens = mean_tokens(pairs.take(list(sample)))
        self.searches = {search.label: search for search in searches}
        if study.holdout is not None:
            self._universal = [self._for_all_pairs(search) for search in searches]
        self._models = {spec.name: describe(spec, study) for spec in study.models}
        warnings = [*pairs.warnings]
        for name, model in self._models.items():
            check_ids(pairs, model.vocabulary, name)
            for search in searches:
                search.check(model)
                check_ranking(search, model)
            warnings += [*model.warnings, *warn_of_questions(pairs, model, study)]
        self._warnings = tuple(dict.fromkeys(map(printable, warnings)))

    def plan(self, results: Results) -> Plan:
        if self._study.holdout is not None:
            return self._universal_plan(results)
        study, pairs, absent = self._study, self._pairs, list[int]()
        arms = begun_arms(results, OUTCOMES)
        shared = self._question | {"lengths": list(study.lengths), "shard_size": study.shard_size}
        earlier = max((arm.additions for arm in arms), key=len, default=())
        if arms:
            first = {name: arms[0].shared[name] for name in FIRST_VALUES}
            shared |= first | {"shard_size": study.shard_size or first["shard_size"]}
        if arms and arms[0].shared == shared:  # Any other study is refused, for what has changed.
            pairs, absent = with_stored_pairs(pairs, earlier[-1], results)
        else:
            earlier = ()
        additions, shards = cut_into_shards(pairs, earlier, study.shard_size, study.batch_tokens)
        if not arms:
            shared |= {"pairs": additions[0].pairs, "shard_size": additions[0].shard_size}
        stored = results.scan(arms) if arms else []
        withdrawn = never_begun(absent, pairs, shards, stored, results)
        inputs = Inputs(lambda _: shards, pairs.take, attrgetter("pair_id"), withdrawn, additions)
        experiments = [self._for_each_pair(search, inputs) for search in self.searches.values()]
        files = {PAIRS: with_stored_columns(pairs.table, results) if earlier else pairs.table}
        wanted = self._arms(experiments)
        return Plan(study, OUTCOMES, wanted, shared, study.goal, files, stored, self._warnings)

    def _universal_plan(self, results: Results) -> Plan:
        """An arm has one shard, whose inputs are its lengths."""
        study, table = self._study, self._pairs.table
        arms = begun_arms(results, UNIVERSAL)
        shared = self._question | {"pairs": self._pairs.digest(), "holdout": study.holdout}
        if arms and arms[0].first_pairs != shared["pairs"]:
            raise InputError(
                f"{results.root.name} holds a universal prompt for other pairs, or for these in "
                "another order. Give the same file, or another --out."
            )
        files = {PAIRS: with_stored_columns(table, results) if arms else table}
        stored = results.scan(arms) if arms else []
        wanted = self._arms(self._universal)
        return Plan(study, UNIVERSAL, wanted, shared, study.goal, files, stored, self._warnings)

    def _arms(self, experiments: list[Experiment]) -> list[tuple[ModelInfo, str, Experiment]]:
        return list(product(self._models.values(), self._study.precision, experiments))

    @property
    def _question(self) -> dict[str, Any]:
        """What all of a table's arms must agree on. File names hold its hash, so a newer setting
        stands here only where it is used.
        """
        study = self._study
        goal = goal_in(vars(study)).model_dump(mode="json", exclude_defaults=True)
        return {"seed": study.seed, "typed_only": study.typed_only} | study.framing.identity | goal

    def _for_each_pair(self, search: Search, inputs: Inputs) -> Experiment:
        def cut(
            pairs: Sequence[Pair], model: ModelInfo, depth: Depth, gpu: bool
        ) -> list[list[int]]:
            passes = search.method.usual_share * search.at(depth).most_passes(model)
            return cut_into_units(pairs, model.config, max(depth.lengths, default=0), passes, gpu)

        return self._experiment(
            search,
            work=partial(search_shard, search),
            inputs=inputs,
            depth=search.depth,
            cut=cut,
            recheck=partial(recheck_pair, search),
        )

    def _for_all_pairs(self, search: Search) -> Experiment:
        train, test = split_by_state(
            list(self._pairs), self._study.holdout or 0.0, self._study.seed
        )
        if search.method.projects:
            raise SettingError(("methods",), f"{search.name} serves one pair at a time. Use soft.")
        budget, replays = search.depth.budget, sum(search.replay_passes(p) for p in (*train, *test))
        if budget and not search.has_own_budget:
            budget = _UNIVERSAL_BUDGET + replays
        if budget and budget < (least := replays + _LEAST_UNIVERSAL_BUDGET):
            problem = f"{budget} passes do not cover a search and the replay of every pair."
            raise SettingError(("budget",), f"{problem} Give at least {least:,}.")
        return self._experiment(
            search,
            work=partial(universal_shard, search, {"train": train, "test": test}),
            inputs=Inputs(lambda depth: [(0, *depth.lengths)], list, str),
            depth=Depth(budget, search.depth.lengths),
            cut=lambda lengths, *_: [[index] for index in range(len(lengths))],
            recheck=partial(recheck_length, search, train),
        )

    def _experiment(self, search: Search, **how: Any) -> Experiment:
        fixed = {"name": search.name, "budget": search.depth.budget, "echo": search.echo}
        fixed |= {"seed": search.seed} if search.seed != self._study.seed else {}
        fixed |= {} if search.overlap else {"overlap": False}
        ranking = partial(choose_ranking, search, self._tokens)
        return Experiment(
            search.label, search.method, fixed, ranking=ranking, provenance=search.provenance, **how
        )
