"""A switched DeepSeek V4 against an eager one, outside of replayed steps."""

import copy
import pickle

import pytest
import torch
import transformers

from .deepseek import V4, needs_compress_kv, v4_for
from .tiny import Pair, build, our_ops

OPS = {"sparse_attention": 3, "indexer_scores": 1, "topk": 1, "moe_route": 3, "moe_experts": 3}
OPS |= {"hyper_connection_mix": 7, "hyper_connection_collapse": 7, "hyper_connection_expand": 6}
FORWARD_ONLY = set(OPS) - {"moe_route", "moe_experts"}
PADDED = ("0" * 7 + "1" * 14, "1" * 21)


def switched(target, **settings):
    pair = Pair(target, "deepseek_v4", v4_for(target) | settings)
    pair.ours.set_attn_implementation("eager")
    pair.ours.set_experts_implementation("eager")
    target.lanewise.register_transformers(model=pair.ours)
    return pair


@pytest.fixture
def pair(cpu):
    return switched(cpu)


def counted(run, names=OPS):
    calls = our_ops(run)
    return {name: calls[name] for name in names}


@needs_compress_kv
def test_every_large_part_is_ours(pair):
    assert counted(lambda: pair.check(pair.tokens(2, 27))) == OPS
    stock = pair.lanewise.describe(pair.ours)["stock"]
    assert {name.rpartition(".")[2] for name in stock} == {"embed_tokens", "compressor"}


@needs_compress_kv
def test_f32_parameters_in_a_16_bit_model(native, tmp_path):
    """`from_pretrained` keeps the norms, the sinks and the hyper-connections in f32."""
    pair = switched(native, index_topk=2048)
    pair.eager.half().float().save_pretrained(tmp_path)
    pair.ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    pair.lanewise.register_transformers(model=pair.ours.to(pair.device))
    pair.remove_near_ties()
    assert pair.ours.model.norm.weight.dtype == torch.float32
    pair.tolerance = 8e-2
    assert our_ops(lambda: pair.check(pair.tokens(1, 9)))["rms_norm"] == 3 * 5 + 3 + 1
    stock = pair.lanewise.describe(pair.ours)["stock"]
    assert {name.rpartition(".")[2] for name in stock} == {"embed_tokens", "compressor"}


@needs_compress_kv
@pytest.mark.parametrize("rows", [PADDED, ("1111111110000", "1101101111111"), ("11",)], ids=str)
def test_padding_anywhere_and_a_prompt_in_parts(native, rows):
    pair = switched(native)
    mask = pair.padding(*rows)
    tokens = pair.tokens(*mask.shape)
    expected = pair.eager(tokens, attention_mask=mask).logits[mask.bool()]
    pair.assert_close(pair.ours(tokens, attention_mask=mask, use_cache=False).logits[mask.bool()], expected)

    cache, parts = transformers.DynamicCache(config=pair.ours.config), []
    for start, end in [(0, 1), (1, 7), (7, 8), (8, 21)]:
        if start < mask.shape[1]:
            parts.append(pair.ours(tokens[:, start:end], attention_mask=mask[:, :end], cache=cache).logits)
    pair.assert_close(torch.cat(parts, 1)[mask.bool()], expected)


@needs_compress_kv
@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}], ids=str
)
def test_generation_without_a_graph(pair, options):
    calls = our_ops(lambda: pair.check_generation(pair.padding(*PADDED), 4, **options))
    assert calls["sparse_attention"] == 3 * 4


def test_packed_rows(pair):
    tokens, positions = pair.tokens(1, 21), pair.positions([9, 2, 10])
    pair.check(tokens, position_ids=positions, use_cache=False)
    offsets = torch.tensor([0, 9, 11, 21], dtype=torch.int32)
    with torch.enable_grad():
        pair.check(tokens, position_ids=positions, use_cache=False, cu_seq_lens_q=offsets)


@pytest.mark.parametrize("head_dim", [64, 512])
def test_training_runs_the_model_s_own_code(cpu, head_dim):
    pair, tokens = switched(cpu, head_dim=head_dim, index_head_dim=64), torch.randint(3, 97, (2, 19))

    def train():
        for model in (pair.ours, pair.eager):
            with torch.enable_grad():
                model(tokens, labels=tokens).loss.backward()

    assert not any(counted(train, FORWARD_ONLY).values())
    for ours, eager in zip(pair.ours.parameters(), pair.eager.parameters(), strict=True):
        assert (ours.grad is None) == (eager.grad is None)
        if eager.grad is not None:
            torch.testing.assert_close(ours.grad, eager.grad, rtol=1e-3, atol=1e-4)


