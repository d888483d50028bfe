"""vocab_ce_loss against torch's cross-entropy in float64."""

import importlib
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.calls import captured
from tests.support.loss import capped, check_loss, loss_and_gradients, loss_inputs, loss_of_logits

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def in_float64(hidden, weight, labels, logit_scale=1.0, **options):
    return loss_of_logits(logit_scale * hidden.double() @ weight.double().T, labels, **options)


def assert_gradients_near(ours, hidden, weight, labels, share, **options):
    exact = loss_and_gradients(in_float64, hidden.double(), weight.double(), labels, **options)
    for result, expected in zip(ours[1:], exact[1:], strict=True):
        assert (result.double() - expected).norm() <= share * expected.norm()
    return exact[0].item()


@pytest.mark.parametrize(
    "shape", [(1, 8, 1), (3, 5, 7), (9, 64, 1000), (4, 1100, 257), (3, 16, 8193), (2, 8, 130_001)], ids=str
)
def test_matches_float64(target, dtype, shape):
    hidden, weight, labels = loss_inputs(target, dtype, *shape)
    labels[0], labels[-1] = 0, len(weight) - 1
    check_loss(target, hidden, weight, labels)


OPTIONS = [
    {"z_loss_weight": 0.01},
    {"ignore_index": 5, "num_items_in_batch": 40},
    {"logit_scale": -0.3, "z_loss_weight": 1e-4, "upstream": 1000.0},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.kernels_ci
def test_options_match_float64(target, dtype, options):
    hidden, weight, labels = loss_inputs(target, dtype, 7, 32, 300, logit_std=3)
    labels[1::3] = options.get("ignore_index", -100)
    check_loss(target, hidden, weight, labels.int(), **options)


HEADS = [
    {"softcap": 4.0},
    {"softcap": 1e30, "reduction": "sum"},
    {"label_smoothing": 0.1, "logit_scale": 0.5},
    {"label_smoothing": 1.0, "softcap": 6.0, "z_loss_weight": 0.01, "logit_scale": -2.0, "reduction": "none"},
]


@pytest.mark.parametrize("options", HEADS, ids=str)
def test_a_bias_a_cap_smoothing_and_reductions_match_float64(target, dtype, options):
    hidden, weight, labels = loss_inputs(target, dtype, 5, 32, 301, logit_std=3)
    labels[1], labels[2] = -100, 300
    upstream = target.randn(5, dtype=F32, std=20) if options.get("reduction") == "none" else 3.0
    check_loss(target, hidden, weight, labels, upstream, bias=target.randn(301, dtype=dtype), **options)


def test_each_token_s_loss_takes_any_gradient(native, dtype):
    """Also at ignored tokens, and with a frozen head, whose gradient is made in the forward pass."""
    hidden, weight, labels = loss_inputs(native, dtype, 600, 16, 100)
    labels[::7], upstream = -100, native.randn(600, dtype=F32, std=30)
    expected = check_loss(native, hidden, weight, labels, upstream, chunks=3, reduction="none")
    assert (expected[0][::7] == 0).all()
    upstream[::7] = torch.nan
    for inputs in ([hidden.requires_grad_()], [hidden, weight]):
        weight.requires_grad_(len(inputs) == 2)
        losses = native.lanewise.vocab_ce_loss(
            hidden.view(2, 300, 16), weight, labels.view(2, 300), reduction="none"
        )
        assert_same(losses.detach(), expected[0].view(2, 300))
        for ours, exact in zip(
            torch.autograd.grad(losses, inputs, upstream.view(2, 300)), expected[1:], strict=False
        ):
            assert ((ours - exact).float().norm(dim=1) <= 0.015 * exact.float().norm(dim=1)).all()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_skipping_ignored_tokens_changes_no_result(native, dtype, reduction):
    hidden, weight, labels = loss_inputs(native, dtype, 900, 16, 100)
    labels[native.randn(900) < 0.4] = -100
    upstream = native.randn(900, dtype=F32) if reduction == "none" else 1.0
    options = {"bias": native.randn(100, dtype=dtype), "reduction": reduction, "skip_ignored": True}
    check_loss(native, hidden, weight, labels, upstream, chunks=2, **options)
    ours = loss_and_gradients(native.lanewise.vocab_ce_loss, hidden, weight, labels.fill_(-100), **options)
    assert not any(tensor.any() for tensor in ours)


def test_skipped_tokens_enter_no_product(native):
    hidden, weight, labels = loss_inputs(native, BF16, 50, 16, 77)
    labels[3:] = -100
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        loss_and_gradients(
            native.lanewise.vocab_ce_loss, hidden, weight, labels, skip_ignored=native.device != "cpu"
        )
    products = [
        event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")
    ]
    assert len(products) == 3 and {size for shapes in products for shape in shapes for size in shape} == {
        3,
        16,
        77,
    }


@pytest.mark.parametrize("softcap", [0.0, 8.0])
def test_the_entropy_and_the_top_token_match_float64(target, softcap):
    hidden, weight, labels = loss_inputs(target, BF16, 6, 32, 9001, logit_std=4)
    bias = target.randn(9001, dtype=BF16)
    bias[5:50] = -math.inf  # As a model masks tokens.
    logits = capped(hidden.double() @ weight.double().T + bias.double(), softcap)
    labels[:2], labels[2:4], labels[4:] = logits[:2].argmax(-1), logits[2:4].topk(2).indices[:, 1], 77
    module = importlib.import_module(target.lanewise.vocab_ce_loss.__module__)
    options = module.Options(softcap=softcap, with_statistics=True)
    losses, entropy, is_top = module.head_loss(hidden, weight, bias, labels, options, "none")
    expected = (
        loss_of_logits(logits, labels, reduction="none"),
        torch.special.entr(logits.softmax(-1)).sum(-1),
    )
    torch.testing.assert_close((losses.double(), entropy.double()), expected, rtol=0, atol=0.03)
    assert is_top.tolist() == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("confident", [False, True])
@pytest.mark.parametrize("vocabulary", [40, 40_000])
def test_large_logits_keep_their_precision(target, vocabulary, confident):
    """With logits rounded to bf16, the gradients would be off by several percent."""
    hidden, weight, labels = loss_inputs(target, BF16, 12, 64, vocabulary, logit_std=5)
    hidden[:, 0], weight[:, 0] = 4, 5
    if confident:
        labels = (hidden.double() @ weight.double().T).argmax(-1)
    ours = loss_and_gradients(target.lanewise.vocab_ce_loss, hidden, weight, labels)
    assert ours[0].item() == pytest.approx(
        assert_gradients_near(ours, hidden, weight, labels, 0.015), abs=5e-3
    )
    assert_same(loss_and_gradients(target.lanewise.vocab_ce_loss, hidden, weight, labels), ours)


@pytest.mark.parametrize("equals", [29, 30, 31, 64])
def test_many_equal_logits_at_the_top(target, equals):
    hidden, weight, labels = loss_inputs(target, BF16, 2, 16, 9000)
    hidden[:, 0], weight[:, 0] = 4, 0
    weight[100 : 100 + 137 * equals : 137] = target.tensor([8.0] + [0.0] * 15, BF16)
    check_loss(target, hidden, weight, labels)


@pytest.mark.parametrize(("tokens", "chunks"), [(257, 2), (700, 3), (20_000, 32)])
def test_chunks_add_up(native, dtype, tokens, chunks):
    hidden, weight, labels = loss_inputs(native, dtype, tokens, 16, 100)
    labels[::5] = -100
    ours = check_loss(native, hidden + 1, weight, labels, chunks=chunks, z_loss_weight=1e-3)
    assert_gradients_near(ours, hidden + 1, weight, labels, 0.015, z_loss_weight=1e-3)


@pytest.mark.few_processors
def test_an_upstream_factor_reaches_every_element(target, dtype):
    """Neither gradient is a whole number of vectors."""
    hidden, weight, labels = loss_inputs(target, dtype, 3, 71, 999)
    hidden /= 2 ** (torch.arange(71, device=target.device) % 5)  # In f16, each column has its own factor.
    check_loss(target, hidden, weight, labels, upstream=-300.0)


@pytest.mark.parametrize("beside", ["nothing", "an_outlier_channel", "ignored_tokens", "a_z_loss"])
def test_f16_holds_small_probabilities_under_a_loss_scale(native, beside):
    tokens = 4096 if beside == "ignored_tokens" else 64
    hidden, weight, labels = loss_inputs(native, F16, tokens, 9, 3000)
    # Probabilities are near 2e-7, but for that of the first column.
    hidden[:, 0], weight[:, 0], weight[0, 0], labels[64:] = 1, 0, 16, -100
    if beside == "an_outlier_channel":
        hidden[:, -1], weight[:, -1] = 30_000, 0
    options = {"upstream": 32768.0, "z_loss_weight": 1e-4 if beside == "a_z_loss" else 0.0}
    grad_weight = loss_and_gradients(native.lanewise.vocab_ce_loss, hidden, weight, labels, **options)[2]
    expected = loss_and_gradients(in_float64, hidden[:64].double(), weight.double(), labels[:64], **options)[
        2
    ]
    errors = (grad_weight - expected)[:, :-1].norm(dim=1) / expected[:, :-1].norm(dim=1)
    assert errors.max() < 0.015


@pytest.mark.parametrize("large", ["hidden", "weight", "z_loss"])
def test_f16_gives_every_gradient_that_it_can_hold(target, large):
    hidden, weight, labels = loss_inputs(target, F16, 6, 16, 50)
    labels[:], options = 3, {}
    if large == "hidden":
        hidden[:, 0], weight[:, 0] = 60_000, 0
    elif large == "weight":
        hidden[:, 0], weight[:, 0], weight[3, 0] = 0, 60_000, -60_000
    else:
        hidden[:, 0], weight[:, 0], weight[7, 0] = 4, 0, 8
        options["z_loss_weight"] = 10.0
    gradients = check_loss(target, hidden, weight, labels, **options)[1:]
    assert 2000 < max(gradient.abs().max() for gradient in gradients) < math.inf


def test_f16_chunks_may_cancel_beyond_its_range(native):
    hidden, weight, labels = loss_inputs(native, F16, 600, 16, 50)
    labels[:], weight[:, 0], hidden[:300, 0], hidden[300:, 0] = 3, 0, 60_000, -30_000
    ours = loss_and_gradients(native.lanewise.vocab_ce_loss, hidden, weight, labels, 4.0)
    assert_gradients_near(ours, hidden, weight, labels, 0.015, upstream=4.0)


def test_f16_overflows_where_the_scaled_gradient_does(native):
    """GradScaler lowers its scale by that."""
    hidden, weight, labels = loss_inputs(native, F16, 6, 16, 50)
    labels[:], hidden[:, 0], weight[:, 0] = 3, 4, 0
    grad_weight = loss_and_gradients(native.lanewise.vocab_ce_loss, hidden, weight, labels, 32768.0)[2]
    assert grad_weight.isinf().nonzero().tolist() == [[3, 0]]


def test_full_size(gpu):
    hidden, weight, labels = loss_inputs(gpu, BF16, 4100, 1024, 151_936, logit_std=4)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours = loss_and_gradients(gpu.lanewise.vocab_ce_loss, hidden, weight, labels)
    assert torch.cuda.max_memory_allocated() - before < 2.4 * weight.nbytes
    total, grad_weight = 0, 0
    for rows in torch.arange(4100, device=gpu.device).split(512):
        exact = loss_and_gradients(
            in_float64, hidden[rows].double(), weight.double(), labels[rows], num_items_in_batch=4100
        )
        assert ((ours[1][rows] - exact[1]).norm(dim=1) <= 0.015 * exact[1].norm(dim=1)).all()
        total, grad_weight = total + exact[0], grad_weight + exact[2]
    assert (ours[2] - grad_weight).norm() <= 0.015 * grad_weight.norm()
    assert ours[0].item() == pytest.approx(total.item(), abs=2e-3)


def test_ignored_rows_do_not_matter(target, dtype):
    hidden, weight, labels = loss_inputs(target, dtype, 5, 16, 77)
    labels[2] = -100
    expected = loss_and_gradients(target.lanewise.vocab_ce_loss, hidden, weight, labels)
    hidden[2] = torch.nan
    assert_same(loss_and_gradients(target.lanewise.vocab_ce_loss, hidden, weight, labels), expected)
    assert (expected[1][2] == 0).all()


def test_the_kernel_zeroes_an_ignored_row(target):
    """Tensors on the CPU never bring it one through the loss, even for the emulated kernels."""
    hidden, weight, labels = loss_inputs(target, BF16, 2, 16, 80)
    labels[1], logits, gain = -100, hidden @ weight.T, target.tensor(1.0, F32)
    results = target.lanewise._ops.ops.cross_entropy_rows(
        logits, hidden, weight, None, labels, gain, -100, 1.0, 0.0, 0.0, 0.0, True
    )
    assert results.any(0).tolist() == logits.any(1).tolist() == [True, False]


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)], ids=repr)
def test_no_labels_give_zero(target, tokens, count):
    hidden, weight, labels = loss_inputs(target, BF16, tokens, 16, 77)
    ours = loss_and_gradients(
        target.lanewise.vocab_ce_loss, hidden, weight, labels.fill_(-100), num_items_in_batch=count
    )
    assert_same(ours, (torch.tensor(0.0), torch.zeros_like(hidden), torch.zeros_like(weight)))


