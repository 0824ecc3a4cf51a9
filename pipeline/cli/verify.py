"""`reach verify`"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from pipeline.cli.options import among_flags, with_flags
from pipeline.cli.output import Format, print_rows
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.core.settings import Settings
from pipeline.core.text import printable
from pipeline.goals.registry import GoalSettings
from pipeline.pairs.columnar import saved_files
from pipeline.settings.framing import Framing
from pipeline.settings.study import ExecutionConfig
from pipeline.store.results import Results
from pipeline.workflows.audit.claim_files import claims_in_file
from pipeline.workflows.audit.claims import stored_claims

_NAMED = 20  # of the claims that fail, in the summary

TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code from the model's repository.")
]


@with_flags(
    GoalSettings, Framing, ExecutionConfig, without=["retry_errors", "report", "batch_tokens"]
)
def verify(
    source: Annotated[
        str, typer.Argument(metavar="RESULTS_OR_FILE", help="Results, or a file with prompts.")
    ],
    model: Annotated[str | None, typer.Option(help="Default: each result's own.")] = None,
    precision: Annotated[str | None, typer.Option(help="Default: each result's own.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    form: Annotated[Format, typer.Option("--format")] = Format.table,
    *,
    flags: dict[str, Any],
) -> None:
    """Replay each claimed success, under its own model or any other.

    For a file, the goal and framing flags of `reach run` say what it claims. Results know theirs,
    but a user's own goal must be named with --goal. It runs in this process unless --workers is
    given.
    """
    flags.setdefault("workers", 0)
    goal, framing = among_flags(GoalSettings, flags), among_flags(Framing, flags)
    workers = among_flags(ExecutionConfig, flags)
    if (path := StoragePath.of(source)).is_folder() and not saved_files(path):
        groups = stored_claims(Results.open(source), flags.get("own_goal"))
        if not groups:
            raise InputError(
                f"{path.name} holds no study and no reachable set, so nothing to verify."
            )
        if goal.own_goal and all(claims.goal.kind for claims in groups):
            raise InputError(f"{path.name} is replayed under its own goal. Leave out --goal.")
        for stored in filter(None, (claims.stored for claims in groups)):
            _refuse_other("framing", stored.arm.framing, framing, path.name)
            _refuse_other("goal", stored.arm.goal, goal, path.name)
    else:
        groups = claims_in_file(path, framing, goal.goal)
    from pipeline.workflows.audit.replay import (
        REPLAYS,  # These import torch.
        Auditor,
    )

    replays = Auditor(model, precision, trust_remote_code).replay(groups, workers)
    tallies: dict[str, _Tally] = defaultdict(_Tally)

    def rows() -> Iterator[list[Any]]:
        for row in replays:
            owner = f" of {row['claimed_by']}" if row["claimed_by"] else ""
            tallies[f"claims{owner} hold under {row['model']} in {row['precision']}"].add(row)
            yield list(row.values())

    print_rows(REPLAYS.names, rows(), form)
    for line in [tally.summary(what) for what, tally in tallies.items()] or ["No claims."]:
        print(printable(line), file=sys.stderr)
    if any(tally.claims[None] for tally in tallies.values()):
        raise typer.Exit(1)


def _refuse_other(what: str, own: Settings, given: Settings, name: str) -> None:
    for field in sorted(given.model_fields_set - {"own_goal"}):
        usual = type(given).model_fields[field].default
        if getattr(own, field, usual) != getattr(given, field):
            raise InputError(
                f"{name} is replayed under its own {what}, in which {field} is "
                f"{json.dumps(own.model_dump().get(field, usual))}. Leave out that flag, which is "
                "for a file."
            )


class _Tally:
    def __init__(self) -> None:
        self.claims: Counter[bool | None] = Counter()  # by whether they hold
        self._unprompted: Counter[bool] = Counter()
        self._failing: list[str] = []

    def add(self, row: dict[str, Any]) -> None:
        self.claims[row["holds"]] += 1
        self._unprompted[row["holds"]] += row["prompt_length"] == 0
        if row["holds"] is False and len(self._failing) <= _NAMED:
            self._failing.append(row["pair_id"] if len(self._failing) < _NAMED else "...")

    def summary(self, what: str) -> str:
        held, total = self.claims[True], self.claims.total()
        line = f"{held:,} of {total:,} {what} ({held / total:.1%})."
        if free := self._unprompted.total():
            line += f" With a prompt, {held - self._unprompted[True]:,} of {total - free:,};"
            line += f" needing none, {self._unprompted[True]:,} of {free:,}."
        if self._failing:
            line += f" These do not: {', '.join(self._failing)}."
        return line + f" {self.claims[None]:,} could not be replayed." * bool(self.claims[None])
