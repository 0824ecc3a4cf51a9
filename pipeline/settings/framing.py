"""The settings that say what a model is shown."""

import json
import os
import re
from collections.abc import Mapping, Set
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, model_validator

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath, read_input
from pipeline.core.settings import Settings, Text, listed, setting
from pipeline.core.text import as_written, fold

PROMPT, STATE = "prompt", "state"

Slots: TypeAlias = tuple[tuple[str, str | None], ...]  # each slot's name, after the text before it

_BRACES = re.compile(r"""\{\{|\}\}|\{([^{}:!"\n]*)\}|[{}]""")
_ALWAYS_STORED = ("position", "chat", "bos", "special_tokens", "ascii", "ban")


@lru_cache(maxsize=64)
def slots_of(template: str) -> Slots:
    """The text that ends the template comes last, with None for a name."""
    slots: list[tuple[str, str | None]] = []
    text, end = "", 0
    for found in _BRACES.finditer(template):
        text, end = text + template[end : found.start()], found.end()
        if found[0] in ("{{", "}}"):
            text += found[0][0]
        elif re.search(r"[^\W_]", name := (found[1] or "").strip()):
            slots.append((text, name.lower() if name.lower() in (PROMPT, STATE) else name))
            text = ""
        else:
            raise ValueError(
                f"The brace at character {found.start() + 1} encloses no plain name. Write a slot "
                "as {name}, and double a brace that is text: {{ or }}"
            )
    return (*slots, (text + template[end:], None))


def fill(slots: Slots, texts: Mapping[str, str]) -> str:
    return "".join(text + (texts[name] if name else "") for text, name in slots)


def _names(*templates: str | None) -> list[str]:
    return [name for template in templates for _, name in slots_of(template or "") if name]


def _one_prompt(template: str) -> str:
    if (count := _names(template).count(PROMPT)) != 1:
        raise ValueError(f"It has {{prompt}} {count} times. Put it once, where the prompt stands")
    return template


def _no_prompt(template: str) -> str:
    if PROMPT in _names(template):
        raise ValueError("The prompt stands in the user's message. Put {prompt} in --template")
    return template


def _as_set(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(set(words)))


def _as_words(given: Any) -> tuple[str, ...] | None:
    """From a file or a list. The setting holds the words, so nothing later needs the file."""
    if given is None:
        return None
    name = "The list"
    if isinstance(given, str | os.PathLike) and given:
        name = (file := StoragePath.of(given)).name
        given = decode(read_input(file), name).splitlines()
    words = list(map(as_written, given if isinstance(given, list | tuple | Set) else [None]))
    if not all(isinstance(word, str) for word in words):
        raise InputError("Give a file with one word a line, or a list of words, each in quotes.")
    if not (folded := set(map(fold, words)) - {""}):
        raise InputError(f"{name} holds no word. Give the words that prompts may hold.")
    return tuple(sorted(folded))


def _as_options(given: Any) -> tuple[tuple[str, Any], ...]:
    """From a mapping, its items, or flags of the form KEY=VALUE."""
    options: dict[str, Any] = {}
    for entry in given.items() if isinstance(given, Mapping) else listed(given):
        match _from_flag(entry) if isinstance(entry, str) else entry:
            case (str(key), bool() | int() | float() | str() | None as value) if key.isidentifier():
                if options.setdefault(key, as_written(value)) != as_written(value):
                    raise ValueError(f"{key} has two values. Keep one")
            case _:
                raise ValueError(
                    "Give each option a name and a switch, a number or text, as in "
                    "--chat-option enable_thinking=false"
                )
    return tuple(sorted(options.items()))


def _from_flag(flag: str) -> tuple[str, Any] | None:
    key, equals, text = flag.partition("=")
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        if isinstance(value, float) and str(value) != text:  # 3.10 is not 3.1
            value = text
    except (ValueError, RecursionError):
        value = text
    return (key.strip(), value) if equals else None


ChatText: TypeAlias = Annotated[Text, AfterValidator(_no_prompt)]


class Framing(Settings):
    """Where a prompt stands in a model's input, and which tokens it may hold."""

    position: Literal["before", "after"] = setting(
        "before", "Where the prompt stands: before (the default) or after the state."
    )
    template: Annotated[Text, AfterValidator(_one_prompt)] | None = setting(
        None, "The input, with {prompt}, {state} and any {column}, in place of --position."
    )
    stateless: bool = setting(False, "Show no state: the pairs need only a target.")
    chat: bool = setting(False, "Put prompt and state in the model's chat template.")
    system: ChatText | None = setting(None, "The chat's system message, with any {column}.")
    prefill: ChatText | None = setting(None, "The opening of the chat's reply, with any {column}.")
    chat_options: Annotated[
        tuple[tuple[str, Any], ...],
        BeforeValidator(_as_options),
        PlainSerializer(lambda options: dict(options)),
    ] = setting((), "A switch of the chat template, such as enable_thinking=false. Repeatable.")
    bos: bool | None = setting(None, "Begin with the start token. Default: as the tokenizer does.")
    special_tokens: bool = setting(False, "Allow special tokens in prompts.")
    ascii: bool = setting(False, "Allow only printable ASCII tokens in prompts.")
    ban: Annotated[tuple[Text, ...], BeforeValidator(listed), AfterValidator(_as_set)] = setting(
        (), "Keep tokens that spell this out of prompts. Repeatable."
    )
    vocabulary: Annotated[Any, AfterValidator(_as_words)] = setting(
        None, "Allow only tokens that spell this file's words, one a line."
    )

    @property
    def message_slots(self) -> Slots:
        """Of the model's input or, in a chat, of the user's message."""
        usual = "{prompt}{state}" if self.position == "before" else "{state}{prompt}"
        return slots_of(self.template or usual)

    @property
    def named_columns(self) -> tuple[str, ...]:
        names = _names(self.system, self.template, self.prefill)
        return tuple(name for name in dict.fromkeys(names) if name not in (PROMPT, STATE))

    @property
    def identity(self) -> dict[str, Any]:
        """As a study stores it. One that leaves the later settings alone keeps its hash."""
        fields = set(Framing.model_fields)
        changed = self.model_dump(mode="json", include=fields, exclude_defaults=True)
        return self.model_dump(mode="json", include=set(_ALWAYS_STORED)) | changed

    @model_validator(mode="after")
    def _framing_fits_together(self) -> Self:
        for name in ("system", "prefill", "chat_options"):
            if getattr(self, name) and not self.chat:
                raise ValueError(f"{name} is part of a chat. Add --chat, or leave it out")
        if self.template and self.position != "before":
            raise ValueError("The template says where the prompt stands. Leave out --position")
        has_state = STATE in _names(self.system, self.template, self.prefill)
        if self.stateless and has_state:
            raise ValueError("With --stateless there is no {state}. Leave out one of the two")
        if self.template and not self.stateless and not has_state:
            raise ValueError(
                "The template has no {state}. Put it where the state stands, or add --stateless"
            )
        return self
