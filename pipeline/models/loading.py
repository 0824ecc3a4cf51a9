"""Loads a model's weights, at a precision, onto this process's device."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging as transformers_logging
from transformers.utils.import_utils import is_accelerate_available

from pipeline.core.errors import LoadError, gist
from pipeline.models.adapters import apply_adapter, resize_embeddings
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.device import lacks_bf16
from pipeline.models.in_memory import InMemory
from pipeline.models.model import Model
from pipeline.models.modes import standard_modes
from pipeline.models.precision import DTYPES, auto_class, fit_for_search, float_type, quantising
from pipeline.models.source import Source, read_config, read_layout


def has_gpu() -> bool:
    return torch.cuda.is_available()


@standard_modes()
def load_model(source: Source, precision: str, on_gpu: bool) -> Model:
    """A model that is in memory stays on its own device."""
    transformers_logging.disable_progress_bar()
    _check_source(source, precision)
    try:
        network = _network(source, precision, on_gpu).eval().requires_grad_(False)
        layout = read_layout(source, len(network.get_input_embeddings().weight))
        if network.device.type == "cpu":
            store_by_column(network)
        model = Model(source.name, precision, network, layout)
        if precision not in DTYPES:
            fit_for_search(network)
            model.logits_of([0, 0])  # Code that reads a quantised layer's weight fails only now.
    except LoadError:
        raise
    except torch.OutOfMemoryError as error:
        raise LoadError(
            f"{source.name} does not fit on the GPU in {precision}. Use int8 or a larger GPU."
        ) from error
    except Exception as error:  # safetensors, bitsandbytes and the hub each raise their own
        other = "" if precision in DTYPES or source.precision else ", or use another precision"
        raise LoadError(
            f"{source.name} cannot be loaded in {precision}: {gist(error)}. Check that its files "
            f"are whole and that every node can read them{other}."
        ) from error
    return model


def store_by_column(network: Any) -> None:
    """The same values in the memory order of `nn.Linear`: many times faster on a CPU in fp16."""
    for layer in network.modules():
        if type(layer) is Conv1D:
            layer.weight.data = layer.weight.data.T.contiguous().T


def _check_source(source: Source, precision: str) -> None:
    if source.precision not in (None, precision):
        raise LoadError(f"{source.name} is in {source.precision}, and cannot run in {precision}.")
    for files in {source.weights, source.adapter}:
        if isinstance(files, Checkpoint) and files.has_changed():
            raise LoadError(
                f"The files in {files.location} are not those that the run began with. Give a copy "
                "of the folder that nothing writes to, and that is the same on every node."
            )


def _network(source: Source, precision: str, on_gpu: bool) -> Any:
    if isinstance(source.weights, InMemory):
        return source.weights.network
    config, options = read_config(source), source.options(source.weights)
    dtype = float_type(config, precision, on_gpu)
    if precision not in DTYPES and dtype == torch.bfloat16 and lacks_bf16(torch.device("cuda")):
        dtype = torch.float16
    with ExitStack() as stack:
        # For `.bin` weights, Transformers would ask an outside service to open a pull request.
        stack.enter_context(patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"))
        location = source.weights.location
        if source.untrained is not None or source.adapter == source.weights:
            location = stack.enter_context(TemporaryDirectory())
            _place_weights(source, config, Path(location))
        if precision == "int8" and not source.precision:
            int8 = quantising(source.skeleton(config), source.name)
            options["quantization_config"] = stack.enter_context(int8)
        if is_accelerate_available():  # A bare GPU host lacks it, and loads by way of the CPU.
            options["device_map"] = {"": 0 if on_gpu else "cpu"}
        network, report = auto_class(config).from_pretrained(
            location,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,  # On CUDA, Transformers would swap in layers from the hub.
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise LoadError(
            f"{source.name} lacks {len(missing)} of its weights, such as {missing[0]}, so part of "
            "it would be random. Use a checkpoint of the whole language model."
        )
    if on_gpu and network.device.type == "cpu":
        network.cuda()
    if source.rows:
        resize_embeddings(network, source.rows)
    trained = source.untrained is None
    return apply_adapter(network, source.adapter) if source.adapter and trained else network


def _place_weights(source: Source, config: Any, folder: Path) -> None:
    """Fills the folder with the weights to load, and nothing else."""
    if source.untrained is None:
        # Transformers would apply the adapter its own way, and not report missing weights.
        for path in Path(source.location).iterdir():
            if not path.name.startswith("adapter_"):
                (folder / path.name).symlink_to(path)
        return
    with torch.random.fork_rng(devices=[]):  # Only weights that are loaded can be quantised.
        torch.default_generator.manual_seed(source.untrained)
        fresh = auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code)
        fresh.save_pretrained(folder)
