"""Every method in every precision, on a tiny model, against plain Transformers code."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.studies import planted_pairs
from pipeline.core.errors import InputError, RunError
from pipeline.engine.requests import Gradient, Score
from pipeline.execution.worker import Worker
from pipeline.methods.registry import METHODS, searches_of
from pipeline.models.source import Source
from pipeline.runtime.runtime import Runtime
from pipeline.search.shard import search_shard
from pipeline.settings.study import Study

_TOLERANCES = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.6, "int8": 0.6}  # of a loss or a margin
_LEAST_COSINE = 0.9  # between two gradients


def is_skipped(precision: str) -> bool:
    """Whether an optional package is missing, which alone excuses a check. Says so, if it is."""
    needed = ("bitsandbytes", "accelerate") if precision == "int8" else ()
    if missing := [name for name in needed if not find_spec(name)]:
        print(f"{precision} is skipped, as this host lacks {' and '.join(missing)}.")
    return bool(missing)


def check_every_method(source: Source, gpu: bool, pair_count: int) -> int:
    """Prints a line for each precision, and gives the number of checks that failed."""
    failures, worker = 0, Worker(gpu, overlap=True)
    for precision, tolerance in _TOLERANCES.items():
        if is_skipped(precision):
            continue
        try:
            runtime = worker.hold(source, precision)
        except (InputError, RunError) as error:
            print(f"{precision} failed to run: {error}")
            failures += 1
            continue
        faults, held = _engine_faults(runtime, tolerance), 0
        pairs = planted_pairs(runtime.model, pair_count)
        for method in (*METHODS, {"name": "auto", "label": "attention", "ranking": "attention"}):
            study = Study(pairs="-", models="-", methods=[method], lengths=[1, 3], budget=40)
            (search,) = searches_of(study)
            name = search.label
            tables = runtime.run(search_shard(search, runtime, pairs))
            rows = tables["outcomes"].to_pylist()
            faults += [f"{name}: {row['error']}" for row in rows if row["error"]][:1]
            # A soft prompt stands on the first row that it reaches.
            firsts = {row["pair_id"]: row for row in reversed(rows) if row["reached"]}
            holding = [_holds(runtime.model.network, row) for row in firsts.values()]
            faults += [f"{name}: a success does not hold under generate"] * (not all(holding))
            held += sum(holding)
        verdict = "; ".join(faults) or f"{len(METHODS)} methods agree with the stock forward"
        print(f"{precision}: {verdict}; {held} successes hold under generate", flush=True)
        failures += len(faults) + (not held)
    return failures


def _engine_faults(runtime: Runtime, tolerance: float) -> list[str]:
    network, problem = runtime.model.network, runtime.model.layout.frame([5, 6, 7], [8])
    prompts = np.random.default_rng(0).integers(4, size=(16, 3))
    (scored,) = runtime.scorer.score([Score(problem, prompts)])()
    (result,) = runtime.scorer.differentiate([Gradient(problem, prompts[0])])()

    ids = torch.tensor([[*prompt, *problem.after] for prompt in prompts], device=network.device)
    vectors = network.get_input_embeddings()(ids).requires_grad_()
    losses = -network(inputs_embeds=vectors).logits[:, -1].float().log_softmax(1)[:, 8]
    gradient = torch.autograd.grad(losses[0], vectors)[0][0, :3].float()
    gap = np.abs(scored.answer.loss - losses.detach().cpu().numpy()).max()
    cosine = float(torch.cosine_similarity(result.answer.gradient.flatten(), gradient.flatten(), 0))
    faults = [] if gap <= tolerance else [f"losses differ by {gap:.3g}"]
    return faults + (
        [] if cosine >= _LEAST_COSINE else [f"gradients have a cosine of {cosine:.3g}"]
    )


@torch.no_grad()
def _holds(network: Any, row: dict[str, Any]) -> bool:
    ids = torch.tensor([(row["prompt_ids"] or []) + row["state_ids"]], device=network.device)
    inputs = {"input_ids": ids}
    if row["prompt_embeddings"]:
        state = network.get_input_embeddings()(ids)
        prompt = torch.tensor([row["prompt_embeddings"]]).to(state)
        inputs = {"inputs_embeds": torch.cat([prompt, state], dim=1)}
    length = len(row["target_ids"])
    written = network.generate(**inputs, do_sample=False, max_new_tokens=length)
    return bool(written[0, -length:].tolist() == row["target_ids"])
