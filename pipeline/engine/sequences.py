"""Turns a round's candidates into token sequences, and cuts batches out of them.

As in GCG, a candidate is scored by one forward over `before + prompt + after + target[:-1]`, whose
last positions predict the target. Three things make that cheaper:

- All sequences of a request are the same but for the prompt. That part, its *template*, is held
  once, and prompts are written into its slots as a batch is cut.
- The model never reads the target's last token. So candidates of pairs with one state, and one
  prompt, share a *row*, and differ only in the label that is looked up at its end.
- Rows are sorted by length, so that a batch needs little padding, and then by prompt, so that
  neighbours share prefixes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.core.records import Ids, Tokens
from pipeline.engine.batcher import TOKENS_PER_READ
from pipeline.engine.requests import Score, reads_prompt

_TEMPLATE = np.dtype(
    [
        ("length", np.int64),
        ("prompt_start", np.int64),
        ("k", np.int64),
        ("target_length", np.int64),
        ("decoded", np.int64),  # how many of its last tokens go to a separate decoder
        ("reads_prompt", bool),  # whether the positions that predict the prompt are read too
        ("min_margin", np.float32),
        ("temperature", np.float32),  # 0 for greedy decoding
        ("margin_loss", bool),  # in place of the cross-entropy
        ("imitates", bool),  # whether the divergence from a reference stands in for either
    ]
)


@dataclass(frozen=True)
class Batch:
    """It is padded on the right, which a causal model cannot see."""

    ids: Tokens  # [rows, length]
    filled: NDArray[np.bool_]  # [rows, length], false on padding
    slots: NDArray[np.bool_]  # [rows, length], true at the prompt, where vectors may stand in
    read: NDArray[np.bool_]  # [rows, length], true where logits are wanted
    decoded: Tokens  # [rows], how many of each row's last tokens go to a separate decoder
    opening: tuple[int, ...] = ()  # stands before every row; only the packed forward takes one

    @classmethod
    def after(cls, context: Ids, tokens: Tokens) -> "Batch":
        """A row for each token after the context, with no prompt, that is read at its end."""
        ids = np.column_stack([np.tile(np.array(context, np.int64), (len(tokens), 1)), tokens])
        columns = np.indices(ids.shape)[1]
        return cls(ids, columns >= 0, columns < 0, columns == len(context), np.zeros_like(tokens))


@dataclass(frozen=True)
class Labels:
    """The tokens to look up in a batch's logits: for each candidate, one at each read position."""

    starts: Tokens  # [candidates], the index of each one's first label
    first_tokens: Tokens  # [candidates], of their prompts
    tokens: Tokens  # [labels]
    reads: Tokens  # [labels], the row of the logits
    templates: Tokens  # [labels]
    offsets: Tokens  # [labels], the place in the target; negative for a token of the prompt


