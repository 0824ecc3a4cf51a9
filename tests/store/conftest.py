import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest

from pipeline.core.files import StoragePath
from pipeline.core.records import Outcome
from pipeline.store.arm import Arm
from pipeline.store.folder import PAIRS
from pipeline.store.footer import Footer, bookmarks_of_rows
from pipeline.store.inputs import PAIR_COLUMNS, describe_pairs
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.manifest import Manifest
from pipeline.store.progress import ArmProgress, StoredShard
from pipeline.store.results import Results
from pipeline.store.writer import Writer


@dataclass
class Driver:
    """Stores made-up rows as a run does: four pairs in two shards, with no model and no lock."""

    root: StoragePath
    model: str = "m"
    method: str = "auto"
    seed: int = 0
    states: tuple[str, ...] = ("the cat", "a dog", "we ran", "so")
    note: str = "mine"

    def __post_init__(self):
        columns = {"pair_id": list("0123"), "state": self.states, "target": list("wxyz")}
        ids = dict.fromkeys(("state_ids", "target_ids"), pa.nulls(4, pa.list_(pa.int32())))
        self.pairs = pa.table(columns | ids | {"note": [self.note] * 4})
        self.label = {"model": self.model, "precision": "fp32", "method": self.method}
        shared = {"pairs": describe_pairs(self.pairs), "lengths": [1], "shard_size": 2}
        fixed = {"table": "outcomes", "revision": "r", "settings": {}, "defaults": {}}
        self.arm = Arm(
            shared=shared | {"seed": self.seed}, shards=2, inputs=4, **fixed, **self.label
        )
        self.results = Results(self.root)
        self.writer = Writer(self.results, Manifest(arms=[self.arm]), {PAIRS: self.pairs})

    def rows(self, shard):
        outcomes = [
            Outcome(**self.label, **pair, k=k, parameters=1, prompt_kind="tokens")
            for pair in self.pairs.select(PAIR_COLUMNS).slice(2 * shard, 2).to_pylist()
            for k in (0, 1)
        ]
        return pa.Table.from_pylist(list(map(vars, outcomes)), OUTCOMES.schema)

    def run(self, provenance=None, **options) -> ArmProgress:
        self.writer.register()
        (progress,) = self.results.scan([self.arm])
        self.writer.set_aside(progress)
        self.done = progress.missing
        for shard in self.done:
            rows = self.rows(shard)
            marks = bookmarks_of_rows(OUTCOMES, rows, self.arm.depth)
            footer = Footer([provenance] if provenance else [], 2, marks)
            self.writer.commit(self.arm, shard, rows, footer, **options)
            progress.count(shard, StoredShard.of(OUTCOMES, rows, footer))
        return progress

    def path(self, shard, companion=None):
        return Path(self.root.path, self.arm.file(shard, companion))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def driver(out):
    def make(root=out, **settings):
        return Driver(root if isinstance(root, StoragePath) else StoragePath.of(root), **settings)

    return make


@pytest.fixture
def old(tmp_path):
    """A copy of the results that the first release stored. Its study.yaml is beside them."""
    fixture = Path(__file__).parents[1] / "fixtures" / "version_1"
    return shutil.copytree(fixture, tmp_path / "copy") / "results"
