"""The commands that run models: `reach run`, `universal`, `explore`, `probe` and `pairs`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.cli.options import Command, among_flags, with_flags
from pipeline.cli.output import print_rows
from pipeline.cli.results import conclude
from pipeline.core.errors import RunError
from pipeline.core.settings import validated
from pipeline.core.text import Numeral, printable
from pipeline.pairs.input_file import read_texts
from pipeline.report.page import report_after_run
from pipeline.settings.framing import Framing
from pipeline.settings.study import Job, Study
from pipeline.settings.study_file import StudyFile, bundled_study, method_entry
from pipeline.store.kinds.registry import kind_of
from pipeline.workflows.corpus.settings import DrawSettings
from pipeline.workflows.probes.base import Probe
from pipeline.workflows.probes.explore import Explore
from pipeline.workflows.probes.run import run_probe
from pipeline.workflows.study.run import complete

if TYPE_CHECKING:
    from pipeline.workflows.study.estimate import Estimate

_USUAL_HOLDOUT = 0.3
_PROMPT_FLAGS = Framing.model_fields.keys() - {"bos"}  # which only a search for prompts needs
DRY_RUN = typer.Option("--dry-run", help="Check the study and price what is left, and run nothing.")


@with_flags(Study, without=["holdout"])
def run(
    study_file: Annotated[
        str | None,
        typer.Argument(
            metavar="[STUDY.yaml]", help="Without it and --pairs, the bundled sample study."
        ),
    ] = None,
    dry_run: Annotated[bool, DRY_RUN] = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Search for prompts that reach each pair.

    Flags override the study file. The same command, run again, resumes. With a larger budget, more
    lengths or more pairs, it deepens the study.
    """
    alone = "pairs" in flags and not study_file
    file = StudyFile() if alone else StudyFile.read(study_file or bundled_study())
    _run_file(file, flags, dry_run)


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("Stopped. Finished shards are safe, and the same command resumes.") from None


def _run_file(file: StudyFile, flags: dict[str, Any], dry_run: bool) -> None:
    if "methods" in flags:
        flags["methods"] = [method_entry(text) for text in flags["methods"]]
    study = file.study(flags)
    with resumable(), file.blamed(flags):
        if dry_run:
            from pipeline.workflows.study.estimate import estimate  # imports torch

            show_estimate(estimate(study))
        else:
            results, arms_progress = complete(study)
            report_after_run(results, study)
            conclude(results, arms_progress)


def show_estimate(estimates: list["Estimate"]) -> None:
    unit = kind_of(estimates[0].arm).unit
    rows = [
        {
            "model": each.arm.model,
            "parameters": Numeral(f"{each.parameters:,}"),
            "precision": each.arm.precision,
            "weights": Numeral(f"{each.weight_bytes / 1e9:.2f} GB"),
            "method": each.arm.method,
            unit: each.arm.inputs,
            "shards": each.arm.shards,
            "to do": each.shards_left,
            f"{unit} to search": each.pairs_left,
            "most passes": Numeral(f"{each.most_passes:,}"),
        }
        for each in estimates
    ]
    print_rows(list(rows[0]), (list(row.values()) for row in rows))
    shards, passes = sum(e.shards_left for e in estimates), sum(e.most_passes for e in estimates)
    print()
    tables = {(e.arm.model, e.arm.precision): e.table_tokens for e in estimates if e.table_tokens}
    for (model, precision), tokens in tables.items():
        print(
            f"The attention table of {printable(model)} in {precision} takes the forward of "
            f"{tokens:,} tokens, on each machine that has none in its cache."
        )
    print(f"{shards:,} shards to do, for at most {passes:,} passes. Nothing was run or written.")


@with_flags(Study, without=Study.FOR_SINGLE_PAIRS)
def universal(
    study_file: Annotated[str | None, typer.Argument(metavar="[STUDY.yaml]")] = None,
    dry_run: Annotated[bool, DRY_RUN] = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Search for one prompt for all pairs, and test it on states that it has not seen.

    Here --budget is the passes for one length. The same command, run again, resumes.
    """
    file = StudyFile.read(study_file) if study_file else StudyFile()
    if "holdout" not in file.settings:
        flags.setdefault("holdout", _USUAL_HOLDOUT)
    _run_file(file, flags, dry_run)


def probe_command(kind: type[Probe]) -> Command:
    one = typer.Option(f"--{kind.text_column}", metavar="TEXT", help="Repeatable.")
    many = typer.Option(
        f"--{kind.text_column}s",
        metavar="FILE",
        help=f"One a line, or a table with a column named {kind.text_column}.",
    )
    named = typer.Option(help="For the column method. Default: made from the settings.")

    def command(
        typed: Annotated[list[str] | None, one] = None,
        file: Annotated[str | None, many] = None,
        label: Annotated[str | None, named] = None,
        *,
        flags: dict[str, Any],
    ) -> None:
        probe, job = among_flags(kind, flags), among_flags(Job, flags)
        with resumable():
            texts = read_texts(kind.text_column, typed or [], file)
            results, arms_progress = run_probe(probe, job, texts, label)
            report_after_run(results, job)
            conclude(results, arms_progress)

    command.__doc__ = kind.__doc__
    without = ["stateless"] if kind is Explore else _PROMPT_FLAGS
    return with_flags(kind, Job, without=without)(command)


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
