"""The built-in models, and the adapter that lets any Flax module stand in for them."""

import flax.linen as nn

from entangle.models.mlp import MLP

MODELS: dict[str, type[nn.Module]] = {"mlp": MLP}
