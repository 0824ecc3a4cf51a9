"""The default precision on a GPU, for a model whose halves cannot tell its choices apart."""

import json
import shutil

import pytest
import simulated_gpu

import pipeline
from tests import tiny

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    """All of its logits are near 1,500, where one step of fp16 is 1."""
    network, folder = tiny.network("gpt_neox"), tmp_path_factory.mktemp("models") / "coarse"
    norm = network.gpt_neox.final_layer_norm
    norm.weight[0], norm.bias[0] = 0, 50
    network.get_output_embeddings().weight[:, 0] = 30
    for part in (network, tiny.tokenizer()):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def run(settings_of, coarse, tmp_path):
    pytest.importorskip("duckdb", reason="a bare GPU host cannot store a study")

    def run(**changes):
        usual = {"models": [coarse], "gpus_per_worker": 1, "budget": 6, "lengths": [1]}
        assert pipeline.run_study(pipeline.Study(**settings_of(**usual | changes))).complete
        return set(pipeline.load_outcomes(tmp_path / "out")["precision"].to_pylist())

    return run


def test_auto_takes_fp32_only_where_halves_would_tie(run, coarse, folder, caplog):
    assert run(models=[folder]) == {"fp16"} and "ties" not in caplog.text
    assert run() == {"fp16", "fp32"}
    assert f"{coarse} runs in fp32, since fp16 would round" in caplog.text
    assert pipeline.solve("so ", "e", model=coarse, budget=12).precision == "fp32"


def test_where_fp32_does_not_fit_the_study_is_warned_and_later_keeps_its_precision(
    run, monkeypatch, caplog, tmp_path
):
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.workflows.precision.free_bytes", lambda _: 0)
        assert run() == {"fp16"}
    assert "into ties" in caplog.text
    assert run(budget=8) == {"fp16"}
    (tmp_path / "out" / "study.json").unlink()
    assert run(budget=10) == {"fp16"}


def test_a_named_precision_is_obeyed_with_a_warning_in_the_run_and_the_report(
    run, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr("pipeline.report.drawing.render", lambda chart: {"png": b""})
    assert run(precision="bf16", report=True) == {"bf16"}
    assert caplog.text.count("bf16 rounds about") == 1
    assert "bf16 rounds about" in (tmp_path / "out" / "report.html").read_text()


def test_a_model_that_cannot_be_loaded_has_no_precision_until_it_can(
    settings_of, coarse, folder, tmp_path
):
    pytest.importorskip("duckdb", reason="a bare GPU host cannot store a study")
    late = shutil.copytree(coarse, tmp_path / "late")
    study = pipeline.Study(**settings_of(models=[late, folder], gpus_per_worker=1, budget=6))
    (late / "model.safetensors").write_bytes(b"")
    assert pipeline.run_study(study).missing_shards == 4
    stored = json.loads((tmp_path / "out" / "study.json").read_text())
    assert stored["auto_precision"] == {str(folder): "fp16"}
    shutil.copy(coarse / "model.safetensors", late)
    assert pipeline.run_study(study).complete
    rows = pipeline.load_outcomes(tmp_path / "out").to_pylist()
    assert {row["precision"] for row in rows if row["model"] == str(late)} == {"fp32"}


@pytest.mark.skipif(not simulated_gpu.installed, reason="only the simulated card can be changed")
@pytest.mark.parametrize(("free", "precision"), [(2**30, "fp32"), (0, "fp16")])
def test_a_t4_gets_a_precision_that_it_can_do(run, monkeypatch, tmp_path, caplog, free, precision):
    monkeypatch.setattr(simulated_gpu.cuda.CARD, "major", 7)
    monkeypatch.setattr("pipeline.workflows.precision.free_bytes", lambda _: free)
    t5 = [tiny.save(tmp_path / "t5", "t5")]
    assert run(models=t5) == {precision}
    assert f"runs in {precision}, since the GPU would only emulate bf16" in caplog.text
    assert "which is slow" not in caplog.text
    run(models=t5, precision="bf16")
    assert caplog.text.count("only emulates bf16, which is slow") == 1
