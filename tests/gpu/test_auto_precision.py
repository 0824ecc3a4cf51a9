"""The default precision on a GPU, for a model whose halves cannot tell its choices apart."""

import pytest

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
