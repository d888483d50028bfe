"""compressed-tensors, ModelOpt and Quark checkpoints stay packed, with the values that they hold."""

import re
import warnings

import pytest
import torch
import transformers

from .tiny import DECODER, DECODERS, EAGER, build

pytest.importorskip("compressed_tensors")

from .published import as_modelopt, as_quark, read, save_compressed, scheme, write

TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
ONE_LAYER = DECODER | {"num_hidden_layers": 1}
MOE = ONE_LAYER | DECODERS["qwen3_moe"] | {"moe_intermediate_size": 64}
LAYER = "model.layers.0"
EXPERTS, O_PROJ = f"{LAYER}.mlp.experts", f"{LAYER}.self_attn.o_proj"


@pytest.fixture(autouse=True)
def registered(lanewise):
    lanewise.register_transformers()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Lanewise")
        yield


def load(folder, auto=transformers.AutoModelForCausalLM, **options):
    return auto.from_pretrained(folder, **{"dtype": torch.float32, **EAGER, **options})


def formats_of(model):
    return {name: module.formats for name, module in model.named_modules() if hasattr(module, "formats")}


def check(lanewise, folder, dense, rtol=0, **options):
    """The package decodes four-bit floats in bf16, so they need an `rtol`. Gives the formats."""
    model, reference = load(folder, **options), load(dense, **options)
    formats, logits = formats_of(model), model(TOKENS, use_cache=False).logits
    model.save_pretrained(folder / "ours")
    again = load(folder / "ours", **options)
    assert formats_of(again) == formats and torch.equal(again(TOKENS, use_cache=False).logits, logits)
    lanewise.dequantize_(model)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=rtol, atol=0)
    torch.testing.assert_close(model(TOKENS, use_cache=False).logits, logits, rtol=0, atol=2e-4)
    return formats


NVFP4_RTOL, E4M3 = 2**-7, torch.float8_e4m3fn
SCHEMES = {
    "NVFP4": ({}, "nvfp4"),
    "NVFP4A16": ({}, "nvfp4"),
    "MXFP4A16": ({}, "mxfp4"),
    "W4A16": ({"group_size": 32, "actorder": "weight"}, "int4_f32_g32"),
    "W4A16_ASYM": ({"group_size": 32}, "int4_f32_g32"),
}


@pytest.mark.parametrize("preset", SCHEMES)
def test_compressed_tensors(lanewise, tmp_path, preset):
    options, format = SCHEMES[preset]
    folders = save_compressed(build("qwen3_moe", MOE), tmp_path, scheme(preset, **options), ignore=[O_PROJ])
    formats = check(lanewise, *folders, NVFP4_RTOL * (format == "nvfp4"))
    assert formats == {f"{LAYER}.self_attn.{name}_proj": (format,) for name in "qkv"} | {
        EXPERTS: (format,) * 2
    }


@pytest.mark.parametrize(
    ("options", "dtype", "format"),
    [
        ({"group_size": 128}, torch.bfloat16, "int4_bf16_g128"),
        ({"group_size": 96}, torch.float16, "int4_f16_g32"),
        ({"group_size": None, "strategy": "channel"}, torch.bfloat16, "int4_bf16_g256"),
    ],
)
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM"])
def test_int4_groups(lanewise, tmp_path, preset, options, dtype, format):
    model = build("llama", ONE_LAYER | {"hidden_size": 36, "intermediate_size": 384}).to(dtype)
    folders = save_compressed(model, tmp_path, scheme(preset, "down_proj", **options))
    assert check(lanewise, *folders, torch.finfo(dtype).eps / 2) == {f"{LAYER}.mlp.down_proj": (format,)}


@pytest.mark.parametrize(
    ("rename", "preset", "format"), [(as_modelopt, "NVFP4", "nvfp4"), (as_quark, "MXFP4", "mxfp4")]
)
def test_modelopt_and_quark_with_fp8_attention(lanewise, tmp_path, rename, preset, format):
    groups = scheme(preset, r"experts\..*_proj"), scheme("FP8", "[qkvo]_proj")
    folder, dense = save_compressed(build("qwen3_moe", MOE), tmp_path, *groups)
    with pytest.warns(UserWarning, match="k_proj.weight, .* will be expanded"):
        assert check(lanewise, rename(folder), dense, NVFP4_RTOL) == {EXPERTS: (format,) * 2}


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {"block_structure": [48, 48]}),  # Two blocks cover 64, but not equally.
        ("MXFP8A16", {}),
        ("W8A8", {}),
        ("W8A16", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": 16}),
    ],
)
def test_layers_with_no_kernel_are_expanded(lanewise, tmp_path, monkeypatch, preset, options):
    monkeypatch.setattr(lanewise.transformers_support.packing.stored_weights, "_SLAB_WEIGHTS", 20 * 64)
    groups = scheme("W4A16", "[kv]_proj", group_size=64), scheme(preset, "(o|gate|up|down)_proj", **options)
    folders = save_compressed(build("qwen3_moe", MOE), tmp_path, *groups)
    with pytest.warns(UserWarning, match="experts.down_proj.*o_proj.weight cannot stay packed"):
        assert len(check(lanewise, *folders)) == 2


