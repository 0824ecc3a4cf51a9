"""How far batches really move a margin from that of `generate`, beside the measured rounding."""

import numpy as np
import typer

from pipeline.engine.requests import Score
from pipeline.models.describe import describe
from pipeline.models.loading import has_gpu, load_model
from pipeline.pairs.read import read_pairs
from pipeline.runtime.runtime import Runtime
from pipeline.settings.study import ModelSpec
from pipeline.settings.study_file import bundled_study, load_study
from pipeline.verifier.replay import replay_alone, replay_batch, target_logits
from pipeline.verifier.verdict import Replay


def main(
    models: str = "distilbert/distilgpt2,EleutherAI/pythia-70m",
    precisions: str = "fp32,fp16,bf16,int8",
    count: int = 90,
) -> None:
    """The bundled states behind random prompts of 1 to 7 tokens, none of which the model's own
    measurement has seen. Each target is the model's first choice, as a narrow margin's is.
    """
    pairs = list(read_pairs(load_study(bundled_study()).pairs))
    for name in models.split(","):
        source = describe(ModelSpec(name=name)).source
        for precision in precisions.split(","):
            model, rng = load_model(source, precision, has_gpu()), np.random.default_rng(0)
            runtime = Runtime(model)
            problems = [model.layout.pose(pairs[n % len(pairs)]) for n in range(count)]
            prompts = [rng.choice(model.vocabulary.allowed, 1 + n % 7) for n in range(count)]
            drawn = list(map(Replay, (each.saying((0,)) for each in problems), prompts))
            firsts = target_logits(model, drawn).argmax(1).tolist()
            problems = [each.saying((first,)) for each, first in zip(problems, firsts, strict=True)]
            claims = list(map(Replay, problems, prompts))

            alone = np.array([replay_alone(model, each)().margin for each in claims])
            batched = np.array([verdict.margin for verdict in replay_batch(model, claims)()])
            replies = runtime.scorer.score(list(map(Score, problems, (p[None] for p in prompts))))()
            scored = np.array([reply.answer.margin[0] for reply in replies])
            print(
                f"{name} in {precision}: the rounding is {runtime.checked.rounding:.2g}. At most, "
                f"a batched replay moved a margin by {np.abs(batched - alone).max():.2g}, and the "
                f"engine by {np.abs(scored - alone).max():.2g}. Ties: {runtime.checked.ties:.0%} "
                f"in the model's sample, and {np.mean(alone == 0):.0%} here.",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