@needs_compress_kv
def test_only_what_follows_a_trained_tensor_leaves_our_ops(pair):
    tokens, gradients = pair.tokens(2, 19), []

    def train(model):
        steering = torch.ones(V4["hidden_size"], requires_grad=True)
        model.requires_grad_(False).model.layers[1].mlp.register_forward_hook(
            lambda *call: call[2] + steering
        )
        with torch.enable_grad():
            model(tokens, labels=tokens).loss.backward()
        gradients.append(steering.grad)

    assert our_ops(lambda: train(pair.ours))["sparse_attention"] == 2
    train(pair.eager)
    pair.assert_close(*gradients)


def test_an_output_that_a_hook_keeps_is_not_rotated_in_place(pair):
    kept = []
    for name, module in pair.ours.named_modules():
        if name.endswith(("_norm", "_proj")):
            module.register_forward_hook(lambda _, __, out: kept.append((out, out.clone())))
    pair.check(pair.tokens(1, 19))
    assert kept and all(out.equal(original) for out, original in kept)


def test_output_attentions_and_autocast(pair):
    tokens = pair.tokens(2, 19)
    ours, eager = (each(tokens, output_attentions=True).attentions for each in (pair.ours, pair.eager))
    pair.assert_close(torch.cat(ours, -1), torch.cat(eager, -1))
    pair.remove_near_ties()
    pair.tolerance = 2e-2
    expected = pair.eager(tokens[:, :12]).logits
    with torch.autocast("cpu", torch.float16):
        pair.assert_close(pair.ours(tokens[:, :12]).logits, expected)


@needs_compress_kv
def test_an_indexer_that_the_kernel_cannot_run(cpu):
    pair = switched(cpu, index_head_dim=12)
    assert counted(lambda: pair.check(pair.tokens(2, 27))) == OPS | {"indexer_scores": 0, "topk": 0}
    assert (
        "head size of 12"
        in cpu.lanewise.describe(pair.ours)["stock"]["model.layers.1.self_attn.compressor.indexer"]
    )


def test_a_transformers_with_another_compressor(cpu, monkeypatch):
    modeling = transformers.models.deepseek_v4.modeling_deepseek_v4
    function = getattr(modeling, "compress_kv", None)
    monkeypatch.setattr(modeling, "compress_kv", lambda *a, **k: function(*a, **k), raising=False)
    pair = switched(cpu)
    calls = counted(lambda: pair.check(pair.tokens(2, 27)))
    assert calls == OPS | {"sparse_attention": 0, "indexer_scores": 0, "topk": 0}
    assert "another way" in cpu.lanewise.describe(pair.ours)["stock"]["model.layers.1.self_attn"]


@needs_compress_kv
def test_it_is_copied_and_undone_like_any_model(pair):
    tokens = pair.tokens(1, 27)
    expected = pair.ours(tokens).logits
    for clone in (copy.deepcopy(pair.ours), pickle.loads(pickle.dumps(pair.ours))):
        assert counted(lambda clone=clone: torch.testing.assert_close(clone(tokens).logits, expected)) == OPS

    pair.ours.set_attn_implementation("eager")
    assert counted(lambda: pair.check(tokens)) == OPS | {"sparse_attention": 0}
    assert "eager" in pair.lanewise.describe(pair.ours)["stock"]["model.layers.0.self_attn"]
    pair.lanewise.unregister_transformers(pair.ours)
    assert not our_ops(lambda: pair.ours(tokens))
    assert not [name for name, module in pair.ours.named_modules() if "forward" in vars(module)]


@needs_compress_kv
def test_offloaded(pair):
    from accelerate import cpu_offload

    pair.ours = cpu_offload(build("deepseek_v4", V4), execution_device="cpu")
    pair.lanewise.register_transformers(model=pair.ours)
    assert counted(lambda: pair.check(pair.tokens(2, 27))) == OPS


@needs_compress_kv
def test_a_step_compiles_as_one_graph(cpu):
    settings = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"], "index_topk": 1}
    calls = switched(cpu, num_hidden_layers=1, **settings).compiled_decode_step()
    assert all(name in calls for name in OPS)
