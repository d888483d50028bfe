"""Runs each example in the manual as it is printed, but for the names of cards and of Hub repositories."""

import contextlib
import math
import sys

import kernels
import peft
import pytest
import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from tests.models.gguf_files.contents import Contents
from tests.models.tiny import build, needs_kernels, our_ops, save_gpt_oss
from tests.support.attention import attention
from tests.support.bounds import assert_same, assert_within
from tests.support.delta_rule import rule_arguments
from tests.support.hyper_connection import random_parameters
from tests.support.matmul import rounded_product
from tests.support.weights import random_mxfp4, values_of
from tests.test_diffusers import tiny_flux
from tools import local

from . import manual

IDS = torch.arange(3, 15).view(2, 6)
COVERED = set()


def example(page, words):
    """Hands a test `run`, which runs the page's one example that has these words."""
    (block,) = (
        each for each in manual.blocks() if each.page == page and each.is_example and words in each.code
    )
    COVERED.add(block)
    return pytest.mark.parametrize("run", [block], ids=[page], indirect=True)


@pytest.fixture
def run(request, cpu, tmp_path, monkeypatch):
    """Takes the example's inputs, and gives all its variables."""
    monkeypatch.chdir(tmp_path)

    def execute(*replacements, **inputs):
        code = request.param.code
        for old, new in replacements:
            assert old in code
            code = code.replace(old, new)
        variables = {"torch": torch, "math": math, "lanewise": cpu.lanewise, **inputs}
        exec(compile(code, request.param.page, "exec"), variables)
        return variables

    return execute


def assert_multiplied(found):
    assert_within(found["y"], rounded_product(found["out"].flatten(2), values_of(found["weight"]).T))


@example("README.md", "load_gguf")
def test_the_readme_answers_from_a_file(run, lanewise, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "lanewise", lanewise)
    Contents.random("qwen3-30b-a3b.gguf").with_tokenizer().write(tmp_path / "model.gguf")
    question, answer = run(('"cuda"', '"cpu"'), ("=200", "=3"))["answer"][0]["generated_text"]
    assert question["role"] == "user" and answer["content"]
    assert capsys.readouterr().out == answer["content"] + "\n"


@example("README.md", "flash_attn_func")
def test_readme(run, lanewise, monkeypatch):
    monkeypatch.setitem(sys.modules, "lanewise", lanewise)
    assert_multiplied(run())


@example("CARD.md", "get_kernel")
def test_card(run):
    assert_multiplied(run(("{{ repo_id }}", local.REPO_ID), ("{{ version }}", "1")))


@example("gguf.md", "load_gguf")
def test_a_gguf_file(run, tmp_path):
    Contents.random("qwen3-30b-a3b.gguf").with_tokenizer().write(tmp_path / "Qwen3-30B-A3B-Q4_K_M.gguf")
    answer = run(('"cuda"', '"cpu"'), ("=200", "=3"))["answer"]
    assert answer.startswith(question := "user\nWhy is the sky blue?\n") and answer != question


@example("building.md", "get_kernel")
def test_loading_a_version(run, lanewise):
    backend = lanewise.describe()["backend"]
    found = run(("OWNER/NAME", local.REPO_ID), ("version=1", f"version=1, {backend=}"), kernels=kernels)
    assert found["lanewise"].describe() == lanewise.describe()


@example("api.md", "doc_ids")
def test_documents(run):
    q, k, v = torch.randn(3, 1, 5, 2, 8)
    out = run(q=q, k=k, v=v, position_ids=torch.tensor([[0, 1, 2, 0, 1]]))["out"]
    assert_within(out[:, 3:], attention(q[:, 3:], k[:, 3:], v[:, 3:], q.dtype, causal=True)[0])


@example("api.md", "graph")
def test_a_decode_step(run, native):
    (q, k, v), (k_cache, v_cache) = native.randn(3, 1, 1, 2, 8), native.randn(2, 1, 9, 2, 8)
    inputs = {"q": q, "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "lengths": native.tensor([4])}
    if q.is_cuda:
        run(graph=(graph := torch.cuda.CUDAGraph()), **inputs)
        graph.replay()
    else:
        run(("torch.cuda.graph(graph)", "no_graph"), no_graph=contextlib.nullcontext(), **inputs)
    assert inputs["lengths"].item() == 5 and k_cache[:, 4:5].equal(k)


@example("drop-in.md", "scaled_dot_product_attention")
def test_replacing_sdpa(run, monkeypatch):
    layer, x = torch.nn.MultiheadAttention(16, 2), torch.randn(5, 1, 16)
    expected = layer(x, x, x, need_weights=False)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)  # To have it restored.
    run()
    assert our_ops(lambda: torch.testing.assert_close(layer(x, x, x, need_weights=False), expected))


@example("drop-in.md", "attention_dispatch")
def test_the_flash_backend_of_diffusers(run, monkeypatch):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    for name in ("flash_attn_func", "flash_attn_varlen_func", "_CAN_USE_FLASH_ATTN"):
        monkeypatch.setattr(dispatch, name, None)
    transformer, denoise = tiny_flux()
    run(transformer=transformer)
    assert our_ops(lambda: denoise(transformer))["flash_attn_func"] == 2


