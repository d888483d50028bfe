"""quantize_ on transformers models that read their weights, are offloaded, or hold what it cannot pack."""

import copy
import re

import accelerate
import pytest
import torch
import transformers

from .tiny import DECODER, EAGER, SMALL, build

TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
load = transformers.AutoModelForCausalLM.from_pretrained

T5 = {"vocab_size": 97, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 4}
SPARSE = {
    **SMALL,
    **dict.fromkeys(
        ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32
    ),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "index_n_heads"), 2),
    "index_head_dim": 64,
    "index_topk": 4,
}
READERS = {
    "t5": (T5, transformers.AutoModelForSeq2SeqLM, "DenseReluDense.wo"),
    "glm_moe_dsa": (SPARSE, transformers.AutoModelForCausalLM, "weights_proj"),
    "deepseek_v32": (SPARSE, transformers.AutoModelForCausalLM, "weights_proj"),
    "mamba": ({**SMALL, "time_step_rank": 32}, transformers.AutoModelForCausalLM, "dt_proj"),
    "siglip2_vision_model": (
        {**SMALL, "num_attention_heads": 2, "patch_size": 8, "num_patches": 4},
        transformers.AutoModel,
        "patch_embedding",
    ),
}


@pytest.fixture(autouse=True)
def registered(lanewise):
    lanewise.register_transformers()


def run(model):
    if model.config.model_type.startswith("siglip2"):
        pixels = torch.linspace(-1, 1, 4 * 192).view(1, 4, 192)
        return model(pixels, torch.ones(1, 4), torch.tensor([[2, 2]]))[0]
    return model(TOKENS, **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}))[0]


def layers_on_disk(*names):
    held = (
        "model.embed_tokens",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    )
    return {name: "disk" if name in names else "cpu" for name in held}


@pytest.mark.parametrize("kind", READERS)
def test_models_that_read_a_weight_or_its_dtype(lanewise, tmp_path, kind):
    settings, auto, reader = READERS[kind]
    model = build(kind, settings, auto)
    assert any(name.endswith(reader) for name in lanewise.quantize_(model))
    model.save_pretrained(tmp_path)
    packed = run(model)
    assert torch.equal(run(auto.from_pretrained(tmp_path, **EAGER)), packed)
    lanewise.dequantize_(model)
    torch.testing.assert_close(packed, run(model), rtol=0, atol=1e-4)


def test_what_a_model_keeps_in_float32_stays_so(lanewise, tmp_path, capsys):
    auto = transformers.AutoModelForSeq2SeqLM
    (model := build("t5", T5, auto)).save_pretrained(tmp_path / "dense")
    assert not any(
        name.endswith("wo")
        for name in lanewise.quantize_(auto.from_pretrained(tmp_path / "dense", dtype="float16"))
    )
    assert "the model keeps it in float32" in capsys.readouterr().err
    lanewise.quantize_(model)
    model.save_pretrained(tmp_path / "packed")
    mlp = auto.from_pretrained(tmp_path / "packed", dtype="float16").encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype) == (torch.float16, torch.float32)


def test_offloaded_layers_are_refused_or_skipped(lanewise, tmp_path):
    reference = build("qwen3_moe")
    reference.save_pretrained(tmp_path / "dense")
    offloading = {"device_map": layers_on_disk("model.layers.1"), "offload_folder": tmp_path / "offload"}
    model = load(tmp_path / "dense", **offloading, **EAGER)
    with pytest.raises(
        RuntimeError, match=r"quantize_: model\.layers\.1\.self_attn\.q_proj and 4 more .* offloaded"
    ):
        lanewise.quantize_(model)
    assert torch.equal(run(model), run(reference)) and not hasattr(model.config, "quantization_config")

    assert lanewise.quantize_(model, skip="model.layers.1") == lanewise.quantize_(
        reference, skip="model.layers.1"
    )
    model.save_pretrained(tmp_path / "packed")
    for each in (model, load(tmp_path / "packed", **EAGER)):
        assert torch.equal(run(each), run(reference))


@pytest.mark.parametrize("way", ["from_pretrained", "cpu_offload", "by block"])
def test_packed_layers_can_be_offloaded(lanewise, tmp_path, way):
    model = build("qwen3_moe")
    lanewise.quantize_(model)
    expected = run(model)
    if way == "from_pretrained":
        model.save_pretrained(tmp_path / "first")
        load(tmp_path / "first", device_map=layers_on_disk("model.layers.1")).save_pretrained(
            tmp_path / "again"
        )
        model = load(tmp_path / "again", device_map=layers_on_disk("model.layers.0"), **EAGER)
    else:
        blocks = ["Qwen3MoeDecoderLayer"] if way == "by block" else None
        accelerate.cpu_offload(model, torch.device("cpu"), preload_module_classes=blocks)
    with pytest.raises(RuntimeError, match=r"dequantize_: model\.layers\.0\.self_attn\.q_proj .* offloaded"):
        lanewise.dequantize_(model)
    assert torch.equal(run(model), expected)


def test_an_offloaded_layer_still_tells_its_dtype(lanewise):
    model = build("t5", T5, transformers.AutoModelForSeq2SeqLM)
    lanewise.quantize_(model)
    expected = run(model)
    assert torch.equal(run(accelerate.cpu_offload(model, torch.device("cpu"))), expected)


def test_accelerates_other_hooks_move_to_the_new_modules(lanewise):
    class Doubles(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    def add_hooks(model):
        for module in (model.model.layers[0].self_attn.v_proj, model.model.layers[0].mlp.experts):
            accelerate.hooks.add_hook_to_module(module, Doubles())
        return model

    model, reference = add_hooks(build("qwen3_moe")), build("qwen3_moe")
    assert lanewise.quantize_(model) == lanewise.quantize_(reference)
    assert torch.equal(run(model), run(add_hooks(reference)))
    lanewise.dequantize_(model)
    torch.testing.assert_close(run(model), run(reference), rtol=0, atol=1e-4)


MOE = {
    **DECODER,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
LEFT = {
    "gpt2": (
        {"vocab_size": 97, "n_embd": 64, "n_layer": 2, "n_head": 2},
        r"h\.\*\.attn\.c_attn.*class is Conv1D",
    ),
    "llama4_text": ({**MOE, "intermediate_size_mlp": 64}, r"feed_forward\.experts.*experts interface"),
}


@pytest.mark.parametrize("kind", LEFT)
def test_it_says_what_it_left_and_why(lanewise, capsys, kind):
    settings, line = LEFT[kind]
    model = build(kind, settings)
    reasons = lanewise.transformers_support.packing.packable.why_left_dense(model)
    holders = {
        name.rpartition(".")[0]
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.dim() > 1
    }
    assert sorted([*lanewise.quantize_(model), *reasons]) == sorted(holders)
    said = capsys.readouterr().err
    assert re.search(f"quantize_: left .*{line}", said) and all(reason in said for reason in reasons.values())


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_packing_and_switching_in_either_order(lanewise, tmp_path, kind):
    first, second = build(kind), build(kind)
    lanewise.register_transformers(model=second)
    assert lanewise.quantize_(first) == lanewise.quantize_(second)
    lanewise.register_transformers(model=first)
    expected = run(first)
    assert torch.equal(run(second), expected) and torch.equal(run(copy.deepcopy(second)), expected)
    for step in range(2):
        second.save_pretrained(tmp_path / str(step))
        for model in (second, load(tmp_path / str(step), **EAGER)):
            torch.testing.assert_close(run(model), expected, rtol=0, atol=1e-4)
        lanewise.dequantize_(second)
