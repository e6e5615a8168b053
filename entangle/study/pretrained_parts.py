"""Divides a pretrained model into what trains, and what stays frozen and is shared."""

import dataclasses
from typing import cast

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.errors import UsageError
from entangle.models.family import ADAPTER, Family
from entangle.models.network import FIXED, Network
from entangle.models.pretrained import Checkpoint
from entangle.types import Variables


def trained(
    module: nn.Module, source: Checkpoint | None, trainable: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Returns `Network.trainable`. A new head trains in any case."""
    if not isinstance(module, Family):
        return trainable
    head = tuple(f"{layer}." for layer in module.head) if source else ()
    if module.lora_rank is None:
        if module.lora_targets or module.lora_scale:
            raise UsageError("model.lora_targets and model.lora_scale need a model.lora_rank.")
        return trainable and (*trainable, *head)
    if not source or trainable:
        raise UsageError(
            "model.lora_rank trains adapters on a frozen pretrained model, and nothing else. Set "
            "model.pretrained, and leave model.trainable out."
        )
    if not (module.lora_rank or head):
        raise UsageError("A language model gets no new head, so model.lora_rank must be 1 or more.")
    return ADAPTER, *head


def require_targets(network: Network, shapes: Variables) -> None:
    """Refuses a name in `model.lora_targets` that no adapter answers to."""
    module = cast(Family, network.module)
    names = [module.name_of(path[1:]) for path in flatten_dict(network.to_module(shapes))]
    adapted = {name.partition(ADAPTER)[0] for name in names if ADAPTER in name}
    for target in (module.lora_rank and module.lora_targets) or ():
        if not any(map(module.clone(lora_targets=(target,)).is_adapted, adapted)):
            raise UsageError(
                f"model.lora_targets has {target!r}, which is no dense layer or convolution of the "
                f"backbone. Name layers as PEFT does, such as {module.default_targets[0]!r}."
            )


def divide(
    source: Checkpoint, network: Network, shapes: Variables, is_augmented: bool
) -> tuple[Network, Variables, Variables | None]:
    """Returns the network with its frozen weights, and each model's own shapes and θ₀."""
    module = cast(Family, network.module)
    loaded = source.load(module, network.to_module(shapes))
    # Stored studies of a GPT-2 without adapters list the frozen weights with each model's own.
    if FIXED not in shapes or (source.family == "gpt2" and not module.lora_rank):
        return network, shapes, network.from_module(loaded)
    own = flatten_dict({"params": shapes["params"]})
    start = {path: weight for path, weight in flatten_dict(loaded).items() if path in own}
    frozen = {path: weight for path, weight in flatten_dict(loaded).items() if path not in own}
    head = tuple(f"{layer}." for layer in module.head)
    is_head_only = all(module.name_of(path[1:]).startswith(head) for path in own)
    network = dataclasses.replace(
        network, frozen=unflatten_dict(frozen), takes_features=is_head_only and not is_augmented
    )
    return network, unflatten_dict(own), unflatten_dict(start) or None
