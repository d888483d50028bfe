"""Packed models load, save and take adapters."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from .tiny import EAGER, OURS, LargestFloats, build, our_ops, save_gpt_oss

SAVED = Path(__file__).parent / "saved_format_1"
TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def registered(lanewise):
    lanewise.register_transformers()


@pytest.fixture
def gpt_oss(tmp_path):
    return save_gpt_oss(tmp_path)


def expanded_by_transformers(folder):
    return load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True), **EAGER).float()


def test_gpt_oss_loads_without_expanding_its_experts(gpt_oss, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The mode sees one thread.
    with LargestFloats() as largest:
        model = load(gpt_oss, dtype=torch.float32, attn_implementation="lanewise")
    reference = expanded_by_transformers(gpt_oss)
    assert 0 < largest.elements < reference.model.layers[0].mlp.experts.down_proj.numel()
    stored = load_file(gpt_oss / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0, check_dtype=False)
    assert model.model.layers[0].mlp.experts.down_proj_blocks.dtype == torch.uint8
    assert model.hf_quantizer.is_compileable and model.hf_quantizer.is_trainable
    torch.testing.assert_close(model(TOKENS).logits, reference(TOKENS).logits, rtol=0, atol=1e-4)


def test_gpt_oss_loads_onto_a_device_and_generates(native, gpt_oss):
    model = load(gpt_oss, dtype=torch.bfloat16, device_map=str(native.device), use_kernels=False)
    native.lanewise.register_transformers(model=model)
    ops = our_ops(lambda: model(TOKENS.to(native.device)))
    assert set(ops) >= {"flash_attn_func", "moe_route", "moe_experts", "rms_norm"}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16, torch.uint8}
    assert model.generate(TOKENS.to(native.device), max_new_tokens=3, min_new_tokens=3).shape == (1, 11)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("packed", [False, True])
def test_weights_at_a_files_alignment_are_not_copied(lanewise, kind, packed):
    model = build(kind).bfloat16()
    if packed:
        lanewise.quantize_(model)
    lanewise.register_transformers(model=model)
    expected = model(TOKENS).logits
    for weight in model.parameters():
        shift = 8 // weight.element_size()
        weight.data = weight.new_empty(weight.numel() + shift)[shift:].view_as(weight).copy_(weight)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(model(TOKENS).logits, expected)
    inner = {child.name for op in profile.events() if "_lanewise" in op.name for child in op.cpu_children}
    assert inner and "aten::copy_" not in inner


def test_gpt_oss_saves_in_the_format_that_it_came_in(gpt_oss, tmp_path):
    load(gpt_oss, dtype=torch.bfloat16).save_pretrained(tmp_path / "again")
    first, again = (load_file(folder / "model.safetensors") for folder in (gpt_oss, tmp_path / "again"))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert load(tmp_path / "again").config.quantization_config.quant_method == "mxfp4"


def test_a_missing_packed_weight_is_an_error(gpt_oss):
    tensors = load_file(gpt_oss / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file({key: value.clone() for key, value in tensors.items()}, gpt_oss / "model.safetensors")
    with pytest.raises(RuntimeError, match=r"has no model\.layers\.1\.mlp\.experts\.down_proj_scales"):
        load(gpt_oss)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gpt_oss", "zaya", "granitemoe"])
def test_a_quantized_model_saves_and_reloads(lanewise, tmp_path, kind):
    model = build(kind)
    names = lanewise.quantize_(model, skip="*.0.self_attn.o_proj")
    model.save_pretrained(tmp_path / "packed")
    assert set(load_file(tmp_path / "packed/model.safetensors")) <= set(model.state_dict())
    again = load(tmp_path / "packed", **EAGER)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
    headless = transformers.AutoModel.from_pretrained(tmp_path / "packed", **EAGER)
    assert torch.equal(headless(TOKENS)[0], model.model(TOKENS)[0])

    again.save_pretrained(tmp_path / "twice")
    assert lanewise.dequantize_(load(tmp_path / "twice")) == lanewise.dequantize_(again) == names
    again.save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in (tmp_path / "dense/config.json").read_text()
    dense = load(tmp_path / "dense", **EAGER)
    torch.testing.assert_close(dense(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)


def test_packing_the_rest_of_gpt_oss_saves_and_reloads(lanewise, gpt_oss, tmp_path):
    model = load(gpt_oss, dtype=torch.float32)
    assert len(lanewise.quantize_(model)) == 8
    model.save_pretrained(tmp_path / "all")
    assert torch.equal(load(tmp_path / "all")(TOKENS).logits, model(TOKENS).logits)


def test_format_1_keeps_opening():
    """The logits are eager transformers' on the dequantized weights."""
    expected = torch.tensor(json.loads((SAVED / "last_logits.json").read_text()))
    logits = load(SAVED, dtype=torch.float32, **OURS)(TOKENS).logits[0, -1]
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-4)


def test_a_later_format_is_refused():
    config = transformers.AutoConfig.from_pretrained(SAVED)
    config.quantization_config["format"] = 3
    with pytest.raises(RuntimeError, match="format 3, but this version reads only formats up to 2"):
        load(SAVED, config=config)


def test_quantize_shows_progress(lanewise, capsys, monkeypatch):
    lanewise.quantize_(build("qwen3"), progress=False)
    assert "quantize_" not in capsys.readouterr().err
    lanewise.quantize_(build("qwen3"))
    assert "quantize_: 14/14 modules" in capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    lanewise.quantize_(build("qwen3"))
    assert re.findall(r"quantize_: (\d+)/14", capsys.readouterr().err) == [str(n) for n in range(1, 15)]


@pytest.mark.parametrize("source", ["quantize_", "checkpoint"])
def test_lora_trains_on_a_packed_model_and_merges_after_dequantize(lanewise, gpt_oss, tmp_path, source):
    peft = pytest.importorskip("peft")
    base = build("qwen3_moe", **OURS) if source == "quantize_" else load(gpt_oss, dtype=torch.float32, **OURS)
    lanewise.quantize_(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"]))
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.Adam(adapters, 0.02), []
    with torch.enable_grad():
        for _ in range(12):
            losses.append(model(TOKENS, labels=TOKENS).loss)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert len(adapters) == 12 and all(adapter.grad.any() for adapter in adapters)
    assert losses[-1] < 0.7 * losses[0]

    trained = model(TOKENS).logits
    lanewise.dequantize_(model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(load(tmp_path / "merged", **EAGER)(TOKENS).logits, trained, rtol=0, atol=2e-4)
