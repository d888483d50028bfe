"""The step of latent attention (MLA), whose cache holds a latent and a rotary key for each token.

The model expands every latent into each head's key and value, at every step. Here the query goes through
the transpose of the keys' expansion instead, attends to the latents, and only the result is expanded.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from ...functional.attention import flash_attn_func
from ...modules.packed import is_packed
from ..lazy_mask import UNBOUNDED
from ..step_mask import NotReplayableError, Softmax, StepMask
from ..wrappers import known_class
from .buffers import Table, cached_tokens
from .pinned import PinnedBuffers
from .step import Step
from .store import Graphs

_ATTENTIONS = ("DeepseekV3Attention", "Glm4MoeLiteAttention")


class LatentBuffers(PinnedBuffers):
    """The cache's tensors are views of these, so it can be cropped, or advanced by the model's own step."""

    def __init__(self, model: nn.Module, cache: Any, table: Table, graphs: Graphs) -> None:
        super().__init__(cache, table, graphs)
        self.attentions: dict[Any, Any] = {
            each.layer_idx: each for each in model.modules() if known_class(each, _ATTENTIONS)
        }
        for index, layer in self.layers.items():
            rank = getattr(self.attentions.get(index), "kv_lora_rank", None)
            is_filled = type(layer) is DynamicLayer and layer.get_seq_length() == cached_tokens(cache)
            if not is_filled or layer.keys.shape[1::2] != (1, rank):
                raise NotReplayableError("its layers do not all cache a latent for each token")

    def commit(self, tokens: int) -> None:
        self._show(cached_tokens(self._cache) + tokens)

    def _show(self, length: int) -> None:
        for index, (latents, rotary) in self.held.items():
            self.layers[index].keys = latents.narrow(2, 0, length)
            self.layers[index].values = rotary.narrow(2, 0, length)

    def _holds_cache(self) -> bool:
        return all(self.layers[i].keys.data_ptr() == each[0].data_ptr() for i, each in self.held.items())

    def _shapes(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        tensors = [each for layer in self.layers.values() for each in (layer.keys, layer.values)]
        return [((len(each), 1, self.capacity, each.shape[3]), each.dtype) for each in tensors]

    def _move_in(self, buffers: list[Tensor]) -> None:
        length = cached_tokens(self._cache)
        for (index, layer), latents, rotary in zip(self.layers.items(), buffers[::2], buffers[1::2]):
            latents[:, :, :length], rotary[:, :, :length] = layer.keys, layer.values
            self.held[index] = latents, rotary
        self._show(length)

    def _move_out(self, layer: Any, buffers: Any) -> None:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


class LatentStep(Step):
    def __init__(self, buffers: Any, *others: Any) -> None:
        super().__init__(buffers, *others)
        self._attentions, self._capacity = buffers.attentions, buffers.capacity
        self._places: tuple[Tensor, Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """The model then expands only the new tokens, and `attend` ignores the result."""
        self._new = key_states, value_states, layer_idx
        return key_states, value_states

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: StepMask, softmax: Softmax) -> Tensor:
        if mask.window != (UNBOUNDED, 0):
            raise NotReplayableError("its attention mask is not causal")
        *new, index = self._new
        positions, bias = self._positions_and_bias(query.shape[2])
        latents, rotary = (
            buffer.index_copy_(2, positions, rows) for buffer, rows in zip(self._buffers[index], new)
        )
        self._advanced.append(index)

        expansion = _matrix_of(self._attentions[index].kv_b_proj, latents).unflatten(0, (query.shape[1], -1))
        size = query.shape[3] - rotary.shape[3]
        q = torch.einsum("bhsn,hnc->bshc", query[..., :size], expansion[:, :size])
        # Together the two parts of a key are too wide for the kernel, so the rotary's scores go in as a bias.
        scores = query[..., size:].flatten(1, 2).float() @ rotary[:, 0].float().mT
        scale = softmax.scale or query.shape[3] ** -0.5
        bias = torch.add(bias, scores.unflatten(1, query.shape[1:3]), alpha=scale)
        rows = latents.transpose(1, 2)
        out = flash_attn_func(q, rows, rows, softmax_scale=scale, attn_mask=bias)
        return torch.einsum("bshc,hvc->bshv", out, expansion[:, size:])

    def _positions_and_bias(self, tokens: int) -> tuple[Tensor, Tensor]:
        """Where the new tokens go, and -inf for each key that they do not see."""
        if self._places is None:
            lengths = self._table.lengths
            keys = torch.arange(self._capacity, device=lengths.device)
            positions = lengths[:1] + keys[:tokens]
            is_seen = (keys <= positions[:, None]) & (keys >= lengths[1:, None, None, None])
            self._places = positions, torch.where(is_seen, 0.0, -torch.inf)
        return self._places


def _matrix_of(linear: Any, like: Tensor) -> Tensor:
    """A layer with an adapter has no one weight, but gives its matrix for the identity."""
    if type(linear) is nn.Linear or is_packed(linear):
        return linear.weight
    return linear(torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)).T
