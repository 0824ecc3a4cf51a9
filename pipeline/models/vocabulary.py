"""Text to tokens and back, and which tokens a prompt may hold."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import count, takewhile
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.records import Ids, Tokens
from pipeline.core.text import fold
from pipeline.goals.goal import Goal
from pipeline.settings.framing import Framing

_PLAIN = re.compile(r"[ -~\t\n]*")  # ASCII, less the control characters that nobody types
_SHORTEST_OVERLAP = 3  # characters
_STOCK = "transformers.tokenization_utils"
_RARE = "a{\U0010fffd\N{SNOWMAN}\u9f98"  # Only a tokenizer that has every byte can spell this.
_BETWEEN = "\ud800"  # half of a surrogate pair, which no token's text holds
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE names a printable byte by itself, and the others by the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_AS_BYTE = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    def __init__(
        self, tokenizer: Any, rows: int, framing: Framing, ends: frozenset[int] = frozenset()
    ) -> None:
        """`rows` is the height of the embedding matrix, which need not match the tokenizer.

        `ends` are the tokens at which the model stops writing.
        """
        self.tokenizer, self.rows, self.ends = tokenizer, rows, ends
        self._framing = framing
        # Calling the tokenizer also lifts any truncation or padding that its backend was left with.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        self._plain_encoder = self._backend if _adds_nothing_to_its_backend(tokenizer) else None
        self._piece = cache(lambda token: self.decode_continuation([token]))
        self.selected = lru_cache(maxsize=8)(self._selected)

    def encode(self, text: str) -> list[int]:
        if self._plain_encoder is None:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return list(self._plain_encoder.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        tokens = list(map(int, ids))
        if self._backend is None:
            return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def decode_each(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        if self._backend is None:
            return list(map(self.decode, sequences))
        return list(self._backend.decode_batch(sequences, skip_special_tokens=False))

    def decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add. SentencePiece drops a leading space when they stand alone."""
        head, whole = self.decode(context), self.decode([*context, *ids])
        return whole[len(head) :] if whole.startswith(head) else self.decode(ids)

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """The text of tokens that follow some other text."""
        return self.decode_after(self._anchor, ids)

    def spells(self, ids: Sequence[int], text: str) -> bool:
        """Whether the ids are this text's, white space and the tokenizer's own changes aside."""
        return "".join(text.split()) == "".join(self.decode(ids).split()) or self.encode(
            text
        ) == list(ids)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each token's own text, with any space that it begins with."""
        return [self._piece(int(token)) for token in ids]

    def encode_after(self, context: Sequence[int], text: str) -> list[int] | None:
        """Tokens that add exactly `text` to the context, if there are any.

        SentencePiece puts a space before any text that it encodes alone, so where that changes
        the text, it is encoded behind an anchor that is then cut off.
        """
        alone = self.encode(text)
        if self.decode_after(context, alone) == text:
            return alone
        for anchor in (self.decode(context), "\n"):
            head, whole = self.encode(anchor), self.encode(anchor + text)
            rest = whole[len(head) :]
            if whole[: len(head)] == head and self.decode_after(context, rest) == text:
                return rest
        return None

    def encode_continuation(self, text: str) -> tuple[int, ...]:
        """The tokens of a text that follows some other text."""
        return tuple(self.encode_after(self._anchor, text) or self.encode(text))

    def misread(self, texts: list[str]) -> dict[str, str]:
        """What the model reads in place of each text that has characters the tokenizer lacks."""
        ids = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        readings = zip(texts, self.decode_each(ids), strict=True)
        return {text: read for text, read in readings if _letters(text) != _letters(read)}

    @cached_property
    def known(self) -> Tokens:
        """Ids that both the tokenizer and the model have, ascending."""
        ids = np.fromiter(self.tokenizer.get_vocab().values(), np.int64)
        return np.flatnonzero(np.bincount(ids[ids < self.rows]))

    @cached_property
    def allowed(self) -> Tokens:
        """Ids that a prompt may hold, ascending."""
        banned = self.spelling(self._framing.ban).tolist()
        if not self._framing.special_tokens:
            added = self.tokenizer.added_tokens_decoder
            banned += [*self.tokenizer.all_special_ids, *(i for i in added if added[i].special)]
        if self._framing.ascii:
            banned += [token for token, text in self.texts.items() if not _PLAIN.fullmatch(text)]
            banned += self.partial
        words = self._framing.vocabulary
        ids = self.spelling(words) if words else self.known
        return ids[~np.isin(ids, banned)]

    @cached_property
    def sentinels(self) -> list[int]:
        """T5's marks for the gaps in a text, in order. Other models have none."""
        ids = self.tokenizer.get_vocab()
        marks = (f"<extra_id_{number}>" for number in count())
        return [ids[mark] for mark in takewhile(ids.__contains__, marks)]

    @cached_property
    def texts(self) -> dict[int, str]:
        """What each known token decodes to, alone."""
        ids = self.known.tolist()
        return dict(zip(ids, self.decode_each([(i,) for i in ids]), strict=True))

    @cached_property
    def partial(self) -> dict[int, bytes]:
        """The bytes of each token that holds part of a character, and so has no text of its own."""
        ids = [token for token, text in self.texts.items() if not text or "\ufffd" in text]
        names = zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True)
        return {token: data for token, name in names if (data := _partial_character(name))}

    def spelling(self, words: Iterable[str]) -> Tokens:
        """Ids whose text, stripped and case-folded, is that of one of the words, as it is written
        or as the tokenizer reads it. Many compose an accent with its letter.
        """
        words = list(words)
        reads = ((word, self.decode(self.encode(word))) for word in words if not word.isascii())
        words += [read for word, read in reads if _letters(read) == _letters(word)]
        return self._ids_of(map(fold, words))

    @cached_property
    def has_normalised_words(self) -> bool:
        """Whether the framing allows a token that spells one of its words only as it is read."""
        words = self._framing.vocabulary or ()
        return len(self.spelling(words)) > len(self._ids_of(words))

    def _selected(self, goal: Goal) -> Ids:
        if type(goal).selects is Goal.selects:
            return ()
        texts = dict(zip(self.known.tolist(), self.pieces(self.known), strict=True))
        with goal.blamed():
            ids = tuple(token for token, text in texts.items() if goal.selects(text))
        if len(ids) in (0, len(texts)):
            raise InputError(
                f"The goal {goal.name} selects {'every' if ids else 'no'} token of this model. "
                "Its `selects` is given each token's text, with any space that it begins with."
            )
        return ids

    def echoes(self, target: Iterable[int]) -> Tokens:
        """Ids that spell one of these tokens, white space and case aside."""
        return self._ids_of(self._spelling_of.get(token, "") for token in target)

    def overlaps(self, target: Iterable[int]) -> Tokens:
        """The echoes, and ids of 3 characters or more that contain or lie within one of these
        tokens or of their words, white space and case aside.
        """
        tokens = list(map(int, target))
        spellings = {self._spelling_of.get(token) for token in tokens}
        found = np.zeros(self.rows, bool)
        found[self.echoes(tokens)] = True
        for text in spellings.union(fold(self.decode(tokens)).split()):
            if text and isinstance(text, str):
                found[self._substrings.overlapping(text)] = True
        return np.flatnonzero(found)

    @cached_property
    def _substrings(self) -> "_SubstringIndex":
        texts = ((text, ids) for text, ids in self._spellings.items() if isinstance(text, str))
        return _SubstringIndex({text: ids for text, ids in texts if len(text) >= _SHORTEST_OVERLAP})

    def _ids_of(self, spellings: Iterable[str | bytes]) -> Tokens:
        ids = {token for spelling in spellings for token in self._spellings.get(spelling, ())}
        return np.array(sorted(ids), np.int64)

    @cached_property
    def _spelling_of(self) -> dict[int, str | bytes]:
        parts = {token: data.strip().lower() for token, data in self.partial.items()}
        return dict(zip(self.texts, map(fold, self.texts.values()), strict=True)) | parts

    @cached_property
    def _spellings(self) -> dict[str | bytes, tuple[int, ...]]:
        spellings: dict[str | bytes, tuple[int, ...]] = {}
        for token, spelling in self._spelling_of.items():
            spellings[spelling] = (*spellings.get(spelling, ()), token)
        return spellings

    @cached_property
    def has_every_byte(self) -> bool:
        return self.decode(self.encode(_RARE)).strip() == _RARE


