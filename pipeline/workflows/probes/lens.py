"""Each layer and position read as a token, and the prediction from the last few tokens alone."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa

from pipeline.analysis.charts import Chart, TokenGrids
from pipeline.analysis.rows import ARM, Database, Row
from pipeline.core.records import NO_PROMPT
from pipeline.core.settings import Text, setting
from pipeline.workflows.probes.base import Probe, ProbeTask, check_blocks, line_chart

if TYPE_CHECKING:
    from pipeline.models.source import ModelInfo

_EVERY_CONTEXT_UP_TO = 16  # after which they double


class Lens(Probe):
    """Read each layer and position as a token, and cut the context to its last tokens."""

    prompt: Text | None = setting(None, "Also read the text behind this prompt.")

    table = "lens"
    title = "Layer by layer"
    columns: ClassVar = {
        "view": pa.string(),
        "prompted": pa.bool_(),
        "layer": pa.int32(),
        "position": pa.int32(),
        "token": pa.string(),
        "context": pa.int32(),
        "nearest": pa.string(),
        "nearest_id": pa.int32(),
        "score": pa.float64(),
        "divergence": pa.float64(),
    }
    summary = f"""
        WITH last AS (
            FROM lens WHERE error IS NULL AND view = 'residual'
            QUALIFY position = max(position) OVER (PARTITION BY {ARM}, text_id, prompted)
        )
        SELECT {ARM}, text_id, prompted, list(nearest ORDER BY layer) AS next_token_by_layer
        FROM last GROUP BY ALL ORDER BY ALL LIMIT 40"""

    def check(self, model: "ModelInfo") -> None:
        check_blocks(model)

    def run(self, task: ProbeTask) -> list[Row]:
        prompt = task.model.vocabulary.encode(self.prompt or "")
        task.check_fits(len(prompt))
        rows = []
        for before in ([], prompt) if prompt else ([],):
            ids = [*before, *task.ids]
            views = *_grid(task, ids), *_last_tokens(task, ids)
            rows += [row | {"prompted": bool(before)} for row in views]
        return rows

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        rows = database.rows(
            f"""FROM lens WHERE error IS NULL
            QUALIFY dense_rank() OVER (ORDER BY {ARM}, len(text_id), text_id) = 1
            ORDER BY view, prompted, layer, position, context"""
        )
        captions = {
            "residual": "What the residual stream would predict after each layer",
            "value": "The token nearest to what each position's values write",
        }
        for view, caption in captions.items():
            cells = [row for row in rows if row["view"] == view]
            caption += f", for the first text's last tokens under {rows[0]['model']}."
            yield Chart(f"lens_{view}", caption, cells, TokenGrids(cells, _prompting))
        tails = database.rows(
            f"""SELECT {ARM}, prompted, context, avg(divergence) AS divergence FROM lens
            WHERE view = 'ngram' GROUP BY ALL ORDER BY ALL"""
        )
        x, y = ("context", "last tokens kept"), ("divergence", "KL from the whole text's")
        caption = "The model as an n-gram model."
        yield line_chart("lens_ngram", caption, tails, x, y, panel=_prompting)


def _grid(task: ProbeTask, ids: list[int]) -> Iterator[Row]:
    """Positions count from the text's first token, so a prompt's are negative."""
    from pipeline.workflows.probes.blocks import layer_readings

    pieces = task.model.vocabulary.pieces
    places = {"position": range(len(task.ids) - len(ids), len(task.ids)), "token": pieces(ids)}
    for layer, views in enumerate(layer_readings(task, ids)):
        for view, (tokens, scores) in views.items():
            nearest = tokens.tolist()
            read = {"nearest": pieces(nearest), "nearest_id": nearest, "score": scores.tolist()}
            for row in pa.table(places | read).to_pylist():
                yield row | {"view": view, "layer": layer}


def _last_tokens(task: ProbeTask, ids: list[int]) -> Iterator[Row]:
    from pipeline.verifier.replay import forward

    model, predictions = task.model, {}
    contexts = {*range(1, _EVERY_CONTEXT_UP_TO), *(2**n for n in range(20)), len(ids)}
    for context in sorted(each for each in contexts if each <= len(ids)):
        logits = forward(model, model.layout.frame(ids[-context:], [0]), NO_PROMPT)
        predictions[context] = logits[-1].float().log_softmax(0)
    whole = predictions[len(ids)]
    for context, cut in predictions.items():
        yield {
            "view": "ngram",
            "context": context,
            "nearest": model.vocabulary.pieces([int(cut.argmax())])[0],
            "nearest_id": int(cut.argmax()),
            "score": float(cut.max().exp()),
            "divergence": float((whole.exp() * (whole - cut)).sum()),
        }


def _prompting(row: Row) -> str:
    return "with the prompt" if row["prompted"] else "with no prompt"
