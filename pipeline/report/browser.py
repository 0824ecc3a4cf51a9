"""The pairs that the page's browser holds. browser.js searches, sorts and opens them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import pyarrow.dataset as ds
from jinja2.utils import htmlsafe_json_dumps

from pipeline.analysis.rows import KEY, SEARCH, ArmKey, Named, Row, arm_namer, arm_of, grouped
from pipeline.core.errors import InputError, PairError
from pipeline.core.records import Pair
from pipeline.core.text import printable, visible
from pipeline.pairs.read import NamedColumns
from pipeline.report.replay_code import ReplayCode, model_of
from pipeline.report.study import StudyCurves, condition_of
from pipeline.report.wording import counted
from pipeline.store.arm import Arm
from pipeline.store.inputs import PAIR_COLUMNS

_MOST_ROWS, _MOST_BYTES = 40_000, 4_000_000  # of outcomes that are read, and of the page's data
_EXAMPLES = 12  # for a reader without scripts
_STATUSES = {
    "reached": "reached",
    "not_found": "missed",
    "unreachable": "unreachable",
    "error": "error",
    "unsearched": "not searched",
}
_SOFT = "A soft prompt is vectors, which the results hold in the column prompt_embeddings."

# A pair's rows after its first success all repeat that.
_SAMPLE = f"""
    SELECT {KEY}, {", ".join(PAIR_COLUMNS)}, k, status, prompt, prompt_tokens, prompt_ids,
        prompt_length, margin, exp(-loss * len(target_ids)) AS probability, echo, reached_as_text,
        coalesce(error, answer) AS remark, base_output, base_rank, hash(pair_id) AS pair
    FROM internal.outcomes WHERE hash(pair_id) IN (
        SELECT DISTINCT pair FROM internal.facts WHERE k = 0 ORDER BY pair LIMIT $1)
    QUALIFY k <= coalesce(min(k) FILTER (reached) OVER (PARTITION BY {KEY}, pair_id), k)
    ORDER BY k"""


@dataclass(frozen=True)
class Sample:
    note: str
    data: dict[str, Any]
    examples: list[Row]


def sample(study: StudyCurves, pairs: dict[str, ds.Dataset]) -> Sample:
    """As many whole pairs as fit, under every arm, in the order of their ids' hashes."""
    rows = study.database.rows(_SAMPLE, max(_MOST_ROWS // len(study.stored), 1))
    ids, one_each = {row["pair_id"] for row in rows}, {a.condition: a for a in study.arms.values()}
    given = {name: _named_columns(arm, pairs.get(name), ids) for name, arm in one_each.items()}
    arms, inputs = zip(*_arms(study, rows, given), strict=True)
    places = {key: place for place, key in enumerate(study.last)}
    entries: list[Row] = []
    kept: list[Row] = []  # one row of each pair, from each arm in turn
    size = 0
    for _, own in sorted(grouped(rows, itemgetter("pair")).items()):
        histories = list(grouped(own, arm_of).values())
        new = [_entry(each, at := places[arm_of(each[0])], inputs[at]) for each in histories]
        size += len(htmlsafe_json_dumps(new, separators=(",", ":")))
        if size > _MOST_BYTES:
            break
        entries += new
        kept.append(histories[len(kept) % len(histories)][-1])
    entries.sort(key=lambda entry: (entry["arm"], entry["id"].rjust(20 * entry["id"].isdigit())))
    (every,) = study.database.rows("SELECT count(DISTINCT pair) AS pairs FROM internal.facts")
    note = f"All {counted(len(kept), 'pair')}."
    if len(kept) < every["pairs"]:
        note = (
            f"A sample of {len(kept):,} of the {counted(every['pairs'], 'pair')}, chosen by the "
            "hashes of their ids. The command reach query reads all."
        )
    lengths = sorted({row["k"] for row in study.stored})
    data = {"arms": arms, "lengths": lengths, "entries": entries, "statuses": _STATUSES}
    return Sample(note, data, list(map(_example, kept[:_EXAMPLES])))


def _example(row: Row) -> Row:
    """In the words of browser.js."""
    cells = {name: row[name] for name in ("model", *SEARCH, "state", "target") if name in row}
    result = _STATUSES[row["status"]] + f" at {row['k']}" * (row["status"] == "reached")
    prompt, length = row["prompt"], row["prompt_length"]
    if length is not None and not row["prompt_tokens"]:
        prompt = Named("", counted(length, "vector") if length else "no prompt")
    return cells | {"result": result, "prompt": prompt}


def _entry(rows: list[Row], arm: int, inputs: dict[str, str]) -> Row:
    """One pair under one arm. browser.js names the parts of each step."""
    first = rows[0]
    steps = [
        [
            row["k"],
            row["status"],
            row["prompt_length"],
            row["prompt_tokens"] and list(map(visible, row["prompt_tokens"])),
            row["prompt_ids"],
            *(_rounded(row[name]) for name in ("margin", "probability")),
            row["echo"],
            row["reached_as_text"],
            row["remark"] and printable(row["remark"]),
        ]
        for row in rows
    ]
    return {
        "arm": arm,
        "id": printable(first["pair_id"]),
        "state": printable(first["state"] or ""),
        "target": visible(first["target"] or ""),
        "says": first["base_output"] and visible(first["base_output"]),
        "rank": first["base_rank"],
        "inputs": inputs.get(first["pair_id"]),
        "steps": steps,
    }


def _rounded(number: float | None) -> float | None:
    return float(f"{number:.3g}") if number is not None and math.isfinite(number) else None


def _named_columns(arm: Arm, pairs: ds.Dataset | None, ids: set[str]) -> dict[str, Pair] | None:
    """The pairs as they were given, if the framing or the goal names a column of them."""
    named = NamedColumns.of(arm.framing, arm.goal)
    if not named.names:
        return None
    if pairs is None:
        return {}
    columns = named.select(pairs.schema.empty_table()).column_names
    table = pairs.to_table(columns, filter=ds.field("pair_id").isin(list(ids)))
    return {pair.pair_id: pair for pair in named.pairs_in(table)}


def _arms(
    study: StudyCurves, rows: list[Row], given: dict[str, dict[str, Pair] | None]
) -> Iterator[tuple[Row, dict[str, str]]]:
    """Each arm's names and replay code, and that code's inputs for each pair."""
    last = list(study.last.values())
    model, method = arm_namer(last, "model", "precision"), arm_namer(last, *SEARCH)
    posed: dict[ArmKey, list[Row]] = grouped([row for row in rows if not row["k"]], arm_of)
    models: dict[Any, Any] = {}  # each one's tokenizer and files, or why they cannot be read
    for key, row in study.last.items():
        arm = {"model": printable(model(row)), "method": printable(method(row))}
        arm["colour"] = row["model"].look["colour"]
        inputs: dict[str, str] = {}
        shown = row["model"], condition_of(row)  # Each condition may frame the model otherwise.
        if shown not in models:
            try:
                models[shown] = model_of(study.arms[key])
            except InputError as error:
                models[shown] = printable(str(error))
        found = _SOFT if row["prompt_kind"] == "embeddings" else models[shown]
        if isinstance(found, str):
            yield arm | {"lack": found}, inputs
            continue
        code = ReplayCode(study.progress[key], found)
        named = given[study.arms[key].condition]
        for each in posed.get(key, ()):
            pair = Pair(*(each[name] for name in PAIR_COLUMNS))
            with suppress(PairError, KeyError):  # It has error rows, or its columns are lost.
                if named is not None:
                    own = named[pair.pair_id]
                    pair = replace(pair, answers=own.answers, cells=own.cells)
                inputs[pair.pair_id] = code.inputs(pair)
        yield arm | {"opening": code.opening, "closing": code.closing}, inputs
