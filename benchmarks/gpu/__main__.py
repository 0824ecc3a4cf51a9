import argparse
import math
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import transformers

from benchmarks.gpu.agreement import check_every_method, is_skipped
from benchmarks.gpu.stock import matmul_rate, stock_gcg_rate
from benchmarks.gpu.studies import run_shards
from benchmarks.hardware import hardware
from benchmarks.shapes import SHAPES, save_random_model
from pipeline.core.errors import InputError, RunError
from pipeline.execution.worker import Worker
from pipeline.models.describe import describe
from pipeline.models.loading import has_gpu
from pipeline.models.source import Source
from pipeline.settings.study import ModelSpec

_FAST = 2e12  # operations a second in fp16. A GPU that is slower gets the small defaults of a CPU.


def main(arguments: list[str] | None = None) -> int:
    started, gpu = perf_counter(), has_gpu()
    peak = matmul_rate(gpu)
    fast = gpu and peak > _FAST
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["gpt2", "gpt2-xl"] if fast else ["tiny"])
    add("--precisions", nargs="+", default=["fp16", "int8"] if gpu else ["fp32"])
    add("--pairs", type=int, default=4096 if fast else 64, help="the most for one timed study")
    add("--seconds", type=float, default=25, help="after which a study starts no more shards")
    add("--budget", type=int, default=300 if fast else 60, help="passes for each pair")
    add("--batch-tokens", type=int)
    add("--no-check", action="store_true", help="only time")
    options = parser.parse_args(arguments)

    print(f"{hardware()}; torch {torch.__version__}, Transformers {transformers.__version__}")
    print(f"A large matrix product: {peak / 1e12:.3g} TFLOP/s", flush=True)
    precisions, failures = [each for each in options.precisions if not is_skipped(each)], 0
    with TemporaryDirectory() as folder:
        if not options.no_check:
            failures += check_every_method(_saved("tiny", folder), gpu, 8 if fast else 4)
        for shape in options.shapes:
            source = _saved(shape, folder)
            for precision in precisions:
                try:
                    _time(source, precision, options, peak, f"{shape} in {precision}")
                except (InputError, RunError) as error:
                    print(f"{shape} in {precision} failed to run: {error}")
                    failures += 1
    print(f"{failures} checks failed. All this took {perf_counter() - started:.0f} s.")
    return 1 if failures else 0


def _saved(shape: str, folder: str) -> Source:
    on_gpu = has_gpu() and shape != "tiny"
    with torch.device("cuda" if on_gpu else "cpu"):  # A CPU takes long to draw gpt2-xl's weights.
        saved = save_random_model(shape, f"{folder}/{shape}", torch.half if on_gpu else torch.float)
    return describe(ModelSpec(name=saved)).source


def _time(
    source: Source, precision: str, options: argparse.Namespace, peak: float, name: str
) -> None:
    worker = Worker(has_gpu(), options.batch_tokens, overlap=True)
    run = run_shards(worker, source, precision, options.pairs, options.budget, options.seconds)
    stock = stock_gcg_rate(worker.hold(source, precision).model)
    worker.release()
    busy = f"GPU busy {run.busy:.0%} of the time"
    if math.isnan(run.busy):
        busy = "no busy share, which takes a GPU and the package nvidia-ml-py"
    print(
        f"{name}: {run.pairs / run.seconds:.3g} pairs and {run.passes / run.seconds:,.0f} passes a "
        f"second, over {run.pairs} pairs; {busy}; useful arithmetic "
        f"{run.operations / run.seconds / peak:.0%} of the product's rate. A stock GCG loop: "
        f"{stock:,.0f} passes a second. The attention table took {run.table_seconds:.1f} s.",
        flush=True,
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(main())
