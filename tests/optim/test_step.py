"""CPUAdamW's arithmetic, and its conduct as a torch optimizer."""

import warnings

import pytest
import torch

from .helpers import (
    BF16,
    F16,
    F32,
    MODES,
    OPTIONS,
    SHAPES,
    assert_close,
    assert_same,
    randoms,
    snapshot,
    step,
)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_follows_float64(lanewise, place, dtype):
    params, exact = place(randoms(0, dtype)), [tensor.double() for tensor in randoms(0, dtype)]
    ours, reference = lanewise.CPUAdamW(params, **OPTIONS), torch.optim.AdamW(exact, **OPTIONS)
    for seed in range(6):
        step(ours, params, seed)
        step(reference, exact, seed)
    for param, expected in zip(params, exact, strict=True):
        state = ours.state[param]
        value = param if dtype == F32 else state["master"]
        assert_close(value, expected)
        assert_same(param, value.to(dtype))
        assert state["step"] == 6
        for key in ("exp_avg", "exp_avg_sq"):
            assert (state[key].dtype, state[key].device.type) == (F32, "cpu")
            assert_close(state[key], reference.state[expected][key])


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(("mode", "ulps"), [("shadow", 0.5), ("stochastic", 1)])
def test_without_a_master_each_step_starts_from_the_rounded_value(lanewise, place, dtype, mode, ulps):
    params, exact = place(randoms(0, dtype)), [tensor.double() for tensor in randoms(0, dtype)]
    ours, reference = lanewise.CPUAdamW(params, mode=mode, **OPTIONS), torch.optim.AdamW(exact, **OPTIONS)
    for seed in range(4):
        step(ours, params, seed)
        step(reference, exact, seed)
        for param, expected in zip(params, exact, strict=True):
            ulp = torch.finfo(dtype).eps * expected.abs().log2().floor().exp2()
            assert ((param.cpu().double() - expected).abs() <= ulps * ulp + 5e-7).all()
            assert "master" not in ours.state[param]
            expected.copy_(param.detach())


def test_small_updates_vanish_only_in_shadow_mode(lanewise):
    def trained(mode, seed=0):
        params = [torch.full((20000,), 1.5, dtype=BF16) for _ in range(2)]
        optimizer = lanewise.CPUAdamW(params, lr=1e-3, weight_decay=0, mode=mode, seed=seed)
        for _ in range(50):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.step()
        return torch.stack(params).float()

    assert (trained("shadow") == 1.5).all()
    assert (trained("master") == torch.tensor(1.45, dtype=BF16)).all()
    stochastic = trained("stochastic")
    assert stochastic.mean().item() == pytest.approx(1.45, abs=5e-4)  # Five standard errors.
    assert not stochastic[0].equal(stochastic[1])
    assert not stochastic.equal(trained("stochastic", seed=1))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
