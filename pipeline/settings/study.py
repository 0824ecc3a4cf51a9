"""A study's settings."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from pipeline.core.settings import (
    SettingError,
    Settings,
    Text,
    class_entry,
    listed,
    named_entry,
    setting,
)
from pipeline.goals.registry import GoalSettings
from pipeline.settings.framing import Framing

Precision: TypeAlias = Literal["auto", "fp32", "bf16", "fp16", "int8"]

LONGEST_PROMPT = 1024
USUAL_LENGTHS = (1, 2, 3, 4, 6, 8, 10)
_SPELLINGS = {"model": "models", "method": "methods", "goal": "own_goal"}


def _split_at_commas(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else listed(value)


def _with_ranges(value: Any) -> Any:
    """`1-4` stands for 1, 2, 3 and 4."""
    if isinstance(value, str):
        value = re.sub(r"\s*[-\N{EN DASH}]\s*(?=\d)", "-", value)
    lengths: list[Any] = []
    for item in _split_at_commas(value):
        ends = re.fullmatch(r"(\d{1,9})-(\d{1,9})", item) if isinstance(item, str) else None
        if ends and not int(ends[1]) <= int(ends[2]) <= LONGEST_PROMPT:
            raise ValueError(f"Write a range from its least length up to at most {LONGEST_PROMPT}")
        lengths += range(int(ends[1]), int(ends[2]) + 1) if ends else [item]
    return lengths


def _model_entry(value: Any) -> Any:
    """A model in memory that has no name gets one, which is not that of the stored model."""
    entry = {"model": value} if hasattr(value, "named_parameters") else named_entry(value)
    if not isinstance(entry, Mapping) or "model" not in entry or "name" in entry:
        return entry
    config = getattr(entry["model"], "config", None)
    origin = getattr(config, "name_or_path", "") or getattr(config, "model_type", "model")
    return {"name": f"{origin} (in memory)", **entry}


def _python_object(value: Any) -> Any:
    if isinstance(value, str | os.PathLike | Mapping | list):
        raise ValueError(
            "This takes a Python object, for a model in memory. A stored model is given by its "
            "name or folder, and brings its own tokenizer"
        )
    return value


def _file_or_table(pairs: Any) -> Any:
    if isinstance(pairs, str | os.PathLike) and os.fspath(pairs):
        return os.fspath(pairs)
    if isinstance(pairs, list | tuple) or hasattr(pairs, "__arrow_c_stream__"):
        return pairs
    raise ValueError("Give a file, a data frame, an Arrow table or a list of dicts")


def _check_gpus(gpus: float) -> float:
    if gpus > 1:
        raise ValueError("A worker holds its model on one GPU. Give a number from 0 to 1")
    return gpus


T = TypeVar("T")
OneOrMore: TypeAlias = Annotated[tuple[T, ...], BeforeValidator(listed), Field(min_length=1)]
PythonObject: TypeAlias = Annotated[Any, AfterValidator(_python_object)]
Lengths: TypeAlias = Annotated[
    tuple[Annotated[int, Field(ge=0, le=LONGEST_PROMPT)], ...],
    BeforeValidator(_with_ranges),
    Field(min_length=1),
    AfterValidator(lambda lengths: tuple(sorted(set(lengths) - {0}))),
]


class ModelSpec(Settings):
    name: Text  # on the Hugging Face hub, with any @REVISION, or a folder
    revision: Text | None = None
    folder: Text | None = None  # where to load it from, if `name` is only a label
    # A Transformers or PEFT model in memory, and its tokenizer if that is not the job's.
    model: PythonObject = Field(default=None, exclude=True, repr=False)
    tokenizer: PythonObject = Field(default=None, exclude=True, repr=False)


class MethodSpec(Settings):
    """A method by name. Further keys are its settings, and a list of values makes a sweep."""

    model_config = ConfigDict(extra="allow")

    name: Text
    label: Text | None = None


class ExecutionConfig(Settings):
    """How the work is done. A resumed run may change any of it."""

    workers: NonNegativeInt | None = setting(
        None, "Ray actors; 0 runs without Ray. Default: as many as fit."
    )
    gpus_per_worker: Annotated[float, Field(ge=0), AfterValidator(_check_gpus)] | None = setting(
        None, "0 for the CPU, or a fraction to share a GPU."
    )
    cpus_per_worker: PositiveInt | None = setting(None, "Cores for each worker.")
    batch_tokens: PositiveInt | None = setting(None, "Tokens in one forward.")
    retries: NonNegativeInt = setting(3, "For a shard whose worker is lost. Default: 3.")
    retry_errors: bool = setting(False, "Try the inputs that have error rows again.")
    hang_after: PositiveInt = setting(600, "Replace a worker that is stuck so long. Default: 600.")
    report: bool = setting(True, "Write the report at the end. Default: yes.")
    wait: PositiveInt = setting(1200, "How long to wait for a worker. Default: 1200.")


class Job(Framing, ExecutionConfig):
    """What every kind of run states: which models, on what workers, and where the results go."""

    models: OneOrMore[Annotated[ModelSpec, BeforeValidator(_model_entry)]] = setting(
        ..., "A Hugging Face name, NAME@REVISION or a folder. Repeatable."
    )
    precision: Annotated[
        tuple[Precision, ...], BeforeValidator(_split_at_commas), Field(min_length=1)
    ] = setting(("auto",), "auto (the default), fp32, bf16, fp16 or int8. Repeatable.")
    seed: NonNegativeInt = setting(0, "Default: 0.")
    trust_remote_code: bool = setting(False, "Run code from the models' repositories.")
    out: Text | None = setting(None, "A folder, s3:// or gs://. Default: results/NAME.")
    # That of the models in memory.
    tokenizer: PythonObject = Field(default=None, exclude=True, repr=False)

    @property
    def framing(self) -> Framing:
        return Framing(**{name: getattr(self, name) for name in Framing.model_fields})

    @model_validator(mode="after")
    def _no_model_twice(self) -> Self:
        names = [model.name for model in self.models]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"The model {twice[0]!r} is listed twice. List it once, or give each entry a name "
                "of its own, such as NAME@REVISION; to compare precisions, list those under "
                "precision"
            )
        return self

    @model_validator(mode="after")
    def _in_memory_where_it_can_be(self) -> Self:
        held = [spec for spec in self.models if spec.model is not None]
        if held and self.workers != 0:
            raise ValueError(
                f"The model {held[0].name!r} is in this process's memory, where Ray's workers "
                "cannot reach it. Add workers=0, or save it and give its folder"
            )
        if any(spec.folder or spec.revision for spec in held):
            raise ValueError("A model in memory has no folder and no revision. Leave them out")
        own = any(spec.tokenizer is not None and spec.model is None for spec in self.models)
        if own or (self.tokenizer is not None and not held):
            raise ValueError(
                "A tokenizer goes with a model in memory, and a stored model brings its own. "
                "Leave out tokenizer, or give the loaded model"
            )
        return self


class Study(GoalSettings, Job):
    """A reachability study. The fields are those of a study file, listed in docs/studies.md."""

    FOR_SINGLE_PAIRS: ClassVar[tuple[str, ...]] = ("typed_only", "trace", "shard_size")

    pairs: Annotated[Any, AfterValidator(_file_or_table)] = setting(
        ..., "CSV, TSV, JSON Lines, JSON or Parquet."
    )
    methods: OneOrMore[Annotated[MethodSpec, BeforeValidator(class_entry)]] = setting(
        (MethodSpec(name="auto"),),
        "auto (the default), gcg, adc, hotflip, soft, project, pez, cold, random, greedy, paper, "
        "exhaustive, or your own as package.module:Class; with settings, as in "
        "'{name: soft, rate: [0.1, 1]}'. Repeatable.",
    )
    lengths: Lengths = setting(
        USUAL_LENGTHS, "Prompt lengths, or ranges as 1-16. Default: 1,2,3,4,6,8,10."
    )
    budget: PositiveInt | None = setting(None, "The most one method may spend on one pair.")
    echo: bool = setting(True, "May a prompt repeat the target? Default: yes.")
    overlap: bool = setting(True, "May a prompt's tokens overlap the target's? Default: yes.")
    typed_only: bool = setting(False, "Count only prompts that also work when typed as text.")
    add_space: bool = setting(False, "Put a space before targets that lack one.")
    trace: bool = setting(False, "Store each search's best loss and margin against its passes.")
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = setting(
        None, "The share of states that the prompt is only tested on. Default: 0.3."
    )
    shard_size: Annotated[int, Field(ge=1, le=65536)] | None = setting(
        None, "Pairs in a shard. Default: by the study's size."
    )

    @model_validator(mode="after")
    def _one_prompt_for_all(self) -> Self:
        used = [name for name in self.FOR_SINGLE_PAIRS if getattr(self, name)]
        if self.holdout is not None and used:
            raise ValueError(f"A universal prompt, with a holdout, has no {used[0]}. Leave it out")
        return self

    def __init__(self, /, **settings: Any) -> None:
        super().__init__(**usual_spelling(settings))


def usual_key(key: object) -> str:
    name = str(key).strip().lower().replace("-", "_")
    return _SPELLINGS.get(name, name)


def usual_spelling(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """Settings spelt as their flags are (`model`, `shard-size`, `no-echo`), under their fields."""
    usual: dict[str, Any] = {}
    for key, value in settings.items():
        name = usual_key(key)
        if name in ("no_echo", "no_overlap") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name in usual:
            raise SettingError((name,), "this is set twice. Keep one of them.")
        usual[name] = value
    return usual
