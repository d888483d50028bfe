"""A file that cannot give the right model gives a message that names the cause."""

import os
import re
import resource
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from .contents import Contents

ONES = np.ones(256, np.float32), Type.F32


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "clip"}, "architecture is 'clip', but must be one of llama, .*gemma4"),
        ({"llama.block_count": 2**32 - 1}, "it lacks the tensor blk.4294967294.attn_norm.weight"),
        ({"llama.attention.head_count": 0}, "head_count is 0, but must be a positive number"),
        ({"llama.embedding_length": "256"}, "embedding_length is '256', but must be a positive number"),
        ({"llama.rope.freq_base": 0.0}, "freq_base is 0.0, but must be a positive number"),
        ({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": "2"}, "describes no model"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor is 1.2, and Lanewise runs only 1"),
        ({"llama.expert_count": 4, "llama.expert_used_count": 5}, "it uses 5 of 4 experts"),
        ({"tokenizer.ggml.tokens": ["a"] * 513}, "513 tokens, but embeddings for 512"),
        ({"llama.attention.causal": False}, "not causal"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"llama.block_count": None}, "its metadata lacks llama.block_count"),
        ({"llama.block_count": 1}, "leaves blk.1.attn_norm.weight, .* and 5 more unused"),
        ({"llama.attention.head_count_kv": 4}, r"attn_k.weight has shape \[128, 256\], but .* \[256, 256\]"),
        ({"llama.attention.head_count_kv": [2, 0]}, "layers differ in llama.attention.head_count_kv"),
        ({"llama.rope.scaling.type": "longrope"}, "RoPE scaling is 'longrope'"),
        ({"llama.rope.dimension_count": 32}, "rotates 32 of each head's 64"),
    ],
)
def test_metadata(load, metadata, message):
    contents = Contents.random("llama")
    contents.metadata = {
        key: value for key, value in (contents.metadata | metadata).items() if value is not None
    }
    with pytest.raises(RuntimeError, match=f"model0.gguf: .*{message}"):
        load(contents)


@pytest.mark.parametrize(
    "setting",
    [
        {"attention.sliding_window": 0},
        {"attention.sliding_window_pattern": [False, True]},
        {"rope.freq_base_swa": 100.0},
        {"expert_used_count": 0},
    ],
)
def test_settings_that_gpt_oss_cannot_follow(load, setting):
    with pytest.raises(RuntimeError, match=f"its gpt-oss.{next(iter(setting))} is"):
        load(Contents.random("gpt-oss-20b.gguf").set(**setting))


@pytest.mark.parametrize(
    ("kind", "architecture"), [("adapter", "llama"), ("mmproj", "clip"), ("imatrix", "")]
)
def test_files_that_lie_beside_a_model(lanewise, write, kind, architecture):
    path = write(Contents({"general.architecture": architecture, "general.type": kind}))
    for loader in (lanewise.load_gguf, lanewise.load_gguf_tokenizer):
        with pytest.raises(RuntimeError, match=f"its type is '{kind}', not a model"):
            loader(path)


def test_nvfp4_scales_of_another_tensor(load):
    contents = Contents.random("llama").retype("0.attn_q", Type.NVFP4)
    contents.tensors["blk.0.attn_q.scale"] = ONES
    with pytest.raises(RuntimeError, match=r"attn_q\.scale has 256 scales"):
        load(contents)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "it lacks blk.1.ffn_up.weight$"),
        ({"token_embd.weight": None}, "it lacks the tensor token_embd.weight"),
        ({"blk.0.attn_q.bias": ONES}, "LlamaForCausalLM leaves blk.0.attn_q.bias unused"),
        ({"blk.0.attn_q.scale": ONES}, "leaves blk.0.attn_q.scale unused"),
        ({"output_norm.weight": (np.ones(256, np.int32), Type.I32)}, "output_norm.weight is I32, which"),
        ({"rope_freqs.weight": (np.arange(32, 0, -1, np.float32), Type.F32)}, "is not Llama 3's scaling"),
    ],
)
def test_tensors(load, tensors, message):
    contents = Contents.random("llama")
    contents.tensors = {name: each for name, each in (contents.tensors | tensors).items() if each is not None}
    with pytest.raises(RuntimeError, match=message):
        load(contents)


