"""Fine-tunes SmolLM2 on packed documents, with stock PyTorch and with Lanewise, and plots both losses."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor

from tools import local

MODEL = "HuggingFaceTB/SmolLM2-135M"
MANUAL = sorted(Path(__file__).parent.parent.glob("docs/*.md"))
LOSS_BOUND, GRADIENT_BOUND = 0.02, 0.05
MAX_GRAD_NORM = 1.0
F16_LOSS_SCALE = 1024.0  # Low enough that the first step does not overflow.
Batch = dict[str, Tensor]


def paragraphs_of(paths: Sequence[Path]) -> list[str]:
    parts = [part for path in paths for part in re.split(r"\n\s*\n", path.read_text("utf-8")) if part.strip()]
    if not parts:
        raise ValueError("the texts are empty")
    return parts


def packed_rows(documents: Sequence[list[int]], length: int) -> Iterator[Batch]:
    """Positions restart with each document, which is how transformers learns where one ends."""
    stream = ((token, index == 0) for each in itertools.cycle(documents) for index, token in enumerate(each))
    while True:
        ids, is_first = (
            torch.tensor(column) for column in zip(*itertools.islice(stream, length), strict=True)
        )
        places = torch.arange(length)
        positions = places - (places * is_first).cummax(0).values
        labels = ids.masked_fill(positions == 0, -100)  # No document predicts the next one's start.
        yield {"input_ids": ids[None], "position_ids": positions[None], "labels": labels[None]}


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    first_gradients: dict[str, Tensor] = field(default_factory=dict)


def train(
    model: Any, batches: Sequence[Batch], lr: float, dtype: torch.dtype, lanewise: ModuleType | None
) -> History:
    """Computes in `dtype`, on f32 weights. Without `lanewise`, everything is stock."""
    params = list(model.train().parameters())
    if lanewise:
        lanewise.register_transformers()
        model.set_attn_implementation("lanewise")
        lanewise.fuse_loss_(model)
        optimizer = lanewise.CPUAdamW(params, lr=lr, max_grad_norm=MAX_GRAD_NORM)
    else:
        optimizer = torch.optim.AdamW(params, lr=lr, fused=True)

    history, device = History(), model.device.type
    scaler = torch.amp.GradScaler(device, F16_LOSS_SCALE, enabled=dtype == torch.float16)
    for batch in batches:
        start = time.perf_counter()
        inputs = {key: value.to(device) for key, value in batch.items()}
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = model(**inputs, use_cache=False).loss
        scaler.scale(loss).backward()
        if not history.losses:
            scale = scaler.get_scale()
            history.first_gradients = {name: p.grad.cpu() / scale for name, p in model.named_parameters()}
        if not lanewise:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        history.losses.append(loss.item())
        seconds = time.perf_counter() - start
        print(f"  step {len(history.losses):3}  loss {history.losses[-1]:.4f}  {seconds:.2f} s", flush=True)
    return history


def first_steps_agree(ours: History, stock: History) -> bool:
    gap = abs(ours.losses[0] - stock.losses[0])
    errors = torch.stack(
        [
            (ours.first_gradients[name] - grad).norm() / grad.norm()
            for name, grad in stock.first_gradients.items()
        ]
    )
    worst = list(stock.first_gradients)[int(errors.argmax())]
    print(f"On the first step the losses differ by {gap:.4f} (bound {LOSS_BOUND}).")
    print(f"The furthest gradient, of {worst}, is off by {errors.max():.2%} (bound {GRADIENT_BOUND:.0%}).")
    return gap <= LOSS_BOUND and bool(errors.max() <= GRADIENT_BOUND)


def plot(ours: History, stock: History, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = range(1, len(ours.losses) + 1)
    axes.plot(steps, stock.losses, linewidth=4, alpha=0.4, label="stock PyTorch")
    axes.plot(steps, ours.losses, linewidth=1.2, marker=".", label="Lanewise")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(path)
    print(f"The plot is in {path}.")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    parser.add_argument("texts", nargs="*", type=Path, default=MANUAL, help="each paragraph is a document")
    parser.add_argument("--model", default=MODEL, help="a causal LM on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, help="in each step (default: 2048 on a GPU, 256 on the CPU)")
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="default: float16 on a GPU, float32 on the CPU. In bfloat16, noise exceeds the 5%% bound.",
    )
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, default=Path("finetune.png"))
    options = parser.parse_args(arguments)
    if options.steps < 1 or (options.tokens is not None and options.tokens < 2):
        parser.error("it takes at least one step and two tokens")
    if options.dtype == "float32" and torch.cuda.is_available():
        parser.error("the GPU kernels take float16 or bfloat16")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    lanewise, device = local.load(), "cuda" if torch.cuda.is_available() else "cpu"
    paragraphs = paragraphs_of(options.texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    documents = [tokenizer.encode(paragraph) for paragraph in paragraphs]
    rows = packed_rows(documents, options.tokens or (2048 if device == "cuda" else 256))
    batches = list(itertools.islice(rows, options.steps))
    dtype = getattr(torch, options.dtype or ("float16" if device == "cuda" else "float32"))

    def run(name: str, package: ModuleType | None) -> History:
        print(f"{name}, on {device}, in {dtype}:")
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32, use_kernels=False
        )
        return train(model.to(device), batches, options.lr, dtype, package)

    stock, ours = run("Stock PyTorch", None), run("Lanewise", lanewise)
    agree = first_steps_agree(ours, stock)
    plot(ours, stock, options.plot)
    return int(not agree)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        sys.exit(f"finetune: {error}")
