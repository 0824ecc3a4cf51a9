import argparse
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import transformers

from benchmarks.gpu.agreement import check_every_method
from benchmarks.gpu.stock import matmul_rate, stock_gcg_rate
from benchmarks.gpu.studies import run_shards
from benchmarks.hardware import hardware
from benchmarks.shapes import SHAPES, save_random_model
from pipeline.core.errors import InputError, RunError
from pipeline.execution.worker import Worker
from pipeline.models.loading import has_gpu
from pipeline.models.source import Source, describe
from pipeline.settings.study import ModelSpec


def main() -> int:
    gpu = has_gpu()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["gpt2", "gpt2-xl"] if gpu else ["tiny"])
    add("--precisions", nargs="+", default=["fp16", "int8"] if gpu else ["fp32"])
    add("--pairs", type=int, default=2048 if gpu else 64, help="the most for one timed study")
    add("--seconds", type=float, default=25, help="after which a study starts no more shards")
    add("--budget", type=int, default=300 if gpu else 60, help="passes for each pair")
    add("--batch-tokens", type=int)
    add("--no-check", action="store_true", help="only time")
    options = parser.parse_args()

    started = perf_counter()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{hardware()}; torch {torch.__version__}, Transformers {transformers.__version__}")
    with TemporaryDirectory() as folder:
        failures = 0 if options.no_check else check_every_method(_saved("tiny", folder), gpu)
        peak = matmul_rate(gpu)
        print(f"A large matrix product: {peak / 1e12:.3g} TFLOP/s", flush=True)
        for shape in options.shapes:
            source = _saved(shape, folder)
            for precision in options.precisions:
                try:
                    _time(source, precision, options, peak, f"{shape} in {precision}")
                except (InputError, RunError) as error:
                    print(f"{shape} in {precision} cannot run here: {error}")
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
    busy = "GPU busy" if has_gpu() else "inside torch"
    print(
        f"{name}: {run.pairs / run.seconds:.3g} pairs and {run.passes / run.seconds:,.0f} passes a "
        f"second, over {run.pairs} pairs; {busy} {run.busy:.0%} of the time; useful arithmetic "
        f"{run.operations / run.seconds / peak:.0%} of the product's rate. A stock GCG loop: "
        f"{stock:,.0f} passes a second.",
        flush=True,
    )


if __name__ == "__main__":
    sys.exit(main())
