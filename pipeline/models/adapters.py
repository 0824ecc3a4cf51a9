"""LoRA adapters, which the optional package peft applies."""

import json
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from pipeline.core.errors import InputError
from pipeline.models.checkpoint import ADAPTER_CONFIG, CONFIG, Checkpoint, folder_of

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DUPLICATE = re.compile(r"\.(modules_to_save|original_module)\.")
# These work in PeftModel's own forward, and leave the model inside it as it was or unusable.
_OUTSIDE_THE_LAYERS = ("XLORA", "POLY")


def base_of(adapter: Checkpoint, name: str, revision: str | None) -> Checkpoint | None:
    """The model that an adapter changes, or None if the checkpoint is no adapter."""
    path = adapter.file(ADAPTER_CONFIG)
    if path is None:
        return None
    if find_spec("peft") is None:
        raise InputError(
            f"{name} holds an adapter, which needs the package peft. Install it, on the workers "
            "too, with: pip install peft"
        )
    settings = json.loads(path.read_text())
    check_adapter(settings, name)
    if not any(map(adapter.file, _WEIGHTS)):
        raise InputError(f"{name} has {ADAPTER_CONFIG} and no {_WEIGHTS[0]}. Save it again.")
    if not adapter.commit and adapter.file(CONFIG) and adapter.has_weights():
        return adapter

    named = settings.get("base_model_name_or_path")
    fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a whole model's name or folder."
    if not named:
        raise InputError(f"{name} is an adapter that names no base model. {fix}")
    beside = Path(adapter.location).parent / named
    revision = revision or settings.get("revision")
    try:
        folder = folder_of(str(beside) if not adapter.commit and beside.is_dir() else named)
        base = Checkpoint.in_folder(folder) if folder else Checkpoint.on_hub(named, revision)
    except (OSError, ValueError):
        raise InputError(f"{name} is an adapter for {named}, which is not found. {fix}") from None
    if base.file(ADAPTER_CONFIG):
        raise InputError(f"{name} is an adapter for {named}, which is an adapter too. {fix}")
    return base


def check_adapter(settings: Mapping[str, Any], name: str) -> None:
    kind, task = settings.get("peft_type"), settings.get("task_type")
    outside = settings.get("num_virtual_tokens") or settings.get("alora_invocation_tokens")
    outside = outside or settings.get(
        "megatron_config"
    )  # peft would import a module that it names.
    if outside or kind in _OUTSIDE_THE_LAYERS or task not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise InputError(
            f"{name} has an adapter that does more than change a language model's layers, so it "
            "cannot be applied. Use an ordinary LoRA adapter, or the base model alone."
        )


def embedding_rows(adapter: Checkpoint, skeleton: Any) -> int | None:
    """The height of the embeddings, if the adapter holds them whole."""
    path = next(filter(None, map(adapter.file, _WEIGHTS)))
    table = skeleton.get_input_embeddings()
    layer = next(name for name, each in skeleton.named_modules() if each is table)
    whole = re.compile(rf"\.{re.escape(layer)}(\.token_adapter)?(\.base_layer)?\.weight$")
    try:
        saved = load_state_dict(str(path), map_location="meta")
    except Exception:  # A damaged file is reported when it is loaded.
        return None
    return next((len(weight) for key, weight in saved.items() if whole.search(key)), None)


def resize_embeddings(network: Any, rows: int) -> None:
    """New rows are the mean of the others, as in peft, but without its trace of noise."""
    old = len(network.get_input_embeddings().weight)
    with torch.random.fork_rng(devices=[]):
        network.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
        for weight in layer.parameters():
            weight.data[old:] = weight.data[:old].mean(0)


def apply_adapter(network: Any, adapter: Checkpoint) -> Any:
    """The network with the adapter's layers in it. Merging them would round the weights."""
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(adapter.location, revision=adapter.commit)
    with torch.random.fork_rng(devices=[]):  # peft draws weights before it reads them.
        wrapped = PeftModel(network, config)
    report = wrapped.load_adapter(
        adapter.location, "default", revision=adapter.commit, torch_device=str(network.device)
    )
    # With resized embeddings, peft saves each of its `modules_to_save` under three names.
    unexpected = [key for key in report.unexpected_keys if not _DUPLICATE.search(key)]
    if unmatched := [*report.missing_keys, *unexpected]:
        raise ValueError(f"the adapter's weights do not match its base model's, at {unmatched[0]}")
    return wrapped.get_base_model()
