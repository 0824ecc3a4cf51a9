"""Where the prompt and the state stand in a model's input, and what stands around them.

A framing's slots are filled to give a message, which the tokenizer's marks or a chat template then
surround. That is tokenized as one text, with no prompt, and cut where the prompt's slot was.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from pipeline.core.errors import PairError
from pipeline.core.records import Ids, Pair
from pipeline.goals.goal import Goal
from pipeline.goals.problem import SAY, Problem
from pipeline.models.chat import Cells, Chat, sample_cells
from pipeline.models.vocabulary import Vocabulary, shared_prefix
from pipeline.settings.framing import PROMPT, STATE, Framing, fill

_SPACES_BESIDE_MARKS = re.compile(r"^ +| +(?=<(?:extra_id_\d+|/s)>)|(?<=\d>) +")


class Layout:
    """For a causal model: the target follows the message, or opens the reply in a chat."""

    def __init__(self, vocabulary: Vocabulary, framing: Framing) -> None:
        self.vocabulary, self.framing = vocabulary, framing
        self.chat = Chat(vocabulary, framing) if framing.chat else None
        self._slots = framing.message_slots
        self._prompt_at = [name for _, name in self._slots].index(PROMPT)
        self._marks = ((), ()) if self.chat else self._tokenizers_marks()
        self._sample = tuple(sample_cells(framing).items())
        self._framed = lru_cache(maxsize=256)(self._frame_state)  # Many pairs share a state.
        self.opening, self.closing = self._marks
        if self.chat:
            opening, closing = self.chat.surroundings()
            self.opening = self.started(vocabulary.encode(opening))
            self.closing = vocabulary.encode_continuation(closing)

    @property
    def opens_with_prompt(self) -> bool:
        return not self.opening and self._slots[0] == ("", PROMPT)

    def pose(self, pair: Pair, goal: Goal = SAY) -> Problem:
        """A goal with a reference needs no target. `search/posing.py` completes such a problem."""
        if goal.reference_column:
            return self._with_reference(pair, goal)
        problem = self._with_target(pair)
        listed = (replace(pair, target=answer, target_ids=None) for answer in pair.answers)
        others = goal.others(problem.target, [self._with_target(each).target for each in listed])
        return replace(problem, goal=goal, others=others, selected=self.vocabulary.selected(goal))

    def _with_reference(self, pair: Pair, goal: Goal) -> Problem:
        problem = self._with_target(pair) if pair.target or pair.target_ids else self._asked(pair)
        text = dict(pair.cells)[str(goal.reference_column)]
        if self.framing.stateless:  # The prompt alone stands for the text.
            framed = self.typed(problem, text)
        else:
            framed = self._asked(replace(pair, state=text, state_ids=None))
        return replace(problem, goal=goal, reference_input=replace(framed, target=(0,)))

    def _asked(self, pair: Pair) -> Problem:
        """With no target."""
        if self.framing.stateless:
            framed = self._framed("", None, pair.cells)
        else:
            framed = self._framed(pair.state, tuple(pair.state_ids or ()) or None, pair.cells)
            self.check_tokens("state", framed.state)
        self.check_tokens("model's input", _context(framed))
        return framed

    def _with_target(self, pair: Pair) -> Problem:
        framed = self._asked(pair)
        target = pair.target_ids or self._encode_target(framed, pair.target or "")
        self.check_tokens("target", target)
        if ends := self.vocabulary.ends.intersection(target[:-1]):
            raise PairError(
                f"The target goes on past the end token {self.vocabulary.decode([min(ends)])!r}, "
                "where the model stops writing. End the target there."
            )
        return replace(framed, target=tuple(target))

    def frame(self, state: Sequence[int], target: Sequence[int]) -> Problem:
        """A problem from ids alone. With no pair, each column's slot gets a sample text."""
        return replace(self._framed(None, tuple(state), self._sample), target=tuple(target))

    def prompt_text(self, problem: Problem, prompt: Sequence[int]) -> str:
        """The text to type in the prompt's slot, so that the input reads as it does with its ids.

        A token may carry the space before its word. Where the token after the prompt has a space
        that the text after the slot lacks, as SentencePiece's first has, the prompt ends with it.
        """
        if not len(prompt):
            return ""
        vocabulary = self.vocabulary
        left, right = self._around_slot(_cells(problem, self.state_text(problem)))
        spaces = _leading_space(right)
        following = vocabulary.decode_continuation(problem.after[: len(spaces) + 2])
        read = _leading_space(following)
        gap = read.removesuffix(spaces) if right.strip() and read.endswith(spaces) else ""
        if not left and not self.chat:
            return vocabulary.decode(prompt) + gap
        own = vocabulary.decode_continuation(prompt)
        return own[len(gap) :] + gap if own.startswith(gap) else own

    def typed(self, problem: Problem, prompt: str) -> Problem:
        """The problem with this text in the prompt's slot, so that all tokenizes as one text."""
        if not prompt:
            return replace(problem, before=(), after=problem.before + problem.after)
        cells = _cells(problem, self.state_text(problem))
        ids = self._encode(prompt.join(self._around_slot(cells)), cells)
        typed = (*self._opened(ids), *self._marks[1])
        return replace(problem, before=(), after=typed, unprompted=self._stand_in(typed))

    def state_text(self, problem: Problem) -> str:
        return self.vocabulary.decode(problem.state) if problem.message is None else problem.message

    def target_text(self, problem: Problem) -> str:
        return self.vocabulary.decode_after(_context(problem), problem.target)

    def check_tokens(self, side: str, ids: Sequence[int]) -> None:
        if not ids:
            raise PairError(f"The {side} has no tokens under this tokenizer.")
        if max(ids) >= self.vocabulary.rows:
            raise PairError(f"The {side} holds token {max(ids)}, which the model lacks.")

    def started(self, ids: Sequence[int]) -> Ids:
        """With or without the beginning-of-sequence token, if the study says which."""
        bos = None if self.framing.bos is None else self.vocabulary.tokenizer.bos_token_id
        if bos is None:
            return tuple(ids)
        rest = ids[1:] if ids and ids[0] == bos else ids
        return (bos, *rest) if self.framing.bos else tuple(rest)

    def _frame_state(
        self, text: str | None, ids: Ids | None, named: tuple[tuple[str, str], ...]
    ) -> Problem:
        """A problem that still lacks its target."""
        state = tuple(self.vocabulary.encode(text or "")) if ids is None else ids
        message = self._message_of(text, ids)
        if message is not None:
            before, after = self._cut(dict(named) | {STATE: message})
        else:
            before, after = self._spliced(state, dict(named))
        decoder, unprompted = self._decoder_prefix(before + after), self._stand_in(before + after)
        return Problem(
            before, after, (), state, decoder, message, unprompted=unprompted, cells=named
        )

    def _message_of(self, text: str | None, ids: Ids | None) -> str | None:
        """The state as text, if some text gives its ids."""
        if ids is None:
            return text
        texts = (each for each in (text, self.vocabulary.decode(ids)) if each is not None)
        return next((each for each in texts if tuple(self.vocabulary.encode(each)) == ids), None)

    def _cut(self, cells: Cells) -> tuple[Ids, Ids]:
        """The prompt goes before a token that spans its slot, unless it is to follow the state."""
        at, (left, right) = self._prompt_at, self._around_slot(cells)
        follows = at > 0 and self._slots[at - 1][1] == STATE and not self._slots[at][0]
        head = self.chat.head(left, right, cells, from_end=follows) if self.chat else left
        ids = self._encode(left + right, cells)
        cut = _tokens_before(self.vocabulary, ids, head, round_up=follows)
        return self._opened(ids[:cut]), (*ids[cut:], *self._marks[1])

    def _spliced(self, state: Ids, cells: Cells) -> tuple[Ids, Ids]:
        """The state's ids stay as they are, and each text beside them is tokenized by itself."""
        vocabulary, text, closing = self.vocabulary, "", ""
        if self.chat:
            text, closing = self.chat.surroundings({**cells, STATE: vocabulary.decode(state)})
        ids: list[int] = []
        cut, first = 0, True
        for literal, name in self._slots:
            text += literal + (closing if name is None else "")
            if name and name not in (PROMPT, STATE):
                text += cells[name]
                continue
            if text:
                ids += (vocabulary.encode if first else vocabulary.encode_continuation)(text)
            text, first = "", False
            cut = len(ids) if name == PROMPT else cut
            ids += state if name == STATE else ()
        return self._opened(ids[:cut]), (*ids[cut:], *self._marks[1])

    def _around_slot(self, cells: Cells) -> tuple[str, str]:
        """The message's text before the prompt, and after it."""
        end = self._prompt_at + 1
        return fill(self._slots[:end], {**cells, PROMPT: ""}), fill(self._slots[end:], cells)

    def _encode(self, message: str, cells: Cells) -> list[int]:
        return self.chat.encode(message, cells) if self.chat else self.vocabulary.encode(message)

    def _opened(self, ids: Sequence[int]) -> Ids:
        return self.started(ids) if self.chat else (*self._marks[0], *ids)

    def _stand_in(self, given: Ids) -> Ids:
        """What the model reads in place of an empty input: its start token, or an end token."""
        if given:
            return ()
        tokenizer, rows = self.vocabulary.tokenizer, self.vocabulary.rows
        marks = tokenizer.bos_token_id, tokenizer.eos_token_id, *sorted(self.vocabulary.ends)
        return tuple(mark for mark in marks if mark is not None and mark < rows)[:1]

    def _tokenizers_marks(self) -> tuple[Ids, Ids]:
        vocabulary = self.vocabulary
        bare = vocabulary.encode("a")
        marked = vocabulary.tokenizer.encode("a")
        start = next(i for i in range(len(marked) + 1) if marked[i : i + len(bare)] == bare)
        marks, bos = marked[:start], vocabulary.tokenizer.bos_token_id
        if self.framing.bos is False:
            marks = [mark for mark in marks if mark != bos]
        elif self.framing.bos and bos is not None and bos not in marks:
            marks = [bos, *marks]
        return tuple(marks), tuple(marked[start + len(bare) :])

    def _decoder_prefix(self, given: Ids) -> Ids:
        return ()

    def _encode_target(self, framed: Problem, text: str) -> list[int]:
        exact = self.vocabulary.encode_after(_context(framed), text)
        return self._spelt_alone(text) if exact is None else exact

    def _spelt_alone(self, text: str) -> list[int]:
        ids = self.vocabulary.encode(text)
        written = self.vocabulary.decode(ids)
        if self._plain(written) != self._plain(text):
            raise PairError(
                f"The tokenizer cannot spell the target {text[:60]!r}: its tokens read "
                f"{written[:60]!r}. The model can never write it, so change or remove the pair."
            )
        return ids

    def _plain(self, target: str) -> str:
        return target


