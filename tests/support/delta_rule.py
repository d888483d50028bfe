"""The gated delta rule and its layer in float64, and random arguments for them."""

import torch
import torch.nn.functional as F

from .bounds import Estimate, assert_same, assert_within, rounding_error, sum_error

# A term meets six roundings on its way out of a chunk: of the state, the error, T, the update, P and the
# write. They are independent, and the rule shrinks an error in the state as it shrinks the state. So their
# sum has a deviation near one rounding of a typical element.
DEVIATIONS = 8


def rule_arguments(target, dtype, batch, tokens, heads=(1, 2), sizes=(32, 24), decay=0.1, **options):
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    sequences = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else batch
    std = 1.0 if options.setdefault("use_qk_l2norm_in_kernel", True) else 0.7 * key_size**-0.5
    return {
        **{name: target.randn(batch, tokens, key_heads, key_size, dtype=dtype, std=std) for name in "qk"},
        "v": target.randn(batch, tokens, value_heads, value_size, dtype=dtype),
        "g": -target.randn(batch, tokens, value_heads, dtype=torch.float32, std=decay).abs(),
        "beta": target.randn(batch, tokens, value_heads, dtype=dtype).sigmoid(),
        "initial_state": target.randn(sequences, value_heads, *sizes, dtype=torch.float32, std=0.3),
        "output_final_state": True,
        **options,
    }


def _rms(x, dims):
    return x.square().mean(dims, keepdim=True).sqrt()


def recurrence(q, k, v, g, beta, state):
    """Gives the output, a typical size for each of its rows, and the last state."""
    out, sizes, decay = torch.empty_like(v), torch.empty_like(g), g.exp()[..., None, None]
    for t in range(q.shape[1]):
        key, state = k[:, t, :, None], state * decay[:, t]
        state = state + key.mT * (beta[:, t, :, None, None] * (v[:, t, :, None] - key @ state))
        out[:, t], sizes[:, t] = (q[:, t, :, None] @ state)[:, :, 0], _rms(state, (2, 3))[..., 0, 0]
    return out, sizes[..., None] * q.norm(dim=-1, keepdim=True) + _rms(out, -1), state


def _packed(inputs, states, cu_seqlens, run):
    (out, sizes), states = (torch.zeros_like(inputs[2]) for _ in range(2)), states.clone()
    offsets = cu_seqlens.clamp(0, out.shape[1]).tolist()
    for i, own in enumerate(map(slice, offsets, offsets[1:])):
        out[:, own], sizes[:, own], states[i] = run(*(x[:, own] for x in inputs), states[i, None])
    return out, sizes, states


def rule_reference(
    q, k, v, g, beta, *, rounds_to, scale=None, initial_state=None, cu_seqlens=None, run=recurrence, **options
):
    q, k, v, g, beta = (x.cpu().double() for x in (q, k, v, g, beta))
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    inputs = q * (q.shape[3] ** -0.5 if scale is None else scale), k, v, g, beta
    sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    state = q.new_zeros(sequences, v.shape[2], q.shape[3], v.shape[3])
    state = state if initial_state is None else initial_state.to(state)
    out, sizes, state = run(*inputs, state) if cu_seqlens is None else _packed(inputs, state, cu_seqlens, run)

    # A beta above 1 overshoots, so along a repeated key the rule amplifies whatever enters it.
    gain = max([1, *(beta / (2 - beta)).flatten().tolist()]) ** 0.5

    def estimate(value, typical):
        error = rounding_error(typical, rounds_to) + sum_error(q.shape[1]) * typical
        return Estimate(value, DEVIATIONS * gain * error)

    # After a strong decay the state is one outer product, so some rows and columns are far above the others.
    return estimate(out, sizes), estimate(state, _rms(state, 3) + _rms(state, 2) + state.abs())


