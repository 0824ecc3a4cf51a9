import json

import pytest

from tests.models.test_revisions import hub  # noqa: F401

HERE = ("--workers", 0, "--gpus-per-worker", 0, "--no-report")


@pytest.fixture
def ask(reach):
    def rows(results, sql):
        ending = reach("query", results, sql, "--format", "json")
        assert ending.status == 0, ending.err
        return json.loads(ending.out)

    return rows


@pytest.fixture
def follow_up(reach):
    """Runs `calibrate` or `transfer` in this process, and checks how it ends."""

    def run(*arguments, status=0):
        ending = reach(*arguments, *HERE)
        assert ending.status == status, ending.err
        return ending

    return run
