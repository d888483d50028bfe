"""`kv_cache="fp8"`: what the cache holds, what each step makes of it, and what cannot use it."""

import copy
import pickle

import pytest
import torch
import transformers

from tests.models import test_gemma
from tests.models.tiny import DECODER, build
from tests.support.eight_bit import E4M3

from .switched import CACHE

SHORT = ("0111", "1111")  # A sliding layer still holds all of it.


@pytest.fixture
def fp8(switch):
    def switched(target, kind="qwen3", **settings):
        pair = switch(target, kind, **settings)
        pair.lanewise.register_transformers(model=pair.ours, kv_cache="fp8")
        return pair

    return switched


def kv_layers(cache):
    return {i: each for i, each in enumerate(cache.layers) if getattr(each, "keys", None) is not None}


def dtypes(cache):
    return {each.dtype for layer in kv_layers(cache).values() for each in (layer.keys, layer.values)}


def check(pair, rows=SHORT, new_tokens=5, *, is_replayed=True, cache=None):
    """Eager attends to what our cache held, which must be the rounding of eager's own keys and values."""
    cache = transformers.DynamicCache(config=pair.ours.config) if cache is None else cache
    mask, held, before = pair.padding(*rows), {}, len(pair.steps)

    def note(input_ids, scores):
        for i, layer in kv_layers(cache).items():
            states = torch.stack([layer.keys.float(), layer.values.float()])
            states = states * layer.descales[:, None, :, None, None]
            held[i] = torch.cat([held[i], states[..., -1:, :]], 3) if i in held else states
        return scores

    output = pair.generate(
        pair.tokens(*mask.shape), new_tokens, attention_mask=mask, logits_processor=[note], **{CACHE: cache}
    )
    assert dtypes(cache) == {E4M3} and pair.steps[before:] == [1] * (new_tokens - 1) * is_replayed
    mask = torch.nn.functional.pad(mask, (0, new_tokens - 1), value=1)

    class Substituting(transformers.DynamicCache):
        def update(self, keys, values, index, *_, **__):
            own, descales = torch.stack([keys, values]), cache.layers[index].descales[:, None, :, None, None]
            bound = own.abs() / 16 + descales / 1024 + pair.tolerance * own.abs().amax((1, 2, 3, 4), True)
            assert (((held[index] - own).abs() <= bound) | (mask[:, None, :, None] == 0)).all()
            return tuple(held[index])

    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    eager = pair.eager(output.sequences[:, :-1], **inputs, **{CACHE: Substituting(config=pair.eager.config)})
    pair.assert_close(torch.stack(output.logits, 1), eager.logits[:, -new_tokens:])
    return cache


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "gemma2", "qwen3_5_text"])
def test_steps_read_and_append_codes(native, fp8, kind):
    """Fused and unfused layers, sliding ones, sinks, and a hybrid's states beside them."""
    pair = fp8(native, kind)
    check(pair)
    assert pair.why_not is None and pair.lanewise.describe(pair.ours)["kv_cache"] == "fp8"


@pytest.mark.parametrize("variant", ["k_as_v", "shared_kv"])
def test_gemma_4(native, fp8, variant):
    check(test_gemma.with_uneven_scales(fp8(native, "gemma4_text", **test_gemma.VARIANTS[variant])))


@torch.no_grad()
def test_descales_follow_each_prompt_through_one_graph(native, fp8, monkeypatch):
    pair = fp8(native, "llama")
    monkeypatch.setattr(pair.module("kv_buffer"), "_LEAST_ROOM", 2)
    for model in (pair.ours, pair.eager):
        attention = model.model.layers[0].self_attn
        attention.v_proj.weight *= 512  # Far past 448.
        attention.o_proj.weight /= 512
    short, long = (check(pair, ["1" * n]).layers[0].descales for n in (3, 40))
    assert (short[0] == 1).all() and (long[0] < 1).all() and (short[1] > 1).all()
    assert len(pair.captures) == 1


def test_a_step_that_is_not_replayed_still_uses_it(native, fp8):
    pair = fp8(native)
    pair.ours.model.norm.register_forward_hook(lambda *_: None)
    check(pair, is_replayed=False)


