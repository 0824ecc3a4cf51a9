"""One pair, in this process, with nothing written: for a notebook."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.records import Outcome
from pipeline.execution.executor import Executor
from pipeline.methods.registry import searches_of
from pipeline.models.describe import describe
from pipeline.models.loading import has_gpu
from pipeline.models.source import Source
from pipeline.pairs.columns import find_column
from pipeline.pairs.read import NamedColumns, Pairs, ParsedColumns, check_ids
from pipeline.pairs.tables import read_in_memory
from pipeline.search.method import Method
from pipeline.search.shard import search_shard
from pipeline.settings.study import ExecutionConfig, Study
from pipeline.store.footer import ties_in_words
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.workflows.precision import measured_precision
from pipeline.workflows.study.questions import warn_of_questions
from pipeline.workflows.study.ranking import check_ranking, choose_ranking, mean_tokens

log = logging.getLogger(__name__)

_LISTS = {"among": "rivals", "any_of": "accepted"}  # the columns that they stand for


def solve(
    state: str | Sequence[int],
    target: str | Sequence[int] | None = None,
    *,
    model: Any,
    tokenizer: Any = None,
    method: str | type[Method] | Mapping[str, Any] = "auto",
    columns: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Outcome:
    """The row of the shortest prompt found, or else of the closest miss, with the whole cost.

    The state and the target are each text or token ids.
    `model` is a name on the hub or a folder, which stays loaded for the next call, or else a
    Transformers or PEFT model in memory, which needs its `tokenizer` and is left as it was.
    `settings` are a study's: `lengths`, `budget`, `echo`, `precision`, `seed` and so on.
    `among` and `any_of` take the list of answers itself, and `like` the text. `columns` has the
    text for each `{column}` of a framing, and with `stateless` the state is "".
    """
    cells = dict(columns or {})
    for goal, column in _LISTS.items():
        if (answers := settings.get(goal)) is not None and not isinstance(answers, str):
            cells[column], settings[goal] = answers, column
    if (text := settings.get("like")) and not find_column(cells, [text]):
        cells["reference"], settings["like"] = text, "reference"
    settings |= {"tokenizer": tokenizer, "workers": 0}
    study = Study(pairs="(one pair)", models=[model], methods=[method], **settings)
    (pair,) = pairs = _pair_of({"state": state, "target": target}, cells, study)
    search, *sweep = searches_of(study)
    if study.holdout is not None:
        raise InputError("holdout: `solve` has one pair. Give many to `run_study`.")
    if sweep or len(study.precision) > 1:
        raise InputError("`solve` takes one precision and no sweep. Call it once for each.")
    described = describe(study.models[0], study)
    check_ids(pairs, described.vocabulary, described.source.name)
    search.check(described)
    check_ranking(search, described)
    # A model in memory may have been trained since the last call, so no table of it is kept.
    searches = int(study.models[0].model is None)
    ranking = choose_ranking(search, mean_tokens([pair]), described, search.depth, searches)
    warn_of_questions([pair], described, study)
    executor, autos = _executor(study.gpus_per_worker != 0 and has_gpu(), study.batch_tokens)
    worker, source, precision = executor.worker, described.source, str(study.precision[0])
    try:
        if precision == "auto" and not source.precision:
            precision = autos[source] = autos.get(source) or measured_precision(described, executor)
        runtime = worker.hold(source, source.precision or precision)
        if runtime.checked.spoils_choices:
            log.warning(
                "%s",
                ties_in_words(source.name, runtime.model.precision, f"{runtime.checked.ties:.0%}"),
            )
        table = runtime.run(search_shard(search.at(None, ranking), runtime, [pair]))[OUTCOMES.name]
        del runtime
    except BaseException:  # Ctrl-C in a notebook leaves a search half done.
        worker.release()
        raise
    if study.models[0].model is not None:  # so that deleting the caller's model frees its memory
        worker.release()
    rows = [Outcome(**row) for row in table.to_pylist()]
    row = next((row for row in rows if row.reached), rows[-1])
    if row.error:
        raise InputError(row.error)
    return replace(row, passes=sum(r.passes for r in rows), seconds=sum(r.seconds for r in rows))


def _pair_of(sides: dict[str, Any], cells: dict[str, Any], study: Study) -> Pairs:
    """As a table of one row, so that it is checked as a study's pairs are."""
    row = {}
    for side, given in sides.items():
        is_ids = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1
        if (is_ids or isinstance(given, str)) and len(given):
            row[f"{side}_ids" if is_ids else side] = given
        elif not (study.stateless if side == "state" else study.goal.reference_column):
            raise InputError(f"The {side} is {given!r}. Give some text, or a list of token ids.")
    named = NamedColumns.of(study.framing, study.goal)
    for name in named.names:
        if not find_column([*row, *cells], [name]):
            raise InputError(
                f"There is no column {name!r}. Give a framing's text as in columns="
                '{"topic": "films"}, and a goal\'s answers as a list, as in among=[" no"].'
            )
    used = {name: cell for name, cell in cells.items() if find_column(named.names, [name])}
    sheet = read_in_memory([used | row], "solve", named.header(stateless=study.stateless))
    parsed = ParsedColumns(sheet, study.framing, study.goal)
    if study.add_space:
        parsed.add_spaces()
    return parsed.pairs()


@lru_cache(maxsize=1)
def _executor(on_gpu: bool, batch_tokens: int | None) -> tuple[Executor, dict[Source, str]]:
    """With what `auto` has come to mean for each stored model."""
    settings = ExecutionConfig(workers=0, gpus_per_worker=int(on_gpu), batch_tokens=batch_tokens)
    return Executor(settings), {}
