"""Runs a study to its end, or from wherever an earlier run of it stopped."""

from dataclasses import dataclass

from pipeline.config import Study
from pipeline.methods.table import rules_of
from pipeline.pairs.read import read_pairs
from pipeline.run.execute import execute, results_of
from pipeline.store.results import Results, Standing
from pipeline.study_file import default_out


@dataclass(frozen=True)
class Summary:
    """How a run ended."""

    out: str
    missing_shards: int
    failed_pairs: int

    @property
    def complete(self) -> bool:
        return not self.missing_shards and not self.failed_pairs


def run_study(study: Study) -> Summary:
    """Runs what the study's results still lack. Raises `InputError` if the study is refused."""
    results, standings = complete(study)
    return Summary(
        out=results.place.name,
        missing_shards=sum(len(standing.missing) for standing in standings),
        failed_pairs=sum(standing.tally.errors for standing in standings),
    )


def complete(study: Study) -> tuple[Results, list[Standing]]:
    all_rules = rules_of(study)
    pairs = read_pairs(study.pairs, add_space=study.add_space, replies=study.chat)
    results = results_of(study, default_out(study.pairs))
    # torch takes seconds to import, which a mistake in the settings or pairs need not wait for.
    from pipeline.run.search_plan import plan_study

    return results, execute(plan_study(study, all_rules, pairs), results)