# At the larger size one thread gets long tasks, and three get short ones.
@pytest.mark.parametrize("size", [50_003, 1_100_003], ids=["short_tasks", "long_tasks"])
def test_bits_do_not_depend_on_the_isa_or_threads(lanewise, monkeypatch, mode, dtype, size):
    def run():
        params = randoms(0, dtype, (*SHAPES, (size,)))
        optimizer = lanewise.CPUAdamW(params, mode=mode, max_grad_norm=1.0, **OPTIONS)
        for seed in range(2):
            step(optimizer, params, seed)
        return snapshot(optimizer), optimizer.grad_norm

    expected, threads = run(), torch.get_num_threads()
    try:
        for isa in lanewise.describe()["cpu_isas"]:
            monkeypatch.setenv("LANEWISE_CPU_ISA", isa)
            for count in (1, 3):
                torch.set_num_threads(count)
                assert_same(run(), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("mode", MODES)
def test_bits_do_not_depend_on_where_the_parameters_are(lanewise, place, mode):
    values = randoms(0, BF16) + randoms(1, F32) + randoms(2, F16)
    runs = []
    for params in (place(values), values):
        optimizer = lanewise.CPUAdamW(
            [{"params": params[::2]}, {"params": params[1::2], "lr": 0.1}], mode=mode
        )
        for seed in range(3):
            step(optimizer, params, seed)
        runs.append(snapshot(optimizer))
    assert_same(*runs)


def test_trains_a_model_as_torch_does(lanewise, place):
    """Groups, a scheduler, a closure, accumulation, clipping, and frozen, tied and idle parameters."""

    def train(optimizer_type, clip_outside, **options):
        tied, frozen, idle, bias = params = place(randoms(0, shapes=[(8, 8), (8, 8), (8,), (8,)]))
        frozen.requires_grad_(False)
        packed = torch.zeros(3, dtype=torch.uint8)
        groups = [
            {"params": [tied, frozen, packed]},
            {"params": [idle], "weight_decay": 0, "lr": torch.tensor(0.1)},
        ]
        optimizer = optimizer_type(groups, **options)
        optimizer.add_param_group({"params": [bias], "betas": (0.5, 0.9)})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=[0.01, 0.02, 0.03], total_steps=9)
        losses = []
        for index in range(8):

            def closure(index=index):
                optimizer.zero_grad()
                for x in randoms(index, shapes=[(4, 8)] * 2):
                    y = (x.to(tied.device) @ tied).tanh() @ frozen @ tied.T + bias
                    loss = (y + idle if index % 3 == 1 else y).square().mean()
                    loss.backward()
                if clip_outside:
                    torch.nn.utils.clip_grad_norm_(params, 0.5)
                return loss

            losses.append(optimizer.step(closure))
            scheduler.step()
        assert frozen not in optimizer.state and optimizer.state[idle]["step"] == 3
        return params, losses

    expected = train(torch.optim.AdamW, True)
    torch.testing.assert_close(train(lanewise.CPUAdamW, True), expected)
    torch.testing.assert_close(train(lanewise.CPUAdamW, False, max_grad_norm=0.5), expected)


def test_a_parameter_listed_twice_steps_once(lanewise, place):
    twice, once = place(randoms(0, shapes=[(9,)]) * 2)
    with pytest.warns(UserWarning, match="duplicate"):
        step(lanewise.CPUAdamW([twice, twice]), [twice], 0)
    step(lanewise.CPUAdamW([once]), [once], 0)
    assert_same(twice, once)


def test_views_of_one_buffer_and_f32_gradients_of_bf16_parameters(lanewise, place):
    values = randoms(0, BF16, [(3, 50)])[0]
    views, separate = list(place([values])[0].detach()), [row.clone() for row in values]
    for params in (views, separate):
        optimizer = lanewise.CPUAdamW(params)
        for seed in range(3):
            for param, grad in zip(params, randoms(seed, shapes=[(50,)] * 3), strict=True):
                param.grad_dtype = F32
                param.grad = grad.to(param.device)
            optimizer.step()
    assert_same(views, separate)


