"""The experts in float64, with their gradients."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from .bounds import FUNCTION_ERROR, Estimate, assert_within, plus, product, rounded, spread, sum_error, times
from .weights import expert_count, expert_of, random_weight, values_of

GPT_OSS = {"activation": "gpt_oss", "limit": 7.0, "interleaved": True}


def random_ids(target, tokens, top_k, experts):
    """Distinct within a token, as a router's are."""
    return torch.rand(tokens, experts).argsort(-1)[:, :top_k].to(target.device, torch.int32).contiguous()


def slots_by_expert(ids, experts):
    for expert in ids.unique().tolist():
        if 0 <= expert < experts:
            yield expert, *(ids == expert).nonzero(as_tuple=True)


def zero_estimate(like, *shape):
    return Estimate(*(torch.zeros(shape, dtype=torch.float64, device=like.device) for _ in range(2)))


def expert_matmul(x, ids, weight, features, transpose=False):
    """x is [T, top_k, length]. Gives [T, top_k, features]."""
    out = zero_estimate(x, *ids.shape, features)
    for expert, tokens, slots in slots_by_expert(ids, expert_count(weight)):
        matrix = values_of(expert_of(weight, expert))
        rows = product(x[tokens, slots].double(), matrix if transpose else matrix.T)
        out.value[tokens, slots], out.slack[tokens, slots] = rows
    return out


def weight_gradient(grad, x, ids, experts, grad_errors=None):
    """grad is [T, top_k, N] and x is [T, top_k, K]. Gives [E, N, K]."""
    out = zero_estimate(x, experts, grad.shape[-1], x.shape[-1])
    for expert, tokens, slots in slots_by_expert(ids, experts):
        errors = None if grad_errors is None else grad_errors[tokens, slots].T
        out.value[expert], out.slack[expert] = product(
            grad[tokens, slots].double().T, x[tokens, slots].double(), errors
        )
    return out


def summed_over_slots(estimate, keepdim=False):
    value, slack = estimate
    slack = slack + sum_error(value.shape[1]) * value.abs()
    return Estimate(value.sum(1, keepdim=keepdim), slack.sum(1, keepdim=keepdim))


def activate(gate, up, activation="swiglu", limit=None, alpha=1.702):
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gelu_tanh":
        return F.gelu(gate, approximate="tanh") * up
    return F.silu(gate) * up if activation == "swiglu" else gate * torch.sigmoid(alpha * gate) * (up + 1)


def through(function, gate, up):
    """Carries two estimates through an elementwise function, by trying the corners of their bounds."""
    value = function(gate.value, up.value)
    corners = [
        function(gate.value + a * gate.slack, up.value + b * up.slack) for a in (-1, 1) for b in (-1, 1)
    ]
    slack = (torch.stack(corners) - value).abs().amax(0)
    return Estimate(value, slack + FUNCTION_ERROR * (1 + gate.value.abs()) * (1 + up.value.abs()))


