"""Models in any mix of formats, with a packed head and embedding, and packed while they load."""

import copy
import pickle
import re

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file

from .tiny import DECODER, DECODERS, EAGER, LargestFloats, build, mix_formats, our_ops

TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
TIED = {"tie_word_embeddings": True}
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
FOUR = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = {
    "qwen3_moe": DECODERS["qwen3_moe"],
    "gpt_oss": DECODERS["gpt_oss"],
    "granitemoe": DECODERS["granitemoe"] | TIED,
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"num_experts": 4, "global_head_dim": 16, **FOUR, **TIED},
    "nemotron_h": {"layers_block_type": ["moe", "attention"], "n_routed_experts": 4}
    | {"moe_shared_expert_intermediate_size": 32, **FOUR},
}


@pytest.fixture(autouse=True)
def registered(lanewise):
    lanewise.register_transformers()


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **EAGER, **options)


def run(model):
    return model(TOKENS, use_cache=False).logits


def packing(**options):
    return {"quantization_config": {"quant_method": "lanewise", **options}}


def on_disk(*names):
    parts = ("model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb", "lm_head")
    return {name: "disk" if name in names else "cpu" for name in parts}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "q8_0"])
def test_format_and_head(lanewise, format):
    model, dense = build("qwen3_moe"), build("qwen3_moe")
    names = lanewise.quantize_(model, **({} if format == "nvfp4" else {"format": format}))
    assert "lm_head" not in names and lanewise.quantize_(model, head="q8_0") == ["lm_head"]
    assert all(hasattr(model.get_submodule(name), "is_mxfp4") == (format == "mxfp4") for name in names)
    lanewise.dequantize_(model)
    for key, weight in dense.named_parameters():
        if "_proj" in key or "lm_head" in key:
            weight = lanewise.dequantize(
                lanewise.quantize(weight, format if "_proj" in key else "q8_0"), weight.dtype
            )
        assert torch.equal(model.get_parameter(key), weight)


@pytest.mark.parametrize("option", ["format", "head"])
def test_an_unknown_format_changes_nothing(lanewise, tmp_path, option):
    (model := build("llama")).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=f"quantize_: {option} is 'q4_k', but must be one of"):
        lanewise.quantize_(model, **{option: "q4_k"})
    assert not lanewise.describe(model)["packed"]
    with pytest.raises(RuntimeError, match=f"from_pretrained: {option} is 'q4_k'"):
        load(tmp_path, **packing(**{option: "q4_k"}))
    with pytest.raises(RuntimeError, match="has 'formats', which is not an option"):
        load(tmp_path, **packing(formats="nvfp4"))


@pytest.mark.parametrize("kind", KINDS)
def test_packing_while_loading_gives_what_quantize_does(lanewise, tmp_path, kind):
    build(kind, DECODER | KINDS[kind]).save_pretrained(tmp_path / "dense")
    options = {"head": "q8_0", "skip": ["*.o_proj"]}
    later = load(tmp_path / "dense", dtype=torch.bfloat16)
    names = lanewise.quantize_(later, **options)
    assert any(name.endswith("experts") for name in names)
    model = load(tmp_path / "dense", dtype=torch.bfloat16, **packing(**options))
    model.save_pretrained(tmp_path / "packed")
    for each in (model, load(tmp_path / "packed")):
        torch.testing.assert_close(each.state_dict(), later.state_dict(), rtol=0, atol=0)
        assert len(list(each.parameters())) == len(list(later.parameters()))
        assert torch.equal(run(each), run(later))
    packed = run(later.float())
    assert lanewise.dequantize_(later) == names
    torch.testing.assert_close(packed, run(later), rtol=0, atol=2e-4)


def test_packing_while_loading_follows_the_models_conversions(lanewise, tmp_path):
    """Nomic's checkpoints have one tensor for q, k and v."""
    model = build("nomic_bert", DECODER | {"num_key_value_heads": 4}, transformers.AutoModel)
    model.save_pretrained(tmp_path)
    assert not any("q_proj" in key for key in load_file(tmp_path / "model.safetensors"))
    lanewise.quantize_(model, skip="*.k_proj")
    loaded = transformers.AutoModel.from_pretrained(tmp_path, **packing(skip="*.k_proj"))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_packing_while_loading_holds_one_dense_weight_at_a_time(native, tmp_path, monkeypatch):
    build("qwen3_moe", DECODER | KINDS["qwen3_moe"] | {"num_hidden_layers": 3}).save_pretrained(tmp_path)
    convert, alive = native.lanewise.transformers_support.packing.converting, []
    rounded, weights = convert.rounded, torch.utils.weak.WeakIdKeyDictionary()

    def noted(weight, *rest):
        weights[weight] = True
        alive.append(len(weights))
        return rounded(weight, *rest)

    monkeypatch.setattr(convert, "rounded", noted)
    model = load(tmp_path, device_map=str(native.device), use_kernels=False, **packing())
    assert alive == [1] * 18
    assert {weight.device.type for weight in model.parameters()} == {torch.device(native.device).type}


