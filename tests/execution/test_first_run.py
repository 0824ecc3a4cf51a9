"""What a first run on a GPU or a cloud meets, as far as a CPU can show it."""

import json
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from ray.autoscaler.v2.schema import ClusterStatus, LaunchRequest, Stats
from ray.autoscaler.v2.utils import ClusterStatusFormatter

from pipeline import InputError, RunError, Study, run_study, solve
from pipeline.core.records import Claim, Pair
from pipeline.execution import ray_cluster
from pipeline.execution.executor import Executor
from pipeline.execution.unit import ProgressEvent, UnitId, WorkUnit
from pipeline.execution.worker import Worker
from pipeline.goals.problem import SAY
from pipeline.models.describe import describe
from pipeline.settings.study import ModelSpec
from pipeline.store import atomic
from pipeline.store.progress import ArmProgress
from pipeline.workflows import progress
from pipeline.workflows.audit.replay import replay_claims
from tests import tiny
from tests.models.architectures import MORE_SHAPES


def test_a_bucket_that_denies_writes_stops_the_run_before_any_worker(
    settings_of, monkeypatch, tmp_path
):
    def deny(*_):
        raise PermissionError("AWS Error ACCESS_DENIED")

    monkeypatch.setattr("pipeline.core.files.StoragePath.is_local", False)
    monkeypatch.setattr(atomic, "_upload", deny)
    monkeypatch.setattr(Executor, "__init__", lambda *_: pytest.fail("It went on to the workers."))
    with pytest.raises(RunError, match=r"cannot be written.*ACCESS_DENIED"):
        run_study(Study(**settings_of()))


def test_the_autoscalers_failures_are_taken_from_ray_status(monkeypatch):
    failure = LaunchRequest("g5", "gpu", 8, LaunchRequest.Status.FAILED, 0, 0, "MaxSpotCount")
    status = ClusterStatus(failed_launches=[failure], stats=Stats(0.0))
    printed = SimpleNamespace(stdout=ClusterStatusFormatter.format(status, verbose=True))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: printed)
    context = SimpleNamespace(gcs_address="127.0.0.1:1")
    monkeypatch.setattr(ray_cluster.ray, "get_runtime_context", lambda: context)
    report = ray_cluster.Cluster(private=False).autoscaler_report()
    assert report.startswith("`ray status` says:\nPending:") and report.endswith("MaxSpotCount")


@pytest.mark.slow
def test_a_slow_forward_is_told_once_and_shown_by_status(
    settings_of, folder, tmp_path, monkeypatch, caplog, reach
):
    monkeypatch.setitem(tiny.SHAPES, "phi3:long", MORE_SHAPES["phi3:long"])
    slow = tiny.save(tmp_path / "slow", "phi3:long")
    settings = settings_of(models=[slow, folder], precision=["fp32", "fp16"], budget=6, lengths=[1])
    run_study(Study(**settings))
    assert caplog.text.count("runs one sequence at a time") == 1
    out = reach("status", tmp_path / "out").out
    assert f"{slow} in fp32 took a slow forward: one sequence at a time." in out
    assert out.count("took a slow forward") == 2 and "forward fast" in out


def test_a_model_on_another_kind_of_device_is_refused():
    class OnMps(torch.nn.Parameter):
        device = torch.device("mps", 0)

    network = tiny.network()
    for weight in network.parameters():
        weight.__class__ = OnMps
    with pytest.raises(InputError, match=r"is on mps:0.*`\.cpu\(\)`"):
        solve("so ", "e", model=network, tokenizer=tiny.tokenizer())


@pytest.mark.parametrize("shape", ["gpt2", "t5"])
@pytest.mark.parametrize(
    "setting",
    [
        {"exponential_decay_length_penalty": [1, 1.5]},
        {"use_mtp": True},
        {"assistant_early_exit": 1},
        {"cache_implementation": "offloaded"},
        {"cache_implementation": "quantized"},
        {"num_beams": 3, "repetition_penalty": 9.0, "suppress_tokens": list(range(30))},
        {"decoder_start_token_id": 3, "forced_bos_token_id": 4, "use_cache": False},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_generation_config_changes_no_row(tmp_path, shape, setting):
    def solved():
        row = solve("so ", "ee", model=tmp_path, method="random", lengths=[1], budget=9)
        return row.prompt, row.margin, row.base_output

    tiny.save(tmp_path, shape)
    plain = solved()
    (tmp_path / "generation_config.json").write_text(json.dumps(setting))
    assert solved() == plain


def test_bin_weights_on_the_hub_start_no_conversion(tmp_path, monkeypatch):
    from transformers import modeling_utils

    from pipeline.models import loading

    folder, asked = tiny.save(tmp_path), []
    source = describe(ModelSpec(name=folder)).source
    torch.save(tiny.network().state_dict(), folder / "weights.bin")
    resolve = modeling_utils._get_resolved_checkpoint_files

    def on_the_hub(**given):
        return resolve(**given | {"pretrained_model_name_or_path": "someone/model"})

    def cached_file(_repository, name, **_):
        return str(folder / "weights.bin") if name == "pytorch_model.bin" else None

    monkeypatch.setattr(modeling_utils, "_get_resolved_checkpoint_files", on_the_hub)
    monkeypatch.setattr(modeling_utils, "cached_file", cached_file)
    monkeypatch.setattr(modeling_utils, "has_file", lambda *_, **__: False)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    thread = SimpleNamespace(start=lambda: asked.append("conversion"))
    monkeypatch.setattr(modeling_utils, "Thread", lambda **_: thread)
    loading.load_model(source, "fp32", on_gpu=False)
    assert not asked
    type(tiny.network()).from_pretrained(folder)
    assert asked


@pytest.mark.parametrize("alone", [True, False])
def test_a_worker_that_overlaps_holds_a_few_batches_of_replays(folder, alone):
    def work(*arguments):
        return replay_claims(SAY, "me", *arguments, alone=alone)

    source = describe(ModelSpec(name=folder)).source
    claims = [Claim(Pair(str(n), "the cat ran " * 3, "e"), "ab", [0, 1]) for n in range(16)]
    worker = Worker(use_gpu=False, batch_tokens=2048, overlap=True)
    update = worker.work([WorkUnit(source, "fp32", work, claims, id=UnitId(0, 0))])
    assert update.wanted <= 1 if alone else 1 < update.wanted < 16


def test_the_time_left_follows_the_sizes_and_loading_hides_no_other_worker(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[-1])
    arms = [ArmProgress(SimpleNamespace(inputs=100, table="outcomes")) for _ in range(2)]
    shown = progress.Progress(arms, [1, 10], False, None)
    clock.append(500.0)
    shown.show(ProgressEvent(preparing="loading small"), quietly=True)
    clock.append(560.0)
    event = ProgressEvent([], Counter({0: 100}), 600, 1, "loading large")
    shown.show(event, quietly=True)
    assert shown.line == (
        "100/200 pairs, loading large, 10 passes a second, 1 worker, about 0:10:00 left"
    )
