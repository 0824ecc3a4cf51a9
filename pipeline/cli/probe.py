"""`reach explore` and `reach probe`"""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from pipeline.cli.options import Command, with_flags
from pipeline.cli.status import conclude, resumable
from pipeline.core.settings import validated
from pipeline.pairs.input_file import read_texts
from pipeline.report.page import report_after_run
from pipeline.settings.framing import Framing
from pipeline.settings.study import Job
from pipeline.workflows.probes.base import Probe
from pipeline.workflows.probes.explore import Explore
from pipeline.workflows.probes.registry import PROBES
from pipeline.workflows.probes.run import run_probe

_PROMPT_FLAGS = Framing.model_fields.keys() - {"bos"}  # which only a search for prompts needs


def _command(kind: type[Probe], without: Iterable[str] = ()) -> Command:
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

        own = {name: flags.pop(name) for name in kind.model_fields if name in flags}
        probe, job = validated(kind, own), validated(Job, flags)
        with resumable():
            texts = read_texts(kind.text_column, typed or [], file)
            results, arms_progress = run_probe(probe, job, texts, label)
            report_after_run(results, job)
            conclude(results, arms_progress)

    command.__doc__ = kind.__doc__
    return with_flags(kind, Job, without=without)(command)


explore = _command(Explore, without=["stateless"])

probe = typer.Typer(
    help="Look at what free vectors can reach, and what the layers keep.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for _name, _kind in PROBES.items():
    if _kind is not Explore:
        probe.command(_name.replace("_", "-"))(_command(_kind, without=_PROMPT_FLAGS))
