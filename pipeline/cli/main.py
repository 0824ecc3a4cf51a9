"""Puts the commands together, and turns expected failures into a message and an exit status."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from pipeline.cli.follow_ups import calibrate, transfer
from pipeline.cli.results import query, report, status
from pipeline.cli.run import pairs, probe_command, run, universal
from pipeline.cli.verify import verify
from pipeline.core.errors import InputError, RunError
from pipeline.core.text import printable
from pipeline.core.threads import thread_settings
from pipeline.workflows.probes.registry import PROBES

app = typer.Typer(
    help="Measure how far a short prompt can steer a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (pairs, run, universal, status, query, report, calibrate, transfer, verify):
    app.command()(command)
probes = typer.Typer(
    help="Look at what free vectors can reach, and what the layers keep.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for name, kind in PROBES.items():
    (app if name == "explore" else probes).command(name.replace("_", "-"))(probe_command(kind))
app.add_typer(probes, name="probe")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"llm-reachability {metadata.version('llm-reachability')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"{record.levelname.lower()}: {record.getMessage()}")


def _say(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.update(thread_settings())
    logger = logging.getLogger("pipeline")
    handler, logger.propagate = _Messages(), False
    logger.addHandler(handler)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name="reach")
    except (InputError, RunError) as error:
        _say(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        signal.signal(signal.SIGTERM, before)
        logger.removeHandler(handler)
        logger.propagate = True
