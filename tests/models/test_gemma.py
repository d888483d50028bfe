"""Gemma 4 in each of its variants, against eager."""

import pytest
import torch
import transformers
from transformers.models.gemma4 import modeling_gemma4 as gemma4

from .generation.switched import PADDED, Switched
from .tiny import DECODER, WINDOW, Pair, our_ops

KINDS = ["sliding_attention", "full_attention"]
DENSE = {"sliding_window": WINDOW, "layer_types": KINDS, "final_logit_softcapping": 3.0}
DENSE |= {"hidden_size_per_layer_input": 0, "global_head_dim": 32}
K_AS_V = DENSE | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512}
MOE = K_AS_V | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
PER_LAYER = DENSE | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 97}
SHARED = PER_LAYER | {"num_hidden_layers": 5, "layer_types": [KINDS[0], *KINDS * 2]}
SHARED |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
VARIANTS = {"dense": DENSE, "k_as_v": K_AS_V, "moe": MOE, "per_layer": PER_LAYER, "shared_kv": SHARED}
each_variant = pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)


def with_uneven_scales(pair):
    """They start as ones, which would hide the loss of any, or a swap of two."""
    eager = pair.eager.state_dict()
    for name, tensor in pair.ours.state_dict().items():
        if name.endswith(("scale", "scalar")) or "norm" in name:
            # Gemma 4 does not scale its scores, so its norms of Q and K must keep them small.
            size = tensor.shape[-1] ** -0.25 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
            eager[name].copy_(tensor.copy_(size * (0.5 + torch.rand(tensor.shape))))
    for config in (model.config.get_text_config() for model in (pair.ours, pair.eager)):
        if not pair.is_exact and getattr(config, "enable_moe_block", False):
            config.top_k_experts = config.num_experts  # So that no near tie can swap two.
    return pair


@pytest.fixture
def switch(monkeypatch):
    def switched(target, settings, packed=False, kind="gemma4_text"):
        return with_uneven_scales(Switched(target, monkeypatch, kind, packed, settings))

    return switched


@each_variant
def test_prefill(native, switch, settings):
    pair, layers = switch(native, settings), len(settings["layer_types"])
    calls = our_ops(lambda: pair.check(pair.tokens(2, 12)))
    assert calls["flash_attn_func"] == layers
    assert calls["rotary"] == 2 * layers - settings.get("num_kv_shared_layers", 0)
    assert calls["moe_route"] == calls["moe_experts"] == layers * (settings is MOE)
    assert calls["rms_norm"] == sum(isinstance(each, gemma4.Gemma4RMSNorm) for each in pair.ours.modules())
    assert all("embed_tokens" in name for name in native.lanewise.describe(pair.ours)["stock"])
    pair.check(pair.tokens(2, 14), position_ids=pair.positions([7, 1, 6], [2, 12]), use_cache=False)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@each_variant
def test_decode_steps(native, switch, settings, packed):
    pair = switch(native, settings, packed)
    fused = pair.spy(pair.module("decoder", "functional"), "project_gated", lambda _, norm, *__: id(norm))
    pair.check_greedy(PADDED, 3 * WINDOW)
    pair.check_greedy(["111"], WINDOW)
    assert len(set(fused)) == len(settings["layer_types"])
    assert native.lanewise.describe(pair.ours)["unfused"] == {}


def test_a_step_on_every_target(target, switch):
    switch(target, MOE).check_greedy(["011111"], 3)


def test_the_unified_model(native, switch):
    settings = {key: value for key, value in K_AS_V.items() if key != "hidden_size_per_layer_input"}
    pair = switch(native, settings, kind="gemma4_unified_text")
    pair.check_greedy(PADDED, 2 * WINDOW)
    report = native.lanewise.describe(pair.ours)
    assert report["unfused"] == {} and list(report["stock"]) == ["model.embed_tokens"]


@pytest.mark.parametrize("settings", [MOE, SHARED], ids=["moe", "shared_kv"])
def test_more_rows_than_the_fused_ops_take(native, switch, settings):
    switch(native, settings).check_greedy(["011"] * 4 + ["111"] * 5)


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"hidden_activation": "gelu"}, "not GELU's tanh form"), ({"head_dim": 24}, "16 does not divide")],
)
def test_a_layer_that_the_fused_ops_do_not_compute(cpu, switch, settings, why):
    pair = switch(cpu, SHARED | settings)
    pair.check_greedy()
    assert why in cpu.lanewise.describe(pair.ours)["unfused"]["model.layers.0"]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_shared_keys_in_transformers_own_loop(native, switch, cache):
    pair = switch(native, SHARED)
    pair.check_generation(
        pair.padding(*PADDED), cache_implementation=cache, output_hidden_states=cache != "static"
    )


