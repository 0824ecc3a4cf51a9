"""What a user may choose about a report."""

from collections.abc import Collection
from dataclasses import dataclass, field

from pipeline.analysis.charts import Output
from pipeline.analysis.rows import short_names
from pipeline.core.errors import InputError, suggest
from pipeline.core.files import StoragePath
from pipeline.store.manifest import Arm


@dataclass(frozen=True)
class ReportOptions:
    models: tuple[str, ...] = ()  # none is all
    methods: tuple[str, ...] = ()
    by: str | None = None  # a column of the pairs
    output: Output = field(default_factory=Output)
    out: StoragePath | None = None  # None is the folder of the results

    def chosen(self, arms: Collection[Arm]) -> list[Arm]:
        """In the order in which they were named."""
        short = short_names(arm.model for arm in arms)
        aliases = {name: model for model, name in short.items()} | {m: m for m in short}
        models = _places("model", self.models, aliases)
        methods = _places("method", self.methods, {arm.method: arm.method for arm in arms})
        kept = [arm for arm in arms if arm.model in models and arm.method in methods]
        if arms and not kept:
            had = dict.fromkeys(arm.method for arm in arms if arm.model in models)
            raise InputError(
                f"None of those methods was run on those models. They have: {', '.join(had)}."
            )
        if self.models or self.methods:
            kept.sort(key=lambda arm: (models[arm.model], methods[arm.method]))
        return kept


def _places(kind: str, given: tuple[str, ...], known: dict[str, str]) -> dict[str, int]:
    for name in given:
        if name not in known:
            raise InputError(f"--{kind}: these results have no {name!r}. {suggest(name, known)}")
    named = dict.fromkeys(known[name] for name in given or known)
    return {name: place for place, name in enumerate(named)}
