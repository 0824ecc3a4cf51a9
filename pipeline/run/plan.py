"""A study, checked and cut into shards, before any weight is loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from pipeline.config import Study
from pipeline.methods.table import Rules
from pipeline.models.loading import auto_precision
from pipeline.models.source import Description, describe
from pipeline.pairs.read import Pairs
from pipeline.run.fit import check_ids
from pipeline.run.search import Search
from pipeline.run.sharding import cut_into_shards
from pipeline.run.worker import Shard
from pipeline.store.manifest import Arm, Manifest

_LIBRARIES = (
    "llm-reachability",
    "torch",
    "transformers",
    "bitsandbytes",
    "numpy",
    "pyarrow",
    "ray",
)


@dataclass(frozen=True)
class PlannedArm:
    arm: Arm
    model: Description
    rules: Rules


class Plan:
    def __init__(self, study: Study, all_rules: list[Rules], pairs: Pairs) -> None:
        self.study, self.all_rules, self.pairs = study, all_rules, pairs
        self.models = [describe(spec, study) for spec in study.models]
        for model in self.models:
            check_ids(pairs, model)
            for rules in all_rules:
                most_passes(rules, model)
        size, self.shards = cut_into_shards(pairs, study.shard_size)
        self._shared = {
            "pairs": f"{len(pairs)} rows with digest {pairs.digest()[:16]}",
            "lengths": list(study.lengths),
            "seed": study.seed,
            "bos": study.bos,
            "special_tokens": study.special_tokens,
            "shard_size": size,
        }

    def arms(
        self, stored: Manifest | None, on_gpu: Callable[[], bool]
    ) -> tuple[list[PlannedArm], Manifest]:
        """The arms, model by model. `auto` keeps the precision that it had in `stored`."""
        planned, autos = {}, {}
        for model in self.models:
            name = model.source.name
            if "auto" in self.study.precision:
                earlier = stored.auto_precision.get(name) if stored else None
                autos[name] = earlier or auto_precision(model.config, on_gpu())
            for precision in self.study.precision:
                for rules in self.all_rules:
                    arm = self._arm(model, autos[name] if precision == "auto" else precision, rules)
                    planned[arm.stem] = PlannedArm(arm, model, rules)
        arms = tuple(each.arm for each in planned.values())
        return list(planned.values()), Manifest(
            arms=arms, auto_precision=autos, libraries=(_versions(),)
        )

    def shard(self, planned: PlannedArm, index: int) -> Shard:
        work = Search(planned.rules, self.pairs.take(self.shards[index]))
        return Shard(planned.model.source, planned.arm.precision, work)

    def _arm(self, model: Description, precision: str, rules: Rules) -> Arm:
        changed = rules.method.model_dump(mode="json", exclude_defaults=True)
        every = rules.method.model_dump(mode="json")
        return Arm(
            table="outcomes",
            model=model.source.name,
            revision=model.revision,
            precision=precision,
            method=rules.label,
            settings={"name": rules.name, "budget": rules.budget, "echo": rules.echo, **changed},
            defaults={key: value for key, value in every.items() if key not in changed},
            shared=self._shared,
            shards=len(self.shards),
        )


def most_passes(rules: Rules, model: Description) -> int:
    """What one pair may cost. Refuses a method that cannot serve this model at these lengths."""
    search = rules.method.most_passes(len(model.vocabulary.allowed), rules.lengths)
    replays = 2 * len(rules.lengths) + 2
    limits: list[Any] = [rules.budget, None if search is None else search + replays]
    return int(min(limit for limit in limits if limit is not None))


def _versions() -> dict[str, str]:
    return {
        name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)
    }
