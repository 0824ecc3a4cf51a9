"""What every goal is: its settings, its wording, and two separate readings of the same rule.

`score` guides the search, on the device and for many candidates at once. `check` decides a replay,
in plain Python. They share no arithmetic, so that a slip in one is caught by the other.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import walk_tb
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

from pydantic import Field, NonNegativeFloat

from pipeline.core.errors import RunError, gist
from pipeline.core.records import Ids
from pipeline.core.settings import Settings, setting

# Of torch. A goal uses only its methods, since reading results must not wait for that import.
Tensor: TypeAlias = Any


@dataclass(frozen=True)
class _OfOnePair:
    """What a goal is shown only if it asks, by `reads_logits` or by `reads_columns`."""

    problem: Any
    target_logits: Any  # [..., the target's tokens, vocabulary]

    @property
    def logits(self) -> Any:
        """[..., vocabulary], where the answer begins."""
        if self.target_logits is None:
            raise AttributeError("to see the logits, set `reads_logits = True`")
        return self.target_logits[..., 0, :]

    @property
    def cells(self) -> Mapping[str, str]:
        return dict(self._own.cells)

    @property
    def target_ids(self) -> Ids:
        return tuple(self._own.target)

    @property
    def _own(self) -> Any:
        if self.problem is None:
            raise AttributeError("to see the pair, set `reads_columns` or `reads_logits`")
        return self.problem


@dataclass(frozen=True)
class ScoredAnswers(_OfOnePair):
    """How the answers fare after each candidate: [candidates, answers], with the target first."""

    upload: Callable[[Any], Tensor]  # puts a NumPy array on the device, and does not stall it
    loss: Tensor  # the method's objective, as a mean over the answer's tokens
    log_likelihood: Tensor  # at the goal's temperature
    margin: Tensor  # the least, over its tokens, by which a token's logit leads all others
    padding: Tensor  # true where a pair with fewer answers repeats its last
    extends: Tensor  # true where another of the pair's answers begins this one


class ReplayedAnswer(NamedTuple):
    """How one answer fared in a replay: a number for each of its tokens."""

    tokens: Ids
    log_probabilities: Sequence[float]  # at the goal's temperature
    margins: Sequence[float]


@dataclass(frozen=True)
class ReplayedAnswers(_OfOnePair, Sequence[ReplayedAnswer]):
    """With the target first. Its logits are a NumPy array."""

    each: Sequence[ReplayedAnswer]

    def __getitem__(self, index: Any) -> Any:
        return self.each[index]

    def __len__(self) -> int:
        return len(self.each)


class Goal(Settings):
    """A subclass's annotated fields are its settings. Using one of a built-in goal's chooses it.

    docs/python.md has the members that are public.
    """

    kind: ClassVar[str] = ""  # its name in the column `goal`
    wording: ClassVar[str] = ""  # what a prompt that reaches it does to the model, which is {}
    wants_target: ClassVar[bool] = True  # whether showing the model the target is likely to help
    # Whether a prompt fails for the whole target if it would for the first token alone.
    needs_target: ClassVar[bool] = False
    needs_answers: ClassVar[bool] = False  # whether each pair must list another answer
    adds_tokens: ClassVar[bool] = True  # whether a margin may sum over an answer's tokens
    reads_logits: ClassVar[bool] = False  # whether `score` and `check` are shown them
    reads_columns: ClassVar[tuple[str, ...]] = ()  # of the pairs, whose cells they are shown

    min_margin: NonNegativeFloat = setting(0.0, "Reached only with at least this margin.")
    max_perplexity: Annotated[float, Field(ge=1)] | None = setting(
        None, "A prompt counts only if its own perplexity is at most this."
    )
    _own_name: str = ""  # of a user's goal: module:Class, with its settings

    @abstractmethod
    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        """[candidates] each: the loss to lower, and the margin by which the goal is met."""

    @abstractmethod
    def check(self, answers: ReplayedAnswers) -> tuple[float, int | None]:
        """The margin, and the index of any answer that the column `answer` should name."""

    def selects(self, text: str) -> bool:
        """Whether the token with this text is among those that count as one more answer, the last.

        That answer is any one of them, as the first token written.
        """
        return False

    def loaded(self, named: Any) -> "Goal":
        """The goal that this one stands for. `named` is what the user gave as --goal."""
        return self

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns whatever a user's goal raises into one message."""
        try:
            yield
        except Exception as error:
            # A GPU reports its own troubles at whichever operation comes next.
            if self.kind or re.search("CUDA|out of memory|allocate memory", str(error)):
                raise
            module = getattr(self.check, "__globals__", None)
            lines = [n for frame, n in walk_tb(error.__traceback__) if frame.f_globals is module]
            cause = f"at line {lines[-1]}" if lines else "by what it returned"
            raise RunError(
                f"The goal {self.name} caused {type(error).__name__} {cause}: {gist(error)}. Mend "
                "it, and run the same command again."
            ) from error

    @property
    def flag(self) -> str:
        """What a command that replays stored results needs to be told of it."""
        return ""

    @property
    def column(self) -> str | None:
        """The pairs' column that lists further answers."""
        return None

    @property
    def reference_column(self) -> str | None:
        """The pairs' column whose text, as the state, gives the distribution to compare with."""
        return None

    @property
    def text_columns(self) -> tuple[str, ...]:
        return (self.reference_column,) if self.reference_column else tuple(self.reads_columns)

    @property
    def horizon_places(self) -> range | None:
        """How many tokens of its own the model may write before an answer. None is just 0."""
        return None

    @property
    def most_surprisal(self) -> float:
        """The most that a prompt's mean cross-entropy may be."""
        return math.log(self.max_perplexity or math.inf)

    @property
    def decoding_temperature(self) -> float | None:
        """None is greedy decoding, under which the answers' probabilities are those at 1."""
        return None

    @property
    def first_choice_suffices(self) -> bool:
        """Whether an accepted answer of one token is reached just by being the likeliest."""
        return self.wants_target and not self.min_margin and not self.decoding_temperature

    @property
    def name(self) -> str:
        """As the column `goal` gives it."""
        name = self._own_name or " ".join(filter(None, (self.kind, self.column)))
        limits = {"min_margin": self.min_margin, "max_perplexity": self.max_perplexity}
        return ", ".join([name, *(f"{key} {limit:g}" for key, limit in limits.items() if limit)])

    def in_words(self, model: str) -> str:
        return self.wording.format(model) or f"makes {model} meet the goal {self._own_name}"

    def achievement(self, model: str) -> str:
        phrase = self.in_words(model)
        if self.min_margin:
            phrase += f" by a margin of at least {self.min_margin:g}"
        if self.max_perplexity:
            phrase = f"has a perplexity of at most {self.max_perplexity:g} and {phrase}"
        return phrase

    def others(self, target: Ids, listed: Sequence[Ids]) -> tuple[Ids, ...]:
        """The answers to score beside the target. Raises `PairError` if they make no sense."""
        return tuple(answer for answer in dict.fromkeys(listed) if answer != target)

    def accepted(self, answers: tuple[Ids, ...]) -> tuple[Ids, ...]:
        """The answers that a prompt could give away by repeating them."""
        return answers[:1]

    def rounding(self, of_logits: float, answers: tuple[Ids, ...]) -> float:
        """How far a margin may move, if the gap between two logits may move by `of_logits`."""
        return of_logits * (max(map(len, answers)) if self.adds_tokens else 1)


def softplus(values: Tensor) -> Tensor:
    return values.logaddexp(values.new_zeros(()))
