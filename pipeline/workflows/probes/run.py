"""Runs `reach explore` or a probe, on the workers and the store of a study."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from operator import itemgetter

from pipeline.core.errors import InputError
from pipeline.settings.study import Job
from pipeline.store.inputs import describe_texts
from pipeline.store.kinds.registry import kind_named
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results, results_of
from pipeline.workflows.probes.base import Probe

_FEWEST_SHARDS, _LARGEST_SHARD = 16, 64


def run_probe(
    probe: Probe, job: Job, texts: dict[str, str], label: str | None
) -> tuple[Results, list[ArmProgress]]:
    kind = probe.text_column
    if not texts and probe.needs_text:
        raise InputError(f"Give a {kind} with --{kind}, or a file with --{kind}s.")
    precision = probe.precision(job)
    results = results_of(job, f"results/{probe.table}")
    # torch takes seconds to import, which a mistake in the settings need not wait for.
    from pipeline.models.describe import describe
    from pipeline.workflows.driver import execute
    from pipeline.workflows.plan import Experiment, Inputs, Plan
    from pipeline.workflows.probes.work import probe_shard

    models = {spec.name: describe(spec, job) for spec in job.models}
    for model in models.values():
        probe.check(model)
    items, name = list((texts or {"": ""}).items()), label or probe.label(job)
    size = min(max(len(items) // _FEWEST_SHARDS, 1), _LARGEST_SHARD)
    shards = [range(len(items))[start : start + size] for start in range(0, len(items), size)]

    def take(rows: Sequence[int]) -> list[tuple[str, str]]:
        return [items[row] for row in rows]

    fixed = {f"{kind}s": describe_texts(texts), "seed": job.seed}
    experiment = Experiment(
        name,
        probe,
        fixed | job.framing.model_dump(mode="json", exclude_defaults=True),
        partial(probe_shard, probe, name, job.seed),
        Inputs(lambda _: shards, take, itemgetter(0)),
        untrained=probe.untrained_seed(job),
    )
    arms = list(product(models.values(), [precision] if precision else job.precision, [experiment]))
    plan = Plan(job, kind_named(probe.table), arms)
    return results, execute(lambda _: plan, results)
