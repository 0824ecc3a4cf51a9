"""The base of every kind of settings, and refusals that name the setting and the fix."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from pipeline.core.errors import InputError, gist, suggest
from pipeline.core.text import as_written


class SettingError(InputError):
    """A refused setting, with its place among the settings, such as ("methods", 1, "rate")."""

    def __init__(self, place: tuple[str | int, ...], problem: str) -> None:
        names = ".".join(part for part in place if isinstance(part, str))
        names = names.replace("own_goal", "goal")  # as users write it
        super().__init__(f"{names}: {problem}" if names else problem)
        self.place, self.problem = place, problem


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) else [value]


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else as_written(value)


Text: TypeAlias = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


def setting(default: Any, explanation: str) -> Any:
    """A field that is also a flag, with its help. A default of `...` makes it required."""
    return Field(default, description=explanation)


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `no` and `on` as switches, which pydantic would then take for 0 and 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind not in (bool, bool | None):
            raise ValueError("This is not a switch. Give a number, or text in quotes")
        return as_written(value) if kind in (str, str | None) else value


M = TypeVar("M", bound=BaseModel)


def validated(kind: type[M], settings: Mapping[str, Any]) -> M:
    """An instance of `kind`, or a `SettingError` for the first thing that is wrong."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise explain(error, kind) from None


def named_entry(value: Any) -> Any:
    return {"name": value} if isinstance(value, str | os.PathLike) else value


def class_entry(value: Any) -> Any:
    """A class stands for its name, by which workers import it."""
    entry = {"name": value} if isinstance(value, type) else named_entry(value)
    if isinstance(entry, Mapping) and isinstance(kind := entry.get("name"), type):
        return {**entry, "name": f"{kind.__module__}:{kind.__qualname__}"}
    return entry


def own_class(name: str, base: Any) -> Any:
    """A user's subclass of a public `base`, by its name: package.module:Class."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)  # as under `python -m`, but behind what is installed
    try:
        kind = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's module, which may raise anything.
        raise SettingError(
            (),
            f"{name!r} cannot be imported ({type(error).__name__}: {gist(error)}). Write it as "
            "package.module:Class, with the module installed or in the working folder.",
        ) from None
    if not (inspect.isclass(kind) and issubclass(kind, base)) or inspect.isabstract(kind):
        needs = " and ".join(f"a `{each}`" for each in sorted(base.__abstractmethods__))
        problem = f"{name!r} must be a subclass of pipeline.{base.__name__} with {needs}."
        raise SettingError((), problem)
    return kind


def explain(error: ValidationError, kind: type[BaseModel]) -> SettingError:
    # A misspelt key also shows as a missing one, and the misspelling is the cause.
    first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    place = first["loc"]
    if first["type"] == "extra_forbidden":
        every = _owner(kind, place).model_fields
        fields = [name for name, field in every.items() if not field.exclude]
        advice = suggest(str(place[-1]), fields) if fields else "Remove it."
        return SettingError(place, f"there is no such setting. {advice}")
    if first["type"] == "missing":
        flag = "--" + {"models": "model"}.get(str(place[0]), str(place[0])).replace("_", "-")
        advice = "Add it." if len(place) > 1 else f"Give it, as a setting or with {flag}."
        return SettingError(place, f"this is missing. {advice}")
    if first["type"] == "too_short":
        return SettingError(place, "the list is empty. Give at least one.")
    if first["type"] == "model_type":
        return SettingError(place, f"{first['input']!r} is not a name. Give a name as text.")
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        return SettingError(place, str(cause))
    message = first["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    given = f"{first['input']!r} is not allowed. " if place else ""
    return SettingError(place, f"{given}{message}.")


def _owner(kind: Any, place: tuple[str | int, ...]) -> Any:
    """The settings that the last step of `place` is a key of."""
    for name in (step for step in place[:-1] if isinstance(step, str)):
        kind = kind.model_fields[name].annotation
        while get_args(kind):
            kind = get_args(kind)[0]
    return kind
