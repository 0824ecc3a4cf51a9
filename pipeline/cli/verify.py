"""`reach verify`"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import astuple, fields
from typing import Annotated, Any

import typer

from pipeline.cli.options import with_flags
from pipeline.cli.output import Format, print_rows
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.core.settings import Settings, validated
from pipeline.core.text import printable
from pipeline.settings.framing import Framing
from pipeline.settings.goal import GoalSettings
from pipeline.store.results import Results
from pipeline.workflows.audit.claim_files import claims_in_file
from pipeline.workflows.audit.claims import stored_claims

_NAMED = 20  # of the claims that fail, in the summary


@with_flags(GoalSettings, Framing)
def verify(
    source: Annotated[
        str, typer.Argument(metavar="RESULTS_OR_FILE", help="Results, or a file with prompts.")
    ],
    model: Annotated[str | None, typer.Option(help="Default: each result's own.")] = None,
    precision: Annotated[str | None, typer.Option(help="Default: each result's own.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code from the model's repository.")
    ] = False,
    form: Annotated[Format, typer.Option("--format")] = Format.table,
    *,
    flags: dict[str, Any],
) -> None:
    """Replay each claimed success, under its own model or any other.

    For a file, the goal and framing flags of `reach run` say what it claims. Results know theirs.
    """

    of_goal = {name: flags.pop(name) for name in GoalSettings.model_fields if name in flags}
    goal, framing = validated(GoalSettings, of_goal), validated(Framing, flags)
    if (path := StoragePath.of(source)).is_folder():
        groups = list(stored_claims(Results.open(source)))
        for claims in groups:
            _refuse_other("framing", claims.framing, framing, path.name)
            _refuse_other("goal", claims.goal, goal, path.name)
    else:
        groups = [claims_in_file(path, framing, goal)]
    if not groups:
        raise InputError(f"{path.name} holds no study and no reachable set, so nothing to verify.")
    from pipeline.workflows.audit.replay import Auditor, Finding

    auditor = Auditor(model, precision, trust_remote_code)
    prepared = [(claims, *auditor.prepare(claims)) for claims in groups]
    counts: dict[str, Counter[bool | None]] = defaultdict(Counter)
    failing: dict[str, list[str]] = defaultdict(list)

    def rows() -> Iterator[tuple[Any, ...]]:
        for finding in (finding for each in prepared for finding in auditor.replay(*each)):
            owner = f" of {finding.claimed_by}" if finding.claimed_by else ""
            key = f"claims{owner} hold under {finding.model} in {finding.precision}"
            counts[key][finding.holds] += 1
            if finding.holds is False and len(failing[key]) <= _NAMED:
                failing[key].append(finding.pair_id)
            yield astuple(finding)

    print_rows([field.name for field in fields(Finding)], rows(), form)
    for line in [_summary(key, count, failing[key]) for key, count in counts.items()] or [
        "No claims."
    ]:
        print(printable(line), file=sys.stderr)
    if any(count[None] for count in counts.values()):
        raise typer.Exit(1)


def _refuse_other(what: str, own: Settings, given: Settings, name: str) -> None:
    for field in sorted(given.model_fields_set):
        if getattr(own, field) != getattr(given, field):
            raise InputError(
                f"{name} is replayed under its own {what}, in which {field} is "
                f"{json.dumps(own.model_dump()[field])}. Leave out that flag, which is for a file."
            )


def _summary(what: str, count: Counter[bool | None], failing: list[str]) -> str:
    line = f"{count[True]:,} of {count.total():,} {what} ({count[True] / count.total():.1%})."
    if failing:
        line += f" These do not: {', '.join(failing[:_NAMED])}{', ...' * (len(failing) > _NAMED)}."
    return line + f" {count[None]:,} could not be replayed." * bool(count[None])
