import pandas as pd
import pytest

from pipeline import load_outcomes, load_study, run_study
from pipeline.settings.study_file import bundled_study


@pytest.mark.hub
@pytest.mark.slow
def test_the_bundled_study_steers_a_real_model(tmp_path):
    here = {"workers": 0, "gpus_per_worker": 0, "report": False, "out": tmp_path}
    pairs = pd.read_csv(load_study(bundled_study()).pairs)[1::3]
    assert run_study(
        load_study(bundled_study(), pairs=pairs, models="distilbert/distilgpt2", **here)
    ).complete
    curves = load_outcomes(tmp_path).to_pandas().groupby(["method", "k"]).reached.mean().unstack()
    assert list(curves.index) == ["auto", "soft"]
    assert (curves[0] < 0.3).all()
    assert (curves[8] > 0.9).all()