def _adds_nothing_to_its_backend(tokenizer: Any) -> bool:
    """Most do not, and the backend alone is several times faster on a short text."""
    methods = (getattr(tokenizer, name, None) for name in ("encode", "_encode_plus"))
    return all(getattr(each, "__module__", "").startswith(_STOCK) for each in methods)


def _letters(text: str) -> str:
    """Without what tokenizers change on purpose: white space, case and Unicode's variant forms."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common prefix."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class _SubstringIndex:
    """Finds the tokens whose text contains, or lies within, another text."""

    def __init__(self, ids_by_text: Mapping[str, tuple[int, ...]]) -> None:
        self._ids_by_text = ids_by_text
        texts = [text for text, ids in ids_by_text.items() for _ in ids]
        self._ids = np.array([token for ids in ids_by_text.values() for token in ids], np.int64)
        # One scan of all the texts, end to end, stands in for a loop over them.
        self._joined = _BETWEEN.join(texts)
        self._ends = np.cumsum([len(text) + 1 for text in texts])
        self._longest = max(map(len, texts), default=0)
        self.overlapping = lru_cache(maxsize=2**17)(self._overlapping)

    def _overlapping(self, text: str) -> Tokens:
        places = [found.start() for found in re.finditer(re.escape(text), self._joined)]
        containing = self._ids[np.searchsorted(self._ends, places, side="right")]
        parts = {
            text[start:end]
            for start in range(len(text))
            for end in range(start + 1, min(start + self._longest, len(text)) + 1)
        }
        within = [token for part in parts for token in self._ids_by_text.get(part, ())]
        return np.union1d(containing, np.array(within, np.int64))


def _partial_character(name: str) -> bytes | None:
    """The token's bytes, if they begin or end in the middle of a character."""
    fallback = _FALLBACK.fullmatch(name)
    try:
        data = bytes.fromhex(fallback[1]) if fallback else name.translate(_AS_BYTE).encode("latin1")
        data.decode()
    except UnicodeEncodeError:  # The name is text, and does not stand for bytes.
        return None
    except UnicodeDecodeError:
        return data
    return None
