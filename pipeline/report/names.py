"""What a report calls each model, method and condition, and a model's colour in every figure."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pipeline.analysis.lineage import lineages
from pipeline.analysis.rows import SEARCH, Named, short_names
from pipeline.core.errors import InputError, suggest
from pipeline.report.wording import restriction
from pipeline.store.arm import Arm
from pipeline.store.kinds.registry import kind_of

# A family, or a run's checkpoints, has one hue, from light to dark in the study's order. The first
# four middles are Okabe and Ito's, which readers with any colour vision can tell apart.
HUES = (
    ("#62c3dc", "#0072b2", "#1a1a5e"),
    ("#f0b030", "#d55e00", "#7a1414"),
    ("#8fce6a", "#009e73", "#0a4a3a"),
    ("#eaa6c9", "#cc79a7", "#7d2a5c"),
    ("#b9a5ec", "#7455c4", "#37206e"),
    ("#cdb070", "#8c6d31", "#4a3612"),
    ("#b5b5b5", "#707070", "#2b2b2b"),
)
MARKERS = "osD^vPX<>"


def aliases(arms: Sequence[Arm], field: str) -> dict[str, str]:
    """What a user may call each model, method or condition, with its stored name."""
    stored = {getattr(arm, field): getattr(arm, field) for arm in arms}
    short = short_names(stored) if field == "model" else {}
    return {name: model for model, name in short.items()} | stored


def names_of(
    arms: Sequence[Arm], soft: set[str], renames: Sequence[str] = ()
) -> dict[str, dict[str, Named]]:
    """By column and stored name. `arms` are all of a study's, so that to show fewer changes no
    colour, and `soft` are the methods that find vectors.
    """
    short = short_names(arm.model for arm in arms)
    labels = {"model": dict(short), "method": _method_labels(arms, soft)}
    labels["condition"] = aliases([arm for arm in arms if arm.condition], "condition")
    _rename(labels, arms, renames)
    lines = lineages(short)
    groups = {m: own.family if own.step is None else f"{own.run}@" for m, own in lines.items()}
    models = {}
    for place, (model, lineage) in enumerate(lines.items()):
        kin = [each for each in groups if groups[each] == groups[model]]
        hue = list(dict.fromkeys(groups.values())).index(groups[model]) % len(HUES)
        depth = kin.index(model) / (len(kin) - 1) if len(kin) > 1 else 0.5
        look = {"colour": _shade(HUES[hue], depth), "marker": MARKERS[place % len(MARKERS)]}
        models[model] = Named(model, labels["model"][model], **look, hue=hue, **lineage._asdict())
    names = {field: {n: Named(n, label) for n, label in labels[field].items()} for field in SEARCH}
    for place, condition in enumerate(names["condition"].values()):
        hue, marker = place % len(HUES), MARKERS[place % len(MARKERS)]
        condition.look = {"colour": HUES[hue][1], "marker": marker, "hue": hue}
    names["model"] = models
    return names | {f"other_{field}": own for field, own in names.items()} | {"source": models}


def _method_labels(arms: Sequence[Arm], soft: set[str]) -> dict[str, str]:
    """A search is called by what it looks for, and by its method only where that leaves two."""
    searches = [arm for arm in arms if arm.first_pairs and not kind_of(arm).source]
    plain = "echo allowed" if any(map(restriction, searches)) else "token prompts"
    kinds = {
        arm.method: "soft prompts" if arm.method in soft else restriction(arm) or plain
        for arm in searches
    }
    for arm in searches:  # If its rule differs between folders, their conditions say so.
        if arm.method not in soft and kinds[arm.method] != (restriction(arm) or plain):
            kinds[arm.method] = arm.method
    counts = Counter(kinds.values())

    def label(method: str, kind: str) -> str:
        if counts[kind] == 1:
            return kind
        return method if kind == plain or kind.split()[0] in method else f"{method} ({kind})"

    return {arm.method: arm.method for arm in arms} | {m: label(m, k) for m, k in kinds.items()}


def _rename(labels: dict[str, dict[str, str]], arms: Sequence[Arm], given: Sequence[str]) -> None:
    known = {a: (f, name) for f in reversed(list(labels)) for a, name in aliases(arms, f).items()}
    for flag in given:
        # A sweep's label holds an equals sign of its own, as in `soft steps=2`.
        old = max((name for name in known if flag.startswith(f"{name}=")), key=len, default=None)
        if old is None and "=" in flag:
            name = flag.rpartition("=")[0]
            raise InputError(f"--rename: these results have no {name!r}. {suggest(name, known)}")
        if old is None or not (new := flag[len(old) + 1 :].strip()):
            raise InputError(f"--rename: {flag!r} gives no new name. Write it as gpt2=GPT-2.")
        field, name = known[old]
        labels[field][name] = new
    for field, own in labels.items():
        for label, count in Counter(own.values()).items():
            if count > 1 and given:
                raise InputError(f"--rename: two {field}s would be called {label!r}. Change one.")


def _shade(hue: Sequence[str], depth: float) -> str:
    channels = np.array([list(bytes.fromhex(colour[1:])) for colour in hue]).T
    return "#" + bytes(round(np.interp(depth, (0, 0.5, 1), each)) for each in channels).hex()
