"""The built-in models, and the adapter that lets any Flax module stand in for them.

A model's `takes` says which inputs it is for, if not all. With `dense_on_vectors`, it promises
to call each top-level `Dense` once, on one vector an example, which `example_gradients` exploits.
"""

from typing import Any

import flax.linen as nn

from entangle.models.airbench import Airbench
from entangle.models.bert import BERT
from entangle.models.boosted_trees import BoostedTrees
from entangle.models.classifiers import CNN, MLP, ResNet18, SquashedMLP, ViT
from entangle.models.decoders import GPT2, Llama
from entangle.models.vision import ImageNetResNet, ImageNetViT

MODELS: dict[str, type[nn.Module]] = {
    "mlp": MLP,
    "squashed_mlp": SquashedMLP,
    "cnn": CNN,
    "airbench": Airbench,
    "resnet18": ResNet18,
    "vit": ViT,
    "gpt2": GPT2,
    "bert": BERT,
}
#: Those, the families whose sizes only a pretrained model's files give, and what boosting fits.
ALL_MODELS: dict[str, Any] = MODELS | {
    "boosted_trees": BoostedTrees,
    "llama": Llama,
    "imagenet_resnet": ImageNetResNet,
    "imagenet_vit": ImageNetViT,
}
