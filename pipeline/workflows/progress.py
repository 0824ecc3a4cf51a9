"""How a run is getting on: a live bar on a terminal, and plain lines otherwise."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bar

from pipeline.execution.unit import ProgressEvent
from pipeline.store.progress import ArmProgress

_SECONDS_BETWEEN_LINES = 10
_RATE_OVER = 120  # seconds


class Progress:
    def __init__(
        self,
        arms: Sequence[ArmProgress],
        sizes: Sequence[int],
        retry_errors: bool,
        bar: Bar | None,
    ) -> None:
        """An input is taken to cost in proportion to the size of its arm's model."""
        self._arms, self._sizes, self._kind, self._bar = arms, sizes, arms[0].kind, bar
        self._total = sum(progress.arm.inputs for progress in arms)
        self._saved = {
            (index, shard): stored.done(progress.asked, retry_errors)
            for index, progress in enumerate(arms)
            for shard, stored in progress.stored.items()
        }
        self._saved_in_all = sum(self._saved.values())
        self._cost_saved = 0  # in this run
        self._cost = sum(size * each.arm.inputs for size, each in zip(sizes, arms, strict=True))
        self._cost -= sum(sizes[arm] * count for (arm, _), count in self._saved.items())
        self._shown, self._printed = monotonic(), -float("inf")
        self._worked = 0.0  # seconds, without those in which every worker was waiting or loading
        self._passes: deque[tuple[float, float]] = deque([(0.0, 0.0)])
        self.line = self._last_printed = self._task_before = ""
        if bar:
            self._task = bar.add_task("", total=self._total)
        self.show(ProgressEvent(), quietly=True)

    def show(self, event: ProgressEvent, *, quietly: bool = False) -> None:
        """Once the event's results are committed."""
        last, self._shown = self._shown, monotonic()
        self._worked += (self._shown - last) * bool(event.workers or event.results)
        for arm, shard in {key[:2] for key, _ in event.results}:
            progress = self._arms[arm]
            if stored := progress.stored.get(shard):
                before, now = self._saved.get((arm, shard), 0), stored.done(progress.asked)
                self._saved[arm, shard] = now
                self._saved_in_all += now - before
                self._cost_saved += self._sizes[arm] * (now - before)
        done = min(self._saved_in_all + event.done.total(), self._total)
        self.line = ", ".join(self._figures(done, event))
        ended = bool(event.results) and self._saved_in_all == self._total
        task = event.preparing.partition(" (")[0]  # without how far it has come
        begun, self._task_before = task not in ("", self._task_before), task
        is_time = ended or begun or monotonic() - self._printed >= _SECONDS_BETWEEN_LINES
        if self._bar:
            self._bar.update(self._task, completed=done, description=self.line)
        elif not quietly and is_time and self.line != self._last_printed:
            self._printed, self._last_printed = monotonic(), self.line
            print(self.line, file=sys.stderr, flush=True)

    def _figures(self, done: int, event: ProgressEvent) -> Iterator[str]:
        yield f"{done:,}/{self._total:,} {self._kind.unit}"
        tallies = [progress.tally for progress in self._arms]
        if self._kind.has_outcomes and (stored := sum(tally.inputs for tally in tallies)):
            reached = sum(max(tally.reached.values(), default=0) for tally in tallies)
            yield f"{reached / stored:.0%} reached"
        if event.preparing:
            yield event.preparing
            if not event.workers:
                return
        if event.passes:
            rate = self._rate(event.passes)
            yield f"{rate:,.{int(rate < 10)}f} passes a second"
        if event.workers:
            yield f"{event.workers} worker{'s' * (event.workers > 1)}"
        spent = self._cost_saved + sum(self._sizes[arm] * n for arm, n in event.done.items())
        if 0 < spent < self._cost:
            left = self._worked * (self._cost - spent) / spent
            yield f"about {timedelta(seconds=round(left))} left"

    def _rate(self, passes: float) -> float:
        now, history = self._worked, self._passes
        if passes > history[-1][1] and now - history[-1][0] >= 1:
            history.append((now, passes))
        while len(history) > 2 and now - history[1][0] > _RATE_OVER:
            history.popleft()
        return (passes - history[0][1]) / max(now - history[0][0], 1e-3)


@contextmanager
def show_progress(
    arms: Sequence[ArmProgress], sizes: Sequence[int], retry_errors: bool
) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Progress(arms, sizes, retry_errors, None)
        return
    columns = SpinnerColumn(), BarColumn(bar_width=12), TextColumn("{task.description}")
    with Bar(*columns, console=Console(stderr=True), transient=True) as bar:
        yield Progress(arms, sizes, retry_errors, bar)
