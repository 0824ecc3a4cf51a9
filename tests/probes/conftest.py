import pytest

from pipeline.config import validated
from pipeline.engine.scorer import Scorer
from pipeline.probes.settings import PROBES, Explore
from pipeline.probes.work import Probing


@pytest.fixture
def probe():
    """A probe's rows for one text, as a data frame."""

    def run(name, model, text, **settings):
        own = validated((PROBES | {"explore": Explore})[name], settings)
        return Probing(own, "-", 0, {"0": text}).run(model, Scorer(model)).to_pandas()

    return run