@pytest.mark.parametrize(
    "names", [["model.layers"], ["model.embed_tokens", "lm_head"]], ids=["layers", "head"]
)
def test_loading_onto_disk(lanewise, tmp_path, names):
    (model := build("granitemoe", DECODER | KINDS["granitemoe"])).save_pretrained(tmp_path / "dense")
    lanewise.quantize_(model, head="q8_0")
    model.save_pretrained(tmp_path / "packed")
    for folder, options in (("dense", packing(head="q8_0")), ("packed", {})):
        places = {"device_map": on_disk(*names), "offload_folder": tmp_path / f"{folder} offload"}
        assert torch.equal(run(load(tmp_path / folder, **places, **options)), run(model))


def test_a_tied_head_is_held_and_saved_once(lanewise, tmp_path):
    model = build("gemma2", DECODER | DECODERS["gemma2"] | TIED)
    kind = type(model.model.embed_tokens)
    lanewise.quantize_(model, head="nvfp4")
    model.save_pretrained(tmp_path)
    assert not any("lm_head" in key for key in load_file(tmp_path / "model.safetensors"))
    expected, empty = run(model), copy.deepcopy(model)
    empty.lm_head.to_empty(device="meta")
    empty.model.embed_tokens = copy.deepcopy(model.model.embed_tokens)
    empty.tie_weights()
    for each in (empty, load(tmp_path), copy.deepcopy(model), model):
        head, embedding = each.lm_head, each.model.embed_tokens
        assert all(a is b for a, b in zip(head.parameters(), embedding.parameters(), strict=True))
        assert torch.equal(run(each), expected)
        with pytest.raises(RuntimeError, match="a packed weight cannot be changed"):
            each.resize_token_embeddings(128, mean_resizing=False)
        lanewise.dequantize_(each)
        assert each.lm_head.weight is each.model.embed_tokens.weight and type(each.model.embed_tokens) is kind
        each.tie_weights()
        torch.testing.assert_close(run(each), expected, rtol=0, atol=1e-4)


def test_half_of_a_tie(lanewise, tmp_path, capsys):
    model = build("llama", DECODER | TIED)
    assert "lm_head" not in lanewise.quantize_(model, head="q8_0", skip="*.embed_tokens")
    assert re.search("left lm_head dense.*tied to another, which stays dense", capsys.readouterr().err)
    lanewise.quantize_(model, head="q8_0")
    lanewise.dequantize_(model.model)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(load(tmp_path)), run(model))


@pytest.fixture(scope="module")
def mixed(lanewise):
    with torch.no_grad():
        model = build("qwen3_moe", DECODER | KINDS["qwen3_moe"] | WIDE | TIED)
        return mix_formats(lanewise, model), model


def test_a_mix_of_formats_equals_the_dense_model(lanewise, mixed):
    formats, model = mixed
    assert {"q4_k", "q6_k", "mxfp4", "q8_0"} <= formats
    dense = copy.deepcopy(model)
    lanewise.dequantize_(dense)
    torch.testing.assert_close(run(model), run(dense), rtol=0, atol=1e-3)
    with LargestFloats() as largest:
        run(model)
    assert largest.elements < model.lm_head.weight.numel()
    assert lanewise.describe(model)["lanewise"]["model.embed_tokens"] == "embedding"


def reloaded(model, folder):
    model.save_pretrained(folder)
    return load(folder)


WAYS = {
    "saved": reloaded,
    "pickled": lambda model, _: pickle.loads(pickle.dumps(model)),
    "offloaded": lambda model, _: accelerate.cpu_offload(model, torch.device("cpu")),
    "cast": lambda model, _: model.double().float(),
    "compiled": lambda model, _: torch.compile(model, fullgraph=True, backend="eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_mix_of_formats_survives(mixed, tmp_path, way):
    torch.compiler.reset()
    assert torch.equal(run(WAYS[way](copy.deepcopy(mixed[1]), tmp_path)), run(mixed[1]))


def test_adapters_on_a_packed_embedding_and_head(lanewise):
    peft = pytest.importorskip("peft")
    packed, results = build("gemma2", DECODER | DECODERS["gemma2"] | TIED), []
    lanewise.quantize_(packed, head="q8_0")
    lanewise.dequantize_(dense := copy.deepcopy(packed))
    for base in (packed, dense):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["embed_tokens", "lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        with torch.enable_grad():
            model(TOKENS, labels=TOKENS).loss.backward()
        results.append([weight.grad for weight in model.parameters() if weight.requires_grad])
    assert len(results[0]) == 4
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "op"), [("gemma4_text", "moe_experts"), ("nemotron_h", "expert_matmul")])
def test_gelu_and_ungated_experts_give_gradients_and_compile(lanewise, kind, op):
    model = build(kind, DECODER | KINDS[kind])
    experts = model.get_submodule(next(name for name in lanewise.quantize_(model) if "experts" in name))
    x, ids, weights = torch.randn(5, 64), torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)
    assert set(our_ops(lambda: experts(x, ids, weights))) == {op}
    torch.compiler.reset()
    results = []
    for module in (experts.to_dense(), experts, torch.compile(experts, fullgraph=True, backend="eager")):
        with torch.enable_grad():
            out = module(x.requires_grad_(), ids, weights.requires_grad_())
            results.append((out, *torch.autograd.grad(out.square().sum(), (x, weights))))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-4)
