"""The settings of `reach explore` and of each probe. Their docstrings are the commands' help."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from pipeline.config import USUAL_LENGTHS, Lengths, Settings, Text, setting


class Probe(Settings):
    table: ClassVar[str]  # and the name of its module
    subject: ClassVar[str] = "text"  # what it takes
    needs_subject: ClassVar[bool] = True


class Explore(Probe):
    """Map the tokens that prompts can make a model say after a state."""

    table: ClassVar[str] = "explore"
    subject: ClassVar[str] = "state"

    method: Literal["auto", "random"] = setting("auto", "auto (the default), or random prompts.")
    lengths: Lengths = setting(USUAL_LENGTHS, "Prompt lengths. Default: 1,2,3,4,6,8,10.")
    budget: Annotated[int, Field(ge=2)] = setting(5000, "For each state. Default: 5000.")


class EmbeddingStatistics(Probe):
    """The spread of each dimension, and each token's norm and mean distance to the others.

    With a text, only its tokens are measured.
    """

    table: ClassVar[str] = "embeddings"
    needs_subject: ClassVar[bool] = False


class Encode(Probe):
    """Find input vectors from which the model writes a whole text."""

    table: ClassVar[str] = "encode"

    vectors: PositiveInt = setting(1, "How many. Default: 1.")
    prefixes: Lengths = setting((), "Also try the text's first so many tokens.")
    steps: PositiveInt = setting(1000, "The most for one text. Default: 1000.")
    patience: PositiveInt = setting(100, "Stop after so many steps with no gain. Default: 100.")
    rate: PositiveFloat | None = setting(None, "Adam's. Default: scaled to the embeddings.")


class Depth(Probe):
    """A probe of the model's first blocks."""

    blocks: PositiveInt | None = setting(None, "How many blocks to go through. Default: all.")
    head: bool = setting(False, "Put the final norm and the head after them.")
    untrained: bool = setting(False, "Use fresh random weights, drawn from the seed.")
    projection: Literal["pinv", "dot", "l2", "cosine"] = setting(
        "pinv", "How vectors are read as tokens: pinv (the default), dot, l2 or cosine."
    )
    optimiser: Literal["adam", "normalised", "plain"] = setting(
        "adam", "adam (the default), normalised or plain gradient descent."
    )
    rate: PositiveFloat | None = setting(None, "The first step's. Default: scaled to the model.")
    distance: Literal["l1", "l2"] = setting("l1", "Between outputs: l1 (the default) or l2.")


class Invert(Depth):
    """Recover a text from a block's output, by descent on the input."""

    table: ClassVar[str] = "invert"

    steps: PositiveInt = setting(500, "Default: 500.")
    mix: Annotated[float, Field(ge=0, le=1)] = setting(
        0.0, "The share of the true input in the start. Default: 0, pure noise."
    )
    shift: PositiveFloat = setting(0.05, "The noise of the input to compare with. Default: 0.05.")


class Walk(Depth):
    """Move the input while trying to keep a block's output."""

    table: ClassVar[str] = "walk"

    kind: Literal["orthogonal", "clamped", "both"] = setting(
        "both", "orthogonal, clamped or both (the default)."
    )
    steps: PositiveInt = setting(50, "Default: 50.")
    stride: PositiveFloat = setting(0.05, "Of a step, in embedding lengths. Default: 0.05.")
    corrections: NonNegativeInt = setting(10, "Descent steps in a clamped step. Default: 10.")
    float64: bool = setting(False, "Load the model in float64.")


class Lens(Probe):
    """Read each layer and position as a token, and cut the context to its last tokens."""

    table: ClassVar[str] = "lens"

    prompt: Text | None = setting(None, "Also read the text behind this prompt.")


class AttentionBound(Probe):
    """Bound how far a prompt can turn each attention head's output."""

    table: ClassVar[str] = "attention_bound"

    lengths: Lengths = setting((1, 4, 10), "Prompt lengths. Default: 1,4,10.")
    norm: PositiveFloat | None = setting(
        None, "The longest control row. Default: the longest that the block's norm can give."
    )


PROBES: dict[str, type[Probe]] = {
    "embeddings": EmbeddingStatistics,
    "encode": Encode,
    "invert": Invert,
    "walk": Walk,
    "lens": Lens,
    "attention-bound": AttentionBound,
}