@example("api.md", "gated_delta_rule")
def test_a_delta_rule_in_parts(run, cpu):
    arguments = rule_arguments(cpu, torch.float32, 1, 91, use_qk_l2norm_in_kernel=False, initial_state=None)
    out, state = cpu.lanewise.gated_delta_rule(**arguments)
    found = run(**arguments)
    assert_same((found["out"], found["state"]), (out[:, 90:], state))


@example("deepseek.md", "indexer_scores")
def test_deepseek(run, cpu):
    q, kv, x = torch.randn(1, 2, 4, 16), torch.randn(1, 3 + 7, 16), torch.randn(2, 4, 8)
    indexer = {"index_q": torch.randn(1, 2, 4, 8), "index_keys": torch.randn(1, 7, 8)}
    indexer.update(head_weights=torch.randn(1, 2, 4), visible=torch.tensor([[0, 7]]))
    mixing = dict(zip(("fn", "base", "scale"), random_parameters(cpu, 4, 8), strict=True))
    window = torch.arange(3).expand(1, 2, 3)
    found = run(
        q=q, kv=kv, x=x, raw_rows=3, window=window, sinks=None, sublayer=torch.tanh, **indexer, **mixing
    )
    for query, rows in enumerate([kv[:, :3, None], kv[:, :, None]]):
        assert_within(found["out"][:, query, None], attention(q[:, query, None], rows, rows, q.dtype)[0])
    assert found["x"].shape == x.shape


@example("api.md", "scales")
def test_fp8(run):
    q, k, v = torch.randn(3, 1, 40, 2, 64)
    out, exact = run(q=q, k=k, v=v)["out"], attention(q, k, v, q.dtype)[0].value
    assert (out - exact).norm() < 0.1 * exact.norm()


@example("training.md", "vocab_ce_loss")
def test_loss(run):
    head = torch.nn.Linear(8, 20, bias=False)
    run(hidden=torch.randn(2, 6, 8), head=head, ids=IDS)
    assert head.weight.grad.any()


@example("training.md", "dcp")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoint(run, lanewise):
    model = torch.nn.Linear(4, 4).bfloat16()
    optimizer = lanewise.CPUAdamW(model.parameters())
    model.weight.sum().add(model.bias.sum()).backward()
    optimizer.step()
    master = optimizer.state[model.weight]["master"].clone()
    run(model=model, optimizer=optimizer, folder="saved")
    assert_same(optimizer.state[model.weight]["master"], master)


@example("training.md", "fuse_loss_")
def test_training(run):
    model = build("llama").train()
    optimizer = run(model=model)["optimizer"]
    ops = our_ops(lambda: (model(IDS, labels=IDS).loss.backward(), optimizer.step()))
    assert ops["flash_attn_func"] and ops["adamw_step"] and model(IDS, labels=IDS).logits is None


@example("transformers.md", "gpt-oss-20b")
def test_loading_gpt_oss(run, tmp_path):
    names = ("openai/gpt-oss-20b", str(save_gpt_oss(tmp_path))), ('"cuda"', '"cpu"')
    model = run(*names, AutoModelForCausalLM=transformers.AutoModelForCausalLM)["model"]
    assert model.model.layers[0].mlp.experts.is_mxfp4
    assert our_ops(lambda: model(IDS))["moe_experts"] == 2


@example("transformers.md", "save_pretrained")
def test_saving(run, lanewise):
    lanewise.register_transformers()
    model = build("qwen3_moe")
    loaded = run(model=model, AutoModelForCausalLM=transformers.AutoModelForCausalLM)["model"]
    assert loaded is not model and loaded.model.layers[0].mlp.experts.formats == ("nvfp4", "nvfp4")
    assert_same(loaded.state_dict(), model.state_dict())


@example("transformers.md", "quantization_config=packing")
def test_packing_while_loading(run, lanewise):
    lanewise.register_transformers()
    build("llama").save_pretrained("dense")
    model = run(name="dense", AutoModelForCausalLM=transformers.AutoModelForCausalLM)["model"]
    assert (model.model.layers[0].mlp.up_proj.format, model.lm_head.format) == ("nvfp4", "q8_0")


@example("transformers.md", "LoraConfig")
def test_lora(run):
    model = run(model=build("llama"), get_peft_model=peft.get_peft_model, LoraConfig=peft.LoraConfig)["model"]
    assert type(model.model.layers[0].self_attn.q_proj) is torch.nn.Linear


@needs_kernels
@example("transformers.md", "kernelize")
def test_kernelize(run, lanewise, monkeypatch):
    # A layer's repository takes no backend, so a CUDA torch with no GPU would look for the cuda variant.
    monkeypatch.setattr(
        kernels.LayerRepository, "load", lambda self: getattr(lanewise.layers, self.layer_name)
    )
    monkeypatch.setattr(Qwen3MoeTopKRouter, "kernel_layer_name", None, raising=False)
    model = build("qwen3_moe")
    run(('{"cuda"', '{"cpu"'), model=model)
    assert our_ops(lambda: model(IDS))["moe_route"] == 2


@pytest.mark.emulated
@example("rdna3.md", "emulator")
def test_emulator(run, cpu):
    x, weight = cpu.randn(1, 64), random_mxfp4(cpu, 16, 64)
    exact = x.double() @ values_of(weight).T
    torch.testing.assert_close(run(x=x, weight=weight)["out"].double(), exact, rtol=2**-8, atol=1e-3)


def test_every_example_is_run():
    assert {block for block in manual.blocks() if block.is_example} == COVERED
