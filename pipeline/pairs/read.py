"""From a file, or a table in memory, to a checked table of pairs."""

import os
from typing import Any

from pipeline.core.files import StoragePath
from pipeline.goals.goal import Goal
from pipeline.goals.problem import SAY
from pipeline.pairs.input_file import InputFile
from pipeline.pairs.parse import NamedColumns, ParsedColumns
from pipeline.pairs.parse import Pairs as Pairs
from pipeline.pairs.tables import read_in_memory
from pipeline.settings.framing import Framing


def read_pairs(
    source: Any,
    *,
    add_space: bool = False,
    framing: Framing | None = None,
    goal: Goal = SAY,
) -> Pairs:
    """From a path or address, a pandas or polars frame, an Arrow table or a list of dicts."""
    framing = framing or Framing()
    header = NamedColumns.of(framing, goal).header(stateless=framing.stateless)
    if isinstance(source, str | os.PathLike):
        sheet = InputFile(StoragePath.of(source)).sheet(header)
    else:
        sheet = read_in_memory(source, "pairs", header)
    columns = ParsedColumns(sheet, framing, goal)
    if not columns.numbered:
        sheet.check_unique(columns.own["pair_id"])
    if add_space:
        columns.add_spaces()
    if not add_space or columns.opens_reply:
        columns.warn_of_spaces()
    return columns.pairs()
