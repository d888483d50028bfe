"""A layer's MLP or experts: whether the fused ops can run it, what they would compute, and running them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ...functional import decoder
from ...modules.packed import is_packed
from ..experts import operands_of
from ..routers import renormalizes
from .parts import Norm, are_projections, own_tensors, weight_of
from .stand_ins import StandIns

_SWIGLU, _SHARED = ("gate_proj", "up_proj", "down_proj"), {"shared_expert", "shared_expert_gate"}
_UNKNOWN = "its MLP is neither a SwiGLU nor a router with experts"


class SwigluForm:
    def expected(self, mlp: Any, x: Tensor, part: StandIns) -> Tensor:
        """Also makes the stand-in for `mlp`."""
        part[mlp.act_fn] = mlp.act_fn
        part.open(mlp)
        return part[mlp.down_proj](F.silu(part[mlp.gate_proj](x)) * part[mlp.up_proj](x))

    def run(self, mlp: Any, x: Tensor, norm: Norm, scale: float, step: Any) -> Tensor:
        hidden = decoder.project_gated(x, *norm, *weight_of(mlp.gate_proj)[:3], *weight_of(mlp.up_proj)[:3])
        return decoder.project_residual(hidden, *weight_of(mlp.down_proj), x, scale)


class ExpertsForm(NamedTuple):
    router: str  # The name of the child.
    has_shared: bool  # An expert that every token takes, times the sigmoid of its own logit.

    def expected(self, mlp: Any, x: Tensor, part: StandIns) -> Tensor:
        part[getattr(mlp, self.router)] = lambda x: (None, x.cos(), x.sin())
        part[mlp.experts] = lambda x, ids, weights: x + 2 * ids + 3 * weights
        out = x + 2 * x.sin() + 3 * x.cos()
        if self.has_shared:
            part[mlp.shared_expert_gate] = lambda x: x[..., :1].sin()
            out = out + x[..., :1].sin().sigmoid() * SwigluForm().expected(mlp.shared_expert, x, part)
        part.open(mlp)
        return out

    def run(self, mlp: Any, x: Tensor, norm: Norm, scale: float, step: Any) -> Tensor:
        router, shared = getattr(mlp, self.router), []
        routing = router.weight, getattr(router, "bias", None), router.top_k, renormalizes(router)
        if self.has_shared:
            shared.append(mlp.shared_expert_gate.weight)
            shared += (each for name in _SWIGLU for each in weight_of(getattr(mlp.shared_expert, name))[:-1])
        experts = operands_of(mlp.experts) or ()
        return decoder.routed_experts(x, *norm, *routing, step.counter, *experts, scale, *shared)


def form_of_mlp(mlp: Any) -> SwigluForm | ExpertsForm | str:
    """The form that it may have, or why it has none."""
    has_shared = _SHARED.issubset(mlp._modules)
    routed = set(mlp._modules) - _SHARED if has_shared else set(mlp._modules)
    router = next((each for each in ("router", "gate") if routed == {each, "experts"}), None)
    if router is None:
        return why_not_gated(mlp) or SwigluForm()
    why_not = _why_not_experts(mlp, getattr(mlp, router)) or (has_shared and _why_not_shared(mlp))
    return why_not or ExpertsForm(router, has_shared)


def _why_not_shared(mlp: Any) -> str | None:
    gate, expert = mlp.shared_expert_gate, mlp.shared_expert
    if is_packed(gate) or not are_projections(mlp, "shared_expert_gate") or gate.out_features != 1:
        return "its shared expert's gate is not one dense row"
    if why_not := why_not_gated(expert):
        return why_not
    return None if gate.bias is None and expert.down_proj.bias is None else "its shared expert has a bias"


def why_not_gated(mlp: Any) -> str | None:
    if own_tensors(mlp) or set(mlp._modules) != {*_SWIGLU, "act_fn"}:
        return _UNKNOWN
    if not are_projections(mlp, *_SWIGLU):
        return "its MLP's projections have adapters, or are not plain"
    if getattr(mlp.gate_proj, "formats", None) != getattr(mlp.up_proj, "formats", None):
        return "its gate and up projections differ in format"
    has_extras = mlp.gate_proj.bias is not None or mlp.up_proj.bias is not None or mlp.act_fn.state_dict()
    return "its gate has a bias or parameters" if has_extras else None


def _why_not_experts(mlp: Any, router: Any) -> str | None:
    if own_tensors(mlp):
        return _UNKNOWN
    if renormalizes(router) is None or type(router.weight) is not nn.Parameter:
        return "its router is not a plain softmax"
    if len(router.weight) > decoder.MOST_EXPERTS or router.top_k > decoder.MOST_TOP_K:
        return f"it has over {decoder.MOST_EXPERTS} experts, or chooses over {decoder.MOST_TOP_K}"
    return None if operands_of(mlp.experts) else "its experts are not on moe_experts"
