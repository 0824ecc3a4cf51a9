"""The methods by name, and the rules that a study's entry for one stands for."""

from dataclasses import dataclass

from pipeline.config import MethodSpec, SettingError, Study, validated
from pipeline.errors import suggest
from pipeline.methods.auto import Auto
from pipeline.methods.exhaustive import Exhaustive
from pipeline.methods.gcg import Gcg
from pipeline.methods.greedy import Greedy
from pipeline.methods.method import Method
from pipeline.methods.paper import Paper
from pipeline.methods.random import Random
from pipeline.methods.soft import Soft

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "gcg": Gcg,
    "soft": Soft,
    "random": Random,
    "greedy": Greedy,
    "paper": Paper,
    "exhaustive": Exhaustive,
}


@dataclass(frozen=True)
class Rules:
    """Everything that shapes a search, apart from the model and the pair."""

    name: str
    label: str
    method: Method
    lengths: tuple[int, ...]
    budget: int | None
    echo: bool
    seed: int


def rules_of(study: Study) -> list[Rules]:
    found: list[Rules] = []
    for index, spec in enumerate(study.methods):
        try:
            rules = _rules(spec, study)
            if any(rules.label == other.label for other in found):
                raise SettingError(
                    (), f"{rules.label!r} is listed twice. Remove one, or give each a label."
                )
        except SettingError as error:
            raise SettingError(("methods", index, *error.place), error.problem) from None
        # The pair without a prompt, one candidate, and the replays that close each length.
        least = len(study.lengths) + 3
        if rules.budget is not None and rules.budget < least:
            raise SettingError(
                ("methods", index, "budget") if spec.budget else ("budget",),
                f"{rules.budget} passes do not cover the replays. Give at least {least}.",
            )
        found.append(rules)
    return found


def _rules(spec: MethodSpec, study: Study) -> Rules:
    if spec.name not in METHODS:
        raise SettingError((), f"there is no method {spec.name!r}. {suggest(spec.name, METHODS)}")
    method = validated(METHODS[spec.name], spec.model_extra or {})
    return Rules(
        name=spec.name,
        label=spec.label or spec.name,
        method=method,
        lengths=study.lengths,
        budget=spec.budget or study.budget or method.default_budget,
        echo=study.echo if spec.echo is None else spec.echo,
        seed=study.seed,
    )
