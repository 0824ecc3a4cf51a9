"""How much of a text a block's output keeps: descent from noise, read back as tokens."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import pyarrow as pa
from pydantic import Field, PositiveFloat, PositiveInt

from pipeline.analysis.charts import Chart
from pipeline.analysis.rows import ARM, Database, Row
from pipeline.core.settings import setting
from pipeline.workflows.probes.base import BLOCK_COLUMNS, BlockProbe, ProbeTask, line_chart

_READINGS, _POINTS = 5, 50
_STRIDE = 0.2


class Invert(BlockProbe):
    """Recover a text from a block's output, by descent on the input."""

    steps: PositiveInt = setting(500, "Default: 500.")
    mix: Annotated[float, Field(ge=0, le=1)] = setting(
        0.0, "The share of the true input in the start. Default: 0, pure noise."
    )
    shift: PositiveFloat = setting(0.05, "The noise of the input to compare with. Default: 0.05.")

    table = "invert"
    title = "Inverting a hidden state"
    columns: ClassVar = {
        **BLOCK_COLUMNS,
        "tokens": pa.int32(),
        "tokens_recovered": pa.int32(),
        "readings": pa.list_(pa.string()),
        "reading_ids": pa.list_(pa.list_(pa.int32())),
        "distance": pa.float64(),
        "shifted_distance": pa.float64(),
        "input_distance": pa.float64(),
        "repetition": pa.float64(),
        "same_next_token": pa.bool_(),
        "path": pa.list_(pa.struct({"step": pa.int32(), "distance": pa.float64()})),
    }
    summary = f"""
        SELECT {ARM}, count(*) AS texts, sum(tokens_recovered) / sum(tokens) AS recovered,
            avg(distance) AS distance, avg(shifted_distance) AS shifted_distance,
            avg(repetition) AS repetition, avg(same_next_token::int) AS same_next_token,
            min_by(readings[1], text_id) AS first_reading
        FROM invert WHERE error IS NULL GROUP BY ALL ORDER BY ALL"""

    def run(self, task: ProbeTask) -> list[Row]:
        from pipeline.workflows.probes.blocks import FirstBlocks

        blocks, ids, path = FirstBlocks(self, task), task.ids, []
        truth = blocks.truth
        shifted = blocks(truth + self.shift * blocks.noise(truth))
        noise = task.embeddings.spread * blocks.noise(truth)
        start = self.mix * truth + (1 - self.mix) * noise
        for step, (vectors, loss) in enumerate(blocks.descend(start, _STRIDE, self.steps)):  # noqa: B007
            if (self.steps - step) % max(self.steps // _POINTS, 1) == 0:
                path.append({"step": step, "distance": loss})

        readings = blocks.read(vectors, _READINGS).tolist()
        ours, theirs = (blocks(blocks.embed(each), head=True)[-1] for each in (readings[0], ids))
        row = {
            **blocks.cells,
            "tokens": len(ids),
            "tokens_recovered": sum(map(int.__eq__, readings[0], ids)),
            "readings": task.model.vocabulary.decode_each(readings),
            "reading_ids": readings,
            "distance": loss,
            "shifted_distance": float(blocks.distance(shifted, blocks.wanted)),
            "input_distance": float(blocks.distance(vectors, truth)),
            "repetition": 1 - len(set(readings[0])) / len(ids),
            "same_next_token": bool(ours.argmax() == theirs.argmax()),
            "path": path,
        }
        return [row]

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        rows = database.rows(
            f"""SELECT {ARM}, point.step AS step, avg(point.distance / shifted_distance) AS distance
            FROM (SELECT *, unnest(path) AS point FROM invert) GROUP BY ALL ORDER BY ALL"""
        )
        x, y = ("step", "step"), ("distance", "distance, over the shifted input's")
        caption = "Below 1, the output is nearer than that of the true input with a little noise."
        yield line_chart("invert", caption, rows, x, y, log_y=True, steps=True, level=1)