@dataclass
class Layer:
    """The arguments of moe_experts."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: object
    down: object
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    options: dict = field(default_factory=dict)

    @classmethod
    def random(
        cls, target, dtype, weight_format, tokens, top_k, experts, hidden, inner, bias=None, **options
    ):
        """`bias` is the dtype of the biases. Activations are large enough to reach a limit."""
        return cls(
            target.randn(tokens, hidden, dtype=dtype, std=3.0),
            random_ids(target, tokens, top_k, experts),
            target.randn(tokens, top_k, dtype=torch.float32),
            random_weight(target, weight_format, dtype, experts, 2 * inner, hidden),
            random_weight(target, weight_format, dtype, experts, hidden, inner),
            bias and target.randn(experts, 2 * inner, dtype=bias),
            bias and target.randn(experts, hidden, dtype=bias),
            options,
        )

    def run(self, target, **changes):
        arguments = {**vars(self), **self.options, **changes}
        del arguments["options"]
        return target.lanewise.moe_experts(**arguments)

    def run_backward(self, target, grad):
        """Gives the gradients of x and of the routing weights."""
        x, weights = self.x.detach().requires_grad_(), self.weights.detach().requires_grad_()
        return torch.autograd.grad(self.run(target, x=x, weights=weights), (x, weights), grad)

    def mapped(self, function):
        return replace(
            self, **{name: function(value) for name, value in vars(self).items() if name != "options"}
        )

    def check(self, target):
        out = self.run(target)
        assert out.dtype == self.x.dtype
        assert_within(out, self.estimate(target.between_products(self.x.dtype)))
        return out

    def check_backward(self, target):
        grad = target.randn(*self.x.shape, dtype=self.x.dtype)
        grad_x, grad_weights = self.run_backward(target, grad)
        assert (grad_x.dtype, grad_weights.dtype) == (self.x.dtype, self.weights.dtype)
        expected_x, expected_weights = self.estimate_gradients(grad, target.between_products(self.x.dtype))
        assert_within(grad_x, expected_x)
        assert_within(grad_weights, expected_weights)

    def estimate(self, hidden_dtype):
        out = zero_estimate(self.x, *self.ids.shape, self.x.shape[1])
        for expert, tokens, slots in slots_by_expert(self.ids, expert_count(self.down)):
            weights = self.weights[tokens, slots, None].double()
            gate, up = self._gate_and_up(expert, tokens)
            value, slack = self._output(expert, gate, up, hidden_dtype)
            out.value[tokens, slots], out.slack[tokens, slots] = value * weights, slack * weights.abs()
        return summed_over_slots(out)

    def estimate_gradients(self, grad, hidden_dtype):
        grad_x = zero_estimate(self.x, *self.ids.shape, self.x.shape[1])
        grad_weights = zero_estimate(self.x, *self.ids.shape)
        for expert, tokens, slots in slots_by_expert(self.ids, expert_count(self.down)):
            weights, incoming = self.weights[tokens, slots, None].double(), grad[tokens].double()
            gate, up = self._gate_and_up(expert, tokens)
            grad_hidden = rounded(product(incoming, values_of(expert_of(self.down, expert))), hidden_dtype)

            hidden = rounded(through(self._activate, gate, up), hidden_dtype)
            value, slack = _dot_rows(hidden, grad_hidden)
            if self.down_bias is not None:
                bias_value, bias_slack = product(incoming, self.down_bias[expert, :, None].double())
                value, slack = value + bias_value[:, 0], slack + bias_slack[:, 0]
            grad_weights.value[tokens, slots], grad_weights.slack[tokens, slots] = value, slack

            early = self._grad_gate_up(gate, up, grad_hidden, weights, hidden_dtype)
            rows = product(early.value, values_of(expert_of(self.gate_up, expert)), early.slack)
            grad_x.value[tokens, slots], grad_x.slack[tokens, slots] = rows
        return summed_over_slots(grad_x), grad_weights

    def estimate_weight_gradients(self, grad):
        """Of gate_up, down and their biases, by name. Each slot's rows are rounded, and so is each sum."""
        dtype, experts = self.x.dtype, expert_count(self.down)
        hidden_size, inner = values_of(expert_of(self.down, 0)).shape
        grad_gate_up, hidden = (zero_estimate(self.x, *self.ids.shape, size) for size in (2 * inner, inner))
        for expert, tokens, slots in slots_by_expert(self.ids, experts):
            weights = self.weights[tokens, slots, None].double()
            gate, up = self._gate_and_up(expert, tokens)
            grad_hidden = product(grad[tokens].double(), values_of(expert_of(self.down, expert)))
            rows = self._grad_gate_up(gate, up, grad_hidden, weights, dtype)
            grad_gate_up.value[tokens, slots], grad_gate_up.slack[tokens, slots] = rows
            value, slack = through(self._activate, gate, up)
            rows = rounded(Estimate(value * weights, slack * weights.abs()), dtype)
            hidden.value[tokens, slots], hidden.slack[tokens, slots] = rows

        x, grad = (each[:, None].expand(*self.ids.shape, hidden_size) for each in (self.x, grad))
        factors = rounded(Estimate(self.weights[..., None].double()), dtype)

        def summed(rows, exact):
            return weight_gradient(rows.value, exact, self.ids, experts, rows.slack)

        def as_bias(estimate):
            return rounded(Estimate(*(each.flatten(1) for each in estimate)), dtype)

        return {
            "gate_up": summed(grad_gate_up, x),
            "down": Estimate(*(each.mT for each in summed(hidden, grad))),
            "gate_up_bias": as_bias(summed(grad_gate_up, torch.ones_like(factors.value))),
            "down_bias": as_bias(summed(factors, grad)),
        }

    def _grad_gate_up(self, gate, up, grad_hidden, weights, hidden_dtype):
        halves = [times(through(slope, gate, up), grad_hidden) for slope in self._slopes()]
        value, slack = (self._join(*parts) for parts in zip(*halves, strict=True))
        # The routing weight may be applied before this rounding or after it.
        early = rounded(Estimate(value * weights, slack * weights.abs()), hidden_dtype)
        errors = torch.maximum(
            early.slack, rounded(Estimate(value, slack), hidden_dtype).slack * weights.abs()
        )
        return Estimate(early.value, errors)

    def _activate(self, gate, up):
        return activate(
            gate, up, **{name: value for name, value in self.options.items() if name != "interleaved"}
        )

    def _slopes(self):
        def slope(index, *inputs):
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            return torch.autograd.grad(self._activate(*inputs).sum(), inputs[index])[0]

        return (lambda gate, up: slope(0, gate, up)), (lambda gate, up: slope(1, gate, up))

    def _split(self, rows):
        return (rows[:, 0::2], rows[:, 1::2]) if self.options.get("interleaved") else rows.chunk(2, -1)

    def _join(self, gate, up):
        return torch.stack([gate, up], -1 if self.options.get("interleaved") else -2).flatten(1)

    def _project(self, tokens, matrix):
        return product(self.x[tokens].double(), matrix)

    def _gate_and_up(self, expert, tokens):
        rows = self._project(tokens, values_of(expert_of(self.gate_up, expert)).T)
        value, slack = plus(rows, None if self.gate_up_bias is None else self.gate_up_bias[expert])
        return map(Estimate, self._split(value), self._split(slack))

    def _output(self, expert, gate, up, hidden_dtype):
        hidden = rounded(through(self._activate, gate, up), hidden_dtype)
        rows = product(hidden.value, values_of(expert_of(self.down, expert)).T, hidden.slack)
        return plus(rows, None if self.down_bias is None else self.down_bias[expert])


def _dot_rows(a, b):
    terms, errors = times(a, b)
    slack = spread(errors, errors.new_ones(errors.shape[1], 1))[:, 0]
    return terms.sum(1), slack + sum_error(terms.shape[1]) * terms.abs().sum(1)
