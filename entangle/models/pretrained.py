"""Finds a pretrained model's family, and fits its tensors into that family's module."""

import dataclasses
import re

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.errors import UsageError
from entangle.models import ALL_MODELS
from entangle.models.family import ADAPTER, Family
from entangle.models.hub import CONFIG, ModelFiles, Tensors, of_model
from entangle.models.vision import TIMM_RESNETS
from entangle.types import Json, Variables

#: The family of each `model_type` of `transformers`, and of each `architecture` of `timm`.
FAMILIES = {
    "gpt2": "gpt2",
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), "llama"),
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta"), "bert"),
    **dict.fromkeys(("resnet", *TIMM_RESNETS), "imagenet_resnet"),
    **dict.fromkeys(("vit", "dinov2"), "imagenet_vit"),
}
#: A tensor in a numbered block plays a part in the logits, unless it is one of these buffers.
_IN_A_BLOCK = re.compile(r"(\bh|\blayers?|\blayer\d)\.\d+\.")
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".num_batches_tracked")
#: A model with a head puts one of these before its backbone's names, and a bare backbone nothing.
_PREFIX = re.compile(r"^(transformer(?!\.layer)|model|\w*bert\w*|resnet|vit|dinov2)\.")
EMBEDDINGS = ("wte.weight", "embed_tokens.weight")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model of a family that Entangle implements.

    Attributes:
        family: A key of `ALL_MODELS`.
        options: The fields of that module that the files decide.
    """

    files: ModelFiles
    family: str
    options: Json

    @property
    def takes(self) -> str:
        """The kind of task that it is for."""
        return ALL_MODELS[self.family].takes

    @property
    def vocabulary(self) -> int:
        """How many tokens a model of texts knows."""
        with self.files.interpreting():
            return int(self.files.config["vocab_size"])

    @property
    def start_token(self) -> int:
        """What a language model reads before a text: its first token, or else its last."""
        for key in ("bos_token_id", "eos_token_id"):
            given = self.files.config.get(key)
            for token in given if isinstance(given, list) else [given]:
                if isinstance(token, int) and 0 <= token < self.vocabulary:
                    return token
        raise UsageError(
            f"In the {CONFIG} of {self.files.name}, neither bos_token_id nor eos_token_id is among "
            f"its {self.vocabulary:,} tokens. Set bos_token_id to the token that starts a text."
        )

    def load(self, module: Family, shapes: Variables) -> Variables:
        """Returns the variables that the files hold: all but the adapters and the last layer.

        The last layer is always new, since the files' own is for other classes.
        """
        wanted = {
            path: shape
            for path, shape in flatten_dict(shapes).items()
            if not module.name_of(path[1:]).startswith(module.head_prefixes[-1:])
        }
        stored = of_model(self.files)
        return fit(self.files.name, stored, module, unflatten_dict(wanted), needs_head=False)


def find(name: str) -> Checkpoint:
    """Opens a local folder, or else a model on the hub, and refuses one that we cannot run."""
    files = ModelFiles.find(name)
    with files.interpreting():
        config = files.config
        kind = config.get("architecture") or config.get("model_type", "gpt2")
        if kind not in FAMILIES:
            raise files.unsupported(
                f"the architecture {kind}", f"Choose from: {', '.join(FAMILIES)}."
            )
        if config.get("auto_map"):
            raise files.unsupported("code of its own (auto_map)")
        if config.get("quantization_config"):
            raise files.unsupported("quantized weights", "Use the model before quantization.")
        family = ALL_MODELS[FAMILIES[kind]]
        files.assume(config, pruned_heads={}, is_causal=family.takes == "texts")
        if family.takes == "texts":
            files.assume(config, use_bidirectional_attention=False)
        return Checkpoint(files, FAMILIES[kind], family.options_of(files))


def fit(
    source: str, stored: Tensors, module: Family, shapes: Variables, *, needs_head: bool
) -> Variables:
    """Picks a module's variables, other than adapters, from the tensors of the model `source`."""
    bare = {_PREFIX.sub("", name): name for name in stored}
    variables = {}
    head = module.head_prefixes
    for path, expected in flatten_dict(shapes).items():
        name = module.name_of(path[1:])
        if ADAPTER in name or (name not in bare and name.startswith(head) and not needs_head):
            continue
        if name not in bare or stored[bare[name]].shape != expected.shape:
            raise UsageError(
                f"{source} has no {name} of shape {expected.shape}. Use the weights that belong "
                f"to its {CONFIG}" + (", for as many classes as the data has." if head else ".")
            )
        variables[path] = stored[bare.pop(name)]
    strays = [name for name in bare if _IN_A_BLOCK.search(name) and not name.endswith(_BUFFERS)]
    if strays:
        raise UsageError(
            f"{source} has the weight {strays[0]}, for which its {CONFIG} has no place. Use the "
            "weights that belong to it, with any adapter merged in."
        )
    words = [variables[path] for path in variables if module.name_of(path[1:]) in EMBEDDINGS]
    output_layer = stored["lm_head.weight"] if "lm_head.weight" in bare else None
    if words and output_layer is not None and not np.array_equal(output_layer, words[0]):
        raise UsageError(
            f"{source} has an lm_head.weight that differs from its embedding, though its {CONFIG} "
            "ties the two. Set tie_word_embeddings to false there."
        )
    return unflatten_dict(variables)
