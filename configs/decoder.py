"""Fine-tunes a decoder from the hub with LoRA, on chats or on plain texts.

    pip install ".[text]"
    entangle run --config=decoder:chats.jsonl --workdir=runs/decoder

It is sized for 2 cores. On an accelerator, raise `data.sample` and `audit.models`. Your own
texts are read whole, unless you set `data.length`.
"""

from entangle.configs import language
from ml_collections import ConfigDict

from entangle import arm


def with_adapters(config: ConfigDict, model: str) -> ConfigDict:
    """What the studies of pretrained models share: LoRA under AdamW, and the quickest controls."""
    config.model.pretrained, config.model.lora_rank = model, 8
    config.train.optimizer, config.train.weight_decay = "adamw", 0.01
    config.finetune.epochs, config.finetune.alpha = 1, 0.5
    config.audit.models = 6
    config.arms = {
        "undefended": arm("base"),
        "cwrf": arm("rewind"),
        "random_mask": arm("rewind", score="random"),
        "early_stop": arm("scratch", defense="none"),
    }
    return config


def get_config(source: str = language.FORTUNES) -> ConfigDict:
    config = with_adapters(language.on_texts(source), "HuggingFaceTB/SmolLM2-135M-Instruct")
    config.data.sample = 120
    if source == language.FORTUNES:
        config.data.length = 64
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 3, 4, 2e-3
    config.score.steps, config.score.batch_size = 4, 4
    config.audit.models = 4
    return config
