"""NAME@REVISION, on a hub that is a cache with two branches of one tiny model."""

from functools import partial

import pytest
from huggingface_hub.errors import RevisionNotFoundError

from pipeline import InputError, Study, load_outcomes, run_study
from pipeline.models.describe import describe
from pipeline.settings.study import ModelSpec
from pipeline.store.results import Results
from tests import tiny

NAME, COMMITS = "someone/tiny", {"main": "a" * 40, "step10": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate(COMMITS.items()):
        tiny.save(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository


def test_one_study_holds_many_revisions_each_under_its_own_name(hub, settings_of, tmp_path, reach):
    out, seeds = tmp_path / "out", {NAME: 0, f"{NAME}@step10": 1}
    pairs = [{"state": "so", "target": letter} for letter in tiny.LETTERS[:26]]
    settings_of = partial(settings_of, pairs=pairs, lengths=[2], shard_size=None)
    run_study(Study(**settings_of(models=list(seeds))))
    stored = {arm.model: arm.revision for arm in Results.open(out).manifest().arms}
    assert stored == dict(zip(seeds, COMMITS.values(), strict=True))
    rows = load_outcomes(out)
    for name, seed in seeds.items():
        network = tiny.network(seed=seed)
        for row in (row for row in rows.to_pylist() if row["model"] == name):
            said = tiny.generated(network, row["prompt_ids"] + row["state_ids"], 1)
            assert row["reached"] == (said == row["target_ids"])

    (hub / "refs" / "step10").write_text(COMMITS["main"])
    assert reach("verify", out).err.count("(100.0%)") == 2
    with pytest.raises(InputError, match="the revision of someone/tiny@step10 was"):
        run_study(Study(**settings_of(models=list(seeds))))
    run_study(Study(**settings_of(models=[{"name": n, "revision": r} for n, r in stored.items()])))
    assert load_outcomes(out).equals(rows)


def test_a_revision_may_stand_beside_the_name_and_a_folder_may_hold_an_at(hub, tmp_path):
    assert describe(ModelSpec(name=NAME, revision="step10")).revision == COMMITS["step10"]
    assert describe(ModelSpec(name=tiny.save(tmp_path / "run@3"))).revision.startswith("sha256:")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": f"{NAME}@step11"}, "someone/tiny@step11: .* any revision"),
        ({"name": f"{NAME}@"}, "write NAME@REVISION"),
        ({"name": f"{NAME}@step10", "revision": "main"}, "also given the revision 'main'"),
        ({"name": f"{COMMITS['main']}@step10"}, "a folder has no revisions"),
    ],
)
def test_a_revision_that_cannot_be_had_is_refused(hub, monkeypatch, spec, message):
    monkeypatch.chdir(hub / "snapshots")
    with pytest.raises(InputError, match=message):
        describe(ModelSpec(**spec))


def test_the_hubs_word_that_there_is_no_such_revision_is_passed_on(hub, monkeypatch):
    def absent(*_, **__):
        raise RevisionNotFoundError.__new__(RevisionNotFoundError, "404")

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", absent)
    with pytest.raises(InputError, match="the hub has no such revision"):
        describe(ModelSpec(name=f"{NAME}@step11"))
