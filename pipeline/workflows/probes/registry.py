"""Every probe by the name of its table, in the order of the help and the report."""

from pipeline.workflows.probes.attention_bound import AttentionBound
from pipeline.workflows.probes.base import Probe
from pipeline.workflows.probes.embeddings import EmbeddingStatistics
from pipeline.workflows.probes.encode import Encode
from pipeline.workflows.probes.explore import Explore
from pipeline.workflows.probes.invert import Invert
from pipeline.workflows.probes.lens import Lens
from pipeline.workflows.probes.walk import Walk

_PROBES: list[type[Probe]]
_PROBES = [Explore, EmbeddingStatistics, Encode, Invert, Walk, Lens, AttentionBound]
PROBES = {probe.table: probe for probe in _PROBES}