@pytest.mark.parametrize("label", [-1, 77, 2**32 + 3, -(2**63)])
def test_a_label_out_of_range_raises_on_the_cpu_and_gives_nan_on_a_gpu(target, label):
    hidden, weight, labels = loss_inputs(target, BF16, 3, 16, 77)
    labels[1] = label
    if not target.runs_gpu_kernels:
        with pytest.raises(RuntimeError, match=rf"vocab_ce_loss: labels holds {label}, .* \[0, 77\)"):
            target.lanewise.vocab_ce_loss(hidden, weight, labels)
        return
    loss, grad_hidden, grad_weight = loss_and_gradients(target.lanewise.vocab_ce_loss, hidden, weight, labels)
    assert loss.isnan() and grad_weight.isnan().all()
    assert grad_hidden.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [4, 70])
def test_a_logit_that_is_not_finite_reaches_the_loss(target, bad, column):
    hidden, weight, labels = loss_inputs(target, BF16, 2, 16, 77)
    hidden[:, 0], weight[column, 0] = 1, bad
    assert target.lanewise.vocab_ce_loss(hidden, weight, labels.fill_(4)).isnan()


def test_no_features_give_a_uniform_guess(target):
    hidden, weight = target.randn(3, 0), target.randn(50, 0)
    loss, *gradients = loss_and_gradients(
        target.lanewise.vocab_ce_loss, hidden, weight, target.tensor([1, 2, 3])
    )
    assert loss.item() == pytest.approx(math.log(50)) and [g.shape for g in gradients] == [(3, 0), (50, 0)]


