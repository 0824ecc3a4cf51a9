"""The report's code for a row that a GPU found runs on one, in that row's precision."""

import pytest

import pipeline


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_it_writes_the_target(settings_of, tmp_path, monkeypatch, capsys, precision):
    pytest.importorskip("duckdb", reason="a bare GPU host cannot store a study")
    from tests.report.page import Page

    monkeypatch.setattr("pipeline.report.drawing.render", lambda chart: {"png": b""})
    settings = settings_of(gpus_per_worker=1, precision=precision, shard_size=12, report=True)
    assert pipeline.run_study(pipeline.Study(**settings)).complete
    data, names = Page(tmp_path / "out").data, {}
    exec(data["arms"][0]["opening"], names)
    assert names["model"].device.type == "cuda"
    assert names["model"].get_input_embeddings().weight.dtype == names["torch"].float16
    assert ("Linear8bitLt" in str(names["model"])) == (precision == "int8")
    reached = [entry for entry in data["entries"] if entry["steps"][-1][1] == "reached"]
    assert any(entry["steps"][-1][4] for entry in reached)
    for entry in reached:
        capsys.readouterr()
        code = f"prompt = {entry['steps'][-1][4]}\n{entry['inputs']}\n{data['arms'][0]['closing']}"
        exec(code, names)
        assert capsys.readouterr().out.startswith(f"writes {entry['target']!r}\n")
