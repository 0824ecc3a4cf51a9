"""Flags that are made from the fields of settings, so that the two cannot drift apart."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from pipeline.core.settings import M, Settings, validated
from pipeline.goals.own import GoalSpec
from pipeline.settings.framing import Framing
from pipeline.settings.study import ExecutionConfig
from pipeline.settings.study_file import method_entry

Command = Callable[..., None]

_FLAGS = {
    "models": "--model",
    "methods": "--method",
    "chat_options": "--chat-option",
    "own_goal": "--goal",
}
_METAVARS = {
    "models": "NAME",
    "methods": "NAME",
    "out": "FOLDER",
    "pairs": "FILE",
    "lengths": "K,K,...",
    "state_lengths": "N,N,...",
    "prefixes": "N,N,...",
    "budget": "PASSES",
    "wait": "SECONDS",
    "hang_after": "SECONDS",
    "ban": "WORD",
    "vocabulary": "FILE",
    "own_goal": "MODULE:CLASS",
    "min_probability": "P",
    "temperature": "T",
    "among": "COLUMN",
    "horizon": "N|A-B",
    "like": "COLUMN",
    "max_divergence": "D",
    "max_perplexity": "X",
    "any_of": "COLUMN",
    "template": "TEXT",
    "system": "TEXT",
    "prefill": "TEXT",
    "chat_options": "KEY=VALUE",
}


def with_flags(*kinds: type[Settings], without: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Gives a command a flag for each field. It receives those that were used, as `flags`.

    A field that is declared with `exclude=True` is for Python alone, and has no flag.
    """
    fields = {name: field for kind in kinds for name, field in kind.model_fields.items()}
    fields = {n: field for n, field in fields.items() if n not in without and not field.exclude}
    # In the help, a command's own settings come first and those of the workers last.
    order = sorted(
        fields, key=lambda n: (n in ExecutionConfig.model_fields, n in Framing.model_fields)
    )

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_settings(**given: Any) -> None:
            flags = {name: given.pop(name) for name in fields}
            used = {
                name: _setting(value, fields[name])
                for name, value in flags.items()
                if value not in (None, (), [])
            }
            command(flags=used, **given)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
        every = [*own, *(_parameter(name, fields[name]) for name in order)]
        with_settings.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        with_settings.__annotations__ = {each.name: each.annotation for each in every}
        return with_settings

    return decorate


def among_flags(kind: type[M], flags: dict[str, Any]) -> M:
    """The settings of one kind, of a command that has several."""
    return validated(kind, {name: flags[name] for name in kind.model_fields if name in flags})


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind = _flag_type(field.annotation)
    flag = _FLAGS.get(name) or f"--{name.replace('_', '-')}"
    if kind is bool and field.default is not False:
        flag += f"/--no-{flag[2:]}"
    option = typer.Option(
        flag, help=field.description, metavar=_METAVARS.get(name), show_default=False
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def _flag_type(annotation: Any) -> Any:
    """What the flag is parsed as. The settings check the rest, and explain it better.

    Several numbers are given at once, as in `--lengths 1,2`. Anything else repeats its flag.
    """
    if (item := _item_type(annotation)) is not None:
        return str if item in (int, float) else list[str]
    kind = _bare(annotation)
    return kind if kind in (bool, int, float) else str


def _setting(value: Any, field: FieldInfo) -> Any:
    """No choice has a comma in it, so `--precision fp16,int8` is the same as two flags."""
    if get_origin(_item_type(field.annotation)) is Literal:
        return [choice for text in value for choice in text.replace(",", " ").split()]
    if _bare(field.annotation) is GoalSpec:
        return method_entry(value, "--goal")
    return value


def _item_type(annotation: Any) -> Any:
    kind = _bare(annotation)
    return _bare(get_args(kind)[0]) if get_origin(kind) in (tuple, list) else None


def _bare(annotation: Any) -> Any:
    """Without its validators, and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _bare(next(each for each in get_args(annotation) if each is not NoneType))
    return annotation
