"""A folder that holds packed modules opens as the model that was saved, or not at all."""

import json

import pytest
import torch
import transformers
from transformers.quantizers import auto as quantizers

from .tiny import DECODER, EAGER, build, save_gpt_oss

TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def registered(lanewise):
    lanewise.register_transformers()


def unregister(monkeypatch):
    for mapping in (quantizers.AUTO_QUANTIZER_MAPPING, quantizers.AUTO_QUANTIZATION_CONFIG_MAPPING):
        monkeypatch.delitem(mapping, "lanewise")


def assert_reopens(model, folder, auto=transformers.AutoModelForCausalLM, **options):
    model.save_pretrained(folder, **options)
    again = auto.from_pretrained(folder, **EAGER)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(again(TOKENS)[0], model(TOKENS)[0])
    return again


def composite():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**DECODER, "model_type": "llama"}
    config = transformers.LlavaConfig(
        text_config=text, vision_config={**vision, "image_size": 32}, image_token_id=96
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("skip", ["*.self_attn", "*.experts"])
@pytest.mark.parametrize(
    "options", [{}, EAGER, {"ignore_mismatched_sizes": True}], ids=["", "eager", "resize"]
)
@pytest.mark.parametrize("saves", [1, 2])
def test_without_lanewise_the_error_names_it(lanewise, tmp_path, monkeypatch, skip, options, saves):
    model = build("qwen3_moe")
    lanewise.quantize_(model, skip=[skip])
    for save in range(saves):
        model = assert_reopens(model, folder := tmp_path / str(save))
    unregister(monkeypatch)
    with pytest.raises(ValueError, match=r"call lanewise\.register_transformers\(\)"):
        load(folder, **options)


def test_loading_leaves_the_choice_of_experts_alone(lanewise, tmp_path):
    model = build("qwen3_moe")
    model.save_pretrained(tmp_path / "dense")
    lanewise.quantize_(model, skip=["*.experts"])
    model.save_pretrained(tmp_path / "packed")
    assert len({load(tmp_path / name).config._experts_implementation for name in ("dense", "packed")}) == 1


@pytest.mark.parametrize("source", ["quantize_", "folder", "gpt-oss"])
@pytest.mark.parametrize("way", ["whole", "by layer", "the body"])
def test_after_dequantize_a_folder_opens_without_lanewise(lanewise, tmp_path, monkeypatch, source, way):
    if source == "gpt-oss":
        model = load(save_gpt_oss(tmp_path), dtype=torch.float32, **EAGER)
    else:
        lanewise.quantize_(model := build("qwen3_moe"))
        model = assert_reopens(model, tmp_path) if source == "folder" else model
    for part in {"whole": [model], "by layer": model.model.layers, "the body": [model.model]}[way]:
        lanewise.dequantize_(part)
    unregister(monkeypatch)
    assert_reopens(model, tmp_path / "dense")
    assert not {"quantization_config", "fusion_config"} & set(
        json.loads((tmp_path / "dense/config.json").read_text())
    )


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp"])
def test_packing_a_part_saves_with_the_whole(lanewise, tmp_path, part):
    build("qwen3_moe").save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", **EAGER)  # It now remembers a layout with a tensor for each expert.
    assert lanewise.quantize_(model.get_submodule(part))
    assert_reopens(model, tmp_path / "whole", max_shard_size="40KB")
    assert_reopens(model.model, tmp_path / "body", transformers.AutoModel)


def test_modules_that_were_swapped_by_hand_are_saved(lanewise, tmp_path):
    model = build("qwen3_moe")
    mlp = model.model.layers[0].mlp
    mlp.experts, model.lm_head = (
        lanewise.MXFP4Experts.from_experts(mlp.experts),
        lanewise.MXFP4Linear.from_linear(model.lm_head),
    )
    assert_reopens(model, tmp_path)


def test_gpt_oss_with_one_layer_expanded(lanewise, tmp_path):
    model = load(save_gpt_oss(tmp_path), dtype=torch.float32, **EAGER)
    lanewise.dequantize_(model.model.layers[0])
    assert_reopens(model, tmp_path / "again")


def test_two_models_that_share_a_config(lanewise, tmp_path):
    dense = build("qwen3_moe")
    packed = transformers.AutoModelForCausalLM.from_config(dense.config).eval()
    lanewise.quantize_(packed)
    assert packed.config is dense.config
    assert_reopens(dense, tmp_path / "dense")
    assert_reopens(packed, tmp_path / "packed")


@pytest.mark.parametrize("part", ["", "model.language_model", "model.vision_tower"])
def test_a_composite_model(lanewise, tmp_path, part):
    model = composite()
    assert lanewise.quantize_(model.get_submodule(part))
    again = assert_reopens(model, tmp_path / "whole", transformers.AutoModelForImageTextToText)
    assert_reopens(again.model.language_model, tmp_path / "text", transformers.AutoModel)
    lanewise.dequantize_(again)
    assert_reopens(again, tmp_path / "dense", transformers.AutoModelForImageTextToText)
    assert "lanewise" not in (tmp_path / "dense/config.json").read_text()


def test_the_text_tower_of_a_composite_folder(lanewise, tmp_path, monkeypatch):
    text = {**DECODER, "layer_types": ["full_attention"] * 2, "num_experts": 4, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config, **EAGER).eval()
    lanewise.quantize_(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path, **EAGER)(TOKENS, use_cache=False)[0], model(TOKENS, use_cache=False)[0])
    unregister(monkeypatch)
    with pytest.raises(ValueError, match="Lanewise"):
        load(tmp_path)