def check_rule(target, arguments, **reference_options):
    """Only the chunked form rounds anything but its output."""
    q, offsets = arguments["q"], arguments.get("cu_seqlens")
    is_short = q.shape[1] <= 8 * (1 if offsets is None else len(offsets) - 1)
    rounds_to = torch.float32 if is_short or q.shape[3] > 128 or not target.runs_gpu_kernels else q.dtype
    out, state = target.lanewise.gated_delta_rule(**arguments)
    expected_out, expected_state = rule_reference(**arguments, rounds_to=rounds_to, **reference_options)
    assert out.dtype == q.dtype
    assert_within(out, expected_out)
    if arguments["output_final_state"]:
        assert state.dtype == torch.float32
        assert_within(state, expected_state)
    else:
        assert state is None
    return out, state


def net_arguments(target, dtype, batch, tokens, heads=(2, 4), sizes=(32, 24), parameters=torch.float32):
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    group, channels = value_heads // key_heads, 2 * key_heads * key_size + value_heads * value_size
    widths = {"q": key_size, "k": key_size, "v": group * value_size, "z": group * value_size}
    widths |= {"a": group, "b": group}
    return {
        **{name: target.randn(batch, tokens, key_heads, size, dtype=dtype) for name, size in widths.items()},
        "conv_weight": target.randn(channels, 4, dtype=dtype, std=0.5),
        "a_log": target.randn(value_heads, dtype=parameters) - 2,
        "dt_bias": target.randn(value_heads, dtype=parameters),
        "norm_weight": target.randn(value_size, dtype=parameters),
        "epsilon": 1e-5,
        "conv_state": target.randn(batch, channels, 4, dtype=dtype),
        "state": target.randn(batch, value_heads, *sizes, dtype=torch.float32, std=0.1),
    }


def step_arguments(target, arguments, length):
    """For `delta_net_step`, from those of `delta_net`. The states that it will write start as zeros."""
    arguments = dict(arguments)
    pairs = [
        torch.stack([state, torch.zeros_like(state)]).roll(length, 0)
        for state in (arguments.pop("conv_state"), arguments.pop("state"))
    ]
    return {
        **arguments,
        "conv_states": pairs[0],
        "states": pairs[1],
        "place": target.tensor([pairs[0].data_ptr(), pairs[1].data_ptr(), 0], torch.int64),
        "lengths": target.tensor([length] + [0] * len(arguments["q"]), torch.int64),
    }


def net_reference(q, k, v, z, a, b, conv_weight, a_log, dt_bias, norm_weight, epsilon, conv_state, state):
    dtype, (_, tokens, key_heads, key_size), value_size = q.dtype, q.shape, len(norm_weight)
    x = torch.cat([each.flatten(2) for each in (q, k, v)], 2).mT
    x = F.pad(x, (4, 0)) if conv_state is None else torch.cat([conv_state, x], 2)
    convolved = F.silu((x[..., 1:].double().unfold(2, 4, 1) * conv_weight[:, None]).sum(3)).mT.to(dtype)
    q, k, v = convolved.tensor_split([key_heads * key_size, 2 * key_heads * key_size], 2)
    (mixed, slack), state = rule_reference(
        *(each.unflatten(2, (-1, size)) for each, size in ((q, key_size), (k, key_size), (v, value_size))),
        -a_log.double().exp() * F.softplus(a.flatten(2).double() + dt_bias),
        b.flatten(2).double().sigmoid(),
        initial_state=state,
        use_qk_l2norm_in_kernel=True,
        rounds_to=dtype,
    )
    factor = (mixed.square().mean(3, keepdim=True) + epsilon).rsqrt()
    gates = (F.silu(z.double()).view(mixed.shape) * norm_weight).cpu()
    out, slack = ((each * factor * gates).flatten(2) for each in (mixed, slack))
    # A sigmoid below f32's normal range may be 0.
    return Estimate(out, slack.abs() + 1e-33), x[..., tokens:], state


def check_net(target, arguments):
    out, conv_state, state = result = target.lanewise.functional.delta_rule.delta_net(**arguments)
    expected = net_reference(**arguments)
    assert_within(out, expected[0])
    assert_same(conv_state, expected[1])
    assert_within(state, expected[2])
    return result