def test_beams_drafts_and_the_default_cache(native, fp8):
    pair = fp8(native, "llama")
    prompt = pair.tokens(1, 4).repeat(1, 3)
    for options in ({}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}):
        output = pair.generate(prompt, 6, **options)
        assert dtypes(output[CACHE]) == {E4M3} and output.sequences.shape == (1, 18)


def test_a_given_cache_is_converted_and_continued(cpu, fp8):
    pair = fp8(cpu, "llama")
    check(pair, cache=transformers.DynamicCache())
    text, cache = pair.tokens(1, 9), transformers.DynamicCache(config=pair.ours.config)
    with torch.no_grad():
        pair.ours(text[:, :6], **{CACHE: cache})
    keys = cache.layers[1].keys
    first = pair.generate(text, 3, **{CACHE: cache})
    assert cache.layers[1].keys[:, :, :6].float().equal(keys.to(E4M3).float())
    second = pair.generate(first.sequences, 2, **{CACHE: copy.deepcopy(cache)})
    cache.crop(-3)
    whole = pair.generate(text, 5, **{CACHE: cache})
    pair.assert_close(torch.stack(second.logits), torch.stack(whole.logits[3:]))


def test_a_model_that_starts_a_new_cache_midway(cpu, fp8):
    pair = fp8(cpu, "phi3", original_max_position_embeddings=10, eos_token_id=2)
    assert dtypes(pair.generate(pair.tokens(1, 7), 8)[CACHE]) == {E4M3}


def test_it_follows_copies_and_can_be_undone(cpu, fp8):
    pair = fp8(cpu, "llama")
    lanewise, original = pair.lanewise, pair.ours

    def after(change):
        pair.ours = pickle.loads(pickle.dumps(original))
        change(pair.ours)
        return dtypes(pair.generate(pair.tokens(1, 3), 2)[CACHE]), lanewise.describe(pair.ours)["kv_cache"]

    assert after(lambda model: model.set_attn_implementation("eager")) == ({E4M3}, "fp8")
    assert after(lambda model: lanewise.quantize_(model, progress=False)) == ({E4M3}, "fp8")
    assert after(lambda model: lanewise.register_transformers(model=model)) == ({torch.float32}, None)
    assert after(lanewise.unregister_transformers) == ({torch.float32}, None)


def test_calls_that_cannot_use_it_say_so(cpu, fp8):
    pair = fp8(cpu, "llama")
    with pytest.raises(RuntimeError, match='cannot use kv_cache="fp8", because its cache is a StaticCache'):
        pair.generate(pair.tokens(1, 3), 2, cache_implementation="static")
    with pytest.raises(RuntimeError, match="continuous batching has a paged cache"):
        pair.ours.generate_batch([[3, 4, 5]], transformers.GenerationConfig(max_new_tokens=2))
    check(pair)


@pytest.mark.parametrize(
    ("kind", "auto", "why"),
    [
        ("llama", transformers.AutoModel, "it has no generate"),
        ("t5", transformers.AutoModelForSeq2SeqLM, "it is an encoder-decoder"),
        ("deepseek_v3", transformers.AutoModelForCausalLM, "its cache is latent or compressed"),
        ("zaya", transformers.AutoModelForCausalLM, "its cache has a LinearAttentionAnd"),
        ("mamba", transformers.AutoModelForCausalLM, "it caches no keys or values"),
    ],
)
def test_models_that_cannot_use_it_say_so_and_stay_as_they_are(lanewise, kind, auto, why):
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(kind, num_hidden_layers=1))
    with pytest.raises(RuntimeError, match=f'cannot use kv_cache="fp8", because {why}'):
        lanewise.register_transformers(model=model, kv_cache="fp8")
    assert lanewise.describe(model)["lanewise"] == {}


def test_bad_arguments(lanewise):
    with pytest.raises(RuntimeError, match="kv_cache is 'int8', but must be \"fp8\" or None"):
        lanewise.register_transformers(model=build("llama", DECODER), kv_cache="int8")
    with pytest.raises(RuntimeError, match="needs model=model"):
        lanewise.register_transformers(kv_cache="fp8")
