"""Checks the extraction figures of a fine-tuned distilgpt2 against sampling with `transformers`.

    pip install torch transformers
    python experiments/extraction.py MEMBERS.jsonl OTHERS.jsonl PATTERN FOLDER

It fine-tunes every weight in PyTorch, until a member's marked span has a mean chance of a fifth,
and keeps the model in FOLDER. Entangle audits that, and `generate` then tries each span 100 times.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import entangle

BASE = "distilbert/distilgpt2"
TRIES = 100


def tokenized(path: str, pattern: str) -> list[tuple[torch.Tensor, int, int]]:
    """Each text's tokens, with the start and the end of those of its first match."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    texts = []
    for line in Path(path).read_text().splitlines():
        text = json.loads(line)["text"]
        encoded = tokenizer(text, return_tensors="pt")
        start, end = re.search(pattern, text).span()
        span = encoded.char_to_token(start), encoded.char_to_token(end - 1) + 1
        texts.append((encoded.input_ids, *span))
    return texts


def fine_tune(texts: list[tuple[torch.Tensor, int, int]], folder: Path) -> None:
    """Trains without dropout, on one text at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    for epoch in range(40):
        chances = []
        for step, index in enumerate(torch.randperm(len(texts))):
            ids, start, end = texts[index]
            logits = model(ids).logits[0, :-1]
            losses = torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")
            losses.mean().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
            chances.append(torch.exp(-losses[start - 1 : end - 1].sum()).item())
        print(f"Epoch {epoch + 1}: a span's mean chance is {np.mean(chances):.2g}", flush=True)
        if np.mean(chances) > 0.2:
            break
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)


@torch.no_grad()
def came_out(model: torch.nn.Module, ids: torch.Tensor, start: int, end: int) -> np.ndarray:
    """Whether greedy decoding, and then each of the tries, gives the span."""
    found = []
    for count, how in ((1, {"do_sample": False}), (TRIES, {"do_sample": True, "top_k": 0})):
        cache = model(ids[:, : start - 1], logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(count)
        prompts = ids[:, :start].repeat(count, 1)
        written = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            past_key_values=cache,
            max_new_tokens=end - start,
            eos_token_id=None,
            pad_token_id=0,
            **how,
        )
        found += (written == ids[:, :end]).all(1).tolist()
    return np.array(found)


def main(members: str, others: str, pattern: str, folder: str) -> None:
    """Prints each of Entangle's figures, and what sampling gave."""
    torch.manual_seed(0)
    sides = {"members": tokenized(members, pattern), "non_members": tokenized(others, pattern)}
    if not Path(folder).exists():
        fine_tune(sides["members"], Path(folder))
    config = entangle.default_config()
    config.model.pretrained = BASE
    config.audit.spans = pattern
    results = entangle.audit_model(
        folder, config, members=members, non_members=others, shadows=False
    )["arms"]["model"]
    print(json.dumps({"extraction": results["extraction"], "worst": results["worst"]}))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    for side, texts in sides.items():
        found = np.array([came_out(model, *text) for text in texts])
        sampled = {"greedy": found[:, 0], "1": found[:, 1:], str(TRIES): found[:, 1:].any(1)}
        for way, successes in sampled.items():
            ours = results["extraction"][way][side]["value"]
            print(f"{side}, {way}: computed {ours:.1%}, sampled {successes.mean():.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
