"""A switched model runs its own code where the kernels cannot serve, and `describe` says where and why."""

import pytest
import torch
import transformers

from .tiny import DECODER, SMALL, Pair, build, needs_kernels, our_ops

EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 4, "n_routed_experts": 4}
LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
INDEXER = {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 2}
SPARSE = SMALL | EXPERTS | LATENT | INDEXER | {"num_attention_heads": 4, "num_key_value_heads": 4}
SPARSE |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
GEMMA_4 = DECODER | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 |= {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8, "global_head_dim": 528}
# Each kind, its settings, and why its last layer's attention stays.
UNSERVED = {
    "gemma4_text": (GEMMA_4, "a head size of 528"),
    "deepseek_v32": (SPARSE, "sparse"),
    "glm_moe_dsa": (SPARSE, "sparse"),
    "phi3": (DECODER | {"head_dim": 520}, "a head size of 520"),
}


def switched(target, kind, settings=None, attention="eager", **options):
    pair = Pair(target, kind, settings, **options)
    pair.ours.set_attn_implementation(attention)
    pair.ours.set_experts_implementation("eager")
    target.lanewise.register_transformers(model=pair.ours)
    return pair


@pytest.mark.parametrize("kind", UNSERVED)
def test_attention_that_we_cannot_serve(cpu, kind):
    settings, reason = UNSERVED[kind]
    pair = switched(cpu, kind, settings)
    calls = our_ops(lambda: pair.check(pair.tokens(2, 12)))
    pair.check_generation(pair.padding("00011111", "11111111"), 3)

    report = cpu.lanewise.describe(pair.ours)
    assert reason in report["stock"]["model.layers.1.self_attn"]
    kinds = list(report["lanewise"].values())
    assert calls["flash_attn_func"] == kinds.count("attention") == (kind == "gemma4_text")
    assert calls["moe_experts"] == kinds.count("experts") and calls["rms_norm"] > 0


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["gemma4_text", "phi3"])
def test_a_layer_s_own_attention_gets_every_form_of_mask(native, kind, attention):
    pair = switched(native, kind, UNSERVED[kind][0], attention)
    tokens, positions = pair.tokens(2, 14), pair.positions([7, 1, 6], [2, 12])
    pair.check(tokens, position_ids=positions, use_cache=False)
    for rows in (["1111111"], ["0011111", "1111111"]):
        for cache in ("dynamic", "static"):
            pair.check_generation(pair.padding(*rows), 3, cache_implementation=cache)

    row, positions, offsets = tokens[:1], positions[:1], native.tensor([0, 7, 8, 14])
    ours = pair.ours(row, position_ids=positions, cu_seq_lens_q=offsets, use_cache=True)
    pair.assert_close(ours.logits, pair.eager(row, position_ids=positions, use_cache=False).logits)


def test_a_step_with_a_layer_on_its_own_attention_compiles_as_one_graph(cpu):
    calls = switched(cpu, "gemma4_text", GEMMA_4, "sdpa").compiled_decode_step()
    assert (calls.count("flash_attn_func"), calls.count("scaled_dot_product_attention")) == (1, 1)


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "gemma2"])
def test_output_attentions(cpu, kind):
    pair = switched(cpu, kind, attention="sdpa" if kind == "qwen3" else "eager")
    tokens = pair.tokens(2, 9)
    ours, eager = (
        torch.stack(each(tokens, output_attentions=True).attentions) for each in (pair.ours, pair.eager)
    )
    pair.assert_close(ours, eager)


def loss_and_gradients(model, tokens):
    torch.manual_seed(1)
    with torch.enable_grad():
        loss = model.train()(tokens, labels=tokens).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(
    ("kind", "settings", "auto"),
    [
        ("gpt_oss", None, transformers.AutoModelForCausalLM),  # The experts' weights need gradients.
        (
            "t5",  # So does its position bias.
            {"vocab_size": 97, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "dropout_rate": 0.0}
            | {"decoder_start_token_id": 0},
            transformers.AutoModelForSeq2SeqLM,
        ),
    ],
)
def test_training_that_the_kernels_cannot_do(cpu, kind, settings, auto):
    pair = switched(cpu, kind, settings, auto=auto)
    tokens = pair.tokens(2, 7)
    ours, eager = (loss_and_gradients(model, tokens) for model in (pair.ours, pair.eager))
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-4)


