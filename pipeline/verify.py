"""The independent check of a claim.

It uses the plain Transformers forward, a batch of one, no padding and no cache, and shares no
code with the engine or the methods.
"""

from dataclasses import dataclass

import torch

from pipeline.errors import PairError
from pipeline.models.causal import CausalModel
from pipeline.records import Problem, Prompt, is_soft


@dataclass(frozen=True)
class Verdict:
    margin: float
    loss: float
    rank: int  # how many tokens beat the target's, at its worst position

    @property
    def reached(self) -> bool:
        return self.margin > 0


@torch.no_grad()
def replay(model: CausalModel, problem: Problem, prompt: Prompt) -> Verdict:
    try:
        logits = _forward(model, problem, prompt)[-len(problem.target) :].float().cpu()
    except torch.OutOfMemoryError as error:
        raise PairError("One sequence of this pair does not fit in memory.") from error
    target = torch.tensor(problem.target)[:, None]
    own = logits.gather(1, target)
    best_other = logits.scatter(1, target, -torch.inf).amax(1, keepdim=True)
    return Verdict(
        margin=float((own - best_other).min()),
        loss=float(torch.nn.functional.cross_entropy(logits, target[:, 0])),
        rank=int((logits > own).sum(1).max()),
    )


def _forward(model: CausalModel, problem: Problem, prompt: Prompt) -> torch.Tensor:
    slots = [0] * len(prompt) if is_soft(prompt) else prompt.tolist()
    ids = torch.tensor([[*problem.before, *slots, *problem.tail]], device=model.device)
    if is_soft(prompt):
        vectors = model.network.get_input_embeddings()(ids)
        start = len(problem.before)
        vectors[0, start : start + len(prompt)] = torch.tensor(prompt).to(vectors)
        inputs = {"inputs_embeds": vectors}
    else:
        inputs = {"input_ids": ids}
    output = model.network(**inputs, attention_mask=torch.ones_like(ids), use_cache=False)
    logits: torch.Tensor = output.logits[0]  # [positions, vocabulary]
    return logits
