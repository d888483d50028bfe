"""A plain `generate` on whole models: MXFP4 against stock transformers, and GGUF against llama.cpp."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import random_gguf, random_models
from ..generation import Generate, Generation, decode_kernels, plain_generate, time_generate
from ..memory import peak_growth
from ..peers import llama_cpp
from ..results import Kernel
from ..settings import GGUF_MODELS, MODELS, Settings
from ..workload import Outcome, Row, Trial, Workload
from . import portable


class Phase(NamedTuple):
    batch: int = 1
    contexts: int = 1  # The prompt's length, in units of `Settings.context`.
    sampled: bool = False


PHASES = {"b1": Phase(), "b8": Phase(batch=8), "32k": Phase(contexts=32), "sampled": Phase(sampled=True)}
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
# gpt-oss's sinks rule out SDPA. FlexAttention runs only compiled.
_STOCK_ATTENTIONS = {"gpt-oss-20b": ("eager", "flex_attention"), "qwen3-30b-a3b": ("cuDNN", "sdpa", "eager")}
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_EAGER_CHUNK = 1024  # Eager attention has no room for the scores of a longer prefill.

_kept: dict[tuple[Any, ...], Any] = {}  # Our latest model, and what loading it took, for its next row.


def release_model() -> None:
    _kept.clear()
    gc.collect()
    torch.cuda.empty_cache()


def shortfall(logits: Tensor, tokens: Tensor, top_k: int) -> float:
    """How far the tokens' logits lie below the `top_k` largest, on average, in standard deviations.

    Rounding swaps only near ties, which cost next to nothing. An arbitrary token costs about 4.
    """
    logits = logits.float()
    gaps = logits.topk(top_k).values[..., -1] - logits.gather(-1, tokens[..., None])[..., 0]
    return (gaps.clamp(min=0) / logits.std(-1)).mean().item()


def _experts_of(layer: Any) -> Any:
    return layer.experts if hasattr(layer, "experts") else layer.mlp.experts


def _key_and_value_bytes(model: Any, layer: Any) -> int:
    attention = layer.self_attn  # Gemma's layers differ in their heads.
    kv_heads = model.config.num_attention_heads // attention.num_key_value_groups
    return 2 * kv_heads * attention.head_dim * model.dtype.itemsize


def step_bytes(model: Any, routings: list[Tensor], mean_length: int) -> int:
    """What a decode step must read: the weights, each active expert once, and the KV cache or state.

    `routings` holds each layer's expert ids, as [batch, steps, top k].
    """

    def size(module: torch.nn.Module) -> int:
        return sum(weight.nbytes for weight in module.parameters())

    batch = len(routings[0])
    total = float(size(model) - size(model.model.embed_tokens))
    for layer, ids in zip(model.model.layers, routings, strict=True):
        by_step = ids.transpose(0, 1).flatten(1).sort().values
        active = 1 + (by_step.diff() != 0).sum(1).float().mean().item()
        total -= size(_experts_of(layer)) * (1 - active / _experts_of(layer).num_experts)
        if delta_net := getattr(layer, "linear_attn", None):
            total += batch * delta_net.head_k_dim * delta_net.value_dim * torch.float32.itemsize
        else:
            window = getattr(layer.self_attn, "sliding_window", None) or mean_length
            total += batch * _key_and_value_bytes(model, layer) * min(mean_length, window)
    return round(total)


@contextlib.contextmanager
def _recorded_routings(model: Any) -> Iterator[list[Tensor]]:
    routings: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            record = _experts_of(layer).register_forward_pre_hook(lambda _, args: routings.append(args[1]))
            hooks.enter_context(record)
        yield routings


class Problem:
    def __init__(
        self, name: str, phase: Phase, settings: Settings, lanewise: ModuleType, device: torch.device
    ) -> None:
        self.phase, self.settings, self.lanewise, self.device = phase, settings, lanewise, device
        self.shape = self._shape_of(name)
        self.key = (name, settings, lanewise, device)
        size = (phase.batch, phase.contexts * settings.context)
        self.prompt = torch.randint(random_models.EOS + 1, self.shape["vocab_size"], size, device=device)

    def ours(self) -> Outcome:
        model = self._our_model()
        outcome = self._checked(model, self._timed(model))
        if portable.has_own_kernels(self.device):
            with portable.forced:
                twin = self._checked(model, self._timed(model))
            outcome.error = torch.tensor([outcome.error, twin.error]).max().item()  # Python's drops a NaN.
            outcome.figures["portable_us"] = twin.microseconds
            outcome.figures["portable_first_token_ms"] = twin.figures["first_token_ms"]
        return outcome

    def kernels(self) -> list[Kernel]:
        return decode_kernels(self._generate(self._our_model()), self.device)

    def stock(self, attention: str, compiled: bool) -> Outcome:
        model = self._new_model(dense=True)
        model.set_attn_implementation(attention.replace("cuDNN", "sdpa"))
        model.set_experts_implementation("grouped_mm")  # batched_mm would copy an expert for each token.
        options: dict[str, Any] = {"cache_implementation": "static"} if compiled else {}
        if attention == "eager" and self.prompt.shape[1] > _EAGER_CHUNK:
            options["prefill_chunk_size"] = _EAGER_CHUNK
        with contextlib.ExitStack() as stack:
            stack.callback(torch.compiler.reset)  # Its graphs would keep the model's memory.
            if attention == "cuDNN":  # It takes grouped heads with a mask, so none need be repeated.
                stack.enter_context(sdpa_kernel(_CUDNN_FIRST, set_priority=True))
                stack.enter_context(patch.dict(os.environ, TRANSFORMERS_SDPA_FORCE_GQA="1"))
            generation = self._timed(model, **options)
        # Our prefill scores stock's tokens as it scores ours, which ties the two together.
        self.lanewise.register_transformers(model=model)
        return self._checked(model, generation)

    def _shape_of(self, name: str) -> dict[str, Any]:
        return random_models.shape_of(name, self.settings.tiny, self.settings.layers)

    def _packed_model(self) -> Any:
        return random_models.random_packed_model(self.lanewise, self.shape, self.device)

    def _new_model(self, dense: bool) -> Any:
        release_model()
        model = self._packed_model()
        if dense:
            self.lanewise.dequantize_(model)
            torch.cuda.empty_cache()
        return model

    def _our_model(self) -> Any:
        if self.key not in _kept:
            model = self._new_model(self.settings.dense)
            self.lanewise.register_transformers(model=model)
            _kept[self.key] = model
        return _kept[self.key]

    def _generate(self, model: Any, **options: Any) -> Generate:
        return plain_generate(model, self.prompt, **(_SAMPLING if self.phase.sampled else {}), **options)

    def _timed(self, model: Any, **options: Any) -> Generation:
        steps = self.settings.decode_steps
        generation = time_generate(self._generate(model, **options), 1 + steps, self.device)
        if generation.steps != steps:
            raise RuntimeError(f"generate ended after {generation.steps} of {steps} steps")
        if generation.decode_seconds <= 0:
            raise RuntimeError(f"{steps} steps are lost in the noise of the prefill; ask for more")
        return generation

    def _checked(self, model: Any, generation: Generation) -> Outcome:
        """Scores the timed tokens in one forward pass, with no cache and so with no decode kernel."""
        (batch, length), steps = self.prompt.shape, generation.steps
        with _recorded_routings(model) as routings:
            logits = model(generation.tokens[:, :-1], use_cache=False, logits_to_keep=1 + steps).logits
        decoded = [ids.view(batch, length + steps, -1)[:, length:] for ids in routings]
        figures = {
            "batch": batch,
            "first_token_ms": generation.first_token_seconds * 1e3,
            "first_call_extra_s": generation.first_call_extra_seconds,
            "read_bytes": step_bytes(model, decoded, length + steps // 2),
        }
        top_k = int(_SAMPLING["top_k"]) if self.phase.sampled else 1
        error = shortfall(logits, generation.tokens[:, length:], top_k)
        return Outcome(generation.decode_seconds * 1e6 / steps, error, figures)


class GGUFProblem(Problem):
    def ours(self) -> Outcome:
        outcome = super().ours()
        outcome.figures |= _kept[("loading", *self.key)]
        return outcome

    def llama_cpp(self) -> Outcome:
        llama_cpp.find("llama-bench")  # Without it, keep our model and write no file.
        release_model()
        with random_gguf.temporary_file(self.layout) as file:
            prefill, step = llama_cpp.bench_seconds(
                file, self.prompt.shape[1], self.settings.decode_steps, self.device
            )
        return Outcome(step * 1e6, figures={"batch": 1, "first_token_ms": prefill * 1e3})

    def _shape_of(self, name: str) -> dict[str, Any]:
        self.layout = random_gguf.layout_of(name, self.settings.tiny, self.settings.layers)
        return self.layout.settings

    def _packed_model(self) -> Any:
        with random_gguf.temporary_file(self.layout) as file:
            figures = {"file_bytes": float(sum(part.stat().st_size for part in file.parent.iterdir()))}
            growth, start = peak_growth(self.device), time.perf_counter()
            model = self.lanewise.load_gguf(file, device=self.device, progress=False)
            figures["load_s"] = time.perf_counter() - start
        _kept[("loading", *self.key)] = figures | {
            f"{where}_peak_bytes": size for where, size in growth().items()
        }
        return model


def _generate_gguf(
    name: str, phase: str, settings: Settings, lanewise: ModuleType, device: torch.device
) -> Workload:
    problem = GGUFProblem(name, PHASES[phase], settings, lanewise, device)
    # llama-bench runs one sequence, and does not sample.
    peers = [Trial("llama.cpp", problem.llama_cpp)] if phase in ("b1", "32k") else []
    return Workload(Trial("Lanewise", problem.ours), peers, kernels=problem.kernels)


def _generate(
    name: str, phase: str, settings: Settings, lanewise: ModuleType, device: torch.device
) -> Workload:
    problem = Problem(name, PHASES[phase], settings, lanewise, device)
    return against_stock(problem, phase, _STOCK_ATTENTIONS[name])


def against_stock(problem: Problem, phase: str, takes: tuple[str, ...]) -> Workload:
    """With each attention that stock `takes` for the model, as it is and compiled."""
    settings, device = problem.settings, problem.device
    attentions = [each for each in takes if each in settings.stock_attentions]
    if "cuDNN" in attentions and (device.type != "cuda" or torch.version.hip):
        attentions.remove("cuDNN")
    peers = [
        Trial("stock", partial(problem.stock, each, False), each)
        for each in attentions
        if each != "flex_attention"
    ]
    if phase in settings.compiled_phases and device.type == "cuda":  # transformers compiles only there.
        peers += [Trial("stock, compiled", partial(problem.stock, each, True), each) for each in attentions]
    return Workload(Trial("Lanewise", problem.ours), peers, kernels=problem.kernels)


def rows(settings: Settings) -> list[Row]:
    return [
        Row(
            f"generate/{name}/{phase}",
            partial(_generate if name in MODELS else _generate_gguf, name, phase, settings),
            profiled=settings.count_launches,
        )
        for name in MODELS + GGUF_MODELS
        for phase in PHASES
    ]
