import subprocess
import sys
import zipfile

import pytest

import pipeline
from tests.clusters import CHECKOUT


def test_the_public_names_all_resolve():
    assert all(getattr(pipeline, name).__name__ == name for name in pipeline.__all__)


@pytest.mark.slow
def test_the_wheel_carries_the_bundled_study(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, CHECKOUT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = """
from pipeline.pairs.read import read_pairs
from pipeline.settings.study_file import bundled_study, load_study
pairs = load_study(bundled_study()).pairs
print(len(read_pairs(pairs)), pairs)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "site", text=True
    )
    assert output.startswith(f"30 {tmp_path / 'site'}")
