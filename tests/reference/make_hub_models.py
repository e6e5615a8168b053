"""Writes tests/reference/hub: tiny random models, as their own libraries save and run them.

    pip install torch torchvision transformers peft timm sentence-transformers
    python tests/reference/make_hub_models.py

Each model's folder has `base`, a full fine-tune `tuned`, a PEFT `adapter`, and `expected.npz` with
some inputs and the logits of those two. Each file of weights is a few kilobytes.
"""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

ROOT = Path(__file__).parent / "hub"
WORDS = ["<s>", "</s>", "<pad>", "?", "Key", ":", "user", "assistant", *"0123456789"]
WORDS += list("abcdefghijklmnopqrstuvwxyz")
TEXTS = ["a b c d e f g", "z y 3", "Key : 4 q"]
CLASSES = ["dog", "ant", "cat"]
TEMPLATE = "{% for m in messages %}<s> {{ m.role }} : {{ m.content }} </s> {% endfor %}"
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": len(WORDS), "intermediate_size": 12, "max_position_embeddings": 34}
DECODER = {**TEXT, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 1}
ROPE = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
GPT2 = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": len(WORDS)}
DISTIL = {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "max_position_embeddings": 32}
VISION = {**SIZES, "patch_size": 4}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]}
#: By folder: the `model_type`, its settings, and the layers that get an adapter.
MODELS = {
    "gpt2": ("gpt2", {**GPT2, "tie_word_embeddings": False, "eos_token_id": 0}, ["c_attn", "c_fc"]),
    "llama": ("llama", {**DECODER, "head_dim": 8, "rope_parameters": ROPE}, None),
    "qwen2": ("qwen2", {**DECODER, "tie_word_embeddings": True}, "all-linear"),
    "qwen3": ("qwen3", {**DECODER, "head_dim": 6}, ["k_proj", "down_proj"]),
    "mistral": ("mistral", DECODER, None),
    "bert": ("bert", TEXT, None),
    "distilbert": ("distilbert", {**DISTIL, "vocab_size": len(WORDS)}, ["q_lin", "v_lin"]),
    "roberta": ("roberta", {**TEXT, "pad_token_id": 2}, None),
    "resnet": ("resnet", RESNET, ["layer.1.convolution"]),
    "vit": ("vit", {**VISION, "image_size": 16, "intermediate_size": 12}, ["q_proj", "fc2"]),
    "dinov2": ("dinov2", {**VISION, "image_size": 28, "mlp_ratio": 1}, ["q_proj", "v_proj"]),
}
PROCESSORS = {
    "resnet": transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}, crop_pct=0.8),
    "vit": transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}),
    "dinov2": transformers.BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16),
}
PHOTOS = np.random.RandomState(0).randint(0, 256, (2, 30, 45, 3), np.uint8)


def tokenizer_for(is_encoder):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if is_encoder:
        ends = [("<s>", 0), ("</s>", 1)]
        plain.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, ends)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **special)
    made.chat_template = None if is_encoder else TEMPLATE
    return made


@torch.no_grad()
def shaken(model, only=""):
    """Moves the weights, and the biases and norms too, far from where they start."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and (not only or tensor.requires_grad):
            tensor += torch.rand_like(tensor) / 2 - 0.25 * ("running_var" not in name)
    return model.eval()


def adapted(model, targets, task=None, head=None):
    config = peft.LoraConfig(
        task_type=task, r=2, lora_alpha=3, target_modules=targets, modules_to_save=head
    )
    return shaken(peft.get_peft_model(model, config), only="trainable")


def of_transformers(folder, kind, settings, targets):
    config = transformers.AutoConfig.for_model(kind, **settings)
    labels, task, head = {"id2label": dict(enumerate(CLASSES))}, None, None
    if kind in PROCESSORS:
        prepare, head = PROCESSORS[kind], ["classifier"]
        first, final = transformers.AutoModel, transformers.AutoModelForImageClassification
        given = prepare([Image.fromarray(photo) for photo in PHOTOS], return_tensors="pt")
    elif "bert" in kind:
        prepare, task = tokenizer_for(True), "SEQ_CLS"
        first, final = transformers.AutoModel, transformers.AutoModelForSequenceClassification
        given = prepare(TEXTS, padding=True, return_tensors="pt")
    else:
        prepare, task, labels = tokenizer_for(False), "CAUSAL_LM", {}
        first = final = transformers.AutoModelForCausalLM
        given = prepare([f"<s> {text}" for text in TEXTS], padding=True, return_tensors="pt")
    is_sharded = kind == "qwen2"
    base = shaken(first.from_config(config)).to(torch.bfloat16 if is_sharded else torch.float32)
    base.save_pretrained(folder / "base", max_shard_size="1KB" if is_sharded else "1GB")
    prepare.save_pretrained(folder / "base")

    def fresh():
        return final.from_pretrained(folder / "base", dtype=torch.float32, **labels)

    models = {"tuned": shaken(fresh()), "adapter": adapted(fresh(), targets, task, head)}
    for name, model in models.items():
        model.save_pretrained(folder / name)
    return {name: model(**given).logits for name, model in models.items()}


def of_timm(folder):
    sizes = {"channels": (4, 4, 8, 8), "layers": (1, 1, 1, 2)}
    base = shaken(timm.create_model("resnet18", num_classes=5, **sizes))
    base.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.8}
    timm.models.save_for_hf(base, folder / "base", model_args=sizes, safe_serialization=True)
    base.reset_classifier(len(CLASSES))
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(base))
    given = torch.stack([prepare(Image.fromarray(photo)) for photo in PHOTOS])
    tuned, adapter = shaken(copy.deepcopy(base)), adapted(base, ["conv2"], head=["fc"])
    named = {"label_names": CLASSES, "num_classes": len(CLASSES)}
    timm.models.save_for_hf(tuned, folder / "tuned", named, sizes, safe_serialization=True)
    adapter.save_pretrained(folder / "adapter")
    return {"tuned": tuned(given), "adapter": adapter(given)}


def of_sentences(folder):
    encoder = modules.Transformer(str(ROOT / "bert/base"))
    model = SentenceTransformer(modules=[encoder, modules.Pooling(8, "mean"), modules.Normalize()])
    model.save(str(folder / "base"), create_model_card=False)
    return {"features": model.encode(TEXTS, convert_to_tensor=True)}


def tidy(folder):
    """Drops what nothing reads, and the path that PEFT records."""
    for pattern in "README.md", "generation_config.json", "config_sentence_transformers.json":
        for file in folder.rglob(pattern):
            file.unlink()
    for file in folder.rglob("*.json"):
        settings = json.loads(file.read_text())
        if file.name == "adapter_config.json":
            settings["base_model_name_or_path"] = None
        file.write_text(json.dumps(settings, separators=(",", ":")) + "\n")


@torch.no_grad()
def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    torch.manual_seed(0)
    found = {name: of_transformers(ROOT / name, *model) for name, model in MODELS.items()}
    found |= {"timm": of_timm(ROOT / "timm"), "sentences": of_sentences(ROOT / "sentences")}
    for name, outputs in found.items():
        given = PHOTOS if name in (*PROCESSORS, "timm") else TEXTS
        arrays = {key: value.numpy() for key, value in outputs.items()}
        np.savez_compressed(ROOT / name / "expected.npz", records=given, **arrays)
    tidy(ROOT)


if __name__ == "__main__":
    main()
