"""What needs a real graph."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.models.llama import modeling_llama as llama

from benchmarks import kernel_times

from .switched import HYBRIDS


def test_one_graph_serves_every_call_and_cache(gpu, switch, monkeypatch):
    pair = switch(gpu, "gpt_oss")
    monkeypatch.setattr(pair.module("kv_buffer"), "_LEAST_ROOM", 3)
    kept = [pair.check_greedy()]  # So that each cache has new addresses.
    replays, runs = pair.spy(torch.cuda.CUDAGraph, "replay"), pair.spy(pair.module("caches"), "Step")
    for rows in (("01", "11"), ("0" * 30 + "1" * 70, "1" * 100)):
        kept.append(pair.check_greedy(rows, 11))
    assert (len(replays), len(runs), len(pair.captures)) == (20, 0, 1)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_a_layer_takes_at_most_eight_launches_and_one_for_a_shared_expert(gpu, switch, kind, packed):
    def launches(layers):
        types = (
            {"layer_types": ["linear_attention", "full_attention"] * (layers // 2)} if kind in HYBRIDS else {}
        )
        pair = switch(gpu, kind, packed, num_hidden_layers=layers, **types)
        graphs = pair.spy(pair.module("graph").Graph, "replay", lambda graph: graph)
        # The model and this cache stay alive, so the graph can be replayed once more.
        buffers = pair.spy(pair.module("buffers").Buffers, "release", lambda each: dict(each.held))
        pair.check_greedy(["1" * 600], 2)
        assert buffers
        return len(kernel_times.launches(graphs[-1].replay, pair.device))

    assert 2 * 5 <= launches(4) - launches(2) <= 2 * 8 + (kind in HYBRIDS)


def test_a_faulty_first_replay_falls_back(gpu, switch, monkeypatch):
    pair = switch(gpu)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
        pair.check_greedy(why_not="first replay differed")
    pair.check_greedy(["111"])  # Another shape gets another graph.


@pytest.mark.parametrize(
    "act",
    [lambda x: x.cpu(), lambda x: x.sum().cpu(), lambda x: torch.tensor([1.0], device=x.device)],
    ids=["download", "download a number", "upload"],
)
def test_a_copy_to_or_from_the_host_is_never_captured(gpu, switch, monkeypatch, act):
    pair, own = switch(gpu), llama.LlamaRotaryEmbedding.forward

    def forward(module, x, *args, **kwargs):
        act(x)
        return own(module, x, *args, **kwargs)

    forward.__module__ = llama.__name__
    monkeypatch.setattr(llama.LlamaRotaryEmbedding, "forward", forward)
    captures = pair.spy(torch.cuda.CUDAGraph, "capture_begin")
    pair.check_greedy(why_not="between the host and the device")
    assert not captures


def test_a_graph_from_inference_mode_does_not_break_later_ones(gpu, switch):
    first, second = switch(gpu), switch(gpu)
    gc.collect()  # torch makes the generator's tensors for the first graph that is alive.
    with torch.inference_mode():
        first.check_greedy()
    second.check_greedy()


def test_memory_stays_flat(gpu, switch):
    pair, sizes = switch(gpu, "qwen3"), []
    weight = pair.ours.lm_head.weight
    for _ in range(4):
        for length in range(3, 8):
            pair.generate(pair.tokens(2, length), 5, do_sample=True)
        weight.data = weight.data.clone()  # The next call captures anew.
        gc.collect()
        sizes.append(torch.cuda.memory_allocated())
    assert len(pair.captures) == 4 and max(sizes[2:]) <= sizes[1]


def test_calls_on_two_streams(gpu, switch):
    pair = switch(gpu)
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            pair.check_greedy()
    assert len(pair.captures) == 1


def test_threads_sample_while_another_captures(gpu, switch):
    pair, is_done = switch(gpu), threading.Event()
    prompts = [pair.tokens(batch, 5) for batch in range(1, 9)]

    def sample():
        outputs = [pair.generate(prompts[0], 20, do_sample=True)]
        while not is_done.is_set():
            outputs.append(pair.generate(prompts[0], 20, do_sample=True))
        return outputs[-20:]

    with ThreadPoolExecutor(2) as pool:
        samplers = [pool.submit(sample) for _ in range(2)]
        try:
            outputs = [pair.generate(prompt, 4, do_sample=True) for prompt in prompts[1:]]
        finally:
            is_done.set()
    for output in outputs + [each for sampler in samplers for each in sampler.result()]:
        pair.check_logits(output, torch.ones_like(output.sequences[:, :5]))
    assert len(pair.captures) >= 8 and pair.why_not is None
