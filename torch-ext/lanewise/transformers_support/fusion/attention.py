"""A layer's attention: whether the fused ops can run it, what they would compute, and running them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...functional import decoder
from ..step_mask import Softmax, StepMask
from .parts import Norm, are_projections, is_norm, norm_of, own_tensors, weight_of
from .stand_ins import StandIns

_QKV, _HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")


class ProbeStep:
    """Stands in for the cache and for attention, and notes the softmax that the layer asks for."""

    softmax: Softmax | None = None

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.noted = key, value, layer_idx
        return key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: StepMask, softmax: Softmax) -> Tensor:
        self.softmax = softmax if self.noted[0] is key and self.noted[1] is value else None
        return mixed(query, key, value).transpose(1, 2)


def mixed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return query + (2 * key + 3 * value).repeat_interleave(query.shape[1] // key.shape[1], 1)


class AttentionForm(NamedTuple):
    has_head_norms: bool
    is_gated: bool  # Each query head comes with a gate, whose sigmoid scales the head's output.
    angles: int  # The width of the rotary's cosines.
    rotated: int  # How many of a head's channels it turns.
    softmax: tuple[float | None, float] = (None, 0.0)  # The scale and the softcap.

    def expected(self, attention: Any, x: Tensor, part: StandIns, cos: Tensor, sin: Tensor) -> Tensor:
        """Also makes the stand-in for `attention`."""
        part.open(attention)
        projected = (part[getattr(attention, name)](x) for name in _QKV)
        q, k, v = (each.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for each in projected)
        q, gate = (q[:, ::2], q[:, 1::2]) if self.is_gated else (q, None)
        if self.has_head_norms:
            q, k = part[attention.q_norm](q), part[attention.k_norm](k)
        out = mixed(self._turned(q, cos, sin), self._turned(k, cos, sin), v)
        out = out if gate is None else out * gate.sigmoid()
        return part[attention.o_proj](out.transpose(1, 2).flatten(2))

    def _turned(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        turned, rest = heads[..., : self.rotated], heads[..., self.rotated :]
        cos, sin = (each.repeat(1, 1, self.rotated // self.angles) for each in (cos, sin))
        low, high = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, rest], -1)

    def as_probed(self, attention: Any, step: ProbeStep) -> AttentionForm | None:
        if not step.softmax or step.softmax.sinks is not getattr(attention, "sinks", None):
            return None
        is_own_layer = step.noted[2] == getattr(attention, "layer_idx", None)
        return self._replace(softmax=step.softmax[:2]) if is_own_layer else None

    def run(self, attention: Any, x: Tensor, norm: Norm, scale: float, step: Any, inputs: Any) -> Tensor:
        weights = [each for name in _QKV for each in weight_of(getattr(attention, name))]
        q, k, v = (
            each.unflatten(-1, (-1, attention.head_dim)) for each in decoder.project_qkv(x, *norm, *weights)
        )
        q, gate = (q[:, :, ::2], q[:, :, 1::2]) if self.is_gated else (q, None)
        options = dict(zip(("cos", "sin"), inputs["position_embeddings"]), rotated=self.rotated)
        if self.has_head_norms:
            options.update(zip(("k_norm", "epsilon", "weight_offset"), norm_of(attention.k_norm)))
            options["q_norm"] = attention.q_norm.weight
        softmax = Softmax(*self.softmax, getattr(attention, "sinks", None))
        out = step.append_and_attend(
            attention.layer_idx, q, k, v, inputs["attention_mask"], softmax, **options
        )
        return decoder.project_residual(out.flatten(2), *weight_of(attention.o_proj), x, scale, gate)


def attention_forms(attention: Any, angles: int | None) -> list[AttentionForm] | str:
    """The forms that it may have, or why it has none. `angles` is the width of its cosines, if known."""
    has_head_norms = "q_norm" in attention._modules
    if why_not := _why_unfit(attention, _HEAD_NORMS if has_head_norms else ()):
        return why_not
    size, is_gated = attention.head_dim, attention.q_proj.out_features == 2 * attention.o_proj.in_features
    rope = getattr(getattr(attention, "config", None), "rope_parameters", None) or {}
    configured = int(size * rope.get("partial_rotary_factor", 1))
    # gpt-oss gives each angle once, and the others twice.
    widths = (
        [(angles, angles), (angles, 2 * angles)]
        if angles
        else [(configured,) * 2, (configured // 2, configured)]
    )
    forms = [
        AttentionForm(has_head_norms, is_gated, *each)
        for each in widths
        if 0 < each[1] <= size and not each[1] % 16
    ]
    return forms or "16 does not divide the channels that its rotary turns"


def _why_unfit(attention: Any, head_norms: tuple[str, ...]) -> str | None:
    if set(attention._modules) != {*_QKV, "o_proj", *head_norms} or own_tensors(attention) - {"sinks"}:
        return "its attention has other parts than four projections, QK norms and sinks"
    if not are_projections(attention, *_QKV, "o_proj"):
        return "its attention's projections have adapters, or are not plain"
    if attention.k_proj.out_features != attention.v_proj.out_features:
        return "its keys and values differ in size"
    size = getattr(attention, "head_dim", 1)
    norms = [getattr(attention, name) for name in head_norms]
    if size % 16 or not all(is_norm(norm, size) for norm in norms):
        return "16 does not divide its head size, or its QK norms span more than a head"
    if attention.o_proj.in_features % attention.k_proj.out_features or attention.k_proj.out_features % size:
        return "its projections are not whole groups of heads"
    return "its QK norms differ" if len({norm_of(norm)[1:] for norm in norms}) > 1 else None
