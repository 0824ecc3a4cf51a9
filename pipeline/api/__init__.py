"""`run_study`: what `reach run` does, for a caller in Python."""

from dataclasses import dataclass

from pipeline.report.page import report_after_run
from pipeline.settings.study import Study
from pipeline.workflows.study.run import complete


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
    results, arms_progress = complete(study)
    report_after_run(results, study)
    return Summary(
        out=results.root.name,
        missing_shards=sum(len(progress.missing) for progress in arms_progress),
        failed_pairs=sum(progress.tally.errors for progress in arms_progress),
    )
