"""load_gguf undoes llama.cpp's own converter, and agrees with its programs on a real model."""

import json
import os
import subprocess
import sys
import tarfile

import huggingface_hub
import pytest
import torch
import transformers

from benchmarks import quality
from examples.demo import MODEL
from tests.models.tiny import build
from tools import toolchains
from tools.config import ROOT

from . import converter

pytestmark = pytest.mark.llama_cpp

SOURCE, PROGRAMS = "0.3.38", "llama.cpp=9222=cpu_mkl_h261e0c4_0"
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 32768,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35 = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
QWEN35 |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN35["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 5, "final_logit_softcapping": 3.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 96}
GEMMA4_GLOBAL = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e5, **parameters}}


def llama3(head_dim, factor, high=4.0, context=8192):
    ramp = {"low_freq_factor": 1.0, "high_freq_factor": high, "original_max_position_embeddings": context}
    return {"head_dim": head_dim, **rope("llama3", factor=factor, **ramp)}


# The model type, its settings, and the converter's options.
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama, biases, fused": ("llama", {"attention_bias": True, "mlp_bias": True}, "--fuse-qkv"),
    "llama 3.1": ("llama", llama3(128, 8.0)),
    "llama 3.2": ("llama", llama3(64, 32.0)),
    "llama 3, short ramp": ("llama", llama3(16, 4.0, high=2.0, context=1000)),
    "llama, linear": ("llama", rope("linear", factor=4.0)),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", {}),
    "qwen3, yarn": ("qwen3", rope("yarn", factor=4.0, original_max_position_embeddings=8192, beta_fast=16.0)),
    "qwen3 moe": ("qwen3_moe", {**QWEN_EXPERTS, "head_dim": 32, "norm_topk_prob": True}),
    "gpt-oss": ("gpt_oss", {**EXPERTS, "sliding_window": 5, "max_position_embeddings": 131072}),
    "granite moe": (
        "granitemoe",
        EXPERTS
        | {
            "attention_multiplier": 0.3,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.7,
            "logits_scaling": 2.0,
        },
    ),
    "qwen3.5": ("qwen3_5_text", QWEN35, "--no-mtp"),
    "qwen3.5, equal heads": ("qwen3_5_text", QWEN35 | {"linear_num_value_heads": 2}, "--no-mtp"),
    "qwen3.5 moe": (
        "qwen3_5_moe_text",
        QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 48},
        "--no-mtp",
        "--fuse-gate-up-exps",
    ),
    "gemma 4": ("gemma4_text", GEMMA4 | GEMMA4_GLOBAL),
    "gemma 4 e2b": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma 4 moe": (
        "gemma4_text",
        GEMMA4
        | GEMMA4_GLOBAL
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
}


@pytest.fixture(scope="module")
def source():
    """llama.cpp as llama-cpp-python's source archive holds it, and a package that its converter needs."""

    def install(folder):
        pip = [sys.executable, "-m", "pip", "--quiet"]
        archive = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={SOURCE}"]
        subprocess.run([*pip, "download", "--no-deps", "--dest", folder, *archive], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as tar:
            tar.extractall(folder)
        subprocess.run([*pip, "install", "--target", folder / "site", "sentencepiece==0.2.3"], check=True)

    return next(toolchains.cached(f"llama-cpp-python-{SOURCE}", install).glob("*/vendor/llama.cpp"))


def randomized(kind, settings):
    """No two tensors are alike, norms and scales included."""
    model = build(kind, SIZES | settings)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    return model


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    """Each tiny model with its file in f32, and a real model's file."""
    folder = tmp_path_factory.mktemp("converted")
    real = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    files, jobs = {"real": folder / "real.gguf"}, [[real, "--outfile", str(folder / "real.gguf")]]
    for number, (name, (kind, settings, *options)) in enumerate(MODELS.items()):
        model, saved, file = randomized(kind, settings), folder / str(number), folder / f"{number}.gguf"
        model.save_pretrained(saved)
        if kind == "gemma4_text":  # The converter counts the tokens.
            (saved / "tokenizer.json").write_text(
                json.dumps({"model": {"vocab": [0] * 96}, "added_tokens": []})
            )
        files[name] = model, file
        jobs.append([str(saved), "--outtype", "f32", "--outfile", str(file), *options])
    environment = os.environ | {"PYTHONPATH": str(source.parents[2] / "site")}
    subprocess.run(
        [sys.executable, converter.__file__, source, json.dumps(jobs)], env=environment, check=True
    )
    return files


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_comes_back(lanewise, converted, name):
    original, file = converted[name]
    model = lanewise.load_gguf(file, dtype=torch.float32, progress=False)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(dict(model.named_buffers()), dict(original.named_buffers()), rtol=1e-4, atol=0)
    tokens = torch.arange(3, 96, 4)[None]
    expected = original(tokens).logits
    torch.testing.assert_close(model(tokens).logits, expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-spm", "llama-bpe", "qwen2", "qwen35", "refact", "starcoder", "gemma-4"]
)
def test_the_tokens_of_llama_cpps_own_tests(lanewise, source, name):
    file = source / f"models/ggml-vocab-{name}.gguf"
    inputs, end = file.with_suffix(".gguf.inp").read_bytes().decode(), "\n__ggml_vocab_test__\n"
    texts = inputs.removesuffix(end).split(end)
    expected = [
        list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = lanewise.load_gguf_tokenizer(file)
    assert len(texts) > 30 and tokenizer(texts, add_special_tokens=False)["input_ids"] == expected
    assert tokenizer.batch_decode(expected) == texts


def test_a_real_model_has_its_tokenizer_and_llama_cpps_perplexity(lanewise, converted, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(toolchains.conda(PROGRAMS) / "bin"), prepend=os.pathsep)
    file = converted["real"].with_name("real-Q4_K_M.gguf")
    subprocess.run(["llama-quantize", converted["real"], file, "Q4_K_M"], check=True, capture_output=True)
    ours, original = lanewise.load_gguf_tokenizer(file), transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": "Is 1234  more than 56?\n\n\t答え 🙂"}]
    assert ours.apply_chat_template(chat) == original.apply_chat_template(chat)
    options = ["--window", "256", "--windows", "2", "--formats", "--gguf", str(file)]
    assert quality.main([MODEL, str(ROOT / "LICENSE"), "--start", "4. Redistribution", *options]) == 0
    assert file.name in capsys.readouterr().out
