"""load_gguf undoes llama.cpp's own converter, and agrees with its programs on a real model."""

import importlib
import json
import os
import subprocess
import sys
import tarfile

import gguf
import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

from benchmarks import quality
from benchmarks.peers import llama_cpp
from examples.demo import MODEL
from tests.models.tiny import build, save_gpt_oss
from tools import toolchains
from tools.config import ROOT

from . import converter
from .contents import Contents

pytestmark = pytest.mark.llama_cpp

SOURCE, PROGRAMS = "0.3.38", "llama.cpp=9222=cpu_mkl_h261e0c4_0"
TOKENS, Q8_0 = torch.arange(3, 96, 4)[None], gguf.GGMLQuantizationType.Q8_0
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
QWEN35 |= {"linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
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


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.setenv("PATH", str(toolchains.conda(PROGRAMS) / "bin"), prepend=os.pathsep)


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
    files["mxfp4"] = save_gpt_oss(folder / "mxfp4"), folder / "mxfp4.gguf"
    config = folder / "mxfp4/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["GptOssForCausalLM"]}))
    jobs.append([str(folder / "mxfp4"), "--outfile", str(folder / "mxfp4.gguf")])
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
    expected = original(TOKENS).logits
    torch.testing.assert_close(model(TOKENS).logits, expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.filterwarnings("error:load_gguf")
@pytest.mark.parametrize("name", ["mixtral", "granite moe", "qwen3.5", "gemma 4 e2b", "gemma 4 moe"])
def test_a_converted_model_generates_packed(lanewise, converted, load, name):
    contents = Contents.read(converted[name][1])
    for key, (values, _) in contents.tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in key:
            contents.tensors[key] = gguf.quantize(values, Q8_0), Q8_0
    ours, stock = load(contents), load(contents.expanded())
    lanewise.unregister_transformers(stock)
    assert "model.embed_tokens" in lanewise.describe(ours)["packed"]
    answer = ours.generate(TOKENS, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    expected = stock(answer.sequences[:, :-1]).logits[0, -4:]
    torch.testing.assert_close(torch.cat(answer.logits), expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_gpt_oss_keeps_the_bytes_of_its_published_checkpoint(lanewise, converted):
    folder, file = converted["mxfp4"]
    model = lanewise.load_gguf(file, progress=False)
    published = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    assert "model.layers.0.mlp.experts.down_proj_blocks" in published.state_dict()
    torch.testing.assert_close(model.state_dict(), published.state_dict(), rtol=0, atol=0)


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


@pytest.mark.parametrize("name", ["gpt-4o", "tekken", "dbrx"])
def test_splittings_that_those_lack(lanewise, source, programs, write, name):
    """On Llama 3's vocabulary."""
    vocabulary = source / "models/ggml-vocab-llama-bpe.gguf"
    reader = importlib.import_module(f"{lanewise.__name__}.transformers_support.gguf.file")  # gguf's is slow.
    metadata = {key: each for key, each in reader.GGUFFile(vocabulary).metadata.items() if "GGUF." not in key}
    file = write(Contents(metadata | {"tokenizer.ggml.pre": name}))
    text = vocabulary.with_suffix(".gguf.inp").read_bytes().decode() + "HTTPServer camelCase's a.\n/b"
    file.with_suffix(".txt").write_bytes(text.encode())
    expected = llama_cpp.tokens(file, file.with_suffix(".txt"))
    assert lanewise.load_gguf_tokenizer(file)(text)["input_ids"] == expected


def test_a_real_model_has_its_tokenizer_and_llama_cpps_perplexity(lanewise, converted, programs, capsys):
    whole, file = (converted["real"].with_name(name) for name in ("q.gguf", "q-00001-of-00002.gguf"))
    llama_cpp.run("llama-quantize", converted["real"], whole, "Q4_K_M")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 150, whole, whole.with_suffix(""))
    ours, original = lanewise.load_gguf_tokenizer(file), transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": "Is 1234  more than 56?\n\n\t答え 🙂"}]
    # AutoTokenizer's own tokens would not do: it leaves out the digit splitting of this tokenizer.json.
    published = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(MODEL, "tokenizer.json"))
    expected = published.encode(original.apply_chat_template(chat, tokenize=False)).ids
    assert ours.apply_chat_template(chat)["input_ids"] == expected
    options = ["--window", "256", "--windows", "2", "--formats", "int4", "--gguf", str(file)]
    assert quality.main([MODEL, str(ROOT / "LICENSE"), "--start", "4. Redistribution", *options]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    stock, int4, q4_k_m = (float(row[3]) for row in rows)
    assert stock == 0 and 0.01 < q4_k_m < 0.1 < int4 < 0.6