class Sequences:
    def __init__(
        self, requests: Sequence[Score], owners: Tokens | None = None, opening: Ids = ()
    ) -> None:
        """Requests with different `owners` share no row. The `opening` is left out of every row."""
        self._opening = opening
        self.keep_logits = any(request.problem.goal.reads_logits for request in requests)
        numbers: dict[object, int] = {}
        apart = [0] * len(requests) if owners is None else owners.tolist()
        keys = zip(map(_template_key, requests), apart, strict=True)
        numbered = [numbers.setdefault(key, len(numbers)) for key in keys]
        self._set_templates([requests[i] for i in np.unique(numbered, return_index=True)[1]])

        counts = [len(request.prompts) for request in requests]
        templates = np.repeat(numbered, counts)
        prompts = _padded([each.prompts for each in requests], self.templates["k"][templates])
        # The candidates in sorted order, and for each candidate its place in that order.
        self.order = np.lexsort([*prompts.T[::-1], templates, self.templates["length"][templates]])
        self.places = self.order.argsort()
        templates, prompts = templates[self.order], prompts[self.order]
        is_new = np.ones(len(prompts), bool)
        is_new[1:] = (templates[1:] != templates[:-1]) | (prompts[1:] != prompts[:-1]).any(1)

        self.rows = is_new.cumsum() - 1  # the row of each sorted candidate
        self.row_templates, self._prompts = templates[is_new], prompts[is_new]
        self._last_labels = np.repeat([r.problem.target[-1] for r in requests], counts)[self.order]

    @property
    def weights(self) -> Tokens:
        """[rows]: what each takes of a batch's tokens."""
        shape = self.templates
        reads = shape["target_length"] + shape["k"] * shape["reads_prompt"]
        weights: Tokens = (shape["length"] + TOKENS_PER_READ * reads)[self.row_templates]
        return weights

    def batch(self, rows: slice) -> Batch:
        templates, prompts = self.row_templates[rows], self._prompts[rows]
        shape = self.templates[templates, None]  # [rows, 1]
        columns = np.arange(shape["length"].max())
        filled = columns < shape["length"]
        slots = (columns >= shape["prompt_start"]) & (columns < shape["prompt_start"] + shape["k"])
        ids = self._template_ids[templates, : len(columns)]
        ids[slots] = prompts[np.arange(prompts.shape[1]) < shape["k"]]
        read = filled & (columns >= shape["length"] - shape["target_length"])
        read[:, :-1] |= slots[:, 1:] & shape["reads_prompt"]
        return Batch(ids, filled, slots, read, shape["decoded"][:, 0], self._opening)

    def labels(self, rows: slice, batch: Batch) -> Labels:
        candidates = slice(*np.searchsorted(self.rows, [rows.start, rows.stop]))
        own_rows, reads_in_row = self.rows[candidates] - rows.start, batch.read.sum(1)
        counts = reads_in_row[own_rows]
        ends = counts.cumsum()
        from_end = np.arange(ends[-1]) - ends.repeat(counts)  # -1 at each candidate's last label
        reads = reads_in_row.cumsum()[own_rows].repeat(counts) + from_end
        # A position's label is the row's next token, except at the end of the row.
        tokens = np.roll(batch.ids, -1, axis=1)[batch.read][reads]
        tokens[ends - 1] = self._last_labels[candidates]
        templates = self.row_templates[rows][own_rows].repeat(counts)
        offsets = self.templates["target_length"][templates] + from_end
        first_tokens = self._prompts[rows][own_rows, :1].sum(1)  # 0 with no prompt
        return Labels(ends - counts, first_tokens, tokens, reads, templates, offsets)

    def _set_templates(self, requests: Sequence[Score]) -> None:
        cut = len(self._opening)
        self.objectives = [request.objective for request in requests]
        self.selected = [request.problem.selected for request in requests]
        self.templates = np.array([_template(request, cut) for request in requests], _TEMPLATE)
        ids = [
            r.problem.before[cut:] + (0,) * r.prompts.shape[1] + r.problem.tail for r in requests
        ]
        self._template_ids = _padded(ids, self.templates["length"])


def _template_key(request: Score) -> object:
    problem, k = request.problem, request.prompts.shape[1]
    goal = problem.goal
    asked = (
        request.objective.key,
        goal.max_perplexity,
        goal.min_margin,
        goal.decoding_temperature,
        id(problem.selected),
    )
    return problem.before, problem.tail, len(problem.target), k, *asked


def _template(request: Score, cut: int) -> tuple[float, ...]:
    problem, k, objective = request.problem, request.prompts.shape[1], request.objective
    sizes = problem.length(k) - cut, len(problem.before) - cut, k, len(problem.target)
    loss = objective.loss == "margin", objective.reference is not None
    goal = problem.goal.min_margin, problem.goal.decoding_temperature or 0.0
    return *sizes, problem.decoded, reads_prompt(problem, objective), *goal, *loss


def _padded(parts: Sequence[Tokens | Ids], lengths: Tokens) -> Tokens:
    """The tokens of all parts, as rows of those lengths with zeros on the right."""
    padded = np.zeros((len(lengths), lengths.max()), np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.concatenate(parts, axis=None)
    return padded
