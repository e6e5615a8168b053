"""The built-in models, and the adapter that lets any Flax module stand in for them.

A model's `takes` says which inputs it is for, if not all. With `dense_on_vectors`, it promises
to call each top-level `Dense` once, on one vector an example, which `example_gradients` exploits.
"""

import flax.linen as nn

from entangle.models.cnn import CNN
from entangle.models.gpt2 import GPT2
from entangle.models.mlp import MLP
from entangle.models.resnet import ResNet18
from entangle.models.vit import ViT

MODELS: dict[str, type[nn.Module]] = {
    "mlp": MLP,
    "cnn": CNN,
    "resnet18": ResNet18,
    "vit": ViT,
    "gpt2": GPT2,
}
