"""A packed model has the values that the gguf package reads from its file, however the file stores them.

test_llama_cpp.py checks that each lands in the right place.
"""

import copy
import gc
import re

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from benchmarks import random_gguf
from benchmarks.memory import peak_growth
from benchmarks.settings import GGUF_MODELS

from .contents import Contents

pytestmark = pytest.mark.filterwarnings("error:load_gguf")

GPT_OSS, QWEN3, QWEN35 = GGUF_MODELS
MATRICES = (
    r"token_embd|^output\.|attn_(q|k|v|output|qkv|gate)\.|_exps|_shexp(?<!inp_shexp)|ssm_(alpha|beta|out)"
)
WITH_KERNELS = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "NVFP4",
]
TOKENS = torch.arange(5, 500, 45)[None]


def nbytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def assert_same_weights(lanewise, model, reference, tolerance=1e-6):
    lanewise.dequantize_(model, dtype=torch.float32)
    ours, theirs = model.state_dict(), reference.state_dict()
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert (ours[key].cpu() - expected).abs().max() <= tolerance * expected.abs().max(), key


@pytest.mark.parametrize("name", ["llama", *GGUF_MODELS])
def test_logits_and_tokens_are_those_of_stock_code_on_the_expanded_file(native, load, name):
    contents, dtype = Contents.random(name), torch.float16 if native.runs_gpu_kernels else torch.float32
    if native.runs_gpu_kernels and name != "llama":  # Sixteen bits could swap two experts.
        contents.set(expert_used_count=len(contents.values("blk.0.ffn_gate_inp.weight")))
    ours, stock = load(contents, device=native.device, dtype=dtype), load(contents.expanded())
    native.lanewise.unregister_transformers(stock)
    assert not ours.training and ours.dtype == dtype and ours.config._attn_implementation == "lanewise"
    assert {"model.embed_tokens", "lm_head"} < set(native.lanewise.describe(ours)["packed"])
    assert nbytes(ours) < 1.06 * sum(array.nbytes for array, _ in contents.tensors.values())
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    answer = ours.generate(TOKENS.to(native.device), **options)
    expected = stock(answer.sequences[:, :-1].cpu()).logits[0, -4:]
    bound = (2e-2 if native.runs_gpu_kernels else 1e-4) * expected.abs().max()
    torch.testing.assert_close(torch.cat(answer.logits).float().cpu(), expected, rtol=0, atol=bound)


@pytest.mark.parametrize("kind", WITH_KERNELS)
def test_each_type_stays_packed_through_every_reordering(lanewise, load, kind):
    contents = Contents.random(QWEN35).set(block_count=1)
    contents.tensors = {
        name: each for name, each in contents.tensors.items() if not name.startswith("blk.1.")
    }
    model = load(contents.retype(MATRICES, Type[kind]))
    assert nbytes(model) < 1.12 * sum(array.nbytes for array, _ in contents.tensors.values())
    assert_same_weights(lanewise, model, load(contents.expanded()))


def test_slabs_join_up(lanewise, load, monkeypatch):
    contents = Contents.random(GPT_OSS)
    reference = load(contents.expanded())
    reading = lanewise.transformers_support.gguf.reading
    monkeypatch.setattr(reading, "_SLAB_WEIGHTS", 3 * 64 * 64 + 64)
    assert_same_weights(lanewise, load(contents), reference)


