"""The contract of a family of pretrained models, and the layers that the families share."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from entangle.models.hub import ModelFiles
from entangle.models.layers import convolve
from entangle.numerics.products import product
from entangle.types import Array, Json

#: Every adapter's weight has this in its name.
ADAPTER = ".lora_"
#: By their names in `transformers`.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "relu": nn.relu,
    "silu": nn.silu,
}
_SMALL = nn.initializers.normal(0.02)


class Family(nn.Module, kw_only=True):  # type: ignore[call-arg]
    """A module that takes the weights of some models on the Hugging Face hub, and LoRA adapters.

    Its weights have the names and the layouts that they have in those models' files, and its
    adapters those that PEFT gives them. It has no dropout.

    Attributes:
        takes: The kind of task that it is for.
        lora_rank: The rank of the adapters (Hu et al. 2022), if there are any.
        lora_targets: The layers that get one, each by its name or by the last parts of that.
        lora_scale: The factor on an adapter's output, which PEFT gives as `lora_alpha / r`.
    """

    takes: ClassVar[str]

    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | None = None
    lora_scale: float | None = None

    @classmethod
    def options_of(cls, files: ModelFiles) -> Json:
        """Returns the fields that a model's files decide, and refuses what is not implemented."""
        raise NotImplementedError

    @property
    def architecture(self) -> str | None:
        """The class in `transformers` that gives the same logits."""
        raise NotImplementedError

    @property
    def prefix(self) -> str:
        """What that class puts before the names of all layers but its head's."""
        raise NotImplementedError

    @property
    def default_targets(self) -> tuple[str, ...]:
        """The layers that get an adapter if the user names none."""
        raise NotImplementedError

    @property
    def head(self) -> tuple[str, ...]:
        """The layers that a classifier adds, in order. They train beside any adapters."""
        return ()

    @property
    def head_prefixes(self) -> tuple[str, ...]:
        """How the names of the head's weights start."""
        return tuple(f"{layer}." for layer in self.head)

    def name_of(self, path: tuple[str, ...]) -> str:
        """Returns the name in a file, without the prefix, of the weight at a path."""
        return path[-1]

    def full_name(self, name: str) -> str:
        """Puts the prefix before the name of a weight or a layer, unless it is a head's."""
        is_head = f"{name}.".startswith((*self.head_prefixes, "lm_head."))
        return name if is_head and not name.startswith("pooler.") else self.prefix + name

    def peft_name(self, name: str) -> str:
        """Returns what PEFT calls a weight or a layer that has this full name in a model's file."""
        return name

    def is_adapted(self, layer: str) -> bool:
        """Whether a layer, given by its name without the prefix, has an adapter."""
        if not self.lora_rank or layer in self.head:
            return False
        spellings = self.full_name(layer), self.peft_name(self.full_name(layer))
        endings = tuple(f".{target}" for target in self.lora_targets or self.default_targets)
        return any(f".{spelling}".endswith(endings) for spelling in spellings)

    def adapter(self, name: str, inputs: tuple[int, ...], outputs: int) -> tuple[Array, Array]:
        """Declares A and B as PEFT starts them, with B at zero. It returns A, and B scaled."""
        bound = math.prod(inputs) ** -0.5
        rank = self.lora_rank or 0
        uniform = functools.partial(jax.random.uniform, minval=-bound, maxval=bound)
        down = self.param(f"{name}.lora_A.weight", uniform, (rank, *inputs))
        shape = outputs, rank, *(1 for _ in inputs[1:])
        up = self.param(f"{name}.lora_B.weight", nn.initializers.zeros, shape)
        return down, up.reshape(outputs, rank) * (self.lora_scale or 1.0)

    def adapted(self, name: str, x: Array, y: Array) -> Array:
        """Adds any adapter's output to `y`, which a dense layer made of `x`."""
        if not self.is_adapted(name):
            return y
        return y + functools.reduce(product, self.adapter(name, x.shape[-1:], y.shape[-1]), x)

    def weight(self, name: str, *shape: int) -> Array:
        """Declares a weight that starts small and random, unless a checkpoint has it."""
        return self.param(name, _SMALL, shape)

    def linear(self, name: str, x: Array, outputs: int, *, bias: bool = True) -> Array:
        """A dense layer, with its adapter if it has one. Adapters and heads stay float32."""
        dtype = "float32" if name in self.head else getattr(self, "dtype", "float32")
        y = product(x, self.weight(f"{name}.weight", outputs, x.shape[-1]), dtype)
        y = self.adapted(name, x, y)
        return y + self.param(f"{name}.bias", nn.initializers.zeros, (outputs,)) if bias else y

    def convolution(self, name: str, x: Array, outputs: int, side: int, stride: int) -> Array:
        """A convolution that pads to keep the size, with its adapter if it has one."""

        def apply(kernel: Array) -> Array:
            if min(x.shape[1:3]) <= side:  # XLA's CPU kernel is 50 times slower on such a map.
                return product(_windows(x, side, stride), kernel.reshape(len(kernel), -1))
            return convolve(
                x,
                kernel.transpose(2, 3, 1, 0),
                (stride, stride),
                [(side // 2, side // 2)] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )

        window = x.shape[-1], side, side
        y = apply(self.weight(f"{name}.weight", outputs, *window))
        if self.is_adapted(name):
            down, up = self.adapter(name, window, outputs)
            y += product(apply(down), up)
        return y

    def affine(self, name: str, x: Array, *, bias: bool = True) -> Array:
        """The learned scale and shift that follow a normalization."""
        x = x * self.param(f"{name}.weight", nn.initializers.ones, x.shape[-1:])
        return x + self.param(f"{name}.bias", nn.initializers.zeros, x.shape[-1:]) if bias else x

    def layer_norm(self, name: str, x: Array, epsilon: float) -> Array:
        """LayerNorm over the last axis."""
        x -= x.mean(-1, keepdims=True)
        return self.affine(name, x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon))


class Classifier(Family, kw_only=True):  # type: ignore[call-arg]
    """A backbone that turns each record into a vector of features, and a head on those.

    It takes either records or their features, so that a frozen backbone need run only once.
    """

    def features(self, inputs: Array) -> Array:
        """Returns `[batch, features]`."""
        raise NotImplementedError

    def logits(self, features: Array) -> Array:
        """Runs the head."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, inputs: Array, *, stop_at_features: bool = False) -> Array:
        are_features = inputs.ndim == 2 and jnp.issubdtype(inputs.dtype, jnp.floating)
        features = inputs if are_features else self.features(inputs)
        return features if stop_at_features else self.logits(features)


def _windows(x: Array, side: int, stride: int) -> Array:
    """What a padded convolution sees at each position, in the order of a PyTorch kernel."""
    padded = jnp.pad(x, ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)))
    height, width = x.shape[1:3]
    shifts = [
        padded[:, row : row + height : stride, column : column + width : stride]
        for row in range(side)
        for column in range(side)
    ]
    return jnp.stack(shifts, -1).reshape(*shifts[0].shape[:3], -1)


def activation_of(files: ModelFiles, name: str) -> str:
    """Returns the name of an activation, and refuses one that is not implemented."""
    if name not in ACTIVATIONS:
        raise files.unsupported(f"the activation {name}")
    return name
