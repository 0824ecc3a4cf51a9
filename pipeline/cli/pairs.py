"""`reach pairs`"""

from typing import Annotated, Any

import typer

from pipeline.cli.options import with_flags
from pipeline.core.settings import validated
from pipeline.core.text import printable
from pipeline.workflows.corpus.settings import DrawSettings


@with_flags(DrawSettings)
def pairs(
    corpus: Annotated[
        str,
        typer.Argument(
            help="Text, CSV, TSV, JSON Lines or Parquet: a file, a folder, s3://, gs://, "
            "hf://datasets/OWNER/NAME/PATTERN, or wikitext."
        ),
    ],
    *,
    flags: dict[str, Any],
) -> None:
    """Draw states from a corpus, and give each its targets."""
    design = validated(DrawSettings, flags)
    from pipeline.workflows.corpus.draw import draw_pairs  # imports torch

    count, states = draw_pairs(corpus, design)
    print(f"{count:,} pairs of {states:,} states are in {printable(design.out)}")