def test_a_tied_head_is_held_once_and_survives_saving(lanewise, load, tmp_path):
    model = load(Contents.random("llama").with_tokenizer())
    assert model.lm_head.packed().codes is model.model.embed_tokens.packed().codes
    model.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert nbytes(again) == nbytes(model) and again.generation_config.eos_token_id == [509, 511]
    torch.testing.assert_close(again(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)
    dense = load(Contents.random("llama").retype("token_embd", Type.BF16))
    assert dense.lm_head.weight is dense.model.embed_tokens.weight


@pytest.mark.parametrize("name", [GPT_OSS, QWEN35])
def test_a_moe_model_survives_saving_and_copying(load, tmp_path, name):
    model = load(Contents.random(name))
    model.save_pretrained(tmp_path / "saved")
    for other in (
        copy.deepcopy(model),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"),
    ):
        assert nbytes(other) == nbytes(model)
        torch.testing.assert_close(other(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-3)


def test_a_type_with_no_kernel_is_expanded_and_reported(lanewise, load):
    contents = Contents.random("llama").retype("0.attn_q", Type.IQ3_S).retype("token_embd", Type.Q2_K)
    report = r"adds 0.7 MB: token_embd.weight from Q2_K to float32; blk.0.attn_q.weight from IQ3_S to float32"
    with pytest.warns(UserWarning, match=report) as caught:
        model = load(contents)
    assert caught[0].filename.endswith("conftest.py") and len(lanewise.describe(model)["packed"]) == 13
    assert_same_weights(lanewise, model, load(contents.expanded()))


@pytest.mark.parametrize(
    ("part", "kind", "formats"),
    [("up", "Q5_K", ("q8_0", "q4_k")), ("down", "IQ3_S", ("q4_k", "q8_0")), ("down", "BF16", None)],
)
def test_experts_of_mixed_types(lanewise, load, part, kind, formats):
    """They stay packed, with Q8_0 for the odd stack, unless that would round floats or the dtype is f32."""
    contents = Contents.random(QWEN3).retype(f"0.ffn_{part}_exps", Type[kind])
    reference = load(contents.expanded())
    with pytest.warns(UserWarning, match=f"blk.0.ffn_.* to {'Q8_0' if formats else 'float16'}"):
        model = load(contents, dtype=torch.float16)
    assert getattr(model.model.layers[0].mlp.experts, "formats", None) == formats
    assert_same_weights(lanewise, model, reference, tolerance=1 / 250)
    with pytest.warns(UserWarning, match="to float32"):
        assert_same_weights(lanewise, load(contents), reference)


@pytest.mark.parametrize(
    ("name", "stacked", "parts"),
    [
        ("llama", "attn_qkv.weight", "attn_q attn_k attn_v"),
        (GPT_OSS, "attn_qkv.bias", "attn_q attn_k attn_v"),
        (GPT_OSS, "ffn_gate_up_exps.weight", "ffn_gate_exps ffn_up_exps"),
        (QWEN35, "ffn_gate_up_exps.weight", "ffn_gate_exps ffn_up_exps"),
        (QWEN35, "attn_qkv_gate.weight", "attn_qkv attn_gate"),
        (QWEN35, "ssm_beta_alpha.weight", "ssm_beta ssm_alpha"),
    ],
)
def test_stacked_tensors(load, name, stacked, parts):
    contents, leaf = Contents.random(name), stacked.partition(".")[2]
    apart = load(contents).state_dict()
    contents.stack(f"blk.0.{stacked}", *(f"blk.0.{part}.{leaf}" for part in parts.split()))
    torch.testing.assert_close(load(contents).state_dict(), apart, rtol=0, atol=0)


def test_nvfp4_has_a_scale_for_each_matrix(lanewise, load, monkeypatch):
    contents = Contents.random(QWEN3).retype("0.attn_q\\.|0.*_exps", Type.NVFP4)
    expanded = contents.expanded()
    for name in ("attn_q", "ffn_gate_exps", "ffn_up_exps"):  # The converter leaves out a scale of 1.
        values = expanded.tensors[f"blk.0.{name}.weight"][0]
        scale = torch.rand(*values.shape[:-2], 1, 1).numpy()
        values *= scale
        for leaf in ("scale", "input_scale"):
            contents.tensors[f"blk.0.{name}.{leaf}"] = scale.flatten(), Type.F32
    reference = load(expanded)
    monkeypatch.setattr(lanewise.transformers_support.gguf.reading, "_SLAB_WEIGHTS", 3 * 256 * 256)
    assert_same_weights(lanewise, load(contents), reference)


def test_layers_that_draft_tokens_are_left_out(load):
    contents = Contents.random(QWEN35)
    plain = load(contents).state_dict()
    contents.set(block_count=3, nextn_predict_layers=1)
    for name in ("attn_norm", "nextn.enorm"):
        contents.tensors[f"blk.2.{name}.weight"] = np.ones(256, np.float32), Type.F32
    torch.testing.assert_close(load(contents).state_dict(), plain, rtol=0, atol=0)


def test_a_setting_may_be_repeated_for_each_layer(load):
    contents = Contents.random("llama").set(
        **{"attention.head_count_kv": [2, 2], "feed_forward_length": [256, 256]}
    )
    assert load(contents).config.num_key_value_heads == 2


def test_metadata_that_changes_nothing(load):
    """DeepSeek-R1-0528-Qwen3-8B has this yarn_attn_factor. To llama.cpp, a 0 is a setting left out."""
    contents = Contents.random(QWEN3).set(**{"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0})
    expected = load(contents)(TOKENS).logits
    extra = {"yarn_attn_factor": 0.878, "attn_factor": 1.0, "original_context_length": 0}
    contents.set(**{f"rope.scaling.{key}": value for key, value in extra.items()})
    contents.metadata |= {"general.description": b"caf\xe9", "general.tags": [[1, 2], [3]], "split.count": 0}
    assert torch.equal(load(contents)(TOKENS).logits, expected)


def test_granites_scales_of_0_are_none(load):
    moe = Contents.random(QWEN3)
    contents = Contents(
        {key.replace("qwen3moe", "granitemoe"): value for key, value in moe.metadata.items()},
        {name: each for name, each in moe.tensors.items() if not re.search("attn_[qk]_norm", name)},
    )
    contents.metadata["general.architecture"] = "granitemoe"
    contents.set(logit_scale=2.0, feed_forward_length=256)
    expected = load(contents)(TOKENS).logits
    contents.set(**dict.fromkeys(("attention.scale", "embedding_scale", "residual_scale"), 0.0))
    assert torch.equal(load(contents)(TOKENS).logits, expected)


def test_a_quantized_router_is_expanded(lanewise, load):
    contents = Contents.random(QWEN35).retype("0.ffn_gate_inp", Type.Q8_0)
    with pytest.warns(UserWarning, match="ffn_gate_inp.weight, blk.0.ffn_gate_inp_shexp.weight from Q8_0"):
        assert_same_weights(lanewise, load(contents), load(contents.expanded()))


def test_a_side_stream(gpu, load):
    contents = Contents.random(QWEN35)
    with torch.cuda.stream(torch.cuda.Stream()):
        model = load(contents, device="cuda")
        torch.cuda.current_stream().synchronize()
    assert_same_weights(gpu.lanewise, model, load(contents.expanded()))


def test_any_part_opens_a_split_file(lanewise, load, write, tmp_path):
    contents = Contents.random("llama").with_tokenizer()
    whole = load(contents).state_dict()
    parts = write(contents, split_max_tensors=8, small_first_shard=True)
    for part in parts:  # As in the Hub's cache, where a name is a link to a hash.
        part.symlink_to(part.rename(tmp_path / f"blob{parts.index(part)}"))
    for part in (parts[0], str(parts[2])):
        model = lanewise.load_gguf(part, dtype=torch.float32, progress=False)
        torch.testing.assert_close(model.state_dict(), whole, rtol=0, atol=0)
    assert lanewise.load_gguf_tokenizer(parts[-1]).eos_token == "<|endoftext|>"


def test_the_defaults_with_progress_in_inference_mode(lanewise, write, capsys):
    path = write(Contents.random("llama"))
    with torch.inference_mode():
        model = lanewise.load_gguf(path)
    assert re.fullmatch(r"load_gguf: 20/20 modules, 1/1 MB\n", capsys.readouterr().err)
    assert lanewise.quantize_(model) == [] and "16 modules are packed already" in capsys.readouterr().err
    with torch.enable_grad():
        model(TOKENS, labels=TOKENS).loss.backward()
    gradient = model.model.layers[0].input_layernorm.weight.grad
    assert gradient.dtype == torch.bfloat16 and gradient.abs().sum() > 0


def test_meta_reads_no_weights(lanewise, load, monkeypatch):
    contents = Contents.random(QWEN35)
    size = nbytes(load(contents))
    monkeypatch.delattr(lanewise.transformers_support.gguf.reading, "_read_bytes")
    model = load(contents, device="meta")
    assert nbytes(model) == size and model.device.type == "meta"


def test_memory_peaks_near_the_size_of_the_file(native, load):
    """The host's figure counts mapped pages of the file too."""
    load(Contents.random(QWEN3), device=native.device)  # Its imports take memory.
    layout = random_gguf.layout_of(QWEN3, tiny=True)
    layout.settings["expert_feed_forward_length"] = inner = 16384
    for name, (_, kind) in layout.tensors.items():
        if "_exps" in name:
            layout.tensors[name] = (16, 256, inner) if "down" in name else (16, inner, 256), kind
    with random_gguf.temporary_file(layout) as path:
        size = sum(part.stat().st_size for part in path.parent.iterdir())
        gc.collect()
        growth = peak_growth(torch.device(native.device))
        model = native.lanewise.load_gguf(path, device=native.device, progress=False)
    peak = growth()["gpu" if native.runs_gpu_kernels else "host"]
    assert 2e8 < size < nbytes(model) and peak < 1.03 * size + 2**27
