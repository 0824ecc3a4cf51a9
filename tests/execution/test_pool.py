"""The pool's decisions, on actors that answer in this process and a clock that jumps."""

from collections import deque
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError

from pipeline.core.errors import LoadError, RunError
from pipeline.execution import ray_actor, ray_pool
from pipeline.execution.backlog import Backlog
from pipeline.execution.ray_cluster import WorkerResources
from pipeline.execution.unit import UnitId, UnitResult
from pipeline.execution.worker import Heartbeat, Update
from pipeline.settings.study import Job


class Simulation:
    """Each GPU is "sound", "dead" (no actor starts on it), "full" (none loads a model), "stuck",
    "slow", or a number of loads that fail before one succeeds. Further actors wait for ever.
    """

    private, said = False, ()

    def __init__(self, monkeypatch, gpus, wanted=1):
        self.gpus, self.wanted, self.actors, self.most_actors = gpus, wanted, [], 0
        self.done_on, self.made = [], 0
        clock = count(0, 0.25)
        monkeypatch.setattr(ray_pool, "monotonic", lambda: next(clock))
        monkeypatch.setattr(ray_pool, "sleep", lambda _: None)
        fake = SimpleNamespace(
            wait=self._wait, get=lambda call: call.answer(), kill=self.actors.remove
        )
        monkeypatch.setattr(ray_pool, "ray", fake)
        monkeypatch.setattr(ray_actor, "ray", fake)
        remote = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=self._actor))
        monkeypatch.setattr(ray_actor, "_RemoteWorker", remote)
        self._calls = count()

    def resources(self, _job):
        return WorkerResources(1, 1)

    def capacity(self, _resources):
        return len(self.gpus)

    def autoscaler_report(self):
        return "No quota."

    def run(self, shards, first=0, **settings):
        keys = [UnitId(0, number) for number in range(shards)]
        job = Job(models="m", **settings)
        parts = SimpleNamespace(
            model_of=lambda key: ("m", "fp16"),
            name_of=lambda key: f"Shard {key.shard}",
            units_of=lambda key: [key._replace(rows=(0,))],
            build=lambda key, _: SimpleNamespace(id=key),
        )
        with closing(ray_pool.RayPool(self, job)) as pool:
            if first:
                list(pool.run(Backlog(parts, keys[:first], job.retries), is_last=False))
            news = pool.run(Backlog(parts, keys, job.retries))
            done = sorted(key.shard for each in news for key, _ in each.results)
        assert not self.actors
        return done

    def _actor(self):
        actor, self.made = _Handle(self), self.made + 1
        self.actors.append(actor)
        self.most_actors = max(self.most_actors, len(self.actors))
        return actor

    def _wait(self, calls, timeout):
        free = [gpu for gpu in range(len(self.gpus)) if gpu not in {a.gpu for a in self.actors}]
        for actor, gpu in zip((a for a in self.actors if a.gpu is None), free, strict=False):
            actor.gpu = gpu
        placed = [call for call in calls if call.actor.gpu is not None]
        return sorted(placed, key=lambda call: call.number)[:1], None


class _Call:
    def __init__(self, actor, answer):
        self.actor, self.answer, self.number = actor, answer, next(actor.simulation._calls)


