"""Runs a study to its end, from wherever an earlier run of it stopped."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from pipeline.core.text import printable
from pipeline.methods.registry import searches_of
from pipeline.pairs.read import read_pairs
from pipeline.settings.study import Study
from pipeline.settings.study_file import default_out
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results, results_of

if TYPE_CHECKING:
    from pipeline.workflows.study.plan import Planner

# The loggers of those who find fault with what a study asks.
_QUESTIONERS = "pairs.read", "models.source", "workflows.study.questions"


def checked(study: Study) -> tuple["Planner", Results]:
    searches = searches_of(study)
    with _noting_warnings() as warnings:
        pairs = read_pairs(
            study.pairs, add_space=study.add_space, framing=study.framing, goal=study.goal
        )
        results = results_of(study, default_out(study.pairs))
        # torch takes seconds to import, which a mistake in the settings or pairs need not wait for.
        from pipeline.workflows.study.plan import Planner

        planner = Planner(study, searches, pairs)
    planner.warnings = tuple(dict.fromkeys(warnings))
    return planner, results


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """They are shown as usual, too."""
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        warnings.append(printable(record.getMessage()))
        return True

    with ExitStack() as stack:
        for logger in (logging.getLogger(f"pipeline.{name}") for name in _QUESTIONERS):
            logger.addFilter(note)
            stack.callback(logger.removeFilter, note)
        yield warnings


def complete(study: Study) -> tuple[Results, list[ArmProgress]]:
    planner, results = checked(study)
    from pipeline.workflows.driver import execute

    return results, execute(planner.plan, results)
