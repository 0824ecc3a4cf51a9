"""The plan of a reachability study."""

from typing import Any

from pipeline.config import Study
from pipeline.methods.table import Rules
from pipeline.models.source import Description, describe
from pipeline.pairs.read import Pairs
from pipeline.run.fit import check_ids
from pipeline.run.plan import Plan, Procedure
from pipeline.run.search import Search
from pipeline.run.sharding import cut_into_shards
from pipeline.store.results import PAIRS


def plan_study(study: Study, all_rules: list[Rules], pairs: Pairs) -> Plan:
    models = [describe(spec, study) for spec in study.models]
    for model in models:
        check_ids(pairs, model)
        for rules in all_rules:
            rules.method.check(model)
            most_passes(rules, model)
    size, shards = cut_into_shards(pairs, study.shard_size)
    shared = {
        "pairs": f"{len(pairs)} rows with digest {pairs.digest()[:16]}",
        "lengths": list(study.lengths),
        "seed": study.seed,
        "shard_size": size,
        "typed_only": study.typed_only,
        **study.framing.model_dump(mode="json"),
    }
    procedures = [_procedure(rules, study, pairs) for rules in all_rules]
    return Plan(
        study, "outcomes", "pairs", models, procedures, shards, shared, {PAIRS: pairs.table}
    )


def most_passes(rules: Rules, model: Description) -> int:
    """What one pair may cost. Refuses a method that cannot serve this model at these lengths."""
    search = rules.method.most_passes(len(model.vocabulary.allowed), rules.lengths)
    replays = rules.closing_passes + len(rules.lengths) + 1
    limits: list[Any] = [rules.budget, None if search is None else search + replays]
    return int(min(limit for limit in limits if limit is not None))


def _procedure(rules: Rules, study: Study, pairs: Pairs) -> Procedure:
    fixed = {"name": rules.name, "budget": rules.budget, "echo": rules.echo}
    if rules.seed != study.seed:
        fixed["seed"] = rules.seed
    return Procedure(rules.label, rules.method, fixed, lambda rows: Search(rules, pairs.take(rows)))