def test_nvfp4_rows_that_32_does_not_divide_are_expanded(lanewise, tmp_path):
    folders = save_compressed(
        build("llama", ONE_LAYER | {"intermediate_size": 48}), tmp_path, scheme("NVFP4")
    )
    with pytest.warns(UserWarning, match=rf"Lanewise: {LAYER}.mlp.down_proj.weight cannot"):
        assert len(check(lanewise, *folders, NVFP4_RTOL)) == 6


FOUR = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": DECODERS["gpt_oss"],
    "nemotron_h": {"layers_block_type": ["moe", "attention"], "num_hidden_layers": 2, "n_routed_experts": 4}
    | FOUR
    | {"moe_shared_expert_intermediate_size": 32},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"num_experts": 4, "global_head_dim": 16, **FOUR},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_other_layouts_of_experts(lanewise, tmp_path, kind):
    folders = save_compressed(build(kind, ONE_LAYER | FAMILIES[kind]), tmp_path, scheme("NVFP4A16"))
    assert ("nvfp4", "nvfp4") in check(lanewise, *folders, NVFP4_RTOL).values()


@pytest.mark.parametrize(
    "auto", [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText]
)
def test_a_vision_model_or_its_text_side(lanewise, tmp_path, auto):
    text = DECODER | FOUR | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
    text |= {"shared_expert_intermediate_size": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config, **EAGER)
    folder, dense = save_compressed(model, tmp_path, scheme("NVFP4"), ignore=["re:.*in_proj_[ab]"])
    tensors, config = read(folder)
    drafting = {
        f"mtp.layers.0.mlp.experts.{name}_proj": torch.ones(4, 64, 64) for name in ("gate_up", "down")
    }
    write(folder, tensors | drafting, config)
    formats = check(lanewise, as_modelopt(folder), dense, NVFP4_RTOL, auto=auto)
    assert len(formats) == 15 and list(formats.values()).count(("nvfp4", "nvfp4")) == 2


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_packed_embedding(lanewise, tmp_path, is_tied):
    model = build("llama", ONE_LAYER | {"tie_word_embeddings": is_tied})
    folders = save_compressed(model, tmp_path, scheme("W4A16", "embed_tokens", group_size=32))
    assert list(check(lanewise, *folders)) == ["model.embed_tokens", "lm_head"][: 1 + is_tied]


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    with torch.no_grad():
        return save_compressed(build("qwen3_moe", MOE), tmp_path_factory.mktemp("nvfp4"), scheme("NVFP4"))[0]


def test_onto_a_device_and_onto_disk(native, nvfp4, tmp_path):
    expected = load(nvfp4)(TOKENS).logits
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    offloaded = load(nvfp4, device_map=places | {LAYER: "disk"}, offload_folder=tmp_path)
    assert torch.equal(offloaded(TOKENS).logits, expected)
    model = load(nvfp4, dtype=torch.bfloat16, device_map=str(native.device), use_kernels=False)
    native.lanewise.register_transformers(model=model)
    assert native.lanewise.describe(model)["unfused"] == {} and len(formats_of(model)) == 5
    assert model.generate(TOKENS.to(native.device), max_new_tokens=3, min_new_tokens=3).shape == (1, 11)


def test_dequantize_is_still_transformers_own(lanewise, tmp_path):
    folder, dense = save_compressed(build("llama", ONE_LAYER), tmp_path, scheme("W4A16", group_size=32))
    model = load(folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    assert not formats_of(model)
    torch.testing.assert_close(model(TOKENS).logits, load(dense)(TOKENS).logits)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{O_PROJ}.weight_global_scale", None, f"has no {O_PROJ}.weight_global_scale"),
        (f"{O_PROJ}.weight_scale", None, f"has no {O_PROJ}.weight_scale"),
        (f"{O_PROJ}.weight_packed", None, f"has the scales of {O_PROJ}.weight, but no codes"),
        (f"{O_PROJ}.", None, f"has no {O_PROJ}.weight"),
        (f"{EXPERTS}.2.up_proj.", None, f"lacks expert 2 of {EXPERTS}.gate_up_proj"),
        (f"{O_PROJ}.weight_scale", torch.ones(64, 4), "torch.float32 scales, which is no format"),
        (
            f"{O_PROJ}.weight_packed",
            torch.ones(64, 16, dtype=torch.uint8),
            "[64, 32], and its [64, 4] scales",
        ),
        (f"{O_PROJ}.weight_scale", torch.ones(32, 4).to(E4M3), "[32, 4] scales fit no one group size"),
        (f"{O_PROJ}.weight_scale", torch.ones(64, 2).to(E4M3), "[64, 2] scales fit no one group size"),
        (f"{O_PROJ}.weight_scale", torch.ones(4, 64).to(E4M3), "[4, 64] scales fit no one group size"),
        (f"{O_PROJ}.weight_scale", torch.ones(64, 4).byte(), "with a global scale and torch.uint8 scales"),
        (f"{O_PROJ}.weight_global_scale", torch.ones(3), "has 64 rows, but 3 global scales"),
        (f"{O_PROJ}.weight_global_scale", torch.zeros(1), "has a global scale of 0.0"),
        (f"{EXPERTS}.down_proj", torch.ones(4, 64, 64), "in two forms"),
        (f"{O_PROJ}.weight_g_idx", torch.arange(64) % 4, "activation ordering"),
        (f"{O_PROJ}.pre_quant_scale", torch.ones(64), f"has {O_PROJ}.pre_quant_scale, which nothing"),
        (f"{O_PROJ}.v_input.weight", torch.eye(64), f"has {O_PROJ}.v_input.weight, which nothing"),
    ],
)
def test_what_would_give_other_values_is_refused(nvfp4, tmp_path, key, value, message):
    tensors, config = read(nvfp4)
    tensors = {name: each for name, each in tensors.items() if not name.startswith(key)}
    write(tmp_path, tensors | ({} if value is None else {key: value}), config)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match=re.escape(message)):
        warnings.simplefilter("ignore")
        load(tmp_path)


