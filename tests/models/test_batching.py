"""`generate_batch` on our attention gives the tokens that eager `generate` gives each prompt alone."""

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import initialization

from .tiny import Pair

NEW_TOKENS = 6


def check_generate_batch(pair, **options):
    prompts = [pair.tokens(length).tolist() for length in (3, 11, 20)]
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    # Fewer tokens in a batch than in the longest prompt, so that it is split.
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=16, **{page: 8}, **options
    )
    attention = pair.ours.config._attn_implementation
    results = pair.ours.generate_batch(prompts, generation, batching, progress_bar=False)
    assert pair.ours.config._attn_implementation == attention
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)
    for result in results.values():
        assert len(result.generated_tokens) == NEW_TOKENS, result.error
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=pair.device)
        logits = pair.eager(tokens).logits[0, -NEW_TOKENS - 1 : -1]
        pair.assert_close(logits.gather(1, tokens[0, -NEW_TOKENS:, None])[:, 0], logits.amax(1))


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "gpt_oss", "granitemoe"])
def test_generate_batch(native, kind):
    check_generate_batch(Pair(native, kind), use_cuda_graph=False)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_switched_and_packed_model_with_graphs_on_a_gpu(native, kind):
    pair = Pair(native, kind)
    native.lanewise.register_transformers(model=pair.ours)
    pair.pack()
    check_generate_batch(pair, use_cuda_graph=not pair.is_exact)


def test_decoding_reads_pages_in_place(cpu, monkeypatch):
    # transformers offers that path only on a GPU.
    monkeypatch.setattr(initialization, "ensure_block_table_is_available", lambda *_: None, raising=False)
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        pytest.skip("this transformers has no switch for it on the CPU")
    pair, kernel, calls = Pair(cpu, "qwen3_moe"), cpu.lanewise.functional.kvcache._append_and_attend, []
    monkeypatch.setattr(
        cpu.lanewise.functional.kvcache,
        "_append_and_attend",
        lambda *args: calls.append(args) or kernel(*args),
    )
    check_generate_batch(pair, max_blocks_per_request=4, use_cuda_graph=False)
    assert calls


def test_padding_counts_while_a_manager_holds_the_model(native):
    pair = Pair(native, "qwen3")
    native.lanewise.register_transformers(model=pair.ours)
    pair.ours.init_continuous_batching(transformers.GenerationConfig(eos_token_id=-1))
    if pair.ours.config._attn_implementation.startswith("paged|"):
        pytest.skip("in this transformers, a paged attention takes no other calls")
    mask = pair.padding("0001111", "1111111")
    pair.check(pair.tokens(*mask.shape), mask.bool(), attention_mask=mask)
    pair.check_generation(mask)


def test_a_batch_that_cannot_start_leaves_the_model_as_it_was(native, monkeypatch):
    def warmup(_):
        raise torch.OutOfMemoryError

    pair = Pair(native, "qwen3")
    monkeypatch.setattr(transformers.ContinuousBatchingManager, "warmup", warmup)
    with pytest.raises(torch.OutOfMemoryError):
        check_generate_batch(pair)
    assert pair.ours.config._attn_implementation == "lanewise"
