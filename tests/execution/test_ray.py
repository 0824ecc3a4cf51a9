"""Whole studies on real Ray processes."""

import json
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from pipeline import Study, load_outcomes, load_study, run_study
from pipeline.settings.study_file import bundled_study
from tests import clusters
from tests.clusters import BIN, CHECKOUT, free_port, running, until
from tests.drivers import driving
from tests.rows import assert_same_outcomes, shard_files

pytestmark = pytest.mark.ray
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def study_file(path, settings):
    path.write_text(yaml.safe_dump(json.loads(json.dumps(settings, default=str))))
    return path


def listening_and_actors(driver):
    addresses, actors = set(), set()
    for each in driver.family():
        with suppress(psutil.Error):
            addresses |= {c.laddr.ip for c in each.net_connections() if c.status == "LISTEN"}
            if "RayWorker" in " ".join(each.cmdline()):
                actors.add(each.pid)
    return addresses, actors


def test_two_actors_on_a_private_ray_give_the_outcomes_of_no_ray(
    settings_of, tmp_path, monkeypatch, reach
):
    """With a method from the working folder, and a model that no worker can load."""
    broken = shutil.copytree(settings_of()["models"][0], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    shutil.copy(CHECKOUT / "tests" / "methods" / "own_methods.py", tmp_path / "mine.py")
    monkeypatch.syspath_prepend(tmp_path)
    methods = ["auto", "soft", {"name": "mine:Wordy", "tries": 8}]
    settings = settings_of(precision=["fp32", "fp16"], methods=methods, budget=20, shard_size=6)
    run_study(Study(**settings | {"out": tmp_path / "no ray"}))
    settings |= {"models": [*settings["models"], broken], "workers": 2, "retries": 1}

    command = "run", study_file(tmp_path / "study.yaml", settings), "--cpus-per-worker", 1
    addresses, actors = set(), set()
    with clusters.guarded_environment() as env, driving(*command, env=env, cwd=tmp_path) as run:
        while run.process.is_alive():
            with suppress(psutil.NoSuchProcess):
                seen = listening_and_actors(run)
                addresses, actors = addresses | seen[0], actors | seen[1]
            run.process.join(1)
        output = run.ending(1)
    assert output.count("cannot be loaded") == 2, output  # once for each precision
    assert len(actors) == 2
    (log,) = (tmp_path / "out" / "logs").iterdir()
    assert output.count("A word from a method") == log.read_text().count("A word from a") == 1
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert_same_outcomes(tmp_path / "out", tmp_path / "no ray")
    assert output.startswith("Starting Ray") and "Waiting for a worker" not in output

    command = "verify", tmp_path / "no ray", "--format", "csv"
    one_core = "--workers", 1, "--cpus-per-worker", 1  # as here, so that it rounds alike
    with clusters.guarded_environment() as env, driving(*command, *one_core, env=env) as run:
        on_a_worker = run.ending(0).splitlines()
    here = reach(*command)
    assert sorted(on_a_worker) == sorted(["Starting Ray", *(here.out + here.err).splitlines()])


def test_a_pair_that_kills_or_hangs_its_worker_harms_no_other(settings_of, tmp_path):
    pairs = tmp_path / "poisoned.csv"
    pairs.write_text("state,target\nso ,a\nso ,qj\nso ,e\nwe ,o\n")
    shutil.copy(CHECKOUT / "tests" / "methods" / "own_methods.py", tmp_path / "mine.py")
    settings = settings_of(pairs=pairs, methods="mine:Fragile", workers=1, retries=1, hang_after=2)
    command = "run", study_file(tmp_path / "study.yaml", settings), "--cpus-per-worker", 1
    with clusters.guarded_environment() as env:
        with driving(*command, env=env | {"POISON": "kills"}, cwd=tmp_path) as run:
            output = run.ending(1)
        assert "2 of 2 shards" in output and "ActorDiedError" in output
        assert not list(Path(env["RAY_TMPDIR"]).glob("r[ae]*"))
    errors = {row["target"]: row["error"] for row in load_outcomes(tmp_path / "out").to_pylist()}
    assert {target for target, error in errors.items() if error is None} == set("aeo")
    assert "lost its worker" in errors["qj"] and "hung" in errors["qj"]


def test_a_study_outlives_faults_of_its_nodes_and_its_driver(settings_of, tmp_path):
    # Targets that are never reached make each shard last long enough to be interrupted.
    pairs = tmp_path / "slow.csv"
    pairs.write_text("state,target\n" + "".join(f"{'ab' * n} ,qjqjqj\n" for n in range(1, 13)))
    slow = {"pairs": pairs, "precision": "fp32", "methods": "gcg", "budget": 120, "shard_size": 1}
    settings = settings_of(**slow)
    run_study(Study(**settings | {"out": tmp_path / "undisturbed"}))
    command = "run", study_file(tmp_path / "study.yaml", settings | {"workers": None})
    out = tmp_path / "out"
    second = shutil.copytree(settings["models"][0], tmp_path / "second")
    (tmp_path / "driver only").mkdir()
    shutil.copy(CHECKOUT / "tests/methods/own_methods.py", tmp_path / "driver only" / "lacking.py")

    with clusters.cluster_environment() as env, clusters.nodes(env) as cluster:
        env["RAY_ADDRESS"] = cluster("address")
        with driving(*command, "--gpus-per-worker", 1, "--wait", 1, env=env) as run:
            assert "No worker with 1 GPU and 1 CPU started in 1 s" in run.ending(1)
        unmeasured = "--precision", "auto", "--model", second, "--model", settings["models"][0]
        with driving(*command, *unmeasured, "--gpus-per-worker", 1, "--wait", 1, env=env) as run:
            assert run.ending(1).count("No worker with") == 1 and "`ray status`" in run.output()
        assert "fp16" not in (out / "study.json").read_text()

        cluster("add with a full disk")
        if not torch.cuda.is_available():
            with driving(*command, "--gpus-per-worker", 1, "--retries", 0, env=env) as run:
                assert "A worker was given a GPU and cannot use it" in run.ending(1)
            assert not shard_files(out)

        with driving(*command, "--cpus-per-worker", 1, "--retries", 9, env=env) as run:
            until(lambda: "A worker failed to load" in run.output())
            cluster("add")
            until(lambda: shard_files(out))
            run.signal(signal.SIGSTOP)  # so that shards are left when the node goes
            cluster("kill the newest")
            run.signal(signal.SIGCONT)
            until(lambda: "was lost" in run.output())
        before = shard_files(out)
        assert 0 < len(before) < 12

        cluster("kill the newest"), cluster("add")
        more = "--workers", 1, "--method", "gcg", "--method", "lacking:Repeat"
        with driving(*command, *more, env=env, path=tmp_path / "driver only") as run:
            output = run.ending(1)
        assert output.count("cannot import the method: No module named 'lacking'") == 1, output
        assert "12 of 24 shards" in output
        until(lambda: cluster("free cpus") == 1)

        probe = "probe", "encode", "--text", "ab", "--model", settings["models"][0], "--steps", 3
        with driving(*probe, "--gpus-per-worker", 0, "--out", out, "--no-report", env=env) as run:
            assert "share_written" in run.ending(0)
    assert shard_files(out).items() > before.items()
    assert_same_outcomes(out, tmp_path / "undisturbed")


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """`ray start --head`, in a copy of the checkout's job folder. Yields a way to submit."""
    folder = tmp_path_factory.mktemp("head")
    (folder / "jobs").symlink_to(CHECKOUT / "jobs")
    with clusters.cluster_environment() as env:
        ports = ["--port", free_port(), "--dashboard-port", free_port()]
        ports += ["--ray-client-server-port", free_port()]
        ports += ["--dashboard-agent-listen-port", free_port()]
        start = (BIN / "ray", "start", "--head", "--block", *ports)
        with running(*start, env=env, cwd=folder, stdout=subprocess.DEVNULL):
            until(Path(env["RAY_TMPDIR"], "ray", "ray_current_cluster").exists)

            def submit(*arguments):
                command = (BIN / "ray", "job", "submit", *arguments)
                with running(*command, env=env, cwd=CHECKOUT, **CAPTURED) as job:
                    output = job.communicate(timeout=900)[0]
                assert job.returncode == 0, output
                return output

            yield submit, folder, Path(env["HOME"])


def test_the_bare_job_runs_the_bundled_study(head):
    """On tiny models under the real ones' names. test_bundled.py has a real one."""
    submit, folder, _ = head
    bytes_alone = {piece: i for i, piece in enumerate(sorted(ByteLevel.alphabet()))}
    sizes = {"vocab_size": 257, "n_embd": 8, "n_layer": 1, "n_head": 1, "eos_token_id": None}
    for model in load_study(bundled_study()).models:
        GPT2Tokenizer(vocab=bytes_alone, merges=[]).save_pretrained(folder / model.name)
        GPT2LMHeadModel(GPT2Config(bos_token_id=None, **sizes)).save_pretrained(folder / model.name)
    assert "8 of 8 shards" in submit("jobs/reachability.py")
    assert len(load_outcomes(folder / "results" / "sample")) == 2 * 2 * 30 * 5
    assert (folder / "results" / "sample" / "report.html").exists()


def test_a_job_with_a_working_folder_and_flags_keeps_its_results(head, folder, pairs_file):
    submit, _, home = head
    flags = ["--pairs", pairs_file, "--model", folder, "--budget", 30, "--out", "relative"]
    output = submit(
        "--working-dir", ".", "--", "python", "jobs/reachability.py", *flags, "--no-report"
    )
    assert "Ray will delete this job's folder" in output
    assert len(load_outcomes(home / "llm-reachability" / "relative")) == 12 * 8
