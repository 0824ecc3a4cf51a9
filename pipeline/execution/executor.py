"""Who does the work: this process, or Ray actors. Ray starts only when it is first needed."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING

from pipeline.core.errors import InputError, LoadError
from pipeline.execution.backlog import Backlog
from pipeline.execution.progress import News
from pipeline.execution.shard import ShardId
from pipeline.execution.worker import Worker
from pipeline.models.loading import has_gpu
from pipeline.settings.study import Job

if TYPE_CHECKING:
    from pipeline.execution.ray_cluster import Cluster


class Executor:
    def __init__(self, job: Job, stack: ExitStack) -> None:
        """`stack` ends whatever this starts."""
        self._job, self._stack = job, stack

    def on_gpu(self) -> bool:
        if self._job.workers != 0:
            return self._cluster.resources(self._job).gpus > 0
        if self._job.gpus_per_worker and not has_gpu():
            raise InputError("torch finds no GPU on this machine. Leave out --gpus-per-worker.")
        return self._job.gpus_per_worker != 0 and has_gpu()

    def run(self, backlog: Backlog) -> Iterator[News]:
        if self._job.workers == 0:
            return work_through(backlog, Worker(self.on_gpu(), self._job.batch_tokens))
        from pipeline.execution.ray_pool import RayPool

        return self._stack.enter_context(closing(RayPool(self._cluster, self._job, backlog).run()))

    @cached_property
    def _cluster(self) -> "Cluster":
        from pipeline.execution.ray_cluster import connect

        return self._stack.enter_context(connect())


def work_through(backlog: Backlog, worker: Worker) -> Iterator[News]:
    """With one worker, in this process."""
    held: set[ShardId] = set()
    wanted = 1
    while backlog or held:
        shards = backlog.take(wanted, held)
        update = worker.work(shards)
        held, wanted = held.union(s.id for s in shards) - update.ended.keys(), update.wanted
        for key, end in update.ended.items():
            if isinstance(end, LoadError):
                backlog.give_up(backlog.model_of(key), end)
            else:
                backlog.ended(key, end)
        yield News(update.results, update.pulse.done, update.pulse.passes, 1)