def test_a_file_cut_anywhere_is_truncated(lanewise, write):
    path = write(Contents.random("llama").with_tokenizer())
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for size in (0, 3, 4, 20, *range(30, header, 97), header + 1, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match=f"truncated, at {size:,} bytes"):
            lanewise.load_gguf(path)


def test_files_that_are_not_ours_to_read(lanewise, write, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        lanewise.load_gguf(tmp_path / "absent.gguf")
    with pytest.raises(RuntimeError, match="big-endian"):
        lanewise.load_gguf(write(Contents.random("llama").expanded(), endianess=gguf.GGUFEndian.BIG))
    path = write(Contents.random("llama"))
    with pytest.raises(RuntimeError, match=r"dtype is torch\.int8"):
        lanewise.load_gguf(path, dtype=torch.int8)
    reader = gguf.GGUFReader(path, "r+")
    reader.tensors[0].field.parts[4][0] = 999
    reader.data.flush()
    with pytest.raises(RuntimeError, match=r"needs a newer gguf package.*999"):
        lanewise.load_gguf(path)
    reader.tensors[0].field.parts[4][0] = Type.Q2_K
    reader.data.flush()
    with pytest.raises(RuntimeError, match=r"but as Q2_K must have .* a fork"):
        lanewise.load_gguf(path)


def test_failed_downloads(lanewise, write):
    path = write(Contents.random("llama"))
    whole = path.read_bytes()
    half = len(whole) // 2
    for suffix, data, message in [
        (".gguf", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (".gguf", b"<!DOCTYPE html>", "a web page"),
        (".gguf", b"PK\3\4", "not a GGUF file"),
        (".gguf", bytes(len(whole)), "starts with zeros"),
        (".gguf", whole[:half].ljust(len(whole), b"\0"), "norm.weight is all zeros"),
        (".gguf.part1of2", whole[:half], "join the pieces"),
        (".gguf.part2of2", whole[half:], "join the pieces"),
    ]:
        path.with_suffix(suffix).write_bytes(data)
        with pytest.raises(RuntimeError, match=message):
            lanewise.load_gguf(path.with_suffix(suffix))
    path.write_bytes(whole[:half] + whole[half - 4096 :])
    with pytest.warns(UserWarning, match="goes on for 4,096 bytes"):
        lanewise.load_gguf(path)


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(lanewise, write):
    contents = Contents.random("llama")
    del contents.tensors["token_embd.weight"]
    contents.tensors["token_embd.weight"] = np.zeros((2, 256), np.float32), Type.F32
    path, limits = write(contents), resource.getrlimit(resource.RLIMIT_DATA)
    embedding = gguf.GGUFReader(path, "r+").tensors[-1]
    embedding.shape[1] = 2**21  # Its rows are a hole at the end of the file.
    os.truncate(path, embedding.data_offset + 2**31)
    lanewise.load_gguf(path, device="meta", progress=False)  # Its imports take memory.
    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28, limits[1]))
    try:
        with pytest.raises(RuntimeError, match=r"out of memory: its weights need at least 2\.15 GB"):
            lanewise.load_gguf(path, dtype=torch.float32)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def test_split_files(lanewise, write, tmp_path):
    first, second, third = write(Contents.random("llama"), split_max_tensors=7)
    other_split = write(Contents.random("llama"), split_max_tensors=8)

    def refused(message, path=first):
        with pytest.raises(RuntimeError, match=message):
            lanewise.load_gguf(path)

    kept = second.rename(tmp_path / "renamed.gguf")
    refused(f"3 parts, and the folder is missing {second.name}$")
    refused("must end like -00001-of-00003.gguf", kept)
    for data, message in [
        (kept.read_bytes()[:-100], f"{second.name}: it is truncated"),
        (third.read_bytes(), f"{second.name} is not part 2"),
        (other_split[1].read_bytes(), "hold 19 of 20 tensors"),
    ]:
        second.write_bytes(data)
        refused(message)
