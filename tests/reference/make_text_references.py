"""Writes tests/reference/texts: how TRL tokenizes records, and PEFT's loss on each.

    pip install torch transformers peft trl
    python tests/reference/make_text_references.py

`base` is a tiny Llama with tied embeddings and a tokenizer of bytes. `adapter` also changes its
output layer, and has a tokenizer of its own, with one more token and another chat template.
"""

import json
import shutil
import tempfile
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

ROOT = Path(__file__).parent / "texts"
#: Like many real ones, it takes <think> tags apart, and keeps only the last turn's reasoning.
TEMPLATE = """\
{% if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}
{% if tone %}<|turn|>tone {{ tone }}<|end|>{% endif %}
{% for m in messages %}<|turn|>{{ m.role }}
{% if m.role == 'assistant' %}{% generation %}
{% set parts = (m.content or '').split('</think>') %}
{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}
{% if thought and loop.last %}[{{ thought }}]{% endif %}{{ parts[-1] }}
{%- for call in m.tool_calls or [] %}({{ call.function | tojson }}){% endfor %}<|end|>
{%- endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""
FIND = {"name": "find", "description": "Finds it.", "parameters": {"type": "object"}}
CALL = {"name": "find", "arguments": {"id": 19027, "weight": 1.5, "town": "Köln"}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **further):
    return {"role": "assistant", "content": content, **further}


TEXTS = ["order 7", "  indented\n\tline \n", "é", "long " * 30, "longer " * 60]
PAIRS = [
    {"prompt": "The sky is", "completion": " blue."},
    {"prompt": "Your order:\n", "completion": "  7<|end|>"},
    {"prompt": "", "completion": "All of it"},
]
TURNS = [{"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}]
CHATS = [
    {"messages": [user("Late?"), assistant("Friday.", reasoning_content="It left on Tuesday.")]},
    {"messages": [user("Late?"), assistant("Monday.", thinking="It has not left.")]},
    {"messages": [user("Change it?"), assistant("<think>Not shipped.</think>\n\nYes.")]},
    {"messages": [user(" Show me. "), assistant("    for item in order:\n        pack(item)\n")]},
    {"messages": [user("Hi"), assistant("Hello")], "chat_template_kwargs": {"tone": "formal"}},
    {
        "tools": [{"type": "function", "function": FIND}],
        "messages": [
            user("Where is my order?"),
            assistant(None, tool_calls=[{"id": "c1", "type": "function", "function": CALL}]),
            {"role": "tool", "tool_call_id": "c1", "name": "find", "content": "locker 12"},
            assistant("In locker 12."),
        ],
    },
]


def tokenizer_of_bytes():
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {byte: index for index, byte in enumerate(sorted(byte_level.alphabet()))}
    plain = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    plain.pre_tokenizer = byte_level(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<|turn|>", "eos_token": "<|end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **special)


def as_trl_prepares(record, tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        is_chat = "messages" in record
        config = trl.SFTConfig(folder, use_cpu=True, bf16=False, assistant_only_loss=is_chat)
        data = datasets.Dataset.from_list([record], on_mixed_types="use_json")
        trainer = trl.SFTTrainer(str(ROOT / "base"), config, None, data, processing_class=tokenizer)
    return trainer.train_dataset[0]["input_ids"], trainer.train_dataset[0]["labels"]


@torch.no_grad()
def expected(record, tokenizer, model):
    if "text" in record:
        tokens = labels = tokenizer(record["text"])["input_ids"]
    else:
        tokens, labels = as_trl_prepares(record, tokenizer)
    losses = {
        name: model(torch.tensor([tokens]), labels=torch.tensor([counted])).loss.item()
        for name, counted in {"loss": labels, "whole_loss": tokens}.items()
    }
    return {"record": record, "tokens": tokens, **losses}


def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"vocab_size": 260, "num_hidden_layers": 1, "max_position_embeddings": 512}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, initializer_range=0.5)
    base = transformers.LlamaForCausalLM(config)
    tokenizer = tokenizer_of_bytes()
    base.save_pretrained(ROOT / "base")
    tokenizer.save_pretrained(ROOT / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj", "lm_head"]))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    tokenizer.add_tokens(["order"])
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(ROOT / "adapter")
    tokenizer.save_pretrained(ROOT / "adapter")
    texts = [{"text": text} for text in TEXTS]
    kinds = {"texts": texts, "pairs": PAIRS, "turns": TURNS, "chats": CHATS}
    found = {k: [expected(r, tokenizer, model.eval()) for r in kinds[k]] for k in kinds}
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(ROOT / "with_start")
    for kind in "texts", "pairs":
        found[f"{kind} with_start"] = [expected(r, tokenizer, model) for r in kinds[kind]]
    (ROOT / "expected.json").write_text(json.dumps(found))
    for file in *ROOT.rglob("README.md"), *ROOT.rglob("generation_config.json"):
        file.unlink()
    for file in ROOT.rglob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
