"""A file's tokenizer and stop tokens, and the demo and the server on them."""

import argparse
import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
import transformers

from examples import demo
from tools.config import ROOT

from .contents import Contents

CHAT = [{"role": "user", "content": "the 12"}]


def with_keys(**keys):
    contents = Contents.random("llama").with_tokenizer()
    contents.metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return contents


def test_a_chat_is_encoded_and_decoded(lanewise, write, tmp_path):
    tokenizer = lanewise.load_gguf_tokenizer(write(with_keys(add_bos_token=True)))
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")):
        ids = each.apply_chat_template(CHAT)["input_ids"]
        assert (
            " ".join(each.convert_ids_to_tokens(ids))
            == "<|im_start|> u s e r Ċ the Ġ 1 2 <|im_end|> Ċ <|im_start|>"
        )
        encoded = each("<think> é , the<|im_end|>")
        assert list(encoded) == ["input_ids", "attention_mask"] and encoded["input_ids"][:2] == [510, 508]
        assert each.decode(encoded["input_ids"], skip_special_tokens=True) == "<think> é , the"
        assert len(each) == 512


def test_named_chat_templates(lanewise, write):
    contents = with_keys()
    contents.metadata |= {"tokenizer.chat_templates": ["rag"], "tokenizer.chat_template.rag": "the"}
    tokenizer = lanewise.load_gguf_tokenizer(write(contents))
    assert tokenizer.apply_chat_template(CHAT, chat_template="rag", tokenize=False) == "the"
    assert tokenizer.apply_chat_template(CHAT, tokenize=False).startswith("<|im_start|>user")


@pytest.mark.parametrize("keys", [{"pre": "unheard-of"}, {"model": "rwkv"}])
def test_an_unknown_tokenizer_is_refused_but_its_model_loads(lanewise, write, load, keys):
    with pytest.raises(RuntimeError, match=f"tokenizer is '{next(iter(keys.values()))}'.*AutoTokenizer"):
        lanewise.load_gguf_tokenizer(write(with_keys(**keys)))
    assert load(with_keys(**keys)).generation_config.eos_token_id == [509, 511]


def test_ids_beyond_the_vocabulary_are_none(lanewise, write, load):
    contents = with_keys(eot_token_id=2**32 - 1, padding_token_id=512)
    tokenizer = lanewise.load_gguf_tokenizer(write(contents))
    assert tokenizer(["the", "the the"], padding=True)["input_ids"] == [[509, 257], [257, 258]]
    config = load(contents).generation_config
    assert (config.eos_token_id, config.pad_token_id) == ([509, 511], 509)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"model": "llama"}, [1, 5]),
        ({"model": "llama", "add_bos_token": False}, [5]),
        ({"model": "gemma4", "bos_token_id": 1, "add_bos_token": False}, [1, 4]),
    ],
)
def test_bos_is_added_where_llama_cpp_adds_it(lanewise, write, keys, expected):
    keys = {"tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], "merges": ["▁ a"], **keys}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = lanewise.load_gguf_tokenizer(write(Contents({"general.architecture": "llama", **metadata})))
    assert tokenizer("a")["input_ids"] == expected


def test_gpt_oss_goes_on_after_its_reasoning(load):
    contents = with_keys(eot_token_id=7)
    contents.metadata["tokenizer.ggml.tokens"][-4:] = "<|end|>", "<|return|>", "<|start|>", "<|call|>"
    assert load(contents).generation_config.eos_token_id == [509, 7, 511]


def test_the_publishers_sampling_settings(load):
    contents = with_keys()
    assert not load(contents).generation_config.do_sample
    contents.metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    contents.metadata["general.sampling.penalty_repeat"] = 1.05
    config = load(contents).generation_config
    assert config.repetition_penalty == 1.05
    assert (config.do_sample, config.temperature, config.top_k, config.pad_token_id) == (True, 0.6, 20, 509)


def test_the_demo_takes_a_file(native, write, capsys):
    options = argparse.Namespace(random=False, model=str(write(with_keys())), prompt="the", tokens=3)
    assert demo.show_model(native.lanewise, torch.device(native.device), options)
    printed = capsys.readouterr().out
    assert "in the file's formats" in printed and ") ok" in printed
    options.model = options.model.replace("model0", "absent")
    with pytest.raises(SystemExit, match=r"No such file.*absent\.gguf"):
        demo.show_model(native.lanewise, torch.device(native.device), options)


def served_answer(model):
    """The example's answer to CHAT, over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    server = subprocess.Popen([sys.executable, "-m", "examples.serve", str(model), *options], cwd=ROOT)
    body = json.dumps({"model": str(model), "messages": CHAT, "max_tokens": 12, "temperature": 0}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"}
    )
    direct, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 600
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        with direct.open(request, timeout=600) as response:
            return json.load(response)["choices"][0]["message"]["content"]
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.skipif(not transformers.utils.is_serve_available(), reason="needs transformers[serving]")
@pytest.mark.parametrize("source", ["file", "folder"])
def test_the_server_answers_as_generate_does(lanewise, write, tmp_path, source):
    pytest.importorskip("transformers", minversion="5.27")
    path = write(with_keys())
    model, tokenizer = lanewise.load_gguf(path), lanewise.load_gguf_tokenizer(path)
    if source == "folder":
        for part in (model, tokenizer):
            part.save_pretrained(path := tmp_path / "packed")
    prompt = tokenizer.apply_chat_template(CHAT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert served_answer(path) == tokenizer.decode(tokens, skip_special_tokens=True) != ""