def test_a_head_size_that_8_does_not_divide_is_served(native):
    pair = switched(native, "phi3", DECODER | {"head_dim": 12})
    assert our_ops(lambda: pair.check(pair.tokens(2, 12)))["flash_attn_func"] == 2
    pair.check_generation(pair.padding("00011111", "11111111"), 3)
    assert native.lanewise.describe(pair.ours)["lanewise"]["model.layers.1.self_attn"] == "attention"


def test_a_dtype_that_the_kernels_do_not_take(native):
    dtype = torch.float64
    stock, model = (build("qwen3_moe").to(native.device, dtype) for _ in range(2))
    native.lanewise.register_transformers(model=model)
    tokens = torch.arange(3, 9, device=native.device)[None]
    assert not our_ops(lambda: torch.testing.assert_close(model(tokens).logits, stock(tokens).logits))
    report = native.lanewise.describe(model)
    assert str(dtype) in report["stock"]["model.layers.0.self_attn"]
    assert str(dtype) in report["stock"]["model.layers.0.mlp.experts"]


def test_experts_that_we_cannot_serve(cpu):
    pair = switched(cpu, "mixtral", DECODER | {"intermediate_size": 12})
    assert "moe_experts" not in our_ops(lambda: pair.check(pair.tokens(2, 7)))
    assert "multiples of 8" in cpu.lanewise.describe(pair.ours)["stock"]["model.layers.0.mlp.experts"]


def test_a_model_that_takes_no_attention_implementation_gets_the_other_layers(cpu):
    pair = switched(cpu, "bloom", SMALL | {"num_attention_heads": 4})
    assert set(our_ops(lambda: pair.check(pair.tokens(1, 6)))) == {"dense_matmul"}
    assert "BloomAttention" in cpu.lanewise.describe(pair.ours)["stock"]["transformer.h.0.self_attention"]


def test_a_model_that_changes_the_mask_before_our_attention(cpu):
    pair = switched(cpu, "doge", DECODER | {"keep_window_size": 4})
    mask = pair.padding("0011111", "1111111")
    assert (
        our_ops(lambda: pair.check(pair.tokens(2, 7), mask.bool(), attention_mask=mask))["flash_attn_func"]
        == 2
    )


def test_a_write_to_the_mask_counts(cpu):
    def hide_first_key(_, args, kwargs):
        kwargs["attention_mask"][..., 1:, 0] = torch.finfo(torch.float32).min

    pair = switched(cpu, "llama")
    for model in (pair.ours, pair.eager):
        model.model.layers[0].self_attn.register_forward_pre_hook(hide_first_key, with_kwargs=True)
    pair.check(pair.tokens(2, 7))


@needs_kernels
def test_describe_follows_the_model(cpu):
    lanewise, model = cpu.lanewise, build("qwen3_moe")
    before = lanewise.describe(model)
    assert before.items() >= lanewise.describe().items()
    assert (before["lanewise"], before["packed"], before["fused_loss"]) == ({}, [], False)
    assert "register_transformers" in before["stock"]["lm_head"]

    model.model.norm.forward = torch.zeros_like
    lanewise.register_transformers(model=lanewise.fuse_loss_(model))
    packed = lanewise.quantize_(model, skip=["*.self_attn"], progress=False)
    after = lanewise.describe(model)
    assert after["stock"] == {
        "model.embed_tokens": "Lanewise has no kernel for Embedding",
        "model.norm": "other code has replaced its forward",
    }
    assert after["packed"] == packed and after["fused_loss"]
    assert "router" in after["unpackable"]["model.layers.0.mlp.gate"]
    # In a decode step each layer that it names is one call.
    calls = our_ops(lambda: model(torch.tensor([[3]])))
    ops = {
        "attention": "flash_attn_func",
        "experts": "moe_experts",
        "router": "moe_route",
        "norm": "rms_norm",
    }
    kinds = list(after["lanewise"].values())
    assert all(calls[op] == kinds.count(kind) > 0 for kind, op in (ops | {"rotary": "rotary"}).items())
    assert calls["dense_matmul"] == kinds.count("projection") + kinds.count("router")

    lanewise.unregister_transformers(model)
    assert list(lanewise.describe(model)["lanewise"]) == packed
    with pytest.raises(RuntimeError, match="describe: model is a str"):
        lanewise.describe("gpt2")