def test_leading_dimensions_and_views(target):
    hidden, weight, labels = loss_inputs(target, BF16, 6, 24, 90)
    expected = loss_and_gradients(target.lanewise.vocab_ce_loss, hidden, weight, labels)
    shifted = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)
    for view in (weight.T.contiguous().T, torch.cat([weight, weight], 1)[:, 24:], shifted):
        batched = hidden.T.contiguous().T.unflatten(0, (2, 3))
        ours = loss_and_gradients(
            target.lanewise.vocab_ce, batched, view, torch.stack([labels] * 2, 1)[:, 0].view(2, 3)
        )
        torch.testing.assert_close((ours[0], ours[1].flatten(0, 1), ours[2]), expected, rtol=2e-2, atol=2e-4)


def test_a_count_on_the_device_equals_an_int(native):
    inputs = loss_inputs(native, BF16, 5, 16, 77)
    expected = loss_and_gradients(native.lanewise.vocab_ce_loss, *inputs, num_items_in_batch=16)
    for count in (native.tensor([16]), torch.tensor(16.0)):
        assert_same(
            loss_and_gradients(native.lanewise.vocab_ce_loss, *inputs, num_items_in_batch=count), expected
        )


def test_frozen_inputs_and_a_retained_graph(target):
    hidden, weight, labels = loss_inputs(target, BF16, 4, 16, 77)
    loss_of = target.lanewise.vocab_ce_loss
    expected = loss_and_gradients(loss_of, hidden, weight, labels)
    assert_same(loss_of(hidden, weight, labels), expected[0])
    for trained, gradient in zip((hidden, weight), expected[1:], strict=True):
        trained.requires_grad_()
        loss = loss_of(hidden, weight, labels)
        loss.backward(retain_graph=True)
        assert_same(trained.grad, gradient)
        loss.backward()
        assert_same(trained.grad, 2 * gradient)
        trained.requires_grad_(False)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_autocast_gives_gradients_in_each_input_s_dtype(native, dtype):
    hidden, weight, labels = loss_inputs(native, dtype, 5, 16, 77)
    expected = loss_and_gradients(native.lanewise.vocab_ce_loss, hidden, weight, labels)
    with torch.autocast(native.device, dtype):
        ours = loss_and_gradients(native.lanewise.vocab_ce_loss, hidden.float(), weight.float(), labels)
    assert_same(ours, tuple(tensor.float() for tensor in expected))


