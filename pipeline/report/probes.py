"""The sections on `reach explore` and the probes."""

from collections.abc import Collection, Iterator

from pipeline.analysis.charts import Section
from pipeline.analysis.rows import Database
from pipeline.workflows.probes.registry import PROBES


def sections(database: Database, tables: Collection[str]) -> Iterator[Section]:
    for table, probe in PROBES.items():
        if table in tables and database.rows(f"SELECT 1 FROM {table} WHERE error IS NULL LIMIT 1"):
            summary = database.rows(probe.summary)
            yield Section(probe.title, charts=list(probe.charts(database, summary)), table=summary)
