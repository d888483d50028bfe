"""LoRA on packed experts gives what PEFT gives on the same values held dense."""

import copy

import pytest
import torch

from .test_packed_adapters import TOKENS, adapt, lora, loss_and_gradients, packed_and_dense, peft
from .tiny import build

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"target_parameters": BOTH}),
        ("gpt_oss", {"target_parameters": BOTH[:1], "r": 8, "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": BOTH, "rank_pattern": {"down_proj": 3}}),
        ("qwen3_moe", {"target_parameters": ["layers.1.mlp.experts.down_proj", "gate.weight"]}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
    ],
)
def test_training_matches_dense_experts_and_expands_nothing(lanewise, monkeypatch, kind, options):
    packed, dense = packed_and_dense(lanewise, kind)
    keys = list(packed.state_dict())
    monkeypatch.delattr(lanewise.modules.experts, "expanded")
    model = adapt(packed, lora(**options))
    result = loss_and_gradients(model)
    assert any("experts" in name for name in result[1])
    torch.testing.assert_close(result, loss_and_gradients(adapt(dense, lora(**options))), **CLOSE)
    assert list(model.unload().state_dict()) == keys


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_half_precision_with_checkpointing(native, kind):
    results = []
    for base in packed_and_dense(native.lanewise, kind):
        is_packed = bool(native.lanewise.describe(base)["packed"])
        model = adapt(base, lora(target_parameters=BOTH)).train()
        model.gradient_checkpointing_enable()
        device = native.device if is_packed else "cpu"
        with torch.enable_grad(), torch.autocast(device, torch.float16, enabled=is_packed):
            model.to(device)(TOKENS.to(device), labels=TOKENS.to(device), use_cache=False).loss.backward()
        results.append([each.grad.cpu() for each in model.parameters() if each.requires_grad])
    for ours, dense in zip(*results, strict=True):
        assert (ours - dense).norm() < 0.03 * dense.norm()


@pytest.mark.parametrize("has_gate", [False, True])
def test_any_activation_and_ids_out_of_range(native, has_gate):
    low_rank, tokens = native.lanewise.functional.low_rank, 70
    x, weights = native.randn(tokens, 64, dtype=torch.float16), native.randn(tokens, 2, dtype=torch.float32)
    ids, leaves, projections = native.randint(-1, 4, tokens, 2), [x, weights], []
    for n, k in ((64 if has_gate else 32, 64), (64, 32)):
        packed = native.lanewise.quantize(native.randn(3, n, k, std=0.1), "q8_0")
        a, b = (native.randn(3, *shape, dtype=torch.float32, std=0.1) for shape in ((5, k), (n, 5)))
        bias = native.randn(3, n, dtype=torch.float16)
        projections.append(low_rank.Adapted(packed, bias, [low_rank.LowRank(a, b, 2.0)]))
        leaves += a, b

    def activate(rows):
        return rows[..., :32].tanh() * rows[..., -32:]

    def project(rows, projection):
        weight, bias, [(a, b, scale)] = projection
        whole = native.lanewise.dequantize(weight, torch.float32).double() + scale * b.double() @ a.double()
        return (whole[ids % 3] @ rows[..., None])[..., 0] + bias[ids % 3]

    with torch.enable_grad():
        leaves = [each.requires_grad_() for each in leaves]
        out = low_rank.adapted_experts(x, ids, weights, *projections, activate)
        slots = project(activate(project(x[:, None].double(), projections[0])), projections[1])
        expected = (slots * (weights * (ids == ids % 3))[..., None]).sum(1)
        grad = torch.randn_like(out)
        results = [(each, *torch.autograd.grad(each, leaves, grad.to(each))) for each in (out, expected)]
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 4e-3 * exact.norm()


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_adapters_pass_between_dense_and_packed_experts(lanewise, tmp_path, kind):
    packed, dense = packed_and_dense(lanewise, kind)
    for source, target in ((dense, packed), (packed, dense)):
        trained = adapt(copy.deepcopy(source), lora(target_parameters=BOTH))
        trained.save_pretrained(tmp_path)
        in_place = copy.deepcopy(target)
        in_place.load_adapter(str(tmp_path))
        for loaded in (peft.PeftModel.from_pretrained(copy.deepcopy(target), tmp_path), in_place):
            torch.testing.assert_close(loaded(TOKENS).logits, trained(TOKENS).logits, **CLOSE)


def test_generating_and_merging(native):
    lanewise, tokens = native.lanewise, TOKENS.to(native.device)
    model, dense = (
        adapt(base, lora(target_parameters=BOTH)) for base in packed_and_dense(lanewise, "gpt_oss")
    )
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    lanewise.register_transformers(model=model.to(native.device, torch.float16))
    generated = model.generate(tokens, **options)
    assert lanewise.describe(model)["why_not_replayed"] in (None, "the CPU has no graphs")
    expected = dense(generated.sequences.cpu()).logits[0, TOKENS.shape[1] - 1 : -1]
    assert (torch.cat(generated.logits).cpu() - expected).norm() < 0.02 * expected.norm()

    before, names = model(tokens).logits, list(model.state_dict())
    with pytest.raises(RuntimeError, match=r"packed weight cannot be changed.*dequantize_"):
        model.merge_and_unload()
    assert list(model.state_dict()) == names
    lanewise.dequantize_(model)
    assert (model.merge_and_unload()(tokens).logits - before).norm() < 0.02 * before.norm()


def test_several_adapters_and_none(lanewise):
    def logits(base):
        model = adapt(base, lora(target_parameters=BOTH))
        model.add_adapter("other", lora(target_parameters=BOTH, r=2, init_lora_weights=False))
        model.base_model.set_adapter(["default", "other"])
        with model.disable_adapter():
            plain = model(TOKENS).logits
        return plain, model(TOKENS).logits

    torch.testing.assert_close(*map(logits, packed_and_dense(lanewise, "qwen3_moe")), **CLOSE)


def test_it_compiles_whole(lanewise):
    model = adapt(packed_and_dense(lanewise, "gpt_oss")[0], lora(target_parameters=BOTH))
    experts = model.get_base_model().model.layers[0].mlp.experts
    inputs = torch.randn(3, 64), torch.tensor([[0, 1], [2, 1], [3, 0]]), torch.rand(3, 2)
    leaves = [each for each in experts.parameters() if each.requires_grad]
    torch.compiler.reset()
    with torch.enable_grad():
        outs = [
            run(*inputs) for run in (experts, torch.compile(experts, fullgraph=True, backend="aot_eager"))
        ]
        torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), leaves)) for out in outs])


def test_quantize_after_the_adapter_packs_the_experts(lanewise):
    model = adapt(build("qwen3_moe"), lora(target_parameters=BOTH))
    assert sum("experts" in name for name in lanewise.quantize_(model, progress=False)) == 2
    expected = adapt(packed_and_dense(lanewise, "qwen3_moe")[0], lora(target_parameters=BOTH))
    torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(expected), rtol=0, atol=0)


def test_an_option_that_peft_lacks_for_experts_is_named(lanewise):
    with pytest.raises(RuntimeError, match="PEFT adapts no experts with lora_dropout"):
        adapt(packed_and_dense(lanewise, "qwen3_moe")[0], lora(target_parameters=BOTH, lora_dropout=0.1))
