"""Compares rewinding with its rivals at equal utility, on a fine-tuned model from the hub.

    entangle run --config=fine_tunes:decoder --workdir=runs/decoder
    entangle run --config=fine_tunes:secrets --workdir=runs/secrets
    entangle run --config=fine_tunes:texts --config.data.source=topics.csv --workdir=runs/texts
    entangle run --config=fine_tunes:images --config.data.source=cifar10 --workdir=runs/images

The first two read Debian's `fortunes` package. `secrets` trains until planted secrets come back.
For an accelerator, add `,large` to any but that one, as in `fine_tunes:decoder,large`.
"""

from entangle.configs import decoder, image_classifier, text_classifier
from ml_collections import ConfigDict

import entangle
from entangle import arm
from entangle.errors import choose

Sweep = tuple[float, ...]


def rivals(config: ConfigDict, tuning: Sweep, stopping: dict[str, Sweep], ranks: Sweep) -> None:
    """Gives each method a series, so that they can be compared at equal utility."""
    config.finetune.epochs = entangle.default_config().finetune.epochs  # Each arm has its own.
    config.arms = {
        "undefended": arm("base"),
        "critical_tuned": arm("rewind", rate=(0.02, 0.1, 0.3), epochs=tuning),
        "random_tuned": arm("rewind", rate=(0.1, 0.3, 0.6), epochs=tuning, score="random"),
        "stopped": arm("scratch", defense="none", **stopping),
        "lower_rank": arm("base", lora_rank=ranks),
        "dpsgd": arm("scratch", defense="dpsgd", epochs=config.train.epochs, epsilon=(8.0, 64.0)),
    }


def of_decoder() -> ConfigDict:
    config = decoder.get_config()
    config.data.sample, config.data.length = None, 32
    config.data.pool, config.data.reference, config.data.test = 160, 30, 64
    config.train.batch_size, config.score.batch_size, config.audit.models = 8, 8, 6
    config.model.dtype = "bfloat16"
    rivals(config, (0, 1), {"epochs": (1, 2), "learning_rate": (1e-3, 2e-3)}, ranks=(1,))
    config.arms.goldfish = arm("scratch", defense="goldfish", epochs=3, drop_one_in=(2, 4))
    return config


def of_secrets() -> ConfigDict:
    config = decoder.get_config()
    config.data.sample, config.data.length, config.model.dtype = None, 14, "bfloat16"
    config.data.pool, config.data.reference, config.data.test = 32, 10, 20
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 40, 8, 4e-3
    config.finetune.epochs, config.audit.canaries, config.audit.candidates = 4, 16, 15
    config.arms.goldfish = arm("scratch", defense="goldfish", epochs=config.train.epochs)
    return config


def of_texts() -> ConfigDict:
    config = text_classifier.get_config()
    config.data.length = 32
    config.model.dtype = "bfloat16"
    rivals(config, (2,), {"epochs": (1, 2, 4)}, ranks=(0, 1))
    return config


def of_images() -> ConfigDict:
    config = image_classifier.get_config()
    # The probes that query further images would double the time.
    config.audit.attacks = ("loss", "lira", "rmia", "combined", "surrogate", "joint_kernel")
    rivals(config, (2,), {"epochs": (1, 2, 4)}, ranks=(0, 1))
    return config


STUDIES = {"decoder": of_decoder, "secrets": of_secrets, "texts": of_texts, "images": of_images}
#: For an accelerator: the model, and its settings.
LARGE = {
    "decoder": ("HuggingFaceTB/SmolLM2-360M-Instruct", {"length": 128}),
    "texts": ("google-bert/bert-base-uncased", {"length": 128}),
    "images": ("google/vit-base-patch16-224", {"image_size": 224}),
}


def get_config(choice: str = "decoder") -> ConfigDict:
    name, _, size = choice.partition(",")
    config = choose("study", name, STUDIES)()
    if size:
        model, data = choose("large study", name, choose("size", size, {"large": LARGE}))
        config.model.pretrained = model
        config.data.update(data, sample=8000, pool=0.6, reference=0.2, test=None)
        config.train.batch_size, config.score.batch_size, config.score.steps = 32, 32, 30
        config.audit.models, config.audit.attacks = 16, None
    return config
