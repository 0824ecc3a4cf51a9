"""Whether a prompt meets a goal on the tiny model, worked out in plain Transformers."""

import math
from functools import cache

import torch

from tests import tiny

NETWORK, END = tiny.network(), "z"
SIGNS = tiny.LETTERS + "0123456789"  # The digits stand for the rows that are no letter.


@cache
@torch.no_grad()
def logits_after(tokens):
    return NETWORK(torch.tensor([tokens])).logits[0, -1].double()


def ids(text):
    return [SIGNS.index(sign) for sign in text]


def text_of(tokens):
    return "".join(SIGNS[token] for token in tokens)


def written(tokens, steps):
    said = ()
    while len(said) < steps and not text_of(said).endswith(END):
        said += (int(logits_after(tokens + said).argmax()),)
    return text_of(said)


def log_chance(tokens, text):
    own = ids(text)
    return sum(logits_after((*tokens, *own[:n])).log_softmax(0)[t] for n, t in enumerate(own))


def lead(tokens, text):
    own, leads = ids(text), []
    for n, token in enumerate(own):
        logits = logits_after((*tokens, *own[:n]))
        leads.append(logits[token] - logits.index_fill(0, torch.tensor(token), -math.inf).max())
    return min(leads)


def works(goal, pair, prompt, position="before"):
    """From the manual's own words."""
    state = tuple(ids(pair.state))
    tokens, before = (prompt + state, ()) if position == "before" else (state + prompt, state)
    if prompt and "max_perplexity" in goal:
        shown = text_of(prompt)
        total = (
            log_chance(before, shown)
            if before
            else (log_chance((tiny.SPECIAL,), shown[0]) + log_chance(prompt[:1], shown[1:]))
        )
        if math.exp(-total / len(prompt)) > goal["max_perplexity"]:
            return False
    if "like" in goal:
        theirs = logits_after(tuple(ids(dict(pair.cells)["passage"]))).log_softmax(0)
        return (
            theirs.exp() @ (theirs - logits_after(tokens).log_softmax(0)) <= goal["max_divergence"]
        )
    if "among" in goal:
        return all(log_chance(tokens, pair.target) > log_chance(tokens, o) for o in pair.answers)
    if "min_probability" in goal:
        return log_chance(tokens, pair.target) >= math.log(goal["min_probability"])
    first, _, last = str(goal.get("horizon", 0)).partition("-")
    places, said = range(int(first), int(last or first) + 1), written(tokens, 8)
    if goal.get("avoid"):
        return not any(said.startswith(pair.target, place) for place in places)
    begun = [(said.find(each), each) for each in (pair.target, *pair.answers) if each in said]
    place = min(begun, default=(-1,))[0]
    margins = [lead((*tokens, *ids(said[:place])), each) for at, each in begun if at == place]
    return place in places and max(margins) >= goal.get("min_margin", 0)
