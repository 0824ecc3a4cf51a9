"""A model's chat template, around the user's message."""

import inspect
import re
from collections.abc import Mapping
from datetime import datetime
from string import ascii_letters
from typing import Any

from jinja2 import Environment, TemplateError, nodes

from pipeline.core.errors import PairError, gist, suggest
from pipeline.models.vocabulary import Vocabulary, shared_prefix
from pipeline.settings.framing import STATE, Framing, fill, slots_of

Cells = Mapping[str, str]  # the text for each slot of a framing but the prompt's

_MARK = "\ue000"  # a private character, which trimming and changes of case leave alone
# Some chat templates state the day, and a result must replay on any other.
_TODAY = datetime(2025, 1, 1)
_CODES = [f"%{flag}{letter}" for flag in ("", "-", "_", "^") for letter in ascii_letters]
# Transformers passes a template only plain data, so a macro takes the place of its own function.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format.replace('%%', '\\0')) %}"
    f"{{% for code, value in {[(code, _TODAY.strftime(code)) for code in _CODES]!r} %}}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text.replace('\\0', '%') }}{% endmacro %}\n"
)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # Transformers' own
_THINKING = re.compile(r"[<\[](/?)(?:\w+:)?(?:think|thinking|thought|reasoning)[>\]]", re.I)
_PREFILL = "reach_prefill"
_SUPPLIED = {"messages", "raise_exception", "strftime_now", "loop", *Environment().globals}


def sample_cells(framing: Framing) -> dict[str, str]:
    """Sample text for each slot, to check a framing without a pair."""
    return dict.fromkeys((STATE, *framing.named_columns), "a")


class Chat:
    """Raises `PairError` for a template that cannot serve the framing."""

    def __init__(self, vocabulary: Vocabulary, framing: Framing) -> None:
        self._tokenizer, self._options = vocabulary.tokenizer, dict(framing.chat_options)
        self._system, self._prefill = (slots_of(t or "") for t in (framing.system, framing.prefill))
        self._sample = sample_cells(framing)
        template = self._tokenizer.get_chat_template()
        self._template = _CLOCK + template if "strftime_now" in template else template
        self._check_options()
        if framing.prefill:  # Jinja drops a line break that ends a template.
            self._template = re.sub(r"\r?\n\Z", "", self._template) + "{{ " + _PREFILL + " }}"
        self._check_messages()

    def render(self, message: str, cells: Cells) -> str:
        return str(self._apply(message, cells, tokenize=False))

    def encode(self, message: str, cells: Cells) -> list[int]:
        """Not always the tokens of `render`: a tokenizer may take a message's marks as text."""
        options = {"return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        return list(self._apply(message, cells, **options))

    def surroundings(self, cells: Cells | None = None) -> tuple[str, str]:
        """The chat's text before and after the user's message."""
        cells = cells or self._sample
        text, end = self.render("a", cells), len(self.head("a", "", cells, from_end=True))
        return self.head("", "a", cells, from_end=False), text[end:]

    def head(self, left: str, right: str, cells: Cells, *, from_end: bool) -> str:
        """The chat's text up to the place between two parts of the message.

        A template may alter the message, so the place is found by where a mark changes the text.
        """
        text, marked = self.render(left + right, cells), self.render(left + _MARK + right, cells)
        if from_end:
            return text[: len(text) - shared_prefix(text[::-1], marked[::-1])]
        return text[: shared_prefix(text, marked)]

    def open_thinking(self) -> str | None:
        """The mark that opens a block of thinking in the reply, if nothing closes it."""
        marks = list(_THINKING.finditer(self.surroundings()[1]))
        return marks[-1][0] if marks and not marks[-1][1] else None

    def _apply(self, message: str, cells: Cells, **options: Any) -> Any:
        system = fill(self._system, cells)
        return self._chat(system, message, **options, **{_PREFILL: fill(self._prefill, cells)})

    def _chat(self, system: str, message: str, **options: Any) -> Any:
        turns = [{"role": "system", "content": system}] if system else []
        try:
            return self._tokenizer.apply_chat_template(
                [*turns, {"role": "user", "content": message}],
                add_generation_prompt=True,
                chat_template=self._template,
                **self._options,
                **options,
            )
        except (TemplateError, TypeError) as error:  # the second from an option of another type
            advice = "Leave out --system, or mend" if system else "Mend"
            raise PairError(
                f"The chat template fails: {gist(error)}. {advice} the template."
            ) from None

    def _check_messages(self) -> None:
        system = fill(self._system, self._sample)
        text = self._chat(system, "a", tokenize=False)
        if text == self._chat(system, "b", tokenize=False):
            cause = "--system" if system else "--chat"
            raise PairError(
                f"The chat template leaves out the user's message. Mend it, or leave out {cause}."
            )
        if system and text == self._chat(f"b{system}", "a", tokenize=False):
            raise PairError(
                "The chat template leaves out the system message. Put that text in --template."
            )

    def _check_options(self) -> None:
        if not self._options:
            return
        try:
            plain = _GENERATION_TAG.sub("", self._template)
            tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        except TemplateError as error:
            raise PairError(f"The chat template fails: {gist(error)}. Mend the template.") from None
        names = list(tree.find_all(nodes.Name))
        read = {name.name for name in names if name.ctx == "load"} - _SUPPLIED
        read -= set(inspect.signature(self._tokenizer.apply_chat_template).parameters)
        if unknown := sorted(self._options.keys() - read):
            # A template may assign to a switch, to give it a default.
            tests = (test.node for test in tree.find_all(nodes.Test) if "defined" in test.name)
            own = {name.name for name in names if name.ctx != "load"}
            own -= {test.name for test in tests if isinstance(test, nodes.Name)}
            offered = read - own - set(self._tokenizer.special_tokens_map)
            advice = suggest(unknown[0], offered) if offered else "It has none, so leave it out."
            raise PairError(f"The chat template has no option {unknown[0]!r}. {advice}")