class EncoderDecoderLayout(Layout):
    """For T5: the encoder reads the prompt and the state, and the decoder writes the target."""

    def __init__(self, vocabulary: Vocabulary, framing: Framing, decoder_start: int) -> None:
        self._decoder_start = decoder_start
        super().__init__(vocabulary, framing)

    def target_text(self, problem: Problem) -> str:
        return self.vocabulary.decode(problem.target)

    def _decoder_prefix(self, given: Ids) -> Ids:
        """T5 names a gap before it fills it."""
        gap = [token for token in self.vocabulary.sentinels[:1] if token in given]
        return (self._decoder_start, *gap)

    def _encode_target(self, framed: Problem, text: str) -> list[int]:
        return self._spelt_alone(text)

    def _plain(self, target: str) -> str:
        """A space means nothing to T5 at the start of its output, or beside one of its marks."""
        return _SPACES_BESIDE_MARKS.sub("", target)


def _context(problem: Problem) -> Ids:
    """What the target follows when there is no prompt."""
    return problem.before + problem.after or problem.unprompted


def _cells(problem: Problem, state: str) -> Cells:
    return dict(problem.cells) | {STATE: state}


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _tokens_before(vocabulary: Vocabulary, ids: list[int], head: str, *, round_up: bool) -> int:
    """How many of a text's `ids` spell `head`, its beginning.

    A token that holds the end of `head` and more counts only with `round_up`.
    """
    own = vocabulary.encode(head)
    if (cut := shared_prefix(ids, own)) == len(own):
        return cut
    decode, wanted = vocabulary.decode, vocabulary.decode(own)
    covering = (n for n in range(cut, len(ids) + 1) if decode(ids[:n]).startswith(wanted))
    end = next(covering, cut)
    return max(cut, end - (not round_up and decode(ids[:end]) != wanted))