class _Handle:
    def __init__(self, simulation):
        self.simulation, self.gpu, self.held, self.batches = simulation, None, deque(), 0
        self.start = SimpleNamespace(remote=lambda *_: _Call(self, self._start))
        self.work = SimpleNamespace(remote=lambda keys: _Call(self, lambda: self._work(keys)))

    def _start(self):
        if self.simulation.gpus[self.gpu] == "dead":
            raise RayActorError(error_msg="The actor died.\nImportError: libcudart.so.13.")
        return Update(wanted=1)

    def _work(self, keys):
        gpus, ended = self.simulation.gpus, {}
        self.held += keys
        if gpus[self.gpu] in ("stuck", "slow") and self.held:
            self.batches += gpus[self.gpu] == "slow"
            if self.batches < 100:
                return Update(heartbeat=Heartbeat(batches=self.batches))
            gpus[self.gpu] = "sound"
        if self.held and gpus[self.gpu] not in ("sound", 0):
            gpus[self.gpu] = gpus[self.gpu] if gpus[self.gpu] == "full" else gpus[self.gpu] - 1
            ended = dict.fromkeys(self.held, LoadError("m cannot be loaded: the disk is full."))
            self.held.clear()
        elif self.held and not keys:
            ended = {self.held.popleft(): UnitResult({}, {})}
            self.simulation.done_on.append(self.gpu)
        return Update(ended, self.simulation.wanted - len(self.held), warnings=self.simulation.said)


@pytest.fixture
def cluster(monkeypatch):
    return lambda *gpus, **options: Simulation(monkeypatch, list(gpus), **options)


def test_the_pool_asks_for_twice_the_busy_workers_so_that_the_autoscaler_adds_nodes(cluster):
    simulation = cluster("sound", "sound", "sound")
    assert simulation.run(30) == list(range(30))
    assert simulation.most_actors == 6


@pytest.mark.parametrize(("shards", "settings", "most"), [(30, {"workers": 2}, 2), (1, {}, 1)])
def test_it_asks_for_no_more_than_it_was_told_to_or_has_work_for(cluster, shards, settings, most):
    simulation = cluster("sound", "sound", "sound")
    simulation.run(shards, **settings)
    assert simulation.most_actors == most


def test_a_worker_that_wants_every_shard_leaves_the_others_their_share(cluster):
    simulation = cluster("sound", "sound", "sound", wanted=100)
    assert simulation.run(12) == list(range(12))
    assert max(map(simulation.done_on.count, range(3))) <= 6


def test_workers_that_all_fail_to_start_end_the_run_with_the_reason(cluster):
    with pytest.raises(RunError, match=r"fail as they start: ImportError: libcudart"):
        cluster("dead", "dead").run(4)


def test_one_that_fails_to_start_is_told_of_and_the_others_do_the_work(cluster, caplog):
    assert cluster("dead", "sound").run(8) == list(range(8))
    assert "failed to start" in caplog.text


@pytest.mark.parametrize("settings", [{}, {"workers": 1}, {"retries": 0}])
def test_a_worker_that_cannot_load_the_model_costs_no_shard(cluster, settings):
    simulation = cluster("full", "sound")
    assert simulation.run(20, **settings) == list(range(20))
    assert set(simulation.done_on) == {1}


def test_the_only_worker_tries_a_load_again(cluster):
    assert cluster(3).run(4) == list(range(4))


def test_a_model_that_no_worker_can_load_is_given_up_with_one_message(cluster, caplog):
    assert cluster("full", "full").run(20) == []
    assert caplog.text.count("cannot be loaded") == 1


def test_a_stuck_worker_is_replaced_and_a_slow_one_is_not(cluster, caplog):
    assert cluster("slow").run(1, hang_after=5) == [0]
    assert not caplog.text
    assert cluster("stuck").run(1, hang_after=5, retries=0) == []
    assert "hung" in caplog.text


def test_the_workers_that_measure_go_on_to_the_work(cluster):
    simulation = cluster("sound", "sound")
    assert simulation.run(8, first=2, workers=2) == list(range(8))
    assert simulation.made == 2


def test_a_warning_that_every_worker_gives_is_said_once(cluster, caplog):
    simulation = cluster("sound", "sound")
    simulation.said = ["m is slow."]
    simulation.run(8)
    assert caplog.messages == ["m is slow."]


def test_a_wait_for_nodes_says_what_the_autoscaler_reports(cluster, caplog):
    with pytest.raises(RunError, match=r"started in 30 s.*No quota"):
        cluster().run(4, wait=30)
    assert "No quota" in caplog.text
