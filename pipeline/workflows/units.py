"""Which units of work are due, what each starts from, and how its result joins its shard."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.execution.backlog import ModelKey
from pipeline.execution.unit import UnitId, UnitResult, WorkUnit
from pipeline.store.due import Bookmark, work_due
from pipeline.store.footer import Footer, ShardFile, bookmarks_of_rows
from pipeline.store.legacy import footer_of
from pipeline.store.progress import ArmProgress, StoredShard
from pipeline.store.results import Results
from pipeline.store.shard_state import ShardState
from pipeline.store.writer import Writer
from pipeline.workflows.plan import Experiment, Plan


class StoredUnits:
    def __init__(
        self, plan: Plan, arms: Sequence[ArmProgress], results: Results, on_gpu: Callable[[], bool]
    ) -> None:
        self._plan, self._arms, self._results, self._on_gpu = plan, arms, results, on_gpu
        self._kind, self._columns = plan.kind, results.columns(plan.kind.name)
        self._reopened: dict[tuple[int, int], dict[str, Bookmark]] = {}  # until it is committed
        for number, each in enumerate(arms):
            each.forget({shard for shard in each.whole if self._is_stale(each, shard)})
            for shard in each.whole if each.has_old_texts else ():
                self._recheck(UnitId(number, shard))

    def _recheck(self, key: UnitId) -> None:
        """Makes the inputs due whose rows an earlier release got wrong."""
        progress, experiment, (files, footer) = (
            self._arms[key.arm],
            self._experiment(key),
            self._stored(key),
        )
        if not experiment.recheck or not files:
            return
        arm, inputs, marks = progress.arm, experiment.inputs, {}
        table, layout = files[arm.table].read(), self._plan.models[arm.model].layout
        stored = ShardState(kind=self._kind, stored={arm.table: table})
        for each in inputs.take(inputs.shards(arm.depth)[key.shard]):
            mark = footer.bookmarks.get(name := inputs.name_of(each))
            if mark and mark.old_texts:
                marks[name] = experiment.recheck(layout, each, stored.rows_of(name), mark)
        if wrong := {name: mark for name, mark in marks.items() if mark}:
            self._reopened[key.arm, key.shard] = wrong
            progress.count(key.shard, StoredShard.of(self._kind, table, self._stored(key)[1]))

    def _is_stale(self, progress: ArmProgress, shard: int) -> bool:
        """Whether what a follow-up's shard was made from has changed."""
        if not progress.changed:
            return False
        inputs = self._plan.experiments[progress.arm.method].inputs
        names = set(map(inputs.name_of, inputs.take(inputs.shards(progress.arm.depth)[shard])))
        return len(names) != progress.stored[shard].inputs or bool(names & progress.changed)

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
        progress, experiment, (_, footer) = (
            self._arms[key.arm],
            self._experiment(key),
            self._stored(key),
        )
        arm, inputs = progress.arm, experiment.inputs
        rows = inputs.shards(arm.depth)[key.shard]
        taken = inputs.take(rows)
        marks = map(footer.bookmarks.get, map(inputs.name_of, taken))
        due = [work_due(progress.asked, mark, self._plan.job.retry_errors) for mark in marks]
        parts = experiment.cut(taken, self._plan.models[arm.model], arm.depth, self._on_gpu())
        chosen = (
            [rows[n] for n in part if due[n] and rows[n] not in inputs.withdrawn] for part in parts
        )
        return [key._replace(rows=tuple(part)) for part in chosen if part]

    def build(self, key: UnitId, failure: str | None = None) -> WorkUnit:
        arm, experiment = self._arms[key.arm].arm, self._experiment(key)
        inputs, (files, footer) = experiment.inputs.take(key.rows), self._stored(key)
        names = list(map(experiment.inputs.name_of, inputs))
        state = ShardState(
            depth=arm.depth,
            ranking=arm.ranking,
            kind=self._kind,
            stored={table: self._rows_of(file.read(), names) for table, file in files.items()},
            bookmarks={name: footer.bookmarks[name] for name in names if name in footer.bookmarks},
            retry_errors=self._plan.job.retry_errors,
            failure=failure,
            columns=self._columns,
        )
        source = replace(self._plan.models[arm.model].source, untrained=experiment.untrained)
        return WorkUnit(source, arm.precision, experiment.work, inputs, state, key)

    def commit(self, key: UnitId, result: UnitResult, writer: Writer) -> None:
        kind, progress, experiment = self._kind, self._arms[key.arm], self._experiment(key)
        arm, (files, before), tables = progress.arm, self._stored(key), dict(result.tables)
        if not len(tables[kind.name]):
            return
        shard = experiment.inputs.shards(arm.depth)[key.shard]
        marks = bookmarks_of_rows(kind, tables[kind.name], progress.asked)
        marks = {name: result.bookmarks.get(name, mark) for name, mark in marks.items()}
        if files:
            order = list(map(experiment.inputs.name_of, experiment.inputs.take(shard)))
            for name in tables.keys() & files.keys():
                tables[name] = self._merged(files[name].read(), tables[name], list(marks), order)
        rows = kind.settled(tables.pop(kind.name))
        rows = rows.select([c for c in rows.column_names if c in (self._columns or [c])])
        made = result.provenance | experiment.provenance
        provenance = [*before.provenance, *[made] * (made not in before.provenance)]
        footer = Footer(provenance, len(shard), {**before.bookmarks, **marks})
        writer.commit(arm, key.shard, rows, footer, companions=tables, fresh=not files)
        self._reopened.pop((key.arm, key.shard), None)
        progress.count(key.shard, StoredShard.of(kind, rows, footer))

    def _experiment(self, key: UnitId) -> Experiment:
        return self._plan.experiments[self._arms[key.arm].arm.method]

    def _stored(self, key: UnitId) -> tuple[dict[str, ShardFile], Footer]:
        """The shard's sound files by table, and its own file's footer."""
        arm, read = self._arms[key.arm].arm, self._results.shard_file
        if key.shard not in self._arms[key.arm].stored or not (own := read(arm.file(key.shard))):
            return {}, Footer()
        names = (kind.name for kind in self._kind.companions)
        files = {name: file for name in names if (file := read(arm.file(key.shard, name)))}
        footer = footer_of(own, arm, notes=True)
        marks = {**footer.bookmarks, **self._reopened.get((key.arm, key.shard), {})}
        return files | {arm.table: own}, replace(footer, bookmarks=marks)

    def _rows_of(self, table: pa.Table, names: Sequence[str]) -> pa.Table:
        return table.filter(pc.is_in(self._kind.names(table), pa.array(names, pa.string())))

    def _merged(
        self, stored: pa.Table, new: pa.Table, taken: Sequence[str], order: Sequence[str]
    ) -> pa.Table:
        """The new rows of the inputs that are `taken`, and the stored rows of the rest."""
        kept = self._rows_of(stored, sorted(set(order).difference(taken)))
        rows = pa.concat_tables([self._rows_of(new, taken), kept], promote_options="default")
        places = pc.index_in(self._kind.names(rows), pa.array(order, pa.string()))
        return rows.take(pc.sort_indices(places))
