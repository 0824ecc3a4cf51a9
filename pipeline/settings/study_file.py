"""A study from a YAML file, from flags, or from both."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

import yaml

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath, is_uri, read_input, without_secrets
from pipeline.core.settings import SettingError, listed
from pipeline.core.text import WrittenFloat, WrittenInt
from pipeline.settings.study import Study, usual_key, usual_spelling

DEEPEST_SETTING = 32
MOST_REPEATED = 100_000  # characters that aliases may add to a file


def bundled_study() -> Path:
    package = Path(__file__).parents[1]
    # A wheel carries its own copy of the checkout's jobs/studies and data.
    root = package / "bundled" if (package / "bundled").is_dir() else package.parent
    return root / "jobs" / "studies" / "sample.yaml"


def load_study(path: str | os.PathLike[str], **overrides: Any) -> Study:
    """The study in a YAML file, with any of its fields overridden."""
    return StudyFile.read(path).study(overrides)


def method_entry(text: str, flag: str = "--method") -> Any:
    """A method or a goal as a flag gives it: a name, or a study file's entry, in braces."""
    return _parse(text, flag)[1] if text.lstrip().startswith("{") else text


def default_out(source: Any) -> str:
    """Named after a file. Pairs in memory have no name of their own."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "pairs"
    return f"results/{PurePosixPath(without_secrets(name)).stem}"


@dataclass(frozen=True)
class StudyFile:
    """A study file's settings, and where in it each one stands. The default has none."""

    name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    root: yaml.Node | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        file = StoragePath.of(path)
        if file.path.lower().endswith((".csv", ".tsv", ".jsonl", ".parquet")):
            raise InputError(f"{file.name} is not a study file. Give it with --pairs.")
        root, settings = _parse(decode(read_input(file), file.name), file.name)
        if "format_version" in settings:
            raise InputError(
                f"{file.name} is a record of results. `reach status --study-file` on its folder "
                "prints a study file."
            )
        with cls(file.name, {}, root).blamed({}):
            settings = usual_spelling({k: v for k, v in settings.items() if v is not None})
        settings.setdefault("out", default_out(file.name))
        return cls(file.name, _beside(file.name, settings), root)

    def study(self, overrides: Mapping[str, Any]) -> Study:
        with self.blamed(overrides):
            return Study(**(self.settings | usual_spelling(overrides)))

    @contextmanager
    def blamed(self, overrides: Mapping[str, Any]) -> Iterator[None]:
        """Adds the file and the line to the refusal of a setting that came from this file."""
        try:
            yield
        except SettingError as error:
            if self.root is None or (error.place and error.place[0] in usual_spelling(overrides)):
                raise
            line = _line(self.root, error.place)
            where = f"{self.name}, line {line}" if line else self.name
            raise InputError(f"{where}: {error}") from None


class _Loader(yaml.SafeLoader):
    """Numbers keep their spelling, for the settings that are text. A date is text."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith(":timestamp"):
            return node.value
        value = super().construct_object(node, deep)
        if type(value) in (int, float) and str(value) != node.value:
            value = WrittenInt(value) if isinstance(value, int) else WrittenFloat(value)
            value.text = node.value
        return value


def _parse(text: str, name: str) -> tuple[yaml.Node, dict[Any, Any]]:
    try:
        if isinstance(root := yaml.compose(text, _Loader), yaml.MappingNode):
            _check_nodes(root, len(text) + MOST_REPEATED, name)
            if isinstance(settings := yaml.load(text, _Loader), dict):
                return root, settings
    except InputError:
        raise
    except RecursionError:
        raise _too_deep(name) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as of `!!bool x`
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise InputError(
            f"{where}: this is not valid YAML ({getattr(error, 'problem', error)}). "
            "Indent with spaces, and put single quotes around text with a colon or backslash."
        ) from None
    raise InputError(f"{name}: a study file holds settings, one a line, as in `pairs: a.csv`.")


def _check_nodes(root: yaml.Node, allowance: int, name: str) -> None:
    """Goes through the settings with each alias written out, for as long as the limits allow."""
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        where = f"{name}, line {node.start_mark.line + 1}"
        if depth > DEEPEST_SETTING:
            raise _too_deep(where)
        allowance -= len(node.value)
        if allowance < 0:
            raise InputError(
                f"{where}: aliases repeat this, and add over {MOST_REPEATED:,} characters to the "
                "settings, the limit. Use fewer aliases inside one another."
            )
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value], name)
            waiting += [(part, depth + 1) for entry in node.value for part in entry]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]


def _too_deep(where: str) -> InputError:
    return InputError(
        f"{where}: the settings are nested over {DEEPEST_SETTING} levels deep, the limit. "
        "Remove the spare brackets, or an alias that holds itself."
    )


def _refuse_repeats(keys: list[yaml.Node], name: str) -> None:
    """PyYAML would silently keep the last of two equal keys."""
    seen = set()
    for key in (key for key in keys if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            line = key.start_mark.line + 1
            raise InputError(f"{name}, line {line}: {key.value} is set twice. Keep one.")
        seen.add(key.value)


def _line(node: yaml.Node, steps: tuple[str | int, ...]) -> int | None:
    line = None
    for step in steps:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line + 1
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if usual_key(key.value) == usual_key(step):
                    node, line = value, key.start_mark.line + 1
    return line


def _beside(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Inputs are looked for beside the study file first, and then in the working folder."""
    if is_uri(name):
        return settings
    folder = Path(name).expanduser().parent

    def located(model: Any) -> Any:
        spec = {"name": model} if isinstance(model, str) else model
        path = isinstance(spec, dict) and (spec.get("folder") or spec.get("name"))
        if isinstance(path, str) and any((folder / path).glob("*config.json")):
            return spec | {"folder": str(folder / path)}
        return model

    settings = dict(settings)
    for key in ("pairs", "vocabulary"):
        file = settings.get(key)
        if isinstance(file, str) and not is_uri(file) and (folder / file).exists():
            settings[key] = str(folder / file)
    if (models := settings.get("models")) is not None:
        settings["models"] = list(map(located, listed(models)))
    return settings
