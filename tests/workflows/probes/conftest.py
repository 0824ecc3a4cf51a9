import pytest

from pipeline.core.settings import validated
from pipeline.runtime.runtime import Runtime
from pipeline.workflows.probes.registry import PROBES
from pipeline.workflows.probes.work import probe_shard


@pytest.fixture
def probe():
    """A probe's rows for one text, as a data frame."""

    def run(name, model, text, runtime=None, **settings):
        own = validated(PROBES[name], settings)
        runtime = runtime or Runtime(model)
        return runtime.run(probe_shard(own, "-", 0, runtime, [("0", text)]))[name].to_pandas()

    return run
