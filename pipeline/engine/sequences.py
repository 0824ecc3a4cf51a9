"""The candidates of a round's requests, as one table of sequences that batches are cut from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from pipeline.core.records import Problem, Tokens
from pipeline.engine.batch import Batch
from pipeline.engine.batcher import TOKENS_PER_READ
from pipeline.engine.requests import Objective, Score

# What the sequences of one context share. A context is a problem, a prompt length and an objective.
_CONTEXT = np.dtype(
    [(name, np.int64) for name in ("length", "start", "k", "target", "decoded")]
    + [("fluency", np.float32), ("min_margin", np.float32), ("term", np.int64)]
)


@dataclass(frozen=True)
class ContinuedProblem(Problem):
    """What is left of a problem after its `opening`. All problems of a batch have the same one."""

    opening: tuple[int, ...] = ()

    @classmethod
    def of(cls, problem: Problem, opening: tuple[int, ...]) -> "ContinuedProblem":
        whole = {field.name: getattr(problem, field.name) for field in fields(Problem)}
        whole["before"] = problem.before[len(opening) :]
        return cls(**whole, opening=opening)


@dataclass(frozen=True)
class Queries:
    """What is asked of a batch: for each candidate, one label at each position that is read.

    Candidates of one state may share a row and differ in their last label.
    """

    starts: Tokens  # [candidates], where each one's entries begin
    first_tokens: Tokens  # [candidates], of their prompts
    reads: Tokens  # [entries], among the batch's reads
    labels: Tokens  # [entries]
    contexts: Tokens  # [entries]
    offsets: Tokens  # [entries], within the target; negative where the prompt is read


class Sequences:
    """Rows are sorted by length, so that a batch needs little padding, and then by prompt, so that
    neighbours share prefixes. Requests that differ only in the last token of their targets share
    the rows that they have in common, unless they have different `owners`.
    """

    def __init__(self, requests: Sequence[Score], owners: Tokens | None = None) -> None:
        numbers: dict[object, int] = {}
        apart = [0] * len(requests) if owners is None else owners.tolist()
        keys = zip(map(_context_of, requests), apart, strict=True)
        numbered = [numbers.setdefault(key, len(numbers)) for key in keys]
        self._set_contexts([requests[i] for i in np.unique(numbered, return_index=True)[1]])

        counts = [len(request.prompts) for request in requests]
        contexts = np.repeat(numbered, counts)
        prompts = _padded([request.prompts for request in requests], self.contexts["k"][contexts])
        # The candidates, as they were asked, in the order of the rows.
        self.order = np.lexsort([*prompts.T[::-1], contexts, self.contexts["length"][contexts]])
        self.places = self.order.argsort()  # and where each of them has gone
        contexts, prompts = contexts[self.order], prompts[self.order]
        is_new = np.ones(len(prompts), bool)
        is_new[1:] = (contexts[1:] != contexts[:-1]) | (prompts[1:] != prompts[:-1]).any(1)

        self.rows = is_new.cumsum() - 1  # [candidates]
        self.row_contexts, self.prompts = contexts[is_new], prompts[is_new]
        self._last_labels = np.repeat([r.problem.target[-1] for r in requests], counts)[self.order]

    @property
    def weights(self) -> Tokens:
        """[rows]: what each takes of a batch's tokens."""
        shape = self.contexts
        reads = shape["target"] + shape["k"] * (shape["fluency"] > 0)
        weights: Tokens = (shape["length"] + TOKENS_PER_READ * reads)[self.row_contexts]
        return weights

    def batch(self, rows: slice) -> Batch:
        contexts, prompts = self.row_contexts[rows], self.prompts[rows]
        shape = self.contexts[contexts, None]  # [rows, 1]
        columns = np.arange(shape["length"].max())
        filled = columns < shape["length"]
        within_prompt = columns - shape["start"]
        slots = (within_prompt >= 0) & (within_prompt < shape["k"])
        ids = self._templates[contexts, : len(columns)]
        ids[slots] = prompts[np.arange(prompts.shape[1]) < shape["k"]]
        read = filled & (columns >= shape["length"] - shape["target"])
        read[:, :-1] |= slots[:, 1:] & (shape["fluency"] > 0)
        return Batch(ids, filled, slots, read, shape["decoded"][:, 0], self._opening)

    def queries(self, rows: slice, batch: Batch) -> Queries:
        asked = slice(*np.searchsorted(self.rows, [rows.start, rows.stop]))
        own_rows, reads_in_row = self.rows[asked] - rows.start, batch.read.sum(1)
        counts = reads_in_row[own_rows]
        ends = counts.cumsum()
        from_end = np.arange(ends[-1]) - ends.repeat(counts)  # -1 at each candidate's last
        reads = reads_in_row.cumsum()[own_rows].repeat(counts) + from_end
        labels = np.roll(batch.ids, -1, axis=1)[batch.read][reads]
        labels[ends - 1] = self._last_labels[asked]
        contexts = self.row_contexts[rows][own_rows].repeat(counts)
        offsets = self.contexts["target"][contexts] + from_end
        first_tokens = self.prompts[rows][own_rows, :1].sum(1)  # 0 with no prompt
        return Queries(ends - counts, first_tokens, reads, labels, contexts, offsets)

    def _set_contexts(self, requests: Sequence[Score]) -> None:
        first = requests[0].problem
        self._opening = first.opening if isinstance(first, ContinuedProblem) else ()
        self.objectives = [request.objective for request in requests]
        self.contexts = np.array([_shape_of(request) for request in requests], _CONTEXT)
        lengths = self.contexts["length"][:, None]
        self._templates = np.zeros((len(requests), lengths.max()), np.int64)
        self._templates[np.arange(lengths.max()) < lengths] = [
            token
            for request in requests
            for token in request.problem.before
            + (0,) * request.prompts.shape[1]
            + request.problem.tail
        ]


def _context_of(request: Score) -> object:
    problem, k = request.problem, request.prompts.shape[1]
    asked = request.objective, problem.goal.min_margin
    return problem.before, problem.tail, len(problem.target), k, *asked


def _shape_of(request: Score) -> tuple[float, ...]:
    problem, k, objective = request.problem, request.prompts.shape[1], request.objective
    fluency = 0.0 if problem.decoder_prefix else objective.fluency
    sizes = problem.length(k), len(problem.before), k, len(problem.target), problem.decoded
    return (*sizes, fluency, problem.goal.min_margin, _term_of(objective))


def _term_of(objective: Objective) -> int:
    """Which of the cross-entropy, the margin loss and the divergence is taken at the target."""
    return 2 if objective.reference is not None else int(objective.loss == "margin")


def _padded(prompts: Sequence[Tokens], lengths: Tokens) -> Tokens:
    padded = np.zeros((len(lengths), lengths.max()), np.int64)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.concatenate(prompts, axis=None)
    return padded