def test_int4_that_its_config_does_not_describe_is_refused(tmp_path):
    folder, _ = save_compressed(build("llama", ONE_LAYER), tmp_path, scheme("W4A16_ASYM", group_size=32))
    tensors, config = read(folder)
    for changed, message in [
        ({key: each for key, each in tensors.items() if "zero_point" not in key}, "has no .*zero_point"),
        (tensors | {f"{O_PROJ}.weight_scale": torch.ones(64, 4)}, "scales fit no one group size"),
        (tensors | {f"{O_PROJ}.weight_global_scale": torch.ones(1)}, "with a global scale"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            load(write(folder, changed, config))
    del config["quantization_config"]
    with pytest.raises(RuntimeError, match=r"weight_packed, but its config\.json names no quant_method"):
        load(write(folder, tensors, config))


def test_calibration_is_passed_over(nvfp4, tmp_path):
    tensors, config = read(nvfp4)
    for key in ("k_scale", "v_global_scale", "o_proj.weight_quantizer._amax", "k_bmm_quantizer.amax"):
        tensors[f"{LAYER}.self_attn.{key}"] = torch.ones(1)
    assert torch.equal(load(write(tmp_path, tensors, config))(TOKENS).logits, load(nvfp4)(TOKENS).logits)


def test_a_head_of_its_own_stands_though_the_config_ties_it(lanewise, tmp_path):
    folders = save_compressed(build("llama", ONE_LAYER), tmp_path, scheme("W4A16", "lm_head", group_size=32))
    tensors, config = read(folders[0])
    write(folders[0], tensors, config | {"tie_word_embeddings": True})
    assert list(check(lanewise, *folders)) == ["lm_head"]


def test_llama_4_whose_experts_transformers_takes_apart(tmp_path):
    settings = {"num_local_experts": 2, "intermediate_size_mlp": 64, "no_rope_layers": [1]}
    model = build("llama4_text", ONE_LAYER | settings)
    experts = transformers.quantizers.base.SequentialLlama4TextExperts(model.config)
    model.model.layers[0].feed_forward.experts = experts
    folder, dense = save_compressed(model, tmp_path, scheme("W4A16", group_size=32))
    model.load_state_dict(read(dense)[0])
    load(folder).save_pretrained(tmp_path / "ours")
    again = load(tmp_path / "ours")
    assert len(formats_of(again)) == 13
    torch.testing.assert_close(again(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=2e-4)


def test_groups_in_activation_order_are_refused(tmp_path):
    folder, _ = save_compressed(build("llama", ONE_LAYER), tmp_path, scheme("W4A16", group_size=32))
    tensors, config = read(folder)
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    with pytest.raises(ValueError, match="actorder='group'"):
        load(write(folder, tensors, config))


def test_modelopt_with_no_entry_in_the_config(nvfp4, tmp_path):
    tensors, config = read(as_modelopt(write(tmp_path, *read(nvfp4))))
    expected = load(tmp_path)(TOKENS).logits
    del config["quantization_config"]
    write(tmp_path, tensors, config)
    with pytest.raises(RuntimeError, match=r'pass quantization_config={"quant_method": "modelopt"}'):
        load(tmp_path)
    assert torch.equal(
        load(tmp_path, quantization_config={"quant_method": "modelopt"})(TOKENS).logits, expected
    )


def test_quarks_other_formats_are_left_to_transformers(tmp_path):
    folder, _ = save_compressed(build("llama", ONE_LAYER), tmp_path, scheme("MXFP4"))
    tensors, config = read(as_quark(folder))
    config["quantization_config"]["global_quant_config"]["weight"]["dtype"] = "uint4"
    with pytest.raises(ImportError, match="Quark"):
        load(write(folder, tensors, config))