@pytest.mark.parametrize("kept", [0, 1, 3, 20])
def test_layers_that_share_keys_build_no_mask(cpu, switch, kept):
    pair = switch(cpu, SHARED)
    built = pair.spy(pair.module("lazy_mask", "transformers_support").Mask, "built")
    pair.check(pair.tokens(2, 7), (1,), attention_mask=pair.padding(*PADDED), logits_to_keep=kept)
    assert not built


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its drafts are not replayed")
def test_drafts_on_layers_that_share_keys(native, switch):
    pair = switch(native, SHARED)
    prompt = pair.tokens(1, 3).repeat(1, 3)
    output = pair.generate(prompt, 8, prompt_lookup_num_tokens=3, suppress_tokens=list(range(97)[::2]))
    pair.check_logits(output, torch.ones_like(prompt))
    assert pair.steps and pair.why_not is None


def test_its_own_assistant_gets_the_keys_that_it_reads(native, switch):
    pair, text = switch(native, MOE), DECODER | K_AS_V | {"num_kv_shared_layers": 2}
    text |= {"model_type": "gemma4_text", "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=64)
    assistant = transformers.AutoModelForCausalLM.from_config(config).to(pair.device, pair.ours.dtype).eval()
    assistant.generation_config.num_assistant_tokens = 3
    native.lanewise.register_transformers(model=assistant)
    prompt = pair.tokens(1, 9)
    pair.check_logits(pair.generate(prompt, 6, assistant_model=assistant), torch.ones_like(prompt))


def test_training_runs_its_own_attention_in_the_wide_layer(native, switch):
    pair = switch(native, MOE)
    calls = our_ops(pair.check_gradients)
    assert calls["flash_attn_func"] == calls["flash_attn_backward"] == 1


def test_a_step_compiles_as_one_graph(cpu, switch):
    calls = switch(cpu, MOE).compiled_decode_step()
    assert calls.count("flash_attn_func") == calls.count("moe_route") == 2


def test_another_rotary_is_left_alone(cpu, switch, monkeypatch):
    pair = switch(cpu, DENSE)
    monkeypatch.setattr(
        gemma4, "apply_rotary_pos_emb", lambda x, cos, sin, unsqueeze_dim: x * cos[:, :, None]
    )
    assert our_ops(lambda: pair.check(pair.tokens(2, 12)))["rotary"] == 0
    pair.check_greedy()
    stock = cpu.lanewise.describe(pair.ours)["stock"]
    assert stock["model.layers.0.self_attn.apply_rotary_pos_emb"] == "it rotates in another way"
    assert "computes something else" in cpu.lanewise.describe(pair.ours)["unfused"]["model.layers.0"]


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_attention_takes_the_cache_by_its_old_name(cpu, switch):
    pair, cache = switch(cpu, DENSE), transformers.DynamicCache()
    angles = torch.randn(2, 1, 3, 16).unbind()
    pair.ours.model.layers[0].self_attn(torch.randn(1, 3, 64), angles, None, {}, past_key_values=cache)
    assert cache.get_seq_length() == 3


# ---- The multimodal model

IMAGE, VIDEO, AUDIO = 94, 95, 96
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
VISION |= {"pooling_kernel_size": 2, "position_embedding_size": 8}
SOUND = TOWER | {"subsampling_conv_channels": [8, 8], "output_proj_dims": 32, "attention_chunk_size": 3}
SOUND |= {"attention_context_left": 4}


@pytest.fixture(params=[MOE, SHARED], ids=["moe", "shared_kv"])
def multimodal(native, request):
    text = DECODER | request.param | {"use_bidirectional_attention": "vision", "initializer_range": 0.15}
    settings = {"text_config": text, "vision_config": VISION, "audio_config": SOUND}
    settings |= {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    pair = Pair(native, "gemma4", settings, transformers.AutoModelForImageTextToText)
    pair.ours.set_attn_implementation("eager")
    native.lanewise.register_transformers(model=pair.ours)
    return with_uneven_scales(pair)


def test_the_multimodal_model(multimodal):
    pair, device = multimodal, multimodal.device
    prompt = torch.tensor([[5, IMAGE, IMAGE, IMAGE, 7, *[AUDIO] * 6, 9]], device=device)
    patches = torch.cartesian_prod(torch.arange(6), torch.arange(2))
    media = {
        "pixel_values": torch.rand(1, 16, 12),
        "image_position_ids": torch.cat([patches, torch.full((4, 2), -1)])[None],
        "input_features": torch.randn(1, 32, 8),
        "input_features_mask": torch.arange(32)[None] < 24,
        "mm_token_type_ids": (prompt == IMAGE).long(),
    }
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    options |= {"prefix_allowed_tokens_fn": lambda _, so_far: [len(so_far)]}
    for inputs, tokens in [(media, prompt), ({}, prompt.clamp(max=50))]:
        logits = []
        for model in (pair.ours, pair.eager):
            given = {
                name: each.to(device, model.dtype if each.is_floating_point() else None)
                for name, each in inputs.items()
            }
            logits.append(torch.stack(model.generate(tokens, **given, **options).logits))
        pair.assert_close(*logits)
        assert pair.lanewise.describe(pair.ours)["why_not_replayed"] in (None, "the CPU has no graphs")
