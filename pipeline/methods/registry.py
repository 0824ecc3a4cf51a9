"""The methods by name, and the searches that a study's entry for one stands for."""

import json
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from pipeline.core.errors import suggest
from pipeline.core.records import Pair
from pipeline.core.settings import SettingError, Settings, own_class, validated
from pipeline.methods.adc import Adc
from pipeline.methods.auto.method import Auto
from pipeline.methods.cold import Cold
from pipeline.methods.exhaustive import Exhaustive
from pipeline.methods.gcg import Gcg
from pipeline.methods.greedy import Greedy
from pipeline.methods.guided import Ranks
from pipeline.methods.hotflip import Hotflip
from pipeline.methods.paper import Paper
from pipeline.methods.pez import Pez
from pipeline.methods.project import Project
from pipeline.methods.random import Random
from pipeline.methods.soft import Soft
from pipeline.search.method import Method, Search
from pipeline.settings.study import MethodSpec, Study
from pipeline.store.due import Depth

METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "gcg": Gcg,
    "adc": Adc,
    "hotflip": Hotflip,
    "soft": Soft,
    "project": Project,
    "pez": Pez,
    "cold": Cold,
    "random": Random,
    "greedy": Greedy,
    "paper": Paper,
    "exhaustive": Exhaustive,
}

_LARGEST_SWEEP = 1000


class _Overrides(Settings):
    """The study's settings that one of its methods may have otherwise."""

    budget: PositiveInt | None = None
    echo: bool | None = None
    overlap: bool | None = None
    seed: NonNegativeInt | None = None


def searches_of(study: Study) -> list[Search]:
    found: dict[str, Search] = {}
    for index, spec in enumerate(study.methods):
        for search in _searches_within(spec, study, ("methods", index)):
            if found.setdefault(search.label, search) is not search:
                raise SettingError(
                    ("methods", index),
                    f"{search.label!r} is listed twice. Remove one, or give each a label.",
                )
            budget = search.depth.budget
            # With no prompt, and with one candidate.
            least = search.closing_replays * search.price(Pair("")) + search.replay_passes(Pair(""))
            if budget is not None and budget < least:
                raise SettingError(
                    ("budget",) if budget == study.budget else ("methods", index, "budget"),
                    f"{budget} passes do not cover the replays. Give at least {least}.",
                )
    return list(found.values())


def _searches_within(spec: MethodSpec, study: Study, place: tuple[str | int, ...]) -> list[Search]:
    try:
        kind = _method_named(spec.name)
        return [_search(spec.name, kind, *each, study) for each in _sweep(spec)]
    except SettingError as error:
        raise SettingError((*place, *error.place), error.problem) from None


def _method_named(name: str) -> type[Method]:
    if ":" in name:
        return _own_method(name)
    if name not in METHODS:
        own = "Name one of your own as package.module:Class."
        advice = own if "." in name else f"{suggest(name, METHODS)} {own}"
        raise SettingError((), f"there is no method {name!r}. {advice}")
    return METHODS[name]


def _own_method(name: str) -> type[Method]:
    kind: type[Method] = own_class(name, Method)
    if taken := kind.model_fields.keys() & {*_Overrides.model_fields, *MethodSpec.model_fields}:
        raise SettingError((), f"{name!r} has a setting {min(taken)!r}, as a study has. Rename it.")
    return kind


def _sweep(spec: MethodSpec) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each combination of the settings that are lists, with a label that tells them apart."""
    settings = spec.model_extra or {}
    swept = {key: each for key, each in settings.items() if isinstance(each, list | tuple | range)}
    for key, values in swept.items():
        if not values:
            raise SettingError((key,), "the list is empty. Give at least one.")
    if (size := prod(map(len, swept.values()))) > _LARGEST_SWEEP:
        raise SettingError((), f"this sweep has {size:,} settings. Keep it to {_LARGEST_SWEEP:,}.")
    for values in product(*swept.values()):
        chosen = dict(zip(swept, values, strict=True))
        words = (
            f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
            for key, value in chosen.items()
        )
        yield " ".join([spec.label or spec.name, *words]), settings | chosen


def _search(
    name: str, kind: type[Method], label: str, settings: dict[str, Any], study: Study
) -> Search:
    general = _Overrides.model_fields.keys()
    own = validated(_Overrides, {key: settings[key] for key in settings if key in general})
    method = validated(kind, {key: settings[key] for key in settings if key not in general})
    return Search(
        name,
        label,
        method,
        Depth(own.budget or study.budget or method.default_budget, study.lengths),
        goal=study.goal,
        seed=study.seed if own.seed is None else own.seed,
        echo=study.echo if own.echo is None else own.echo,
        overlap=study.overlap if own.overlap is None else own.overlap,
        typed_only=study.typed_only,
        trace=study.trace,
        has_own_budget=bool(own.budget or study.budget),
        ranking=method.ranking if isinstance(method, Ranks) else None,
    )
