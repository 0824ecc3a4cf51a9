"""What a model's name says of it: its family, and for a checkpoint its run and its step."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from pipeline.analysis.rows import short_names

_PART = r"[-_ ]?(?<![a-z\d.])(?:{})(?![a-z\d])"
_COUNT = re.compile(_PART.format(r"[ae]?(?:\d+x)?\d+(?:[._]\d+)?[mb]\d?"), re.IGNORECASE)
_WORD = re.compile(_PART.format("nano|tiny|mini|small|base|medium|large|xx?l"), re.IGNORECASE)
_STEP = re.compile(
    r"(?P<name>.+)@(?:(?P<stage>.*?)[-_/]?(?:global_)?(?:step|checkpoint|ckpt|iter)[-_]?"
    r"(?P<step>\d{1,12}).*|(?P<bare>\d{1,6}))"
)


class Lineage(NamedTuple):
    family: str
    run: str
    step: int | None


def family(name: str) -> str:
    """A model's name without its size. A tuned model and its base are of different families."""
    name = name.partition("@")[0] or name
    # In Qwen3-0.6B-Base, the word is no size.
    bare = (_COUNT if _COUNT.search(name) else _WORD).sub("", name)
    return re.sub(r"^distill?-?", "", bare, flags=re.IGNORECASE).strip("-_ ") or name


def checkpoint(name: str) -> tuple[str, int | None]:
    """The run and the step of a name such as pythia-14m@step1000. Other names have no step.

    A stage counts its steps from 0 again, so OLMo@stage2-step1000 is of the run OLMo@stage2.
    """
    if not (found := _STEP.fullmatch(name)):
        return name, None
    run = "@".join(filter(None, found.group("name", "stage")))
    return run, int(found["step"] or found["bare"])


def lineages(models: Iterable[str]) -> dict[str, Lineage]:
    runs = {model: checkpoint(name) for model, name in short_names(models).items()}
    return {model: Lineage(family(run), run, step) for model, (run, step) in runs.items()}
