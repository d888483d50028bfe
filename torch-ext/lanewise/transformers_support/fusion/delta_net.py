"""A layer's gated delta net: whether the fused ops can run it, and running them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...functional import decoder
from .. import patching
from ..delta_net import input_projections, is_delta_net, run_step, why_net_stays
from .parts import Norm, are_projections, weight_of
from .stand_ins import StandIns


class DeltaNetForm:
    """The net is known by its class, so the probe sees only how its layer calls it."""

    angles = 16  # It has no rotary, but its layer takes one.

    def expected(self, net: Any, x: Tensor, part: StandIns, *_: Tensor) -> Tensor:
        """Also makes the stand-in for `net`."""
        stand_in = part[net]

        def run(hidden_states: Tensor, **kwargs: Any) -> Tensor:
            self._cache = kwargs.get("cache", kwargs.get("cache_params"))
            return stand_in(hidden_states)

        part[net] = run
        return stand_in(x)

    def as_probed(self, net: Any, step: Any) -> DeltaNetForm | None:
        return self if self._cache is step else None

    def run(self, net: Any, x: Tensor, norm: Norm, scale: float, step: Any, inputs: Any) -> Tensor:
        names = input_projections(net)
        weights = [each for name in names for each in weight_of(getattr(net, name))[:-1]]
        projected = decoder.project_qkvz(x, *norm, *weights)[: len(names)]
        return decoder.project_residual(run_step(net, projected, step), *weight_of(net.out_proj), x, scale)


def delta_net_forms(net: Any, angles: int | None) -> list[DeltaNetForm] | str:
    if not is_delta_net(net) or patching.has_foreign_forward(net):
        return "its linear attention is not Qwen's gated delta net"
    if not are_projections(net, *input_projections(net), "out_proj"):
        return "its delta net's projections have adapters, or are not plain"
    if any(getattr(net, name).bias is not None for name in input_projections(net)):
        return "its delta net's input projections have biases"
    return why_net_stays(net) or [DeltaNetForm()]
