"""Whole models on our attention and experts give eager's logits, tokens and gradients."""

import inspect

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from .tiny import DECODERS, Pair

NAMED = ["qwen3", "qwen3_moe", "gpt_oss", "zaya", "granitemoe"]


@pytest.fixture(params=DECODERS)
def decoder(request, native):
    return Pair(native, request.param)


def test_whole_rows(decoder):
    decoder.check(decoder.tokens(2, 19))


@pytest.mark.parametrize(
    "rows", [("0001111111111", "1111111111111"), ("1111111110000", "0011111111100", "0" * 13)]
)
def test_padded_rows(decoder, rows):
    mask = decoder.padding(*rows)
    decoder.check(decoder.tokens(*mask.shape), mask.bool(), attention_mask=mask)


def test_packed_rows_keep_their_documents_apart(decoder):
    positions = decoder.positions([7, 1, 6], [2, 12])
    decoder.check(decoder.tokens(2, 14), position_ids=positions, use_cache=False)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [("111",), ("11111111",), ("011", "111"), ("00011111", "11111111")])
def test_generation_from_prompts_shorter_and_longer_than_the_window(decoder, cache, rows):
    chunked_options = inspect.signature(transformers.masking_utils.create_chunked_causal_mask).parameters
    is_chunked = decoder.ours.config.model_type == "llama4_text"
    if is_chunked and cache == "static" and "block_sequence_ids" not in chunked_options:
        pytest.skip("this transformers cannot generate with chunked attention and a static cache")
    decoder.check_generation(decoder.padding(*rows), cache_implementation=cache)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 has no other name for it.
@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_pieces_with_no_mask(decoder, static):
    pieces = decoder.tokens(2, 15).split([4, 1, 7, 3], 1)

    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        if static:
            cache = transformers.StaticCache(config=model.config, max_cache_len=32)
        return torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1)

    decoder.assert_close(run(decoder.ours), run(decoder.eager))


@pytest.mark.parametrize("kind", NAMED)
def test_autocast(native, kind):
    Pair(native, kind).check_autocast()


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gpt_oss"])
def test_gradients_over_packed_rows(native, kind):
    Pair(native, kind).check_gradients()


class RefuseHostReads(TorchDispatchMode):
    """On a GPU, each of these ops waits for the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.__name__.split(".")[0] not in ("_local_scalar_dense", "is_nonzero", "nonzero", "equal"), op
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", NAMED)
def test_a_padded_decode_step_reads_nothing_back(cpu, kind, cache):
    pair = Pair(cpu, kind)
    forward, steps = pair.ours.forward, []

    def guarded(*args, **inputs):
        steps.append(inputs["input_ids"].shape[1])
        if steps[-1] > 1:
            return forward(*args, **inputs)
        with RefuseHostReads():
            return forward(*args, **inputs)

    guarded.__signature__ = inspect.signature(forward)
    pair.ours.forward = guarded
    pair.check_generation(pair.padding("011", "111"), 4, cache_implementation=cache)
    assert steps == [3, 1, 1, 1]


@pytest.mark.parametrize("kind", NAMED)
def test_generate_compiles_its_decode_step_as_one_graph(cpu, kind):
    calls = Pair(cpu, kind).compiled_decode_step()
    assert calls.count("flash_attn_func") == 2
    assert calls.count("moe_experts") == (0 if kind == "qwen3" else 2)


def test_padded_and_packed_prompts_compile_as_one_graph(cpu):
    torch.compiler.reset()
    pair = Pair(cpu, "gpt_oss")
    pair.ours = torch.compile(pair.ours, fullgraph=True, backend="eager")
    mask = pair.padding("0011111", "1111111")
    pair.check(pair.tokens(2, 7), mask.bool(), attention_mask=mask)
    pair.check(pair.tokens(2, 7), position_ids=pair.positions([6, 1], [2, 5]), use_cache=False)
