"""Does a plan's shards, from wherever an earlier run of it stopped, and commits each one."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution.backlog import Backlog, ModelKey
from pipeline.execution.executor import Executor
from pipeline.execution.journal import keep_journal
from pipeline.execution.unit import UnitId, UnitResult, WorkUnit
from pipeline.models.architectures import rough_parameters
from pipeline.store.activity import exclusive
from pipeline.store.due import work_due
from pipeline.store.footer import Footer, ShardFile, bookmarks_of_rows, warnings_in
from pipeline.store.legacy import footer_of
from pipeline.store.manifest import Arm
from pipeline.store.progress import ArmProgress, StoredShard
from pipeline.store.results import Results
from pipeline.store.schema import COMPANIONS, input_column
from pipeline.store.shard_state import ShardState
from pipeline.store.writer import Writer
from pipeline.workflows.plan import Plan
from pipeline.workflows.precision import measured_precisions, settled_precisions, usual_precision
from pipeline.workflows.progress import show_progress

log = logging.getLogger(__name__)


def execute(make_plan: Callable[[Results], Plan], results: Results) -> list[ArmProgress]:
    """How far each of the plan's arms has come, once no more can be done.

    A plan depends on what is stored, so it is made under the lock.
    """
    with exclusive(results.root):
        plan = make_plan(results)
        with Executor(plan.job) as executor:
            return _commit_missing(plan, results, executor)


def _commit_missing(plan: Plan, results: Results, executor: Executor) -> list[ArmProgress]:
    autos, job = settled_precisions(plan, results), plan.job
    new = {name: model for name, model in plan.in_auto.items() if name not in autos}
    measured = measured_precisions(list(new.values()), executor) if new else []
    autos |= {name: precision for name, precision in zip(new, measured, strict=True) if precision}
    # A model that could not be loaded is listed as missing, and is measured by the next run.
    unloaded = {n: usual_precision(m, on_gpu=True) for n, m in new.items() if n not in autos}
    manifest = plan.manifest(autos | unloaded).model_copy(update={"auto_precision": autos})
    writer = Writer(results, manifest, plan.files)
    writer.register()
    arms = results.scan(manifest.arms)
    for each in arms:
        writer.set_aside(each)
    units, warn_once = StoredUnits(plan, arms, results, lambda: executor.on_gpu), cache(log.warning)
    if not (
        due := [key for key in units.shards_due() if units.model_of(key) not in unloaded.items()]
    ):
        return arms
    sizes = [rough_parameters(plan.models[each.arm.model].config) for each in arms]
    with (
        show_progress(arms, sizes, plan.unit, job.retry_errors) as progress,
        keep_journal(results.root, "\n".join(map(_in_words, manifest.arms)), lambda: progress.line),
    ):
        for event in executor.run(Backlog(units, due, job.retries)):
            for key, result in event.results:
                units.commit(key, result, writer)
                for warning in warnings_in(result.provenance, *units.model_of(key)):
                    warn_once("%s", warning)
            progress.show(event)
    return arms


def _in_words(arm: Arm) -> str:
    depth = f", budget {arm.budget}, lengths {list(arm.lengths)}" if arm.steps else ""
    return (
        f"{arm.table}: {arm.method} on {arm.model} in {arm.precision}, {arm.inputs} inputs{depth}"
    )


class StoredUnits:
    """Which units of work are due, what each starts from, and how its result joins its shard."""

    def __init__(
        self, plan: Plan, arms: Sequence[ArmProgress], results: Results, on_gpu: Callable[[], bool]
    ) -> None:
        self._plan, self._arms, self._results, self._on_gpu = plan, arms, results, on_gpu
        self._columns = results.columns(plan.table)
        for each in arms:
            each.forget({shard for shard in each.whole if plan.is_stale(each.arm, shard)})

    def shards_due(self) -> list[UnitId]:
        retry_errors = self._plan.job.retry_errors
        return [UnitId(n, s) for n, each in enumerate(self._arms) for s in each.due(retry_errors)]

    def model_of(self, key: UnitId) -> ModelKey:
        arm = self._arms[key.arm].arm
        return arm.model, arm.precision

    def name_of(self, key: UnitId) -> str:
        arm = self._arms[key.arm].arm
        return f"Shard {key.shard} of {arm.method} on {arm.model}"

    def units_of(self, key: UnitId) -> list[UnitId]:
        """A shard is cut before it is known what is due, so that a resumed run cuts it alike."""
        plan, arm = self._plan, self._arms[key.arm].arm
        rows = plan.shards_of(arm.method, arm.depth)[key.shard]
        inputs, (_, footer) = plan.take(rows), self._stored(key)
        marks = map(footer.bookmarks.get, map(plan.name_of, inputs))
        due = [work_due(arm.asked, mark, plan.job.retry_errors) for mark in marks]
        cut = plan.experiments[arm.method].cut
        parts = cut(inputs, plan.models[arm.model], arm.depth, self._on_gpu())
        chosen = (
            [rows[n] for n in part if due[n] and rows[n] not in plan.withdrawn] for part in parts
        )
        return [key._replace(rows=tuple(part)) for part in chosen if part]

    def build(self, key: UnitId, failure: str | None = None) -> WorkUnit:
        plan, arm = self._plan, self._arms[key.arm].arm
        experiment, inputs = plan.experiments[arm.method], plan.take(key.rows)
        names, (files, footer) = list(map(plan.name_of, inputs)), self._stored(key)
        state = ShardState(
            depth=arm.depth,
            ranking=arm.ranking,
            stored={table: rows_of(file.read(), names) for table, file in files.items()},
            bookmarks={name: footer.bookmarks[name] for name in names if name in footer.bookmarks},
            retry_errors=plan.job.retry_errors,
            failure=failure,
            columns=self._columns,
        )
        source = replace(plan.models[arm.model].source, untrained=experiment.untrained)
        return WorkUnit(source, arm.precision, experiment.work, inputs, state, key)

    def commit(self, key: UnitId, result: UnitResult, writer: Writer) -> None:
        plan, progress = self._plan, self._arms[key.arm]
        arm, (files, before) = progress.arm, self._stored(key)
        # The plan says where the work's main table goes, whatever the work calls it.
        tables = {n if n in COMPANIONS else plan.table: rows for n, rows in result.tables.items()}
        if not len(tables[plan.table]):
            return
        shard = plan.shards_of(arm.method, arm.depth)[key.shard]
        marks = bookmarks_of_rows(tables[plan.table], arm.asked)
        marks = {name: result.bookmarks.get(name, mark) for name, mark in marks.items()}
        if files:
            order = list(map(plan.name_of, plan.take(shard)))
            for name in would_lose(files[plan.table].read(), tables[plan.table]):
                marks.pop(name, None)
            for table in tables.keys() & files.keys():
                tables[table] = merged(files[table].read(), tables[table], list(marks), order)
        rows = tables.pop(plan.table)
        rows = rows.select([c for c in rows.column_names if c in (self._columns or [c])])
        made = result.provenance | plan.experiments[arm.method].provenance
        provenance = [*before.provenance, *[made] * (made not in before.provenance)]
        footer = Footer(provenance, len(shard), {**before.bookmarks, **marks})
        writer.commit(arm, key.shard, rows, footer, companions=tables, fresh=not files)
        progress.count(key.shard, StoredShard.of(rows, footer))

    def _stored(self, key: UnitId) -> tuple[dict[str, ShardFile], Footer]:
        """The shard's sound files by table, and its own file's footer."""
        arm, read = self._arms[key.arm].arm, self._results.shard_file
        if key.shard not in self._arms[key.arm].stored or not (own := read(arm.file(key.shard))):
            return {}, Footer()
        files = {name: file for name in COMPANIONS if (file := read(arm.file(key.shard, name)))}
        return files | {arm.table: own}, footer_of(own, arm, notes=True)


def rows_of(table: pa.Table, names: Sequence[str]) -> pa.Table:
    return table.filter(pc.is_in(_names(table), pa.array(names, pa.string())))


def merged(stored: pa.Table, new: pa.Table, taken: Sequence[str], order: Sequence[str]) -> pa.Table:
    """The new rows of the inputs that are `taken` and the stored rows of the rest, in `order`."""
    kept = rows_of(stored, sorted(set(order).difference(taken)))
    rows = pa.concat_tables([rows_of(new, taken), kept], promote_options="default")
    return rows.take(pc.sort_indices(pc.index_in(_names(rows), pa.array(order, pa.string()))))


def would_lose(stored: pa.Table, new: pa.Table) -> set[str]:
    """Pairs with a success that their new rows lack, as a second driver's rows may."""
    if "status" not in stored.column_names:
        return set()
    before, after = (table.filter(table["reached"]) for table in (stored, new))
    had, have = (
        set(zip(rows["pair_id"].to_pylist(), rows["k"].to_pylist(), strict=True))
        for rows in (before, after)
    )
    return {name for name, _ in had - have}


def _names(table: pa.Table) -> pa.ChunkedArray:
    return table[input_column(table.column_names)].cast(pa.string())