@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_clipping_leaves_the_gradients_alone(lanewise, place, limit):
    params = place(randoms(0, F16))
    optimizer = lanewise.CPUAdamW(params, max_grad_norm=limit)
    step(optimizer, params, 0, scale=2048)  # The norm is past f16's range.
    grads = [param.grad.cpu().double() for param in params]
    norm = torch.cat([grad.flatten() for grad in grads]).norm().item()
    assert optimizer.grad_norm == pytest.approx(norm, rel=1e-6) and norm > 65504
    for param, grad in zip(params, grads, strict=True):
        expected = 0.1 * grad * min(1, limit / norm)
        torch.testing.assert_close(optimizer.state[param]["exp_avg"].double(), expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_host_s_norm_follows_float64(lanewise, scale):
    grads = [grad * scale for grad in randoms(0, shapes=[(0,), (2**16,), (0, 3), (300, 701), (17,)])]
    grads += [grads[3].T, grads[3].to(BF16), randoms(1, F16, [(33,)])[0] * (scale == 1)]
    params = [torch.zeros_like(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = lanewise.CPUAdamW(params, max_grad_norm=1.0)
    optimizer.step()
    expected = torch.cat([grad.double().flatten() for grad in grads]).norm().item()
    assert optimizer.grad_norm == pytest.approx(expected, rel=1e-12, abs=0)


def test_the_norm_counts_each_joined_gradient_once(native, optim, chunks, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 320)  # Up to 40 elements are small.
    shapes = [(), (7,), (40,), (41,), (3, 5), (8, 5), (2, 3, 4)] * 9 + [(2, 11)]
    grads = [grad.to(native.device) for grad in randoms(0, BF16, shapes)]
    grads[4] = grads[4].T.contiguous().T
    norms = optim("norm")._GpuNorms({number: grad.shape for number, grad in enumerate(grads)})(grads)
    expected = torch.cat([grad.double().flatten() for grad in grads]).norm().item()
    assert norms.double().norm().item() == pytest.approx(expected, rel=1e-6)
    assert len(norms) == 9 + 9 + 1 + 2 + 2 + 1  # Scalars, large ones, the odd one, and joins of each row.


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_norm_that_is_not_finite_skips_the_step(lanewise, place, bad):
    params = place(randoms(0, BF16))
    optimizer = lanewise.CPUAdamW(params, max_grad_norm=1.0)
    step(optimizer, params, 0)
    before = snapshot(optimizer)
    params[4].grad[77] = bad
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            optimizer.step()
    assert [str(each.message) for each in shown if each.category is RuntimeWarning] == [
        f"CPUAdamW skipped a step: the gradient norm is {bad} (skip {count})" for count in (1, 2)
    ]
    assert optimizer.skipped_steps == 2
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(("dtype", "unscale_first"), [(F32, False), (F32, True), (F16, False)])
def test_grad_scaler(lanewise, place, dtype, unscale_first):
    scaled, plain = place(randoms(0, dtype, [(40,)]) * 2)
    optimizer, reference = (lanewise.CPUAdamW([param], max_grad_norm=1.0) for param in (scaled, plain))
    scaler = torch.amp.GradScaler(scaled.device.type, init_scale=64.0)
    for factor in (1.0, torch.inf, 0.125):
        optimizer.zero_grad()
        scaler.scale((scaled.float() * factor).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if factor != torch.inf:
            plain.grad = torch.full_like(plain, factor)
            reference.step()
        assert_same(snapshot(optimizer), snapshot(reference))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_caller_s_mode_does_not_reach_the_step(lanewise, place, context):
    params, expected = place(randoms(0, F16)), randoms(0, F16)
    optimizer, reference = lanewise.CPUAdamW(params), lanewise.CPUAdamW(expected)
    with context():
        step(optimizer, params, 0)
    step(optimizer, params, 1)
    with context():
        optimizer.load_state_dict(optimizer.state_dict())
    step(optimizer, params, 2)
    for seed in range(3):
        step(reference, expected, seed)
    assert_same(snapshot(optimizer), snapshot(reference))


def test_a_step_is_an_in_place_write_to_autograd(lanewise, place):
    (param,) = place(randoms(0, shapes=[(9,)]))
    loss = param.square().sum()
    step(lanewise.CPUAdamW([param]), [param], 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_transformers_trainer_saves_and_resumes(native, tmp_path):
    import transformers

    lanewise = native.lanewise

    def train(optimizer_type, resume_from=None):
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
        options = transformers.TrainingArguments(
            str(tmp_path),
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=4,
            use_cpu=native.device == "cpu",
            report_to=[],
        )
        optimizers = optimizer_type(model.to(native.device).parameters(), **OPTIONS), None
        transformers.Trainer(model, options, train_dataset=rows, optimizers=optimizers).train(resume_from)
        return model.state_dict()

    expected, ours = train(torch.optim.AdamW), train(lanewise.CPUAdamW)
    torch.testing.assert_close(ours, expected)
    assert_same(train(lanewise.CPUAdamW, str(tmp_path / "checkpoint-2")), ours)
