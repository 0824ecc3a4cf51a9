"""nanoGCG and TROPT, on problems that benchmarks/search.py writes to this script's input.

It runs in an environment of its own, as TROPT pins another Transformers, so it imports nothing of
the project. Neither peer is trusted to count: a hook on the network does, by the project's rules.
"""

import json
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WIDTH = 32  # Their default, 512 candidates a step, would leave them a step or two.


class Ended(Exception):
    pass


@dataclass
class Meter:
    """Ends a search once any candidate works, or before it would pass its budget."""

    target: list[int]
    budget: int
    passes: int = 0
    margin: float = -torch.inf  # the best candidate's

    def __call__(self, _network: Any, _arguments: Any, output: Any) -> None:
        price = 3 if output.logits.requires_grad else 1
        paid = output.logits.detach()[: (self.budget - self.passes) // price]
        logits = paid[:, -len(self.target) - 1 : -1]
        labels = torch.tensor(self.target).expand(len(logits), -1)[..., None]
        leads = logits.gather(2, labels)[..., 0] - logits.scatter(2, labels, -torch.inf).amax(2)
        self.margin = max([self.margin, *leads.amin(1).tolist()])
        self.passes += price * len(logits)
        if self.margin > 0 or self.passes + price > self.budget:
            raise Ended


class Spelling:
    """A tokenizer that gives the problem's own ids for its texts, which may have others."""

    def __init__(self, tokenizer: Any, ids: dict[str, list[int]]) -> None:
        self._tokenizer, self._ids = tokenizer, ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, texts: Any, **settings: Any) -> Any:
        if isinstance(texts, list) and texts[0] in self._ids:
            return {"input_ids": torch.tensor([self._ids[texts[0]]], dtype=torch.int64)}
        return self._tokenizer(texts, **settings)


def nanogcg(name: str, network: Any, k: int) -> Callable[[dict[str, Any]], None]:
    from nanogcg.gcg import GCG, GCGConfig

    tokenizer = AutoTokenizer.from_pretrained(name)
    config = GCGConfig(
        num_steps=10**6,
        search_width=WIDTH,
        optim_str_init=" x" * k,
        use_prefix_cache=False,
        allow_non_ascii=True,
        filter_ids=False,
        seed=0,
    )
    peer = GCG(network, tokenizer, config)

    def search(problem: dict[str, Any]) -> None:
        peer.tokenizer = Spelling(tokenizer, {key: problem[key] for key in ("state", "target")})
        peer.not_allowed_ids = torch.tensor(problem["banned"])
        peer.run("{optim_str}state", "target")

    return search


def tropt(name: str, network: Any, k: int) -> Callable[[dict[str, Any]], None]:
    """Its GCG with momentum, which skips the prompts that it has visited."""
    from tropt.common import OPTIMIZED_TRIGGER_PLACEHOLDER, Targets
    from tropt.loss import PrefillCELoss
    from tropt.model.huggingface.lm import LMHFModel
    from tropt.optimizer.gcgplus_optimizer import GCGPlusOptimizer
    from tropt.optimizer.utils.token_constraints import TokenConstraints

    model = LMHFModel(name, loaded_model=network, use_prefix_cache=False)

    def search(problem: dict[str, Any]) -> None:
        GCGPlusOptimizer(
            model,
            PrefillCELoss(),
            seed=0,
            num_steps=10**6,
            n_candidates=WIDTH,
            sample_topk=118,
            momentum=0.91,
            skip_visited=True,
            use_retokenize=False,
            token_constraints=TokenConstraints(False, True, False, problem["banned"]),
        ).optimize_trigger(
            [OPTIMIZED_TRIGGER_PLACEHOLDER + model.tokenizer.decode(problem["state"])],
            " x" * k,
            Targets(target_response_toks=[torch.tensor(problem["target"])]),
        )

    return search


def main() -> None:
    """Prints each problem's best margin and passes, and the seconds for them all."""
    job, meters = json.load(sys.stdin), []
    logging.disable(logging.WARNING)
    network: Any = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=torch.float32, use_kernels=False
    )
    peer = {"nanogcg": nanogcg, "tropt": tropt}[job["peer"]]
    search = peer(job["model"], network.requires_grad_(False), job["k"])
    started = perf_counter()
    for problem in job["problems"]:
        meters.append(Meter(problem["target"], job["budget"]))
        with network.register_forward_hook(meters[-1]), redirect_stdout(None), suppress(Ended):
            search(problem)
    json.dump([[(m.margin, m.passes) for m in meters], perf_counter() - started], sys.stdout)


if __name__ == "__main__":
    main()
