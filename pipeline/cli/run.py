"""`reach run`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.cli.output import Figure, print_rows
from pipeline.cli.status import conclude
from pipeline.errors import RunError

if TYPE_CHECKING:
    from pipeline.config import Study


def _option(explanation: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=explanation, metavar=metavar, show_default=False)


def run(
    context: typer.Context,
    study_file: Annotated[
        str | None,
        typer.Argument(
            metavar="[STUDY.yaml]", help="Without it and --pairs, the bundled sample study."
        ),
    ] = None,
    pairs: Annotated[
        str | None, _option("CSV, TSV, JSON Lines, JSON or Parquet.", metavar="FILE")
    ] = None,
    models: Annotated[
        list[str] | None,
        _option("A Hugging Face name or a folder. Repeatable.", "--model", metavar="NAME"),
    ] = None,
    methods: Annotated[
        list[str] | None,
        _option(
            "auto (the default), gcg, soft, random, greedy, paper or exhaustive. Repeatable.",
            "--method",
            metavar="NAME",
        ),
    ] = None,
    lengths: Annotated[
        str | None, _option("Prompt lengths. Default: 1,2,3,4,6,8,10.", metavar="K,K,...")
    ] = None,
    precision: Annotated[
        list[str] | None,
        _option("auto (the default), fp32, bf16, fp16 or int8. Repeatable.", metavar="P"),
    ] = None,
    budget: Annotated[
        int | None, _option("The most one method may spend on one pair.", metavar="PASSES")
    ] = None,
    echo: Annotated[bool | None, _option("May a prompt repeat the target? Default: yes.")] = None,
    seed: Annotated[int | None, _option("Default: 0.")] = None,
    add_space: Annotated[
        bool | None, _option("Put a space before targets that lack one.", "--add-space")
    ] = None,
    bos: Annotated[
        bool | None, _option("Begin with the start token. Default: as the tokenizer does.")
    ] = None,
    special_tokens: Annotated[
        bool | None, _option("Allow special tokens in prompts.", "--special-tokens")
    ] = None,
    trust_remote_code: Annotated[
        bool | None, _option("Run code from the models' repositories.", "--trust-remote-code")
    ] = None,
    out: Annotated[
        str | None, _option("A folder, s3:// or gs://. Default: results/NAME.", metavar="RESULTS")
    ] = None,
    workers: Annotated[
        int | None, _option("Ray actors; 0 runs without Ray. Default: as many as fit.")
    ] = None,
    gpus_per_worker: Annotated[
        float | None, _option("0 for the CPU, or a fraction to share a GPU.")
    ] = None,
    cpus_per_worker: Annotated[int | None, _option("Cores for each worker.")] = None,
    shard_size: Annotated[int | None, _option("Pairs in a shard. Default: 16 to 256.")] = None,
    batch_tokens: Annotated[int | None, _option("Tokens in one forward.")] = None,
    retries: Annotated[int | None, _option("For a shard whose worker is lost. Default: 3.")] = None,
    wait: Annotated[
        int | None, _option("How long to wait for a worker. Default: 1200.", metavar="SECONDS")
    ] = None,
    dry_run: Annotated[
        bool, _option("Check the study and show its size, loading no weights.", "--dry-run")
    ] = False,
) -> None:
    """Search for prompts that reach each pair.

    Flags override the study file. The same command, run again, resumes.
    """
    from pipeline.config import Study
    from pipeline.run.study import complete
    from pipeline.study_file import StudyFile, bundled_study

    flags = {
        name: value
        for name, value in context.params.items()
        if name in Study.model_fields and value not in (None, (), [])
    }
    if precision:
        flags["precision"] = ",".join(precision)
    file = (
        StudyFile() if pairs and not study_file else StudyFile.read(study_file or bundled_study())
    )
    study = file.study(flags)
    try:
        with file.blamed(flags):
            if dry_run:
                _show_estimate(study)
            else:
                conclude(*complete(study))
    except KeyboardInterrupt:
        raise RunError("Stopped. Finished shards are safe, and the same command resumes.") from None


def _show_estimate(study: "Study") -> None:
    from pipeline.run.estimate import estimate

    estimates = estimate(study)
    names = ["model", "parameters", "precision", "weights", "method", "pairs", "shards", "to do"]
    rows = (
        [
            each.arm.model,
            Figure(f"{each.parameters:,}"),
            each.arm.precision,
            Figure(f"{each.weight_bytes / 1e9:.2f} GB"),
            each.arm.method,
            each.pairs,
            each.arm.shards,
            each.shards_left,
            Figure(f"{each.most_passes:,}"),
        ]
        for each in estimates
    )
    print_rows([*names, "most passes"], rows)
    shards, passes = sum(e.shards_left for e in estimates), sum(e.most_passes for e in estimates)
    print(f"\n{shards:,} shards to do, for at most {passes:,} passes. Nothing was run or written.")
