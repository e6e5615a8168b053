"""LoRA on a decoder of 135M weights, against a PEFT loop.

Each side runs in processes of its own, on the same shapes, and only its steps are timed.
"""

import concurrent.futures
import sys
import time

import numpy as np
import timing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, BATCH, LENGTH, STEPS = 8, 8, 32, 8
WORDS = "the of and to in is that it was for on are as with his they".split()  # noqa: SIM905


def texts(count: int) -> list[str]:
    return [" ".join(words) for words in np.random.RandomState(0).choice(WORDS, (count, 80))]


def ours(dtype: str) -> float:
    """Returns the tokens a second, over one model for each device."""
    import jax

    import entangle
    from entangle.engine import devices
    from entangle.study import resources
    from entangle.study.run import checked_plan

    devices.use_cores()
    config = entangle.default_config()
    config.model.update(pretrained=MODEL, lora_rank=RANK, dtype=dtype)
    config.data.update(length=LENGTH, pool=2 * BATCH * STEPS, reference=8, test=8)
    config.train.update(optimizer="adamw", batch_size=BATCH, learning_rate=1e-3)
    config.score.batch_size, config.run.models_per_device = BATCH, 1
    config.arms = {"undefended": entangle.arm("base")}
    study = checked_plan(config, texts(3 * BATCH * STEPS))
    fleet = resources.build_fleet(study, resources.Layout(jax.local_device_count(), 1, 0))
    train = resources.probe(study, fleet)
    train(1)  # It compiles.
    return fleet.group_size * STEPS * BATCH * LENGTH / timing.timed(lambda: train(1))[0]


def theirs(dtype: str, threads: int) -> float:
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK)).to(device)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True)
    for step, tokens in enumerate(torch.randint(0, 4000, (2 + STEPS, BATCH, LENGTH)).to(device)):
        if step == 2:  # The first steps warm it up.
            started = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    return STEPS * BATCH * LENGTH / (time.perf_counter() - started)


def rate(*arguments: object) -> float:
    return float(timing.python(__file__, *arguments).output.split()[-1])


def run() -> None:
    import joblib

    cores = joblib.cpu_count()
    for dtype in "float32", "bfloat16":
        entangle, threaded = rate("ours", dtype), rate("theirs", dtype, cores)
        with concurrent.futures.ThreadPoolExecutor(cores) as pool:
            apart = sum(pool.map(rate, *([each] * cores for each in ("theirs", dtype, 1))))
        print(
            f"{dtype}, tokens a second: Entangle {entangle:.0f}, PEFT {threaded:.0f}, PEFT in "
            f"{cores} processes {apart:.0f}: {entangle / max(threaded, apart):.2f} times the best",
            flush=True,
        )


if __name__ == "__main__":
    side, dtype, *threads = sys.argv[1:]
    print(ours(dtype) if side == "ours" else theirs(dtype, int(*threads)))
