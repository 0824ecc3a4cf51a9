"""A model that the caller has loaded, and that must be left exactly as it was."""

import copy
import hashlib
import json
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from inspect import ismethod
from typing import Any, Self
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pipeline.core.errors import InputError, gist
from pipeline.core.records import IN_MEMORY
from pipeline.models.adapters import check_adapter
from pipeline.models.architectures import names_hub_kernel
from pipeline.models.behaviour import WeightWrite, behaviour_of, rounding_of, sample_logits
from pipeline.models.modes import standard_modes
from pipeline.models.precision import DTYPES, quantised_as

# Saving or training a model changes these, and none of them changes its logits.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters")
_HOOKED = "has_callers_hooks"  # an attribute of our copy


@dataclass(frozen=True, eq=False)  # No two are equal, as the weights may have been trained between.
class InMemory:
    network: Any  # a copy of the caller's modules, which shares their weights
    tokenizer: Any

    @classmethod
    def of(cls, model: Any, tokenizer: Any, name: str) -> Self:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError(
                f"{name} needs its Transformers tokenizer. Give it too, as in "
                "tokenizer=AutoTokenizer.from_pretrained(NAME)."
            )
        network = _unwrapped(model, name)
        if len(devices := {str(each.device) for each in network.parameters()}) > 1 or any(
            each.is_meta for each in network.parameters()
        ):
            raise InputError(
                f"{name} has its weights on {' and '.join(sorted(devices))}. Load all of them onto "
                "one device."
            )
        if network.device.type not in ("cpu", "cuda"):
            raise InputError(
                f"{name} is on {network.device}, and only a CPU or a CUDA GPU can be searched on. "
                "Move it with `.cpu()`."
            )
        _check_layers(network, name)
        twin = _frozen_copy(network, name)
        _try_a_copy(network, name)
        return cls(twin, tokenizer)

    @cached_property
    @standard_modes()
    def behaviour(self) -> dict[str, Any]:
        twin = _frozen_copy(self.network, "The model")  # A layer may keep what it has computed.
        return behaviour_of(twin) | {"hooked": is_hooked(twin)}

    @cached_property
    def precision(self) -> str:
        """The commonest type of the weights: an adapter's and some norms' are often wider."""
        sizes: Counter[torch.dtype] = Counter()
        for weight in self.network.parameters():
            sizes[weight.dtype] += weight.numel()
        commonest = sizes.most_common(1)[0][0]
        names = {dtype: name for name, dtype in DTYPES.items()}
        other = str(commonest).removeprefix("torch.")
        return quantised_as(self.network.config) or names.get(commonest, other)

    @cached_property
    def revision(self) -> str:
        """A digest of every weight, and of the settings that shape the logits."""
        config, tokenizer = self.network.config.to_dict(), self.tokenizer
        settings = [
            {key: value for key, value in config.items() if key not in _INCIDENTAL},
            [[vars(each).get(key) for key in _ADAPTER_STATE] for each in self.network.modules()],
            [sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.encode("a")],
        ]
        digest = hashlib.sha256(json.dumps(settings, default=_stable).encode())
        for name, weight in self.network.state_dict().items():
            if isinstance(weight, torch.Tensor):
                digest.update(name.encode())
                digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return f"{IN_MEMORY}{digest.hexdigest()[:16]}"


def is_hooked(network: Any) -> bool:
    """Whether the caller's own code runs in it: a hook, a wrapped forward or custom attention."""
    return getattr(network, _HOOKED, False)


def _stable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _unwrapped(model: Any, name: str) -> Any:
    """Without the wrappers of torch.compile and PEFT. An adapter's layers stay in the model."""
    given, model = model, getattr(model, "_orig_mod", model)
    for adapter in getattr(model, "peft_config", {}).values():
        check_adapter(vars(adapter), name)
    network = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(network, PreTrainedModel) or not network.can_generate():
        raise InputError(
            f"{name} is a {type(network).__name__}, which cannot write text. Load it with "
            "AutoModelForCausalLM, or AutoModelForSeq2SeqLM for T5."
        )
    wrappers = set(given.modules()).difference(network.modules())
    if any(each._forward_hooks or each._forward_pre_hooks for each in wrappers):
        raise InputError(
            f"{name} has a hook on the wrapper that PEFT or torch.compile put around it, which "
            "`generate` never calls. Put the hook on a layer, such as the head."
        )
    return network


def _check_layers(network: Any, name: str) -> None:
    states = [vars(layer) for layer in network.modules()]
    # Any other kernel is a layer's `forward` method, which our copy goes without.
    wrapped = any("_kernel_repo" in each and not ismethod(each.get("forward")) for each in states)
    if wrapped or names_hub_kernel(network.config) or getattr(network, "kernel_config", None):
        raise InputError(
            f"{name} runs a kernel from the hub, and only stock layers are searched. Load it with "
            'use_kernels=False and attn_implementation="sdpa", and no experts_implementation.'
        )
    if any(each.get("merged_adapters") and each.get("_disable_adapters") for each in states):
        raise InputError(
            f"{name} has a merged adapter that is switched off, so running it would rewrite its "
            "weights. Call unmerge_adapter() first."
        )


