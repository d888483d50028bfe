"""Time and peak GPU memory of the loss, and of a whole training step at a 2 B model's shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..settings import Settings
from ..timing import queued_seconds
from ..workload import Outcome, Row, Trial, Workload
from . import loss, portable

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

Step = Callable[[], Tensor | None]  # Gives the loss, if it has one.


def step_trial(name: str, build: Callable[[], Step], device: torch.device, samples: int) -> Trial:
    """Steps are queued back to back, as in a training loop. The peak includes inputs and gradients."""

    def run() -> Outcome:
        step, on_gpu = build(), device.type == "cuda"
        losses = [step() for _ in range(_WARM_UPS)]
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = queued_seconds(lambda: losses.append(step()), device, samples)
        figures = {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {}
        ends = {"first_loss": losses[0], "last_loss": losses[-1]}
        figures |= {key: value.item() for key, value in ends.items() if value is not None}
        return Outcome(seconds * 1e6, figures=figures)

    return Trial(name, run)


def on_portable_path(trial: Trial) -> Trial:
    return Trial(f"{trial.name}, portable path", portable.forced(trial.run))


def _variants(lanewise: ModuleType, problem: loss.Problem) -> dict[str, loss.Loss]:
    ours, bias = lanewise.vocab_ce_loss, problem.weight.new_zeros(len(problem.weight)).requires_grad_()
    few = problem.labels.masked_fill(torch.arange(len(problem.labels), device=bias.device) % 10 > 0, -100)
    return {
        "90% ignored, `skip_ignored`": lambda hidden, weight, _: ours(hidden, weight, few, skip_ignored=True),
        "a bias, a cap and smoothing": partial(ours, bias=bias, softcap=30.0, label_smoothing=0.1),
        '`reduction="none"`': lambda *inputs: ours(*inputs, reduction="none").mean(),
    }


def _loss(shape: loss.Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    problem = loss.Problem(shape, device)

    def step_of(loss_of: loss.Loss) -> Step:
        return lambda: problem.run(loss_of)[0]

    trial = partial(step_trial, device=device, samples=11)
    peers = [trial(name, partial(step_of, each)) for name, each in loss.peers(device).items()]
    peers += [
        trial(f"Lanewise, {name}", partial(step_of, each))
        for name, each in _variants(lanewise, problem).items()
    ]
    peers.append(trial("the three GEMMs alone", lambda: problem.products))
    return Workload(trial("Lanewise", partial(step_of, lanewise.vocab_ce_loss)), peers)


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
        optimizer = lanewise.CPUAdamW(params, lr=1e-4, mode="stochastic", max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(params, lr=1e-4, fused=True)
    ids = torch.randint(config["vocab_size"], (1, tokens), device=device)

    @torch.enable_grad()
    def step() -> Tensor:
        value = model(input_ids=ids, labels=ids).loss
        value.backward()
        if not offloaded:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def _step(
    config: dict[str, Any], tokens: int, offloaded: bool, lanewise: ModuleType, device: torch.device
) -> Workload:
    """Every contender has the same random bf16 weights and tokens, and clips the gradients."""

    def trial(name: str, fused: bool) -> Trial:
        build = partial(_training_step, lanewise, config, tokens, device, fused, offloaded)
        return step_trial(name, build, device, samples=5)

    if offloaded:
        ours, peers = trial('Lanewise attention, loss and CPUAdamW in "stochastic" mode', True), []
    else:
        ours = trial("Lanewise attention and loss, the same AdamW", True)
        peers = [trial("stock: SDPA, full logits, fused AdamW with bf16 moments on the device", False)]
    return Workload(ours, [*peers, on_portable_path(ours)])


def rows(device: torch.device, settings: Settings) -> list[Row]:
    shape, tokens = loss.SHAPES[device.type], settings.training_tokens
    return [
        Row("training/loss/t{}-h{}-v{}".format(*shape), partial(_loss, shape)),
        Row(f"training/step/t{tokens}", partial(_step, MODEL, tokens, False)),
        Row(f"training/step/t{tokens}/offloaded", partial(_step, MODEL, tokens, True)),
    ]
