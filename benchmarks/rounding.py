"""How far a batch moves a margin from that of `generate`, beside the band that is checked alone."""

import numpy as np
import typer

from pipeline.models.loading import has_gpu, load_model
from pipeline.models.source import describe
from pipeline.pairs.read import read_pairs
from pipeline.runtime.runtime import Runtime
from pipeline.settings.study import ModelSpec
from pipeline.settings.study_file import bundled_study, load_study
from pipeline.verifier.replay import Replay, replay_alone, replay_batch


def main(
    models: str = "distilbert/distilgpt2,EleutherAI/pythia-70m",
    precisions: str = "fp32,fp16,bf16,int8",
    count: int = 30,
) -> None:
    """The bundled pairs, behind random prompts of 0 to 7 tokens."""
    pairs = list(read_pairs(load_study(bundled_study()).pairs))
    for name in models.split(","):
        source = describe(ModelSpec(name=name)).source
        for precision in precisions.split(","):
            model, rng = load_model(source, precision, has_gpu()), np.random.default_rng(0)
            claims = [
                Replay(
                    model.layout.pose(pairs[i % len(pairs)]),
                    rng.choice(model.vocabulary.allowed, i % 8),
                )
                for i in range(count)
            ]
            batched = [verdict.margin for verdict in replay_batch(model, claims)()]
            moved = np.abs(
                np.array([replay_alone(model, each).margin for each in claims]) - batched
            )
            print(
                f"{name} in {precision}: moved by {moved.mean():.2g} on average and "
                f"{moved.max():.2g} at most; the band is {Runtime(model).traits.band:.2g}",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