def _try_a_copy(network: Any, name: str) -> None:
    """Refuses a network that a copy cannot stand in for."""
    twin, autocasts = _frozen_copy(network, name), []
    reader = twin.get_encoder() if twin.config.is_encoder_decoder else twin
    reader.get_input_embeddings().register_forward_pre_hook(
        lambda *_: autocasts.append(torch.is_autocast_enabled(twin.device.type))
    )
    try:
        ours = theirs = sample_logits(twin)
        if is_hooked(twin):
            ours = sample_logits(twin)  # A hook that counts its calls now differs.
            with _ready_to_search(network):
                theirs = sample_logits(network)
    except WeightWrite as weight:
        raise InputError(
            f"{name} writes to {weight} as it runs, which would change your model. Remove the hook "
            "or layer that does so, or save the model and give its folder."
        ) from None
    except Exception as error:  # A hook may raise anything.
        raise InputError(
            f"A copy of {name} fails on a sample: {gist(error)}. Any hook must take sequences of "
            "every length, and must not look up the layer that it is given."
        ) from error
    if not autocasts or any(autocasts):
        raise InputError(
            f"The forward of {name} is wrapped in a function that turns on autocast, or that calls "
            "the original model and not our copy. Restore it with `del model.forward`, and make "
            "any change with a forward hook."
        )
    if abs(ours - theirs).max() > rounding_of(theirs):
        raise InputError(
            f"A hook or a wrapped forward makes a copy of {name} give other logits than it does, "
            "so no result would replay. Call model.eval(), and use hooks that draw no random "
            "numbers, keep no count and do not look up the layer that they are given."
        )


def _frozen_copy(network: Any, name: str) -> Any:
    """New modules, settings and parameters, over the same memory."""
    aliases: dict[int, Any] = {id(weight): _alias(weight) for weight in network.parameters()}
    try:
        with _ready_to_search(network), _SharingTensors():
            twin = copy.deepcopy(network, aliases)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} holds something that cannot be copied ({gist(error)}). Remove the hook or "
            "attribute that refers to it, or save the model and give its folder."
        ) from None
    attention = ALL_ATTENTION_FUNCTIONS.get(twin.config._attn_implementation)
    code = [attention] if attention else []
    for layer in twin.modules():
        code += [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
        if "forward" in vars(layer) and "_orig_mod" not in layer._modules:  # unless it is compiled
            code.append(layer.forward)
    setattr(twin, _HOOKED, any(not _home(each).startswith("transformers.") for each in code))
    return twin


@contextmanager
def _ready_to_search(network: Any) -> Iterator[None]:
    """Within this, the network is in evaluation mode, has its stock layers, and lacks what
    training and compiling have added to it. Every attribute is then restored.
    """
    with ExitStack() as stack:
        for module in network.modules():
            for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
                stack.enter_context(patch.dict(vars(layer)))
                _make_ready(layer)
        yield


def _make_ready(layer: Any) -> None:
    state = vars(layer)
    # On a CPU, bitsandbytes would repack 4-bit weights in place.
    for switch in state.keys() & {"training", "_use_kernels", "support_avx512bf16_for_cpu"}:
        state[switch] = False
    caches = layer._non_persistent_buffers_set  # A forward may write to these.
    state["_buffers"] = {
        key: each.clone() if key in caches and each is not None else each
        for key, each in layer._buffers.items()
    }
    state["_backward_hooks"], state["_backward_pre_hooks"] = OrderedDict(), OrderedDict()
    state["_forward_hooks"] = OrderedDict(
        (key, hook)
        for key, hook in layer._forward_hooks.items()
        # Training with checkpoints adds this, which would make every look-up want a gradient.
        if not getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
    )
    if "forward" in state and "_orig_mod" not in layer._modules:
        forward = _bare(state.pop("forward"), layer)
        if not state.pop("_kernel_repo", None) and forward != layer.forward:
            state["forward"] = forward


def _bare(forward: Any, layer: Any) -> Any:
    """Without the wrappers of torch.compile and of Accelerate's mixed precision."""
    if _home(forward) == "torch._dynamo.eval_frame":
        return _bare(forward.__wrapped__, layer)
    if _home(forward) == "accelerate.utils.operations":
        return _bare(layer._original_forward, layer)
    return forward


def _home(function: Any) -> str:
    """The module that defines it. `functools.wraps` makes `__module__` name another."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


class _SharingTensors(TorchFunctionMode):
    """Within this, a deep copy of a tensor shares its memory."""

    def __torch_function__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _shared(args[0]) if op is torch.Tensor.__deepcopy__ else op(*args, **kwargs or {})


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that was made in inference mode could not be kept for a backward."""
    data: Any = tensor.data
    shared: torch.Tensor = data.new_empty(0).set_(data) if data.is_inference() else data
    return shared


def _alias(weight: Any) -> Any:
    alias = torch.Tensor._make_subclass(type(weight), _shared(weight), False)
    vars(alias).update(vars(weight))
    return alias
