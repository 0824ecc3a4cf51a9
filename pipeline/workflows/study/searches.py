"""What a study's searches must pass, what identifies their results, and what they may cost."""

import math
import sys
from typing import Any

from pipeline.models.source import ModelInfo, describe
from pipeline.pairs.parse import Pairs
from pipeline.pairs.token_ids import check_ids
from pipeline.search.method import Search
from pipeline.settings.study import Study


def checked_models(study: Study, searches: list[Search], pairs: Pairs) -> dict[str, ModelInfo]:
    models = {spec.name: describe(spec, study) for spec in study.models}
    for name, model in models.items():
        check_ids(pairs, model.vocabulary, name)
        for search in searches:
            search.method.check(model)
            most_passes(search, model)
    return models


def question_of(study: Study) -> dict[str, Any]:
    """What all of a table's arms must agree on. A setting that the first release lacked stands
    only where it is used, so that the hashes in that release's file names still hold.
    """
    goal = study.goal.model_dump(mode="json", exclude_defaults=True)
    return {"seed": study.seed, "typed_only": study.typed_only} | study.framing.identity | goal


def fixed_settings(search: Search, study: Study) -> dict[str, Any]:
    config = search.config
    fixed = {"name": search.name, "budget": config.budget, "echo": config.echo}
    seed = {"seed": config.seed} if config.seed != study.seed else {}
    return fixed | seed | ({} if config.overlap else {"overlap": False})


def most_passes(search: Search, model: ModelInfo, price: int = 1) -> int:
    """What one pair may cost, if a prompt takes `price` passes. Refuses a method that cannot serve
    this model at these lengths.
    """
    config = search.config
    own = search.method.most_passes(len(model.vocabulary.allowed), config.lengths)
    replays = 2 * (config.closing_replays + len(config.lengths) + 1)  # each perhaps again, alone
    pruning = max(config.lengths, default=0) ** 2 + 1  # with the base output
    ending = math.inf if own is None else price * (own + replays + pruning)
    return int(min(config.depth.most_passes, ending, sys.maxsize))


def provenance_of(search: Search) -> dict[str, str]:
    return {"method version": str(search.method.version)}