def test_a_method_that_is_only_a_note_in_the_config_is_replaced(lanewise, tmp_path):
    model = build("llama")
    model.config.quantization_config = {"quant_method": "compressed-tensors"}
    lanewise.quantize_(model)
    assert_reopens(model, tmp_path)


def save_compressed(folder, scheme, **options):
    compressed = pytest.importorskip("compressed_tensors")
    model = build("llama", DECODER | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32})
    config = compressed.quantization.QuantizationConfig(
        config_groups={scheme: ["Linear"]}, ignore=["lm_head"], **options
    )
    compressed.quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.fill_(1 / 16 if name.endswith("_scale") else 0)
    compressor = compressed.compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def test_compressed_tensors_with_a_quantized_cache_is_refused(lanewise, tmp_path):
    save_compressed(tmp_path, "FP8_DYNAMIC", kv_cache_scheme={"num_bits": 8, "type": "float"})
    with pytest.raises(RuntimeError, match="already quantized with compressed-tensors"):
        lanewise.quantize_(load(tmp_path))


@pytest.mark.parametrize("scheme", ["W8A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_from_compressed_tensors(lanewise, tmp_path, scheme, has_run):
    save_compressed(tmp_path, scheme)
    model = load(tmp_path, **EAGER)
    if has_run:
        model(TOKENS)
    plain = load(tmp_path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True), **EAGER)
    assert lanewise.quantize_(model, skip="*.o_proj") == lanewise.quantize_(plain, skip="*.o_proj")
    assert torch.equal(assert_reopens(model, tmp_path / "packed")(TOKENS).logits, plain(TOKENS).logits)


def test_a_model_that_must_keep_another_quantizer_is_refused(lanewise, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    build("qwen3_moe").save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=transformers.TorchAoConfig(torchao.Int8WeightOnlyConfig()))
    before = dict(model.named_modules())
    for part in (model, model.model):
        with pytest.raises(RuntimeError, match="quantize_: the model is already quantized with torchao"):
            lanewise.quantize_(part)
    assert before == dict(model.named_modules())
    assert lanewise.quantize_(model.model.layers[0]) == ["mlp.experts"]
    with pytest.raises(RuntimeError, match="cannot hold both torchao and Lanewise's"):
        model.save_pretrained(tmp_path / "mixed")
    assert not (tmp_path / "mixed").exists()
    lanewise.dequantize_(model)
    assert model.config.quantization_config is model.hf_quantizer.quantization_config
