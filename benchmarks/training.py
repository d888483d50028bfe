"""Time and peak GPU memory of the loss, and of a whole training step at a 2 B model's shape."""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tools import local

from .workloads import loss

# Qwen3-1.7B's layers with an untied head: 2.03 B parameters.
MODEL: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
_WARM_UPS = 2
_OURS = "Lanewise"

Step = Callable[[], Tensor | None]  # Gives the loss, if it has one.


def _measured(step: Step, device: torch.device, samples: int) -> list[str]:
    """Steps are queued back to back, as in a training loop."""
    gpu = torch.cuda if device.type == "cuda" else None

    def mark() -> Any:
        return (
            gpu.current_stream().record_event(gpu.Event(enable_timing=True)) if gpu else time.perf_counter()
        )

    losses = [step() for _ in range(_WARM_UPS)]
    if gpu:
        gpu.reset_peak_memory_stats()
    marks = [mark()]
    for _ in range(samples):
        losses.append(step())
        marks.append(mark())
    torch.get_device_module(device).synchronize()
    times = [start.elapsed_time(end) if gpu else (end - start) * 1e3 for start, end in pairwise(marks)]
    peak = f"{gpu.max_memory_allocated() / 2**30:.2f}" if gpu else ""
    ends = ["" if value is None else f"{value.item():.4f}" for value in (losses[0], losses[-1])]
    return [f"{statistics.median(times):.1f}", peak, *ends]


def table(title: str, builders: dict[str, Callable[[], Step]], device: torch.device, samples: int) -> bool:
    """Prints a row for each, in Markdown. Returns whether all of ours ran."""
    print(f"\n| {title} | ms | peak GiB | first loss | last loss |\n|---|--:|--:|--:|--:|")
    passed = True
    for name, build in builders.items():
        try:
            cells = _measured(build(), device, samples)
        except Exception as problem:
            cells = [f"not run: {type(problem).__name__}: {' '.join(str(problem).split())[:200]}", "", "", ""]
            passed &= not name.startswith(_OURS)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        gc.collect()
    return passed


def loss_table(lanewise: ModuleType, shape: loss.Shape, device: torch.device) -> bool:
    """The peaks include the inputs and the gradients."""
    torch.manual_seed(0)
    problem = loss.Problem(shape, device)

    def step_of(loss_of: loss.Loss) -> Step:
        return lambda: problem.run(loss_of)[0]

    contenders = {_OURS: lanewise.vocab_ce_loss, **loss.peers(device)}
    builders: dict[str, Callable[[], Step]] = {
        name: partial(step_of, each) for name, each in contenders.items()
    }
    builders["the three GEMMs alone"] = lambda: problem.products
    return table("loss, T {} H {} V {}".format(*shape), builders, device, samples=11)


def _training_step(
    lanewise: ModuleType,
    config: dict[str, Any],
    tokens: int,
    device: torch.device,
    fused: bool,
    offloaded: bool,
) -> Step:
    import transformers

    lanewise.register_transformers()
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3Config(**config, use_cache=False),
            dtype=torch.bfloat16,
            attn_implementation="lanewise" if fused else "sdpa",
        )
    if fused:
        lanewise.fuse_loss_(model)
    params = list(model.train().parameters())
    if offloaded:
        optimizer = lanewise.CPUAdamW(params, lr=1e-4, mode="shadow", max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(params, lr=1e-4, fused=True)
    ids = torch.randint(config["vocab_size"], (1, tokens), device=device)

    def step() -> Tensor:
        value = model(input_ids=ids, labels=ids).loss
        value.backward()
        if not offloaded:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def step_table(lanewise: ModuleType, config: dict[str, Any], tokens: int, device: torch.device) -> bool:
    """Every row has the same random bf16 weights and tokens, and clips the gradients."""
    build = partial(_training_step, lanewise, config, tokens, device)
    builders: dict[str, Callable[[], Step]] = {
        "stock: SDPA, full logits, fused AdamW with bf16 moments on the device": partial(build, False, False),
        f"{_OURS} attention and loss, the same AdamW": partial(build, True, False),
        f'{_OURS} attention, loss and CPUAdamW in "shadow" mode': partial(build, True, True),
    }
    return table(f"whole step, {tokens} tokens", builders, device, samples=5)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument(
        "--only", choices=["loss", "step"], help="default: both; the step needs 24 GB of host memory"
    )
    parser.add_argument("--tokens", type=int, default=4096, help="in the whole step's one sequence")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("benchmarks.training: torch sees no GPU")
    device, lanewise = torch.device("cuda"), local.load()
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}")
    passed = options.only == "step" or loss_table(lanewise, loss.SHAPES["cuda"], device)
    passed &= options.only == "loss" or step_table(lanewise, MODEL, options.tokens, device)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
