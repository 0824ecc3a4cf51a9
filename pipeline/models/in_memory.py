"""A model that the caller has loaded, and that must be left exactly as it was."""

import copy
import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pipeline.core.errors import InputError, gist
from pipeline.core.records import IN_MEMORY
from pipeline.models.adapters import check_adapter
from pipeline.models.precision import DTYPES
from pipeline.models.quantisation import quantised_as

# Saving or training a model changes these, and none of them changes its logits.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
_ADAPTER_STATE = ("scaling", "_active_adapter", "_disable_adapters")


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
        try:
            return cls(_frozen_copy(network), tokenizer)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"{name} holds something that cannot be copied ({gist(error)}). Remove the hook or "
                "attribute that refers to it, or save the model and give its folder."
            ) from None

    @cached_property
    def precision(self) -> str:
        """That of most of the weights: an adapter's and some norms' are often wider."""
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


def _stable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _unwrapped(model: Any, name: str) -> Any:
    """Without the wrappers of torch.compile and PEFT. An adapter's layers stay in the model."""
    model = getattr(model, "_orig_mod", model)
    for adapter in getattr(model, "peft_config", {}).values():
        check_adapter(vars(adapter), name)
    network = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(network, PreTrainedModel) or not network.can_generate():
        raise InputError(
            f"{name} is a {type(network).__name__}, which cannot write text. Load it with "
            "AutoModelForCausalLM, or AutoModelForSeq2SeqLM for T5."
        )
    return network


def _frozen_copy(network: Any) -> Any:
    """New modules, settings and parameters, over the same memory."""
    shared: dict[int, Any] = {id(weight): _alias(weight) for weight in network.parameters()}
    for layer in network.modules():
        # bitsandbytes keeps a layer's weights in its `state` too.
        parts = [*vars(layer).values(), *getattr(vars(layer).get("state"), "__dict__", {}).values()]
        for part in (*parts, *layer.buffers(recurse=False)):
            if isinstance(part, torch.Tensor):
                shared.setdefault(id(part), part.detach())
    twin = copy.deepcopy(network, shared)
    for layer in twin.modules():
        for key, hook in list(layer._forward_hooks.items()):
            # Training with checkpoints adds this, which would make every look-up want a gradient.
            if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):
                del layer._forward_hooks[key]
    return twin.eval()


def _alias(weight: Any) -> Any:
    alias = torch.Tensor._make_subclass(type(weight), weight.data, False)
    vars(alias).update(vars(weight))
    return alias