def test_no_tensor_is_as_large_as_the_logits(cpu):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight, labels = loss_inputs(cpu, F32, 2048, 16, 640)
    module = importlib.import_module(cpu.lanewise.vocab_ce_loss.__module__)
    sweep = module.sweep._init_fn
    with Sizes():
        sweep(hidden, weight, None, labels, torch.tensor(1.0), None, *module.Options(), True, True, False)
    assert max(sizes) == 256 * 640


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_compiles_whole(native, dtype):
    compiled = torch.compile(native.lanewise.vocab_ce_loss, fullgraph=True, backend="aot_eager")
    everything = {
        "bias": native.randn(77, dtype=dtype),
        "softcap": 5.0,
        "label_smoothing": 0.1,
        "reduction": "none",
    }
    for tokens, others in ((5, {}), (300, {}), (300, everything)):
        inputs = loss_inputs(native, dtype, tokens, 16, 77)
        options = {"z_loss_weight": 0.01, "upstream": 3.0, **others}
        assert_same(
            loss_and_gradients(compiled, *inputs, **options),
            loss_and_gradients(native.lanewise.vocab_ce_loss, *inputs, **options),
        )


def test_the_weight_is_read_in_place(native):
    hidden, weight, labels = loss_inputs(native, BF16, 5, 16, 77)
    view = torch.cat([weight, weight], 1)[:, 16:]
    assert [77, 16] not in layouts.copied_shapes(lambda: native.lanewise.vocab_ce_loss(hidden, view, labels))


def test_replays_in_a_graph_with_no_sync(gpu):
    inputs = loss_inputs(gpu, BF16, 300, 64, 5000)
    options = {"num_items_in_batch": gpu.tensor(123), "upstream": 3.0}
    loss_and_gradients(gpu.lanewise.vocab_ce_loss, *inputs, **options)
    graph, replayed = captured(lambda: loss_and_gradients(gpu.lanewise.vocab_ce_loss, *inputs, **options))
    for tensor, fresh in zip(inputs, loss_inputs(gpu, BF16, 300, 64, 5000), strict=True):
        tensor.copy_(fresh)
    inputs[2][::2] = -100
    options["num_items_in_batch"].fill_(150)
    graph.replay()
    assert_same(replayed, loss_and_gradients(gpu.lanewise.vocab_ce_loss, *inputs, **options))


BAD = {
    "hidden is float64": lambda call: {"hidden": call["hidden"].double()},
    "hidden is a list": lambda call: {"hidden": [1.0]},
    r"weight is float16.*must be torch\.bfloat16": lambda call: {"weight": call["weight"].half()},
    r"weight .*\[\*, 16\]": lambda call: {"weight": call["weight"].T},
    "weight .*on meta": lambda call: {"weight": call["weight"].to("meta")},
    "weight is sparse": lambda call: {"weight": call["weight"].to_sparse()},
    "labels .*int32 or int64": lambda call: {"labels": call["labels"].float()},
    r"labels .*\[4\].*\[5\]": lambda call: {"labels": call["labels"][1:]},
    "weight .*at most 1073741824 rows": lambda call: {"weight": call["weight"][:1].expand(2**30 + 1, -1)},
    "labels .*at most 1073741824": lambda call: {
        name: call[name].expand(2**28, *call[name].shape) for name in ("hidden", "labels")
    },
    r"bias is bfloat16 \[16\].*\[77\]": lambda call: {"bias": call["weight"][0]},
    "bias is float32": lambda call: {"bias": call["weight"][:, 0].float()},
    "bias is a float": lambda call: {"bias": 1.0},
    "softcap is -1": lambda call: {"softcap": -1},
    "softcap is inf": lambda call: {"softcap": math.inf},
    "label_smoothing is 1.5": lambda call: {"label_smoothing": 1.5},
    "reduction is 'batchmean'": lambda call: {"reduction": "batchmean"},
    'num_items_in_batch is 3.*"sum"': lambda call: {"reduction": "sum", "num_items_in_batch": 3},
    "skip_ignored is 1": lambda call: {"skip_ignored": 1},
    "z_loss_weight is nan": lambda call: {"z_loss_weight": math.nan},
    "logit_scale is float32": lambda call: {"logit_scale": torch.tensor(2.0)},
    "ignore_index is None": lambda call: {"ignore_index": None},
    "num_items_in_batch is -1": lambda call: {"num_items_in_batch": -1},
    r"num_items_in_batch is int64 \[5\]": lambda call: {"num_items_in_batch": call["labels"]},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(native, message):
    call = dict(zip(("hidden", "weight", "labels"), loss_inputs(native, BF16, 5, 16, 77), strict=True))
    with pytest.raises(RuntimeError, match=f"vocab_ce_loss: {message}"):
        native.lanewise.vocab_ce_loss(**{**call, **BAD[message](call)})


def test_a_second_derivative_is_refused(native):
    hidden, weight, labels = loss_inputs(native, BF16, 5, 16, 77)
    loss = native.lanewise.vocab_ce_loss(hidden.requires_grad_(), weight, labels)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)
