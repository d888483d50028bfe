"""Qwen3.5 and Qwen3-Next, most of whose layers are a gated delta net, against eager."""

import copy

import pytest
import torch
import transformers

from tests.models.tiny import DECODER, Pair, our_ops

from .switched import CACHE, HYBRIDS, PADDED, Streamer, script

each_hybrid = pytest.mark.parametrize("kind", HYBRIDS)
needs_drafts = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_recurrent_states_to_keep"),
    reason="this transformers cannot roll a recurrent state back",
)


def made_telling(pair):
    """Constant norms would hide one taken for another, and a fast decay would hide a lost state."""
    for name, ours in pair.ours.named_parameters():
        if "norm" in name or "A_log" in name:
            ours.data += 0.2 * torch.randn_like(ours) - 4 * ("A_log" in name)
            pair.eager.get_parameter(name).data.copy_(ours)
    return pair


@pytest.fixture
def hybrid(switch):
    return lambda target, kind="qwen3_5_moe_text", *args, **settings: made_telling(
        switch(target, kind, *args, **settings)
    )


def fused_layers(pair):
    """Of the layers that `describe` calls fused, each ends its first half on `project_residual`."""
    calls = pair.spy(
        pair.module("decoder", "functional"), "project_residual", lambda *a, **_: a[1].data_ptr()
    )
    return lambda: len(set(calls))


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@each_hybrid
def test_every_layer_is_fused_and_replayed(native, hybrid, kind, packed):
    pair = hybrid(native, kind, packed)
    fused = fused_layers(pair)
    pair.check_greedy(new_tokens=24)
    pair.check_greedy(["1" * 70], 3)
    pair.check_greedy(["1"], 6)
    assert fused() >= 3
    described = pair.lanewise.describe(pair.ours)
    assert described["unfused"] == {} and list(described["stock"]) == ["model.embed_tokens"]
    assert described["lanewise"]["model.layers.0.linear_attn"] == "delta net"


def test_on_every_target(target, hybrid):
    hybrid(target).check_greedy(["011111"], 3)


def test_more_rows_than_the_fused_ops_take(native, hybrid):
    pair = hybrid(native)
    fused = fused_layers(pair)
    pair.check_greedy(["011"] * 4 + ["111"] * 5)
    assert fused() == 0


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
def test_adapters(native, hybrid, kind):
    peft = pytest.importorskip("peft")
    pair, targets = hybrid(native, kind), r".*\.(in_proj_\w+|out_proj)"
    for model in (pair.ours, pair.eager):
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), model)
    pair.eager.load_state_dict(pair.ours.state_dict())
    pair.check_greedy()
    assert list(pair.lanewise.describe(pair.ours)["unfused"]) == ["model.layers.0", "model.layers.2"]


@pytest.mark.parametrize("ending", ["length", "end token"])
def test_the_next_turn_continues_the_cache(native, hybrid, ending):
    """After an end token, the step that was queued ahead must leave no trace in the states."""
    pair = hybrid(native)
    mask = pair.padding(*PADDED)
    prompt = pair.tokens(*mask.shape)
    options = {"attention_mask": mask, "eos_token_id": 2, **script(7, [5, 6, 7, 2], [8, 9, 4, 2])}
    options |= {"max_new_tokens": 4 if ending == "length" else 9, "return_dict_in_generate": True}
    output, eager = (model.generate(prompt, **options) for model in (pair.ours, pair.eager))
    cache = output[CACHE]
    assert cache.get_seq_length() == eager[CACHE].get_seq_length() == 10 and pair.steps == [1] * 3
    for ours, theirs in zip(cache.layers[::2], eager[CACHE].layers[::2], strict=True):
        for name in ("conv_states", "recurrent_states"):
            state = getattr(ours, name)[0]
            pair.assert_close(state, getattr(theirs, name)[0])
            assert state.untyped_storage().nbytes() == state.nbytes

    text, mask = (
        torch.cat([output.sequences, pair.tokens(2, 2)], 1),
        torch.nn.functional.pad(mask, (0, 6), value=1),
    )
    stock_cache = copy.deepcopy(cache)
    pair.check_logits(pair.generate(text, 4, attention_mask=mask, **{CACHE: cache}), mask)
    assert pair.steps == [1] * 6 and len(pair.captures) == 1
    pair.lanewise.unregister_transformers(pair.ours)
    pair.check_logits(pair.generate(text, 2, attention_mask=mask, **{CACHE: stock_cache}), mask)


def test_an_exception_leaves_the_cache_usable(native, hybrid):
    def interrupt():
        raise KeyboardInterrupt

    pair, streamer = hybrid(native), Streamer(interrupt)
    cache = transformers.DynamicCache(config=pair.ours.config)
    with pytest.raises(KeyboardInterrupt):
        pair.generate(pair.tokens(1, 7), 9, streamer=streamer, **{CACHE: cache})
    text = torch.cat([chunk.view(1, -1) for chunk in streamer.chunks], 1).to(pair.device)
    assert cache.get_seq_length() == text.shape[1] - 1
    pair.check_logits(pair.generate(text, 3, **{CACHE: cache}), torch.ones_like(text))


def test_the_model_s_own_step_takes_over_midway(native, hybrid):
    pair = hybrid(native)
    streamer = Streamer(lambda: pair.ours.model.norm.register_forward_hook(lambda *_: None))
    output = pair.generate(pair.tokens(1, 7), 7, streamer=streamer)
    pair.check_logits(output, torch.ones(1, 7, dtype=torch.int64))
    assert pair.steps == [1] * 2 and output[CACHE].get_seq_length() == 13


@pytest.mark.parametrize(
    "options", [{"prefill_chunk_size": 3}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_other_ways_to_generate(native, hybrid, options):
    pair = hybrid(native)
    mask = pair.padding(*PADDED)
    output = pair.generate(pair.tokens(2, 7), 3, attention_mask=mask, disable_compile=True, **options)
    pair.check_logits(output, mask)


def test_beam_search(cpu, hybrid):
    pair = hybrid(cpu)
    pair.check_generation(pair.padding(*PADDED), 4, num_beams=2)


@needs_drafts
@pytest.mark.parametrize("prompt", [[5, 6, 7, 8, 5, 6, 7, 9, 5, 6], [5, 5]], ids=len)
def test_drafts_that_are_rolled_back(native, hybrid, prompt):
    pair, prompt = hybrid(native), torch.tensor([prompt], device=native.device)
    output = pair.generate(prompt, 10, prompt_lookup_num_tokens=3)
    pair.check_logits(output, torch.ones_like(prompt))
    assert "to check drafts" in pair.why_not


def test_a_gradient_runs_the_model_s_own_code(cpu, hybrid):
    pair = hybrid(cpu, "qwen3_5_text")
    tokens = pair.tokens(2, 9)
    assert our_ops(lambda: pair.check(tokens))["delta_net"] == 2

    def train():
        for model in (pair.ours, pair.eager):
            with torch.enable_grad():
                model(tokens, labels=tokens).loss.backward()

    assert "delta_net" not in our_ops(train)
    for ours, eager in zip(
        *(model.model.layers[0].parameters() for model in (pair.ours, pair.eager)), strict=True
    ):
        pair.assert_close(ours.grad, eager.grad)


def test_a_state_that_needs_a_gradient_gets_it(cpu, hybrid):
    pair, gradients = hybrid(cpu, "qwen3_5_text"), []
    prompt, text = pair.tokens(2, 1, 5)
    for model in (pair.ours, pair.eager):
        cache = model.requires_grad_(False)(prompt)[CACHE]
        learned = cache.layers[0].recurrent_states[0].requires_grad_()
        cache.update_recurrent_state = lambda *_: None  # It would write in place.
        with torch.enable_grad():
            gradients += torch.autograd.grad(model(text, **{CACHE: cache}).logits.square().sum(), learned)
    pair.assert_close(*gradients)


def test_a_prompt_leaves_the_cache_s_layer_as_transformers_does(native, hybrid):
    pair = hybrid(native)
    prompt = pair.tokens(2, 3)
    ours, stock = (vars(model(prompt)[CACHE].layers[0]) for model in (pair.ours, pair.eager))
    for name in ("conv_states", "recurrent_states"):
        pair.assert_close(ours.pop(name)[0], stock.pop(name)[0])
    assert ours == stock | {"dtype": pair.ours.dtype}


def test_decay_parameters_may_stay_in_f32(native, hybrid):
    pair = hybrid(native)
    pair.ours.bfloat16()
    for name, parameter in pair.ours.named_parameters():
        parameter.data = parameter.data.float() if name.endswith(("A_log", "dt_bias")) else parameter.data
    assert our_ops(lambda: pair.ours(pair.tokens(1, 5)))["delta_net"] == 2
    assert list(pair.lanewise.describe(pair.ours)["stock"]) == ["model.embed_tokens"]


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"linear_conv_kernel_dim": 3}, "width 4"), ({"linear_key_head_dim": 12}, "head sizes")],
)
def test_a_net_that_the_op_does_not_take(native, hybrid, settings, why):
    pair = hybrid(native, "qwen3_5_text", **settings)
    pair.check_greedy(why_not="recurrent layer that runs its own code")
    assert why in pair.lanewise.describe(pair.ours)["stock"]["model.layers.0.linear_attn"]


def test_another_kind_of_recurrent_layer_keeps_its_own_step(native, switch):
    pair = switch(native, "lfm2", layer_types=["conv", "full_attention"])
    pair.check_greedy(["1111"], why_not="other states than a delta net's")


def test_autocast(native, hybrid):
    hybrid(native).check_autocast()


def test_compiling(cpu, hybrid):
    pair = hybrid(
        cpu, "qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    )
    pair.ours.compile(fullgraph=True, backend="eager")
    pair.check(pair.tokens(1, 3), use_cache=False)


def test_offloading(cpu, hybrid):
    pair = hybrid(cpu, "qwen3_5_text")
    pytest.importorskip("accelerate").cpu_offload(pair.ours, "cpu")
    pair.check(pair.tokens(1, 5))


def test_a_hook_on_the_gated_norm_is_called(cpu, hybrid):
    pair = hybrid(cpu)
    for model in (pair.ours, pair.eager):
        model.model.layers[0].linear_attn.norm.register_forward_hook(lambda _, __, out: 2 * out)
    pair.check(pair.tokens(1, 5))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_side_of_a_vision_model(native, monkeypatch, kind):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
    settings = {"text_config": DECODER | HYBRIDS[f"{kind}_text"] | {"initializer_range": 0.15}}
    settings |= {"vision_config": vision, "image_token_id": 1, "video_token_id": 2}
    pair = made_telling(Pair(native, kind, settings, transformers.AutoModelForImageTextToText))
    pair.lanewise.register_transformers(model=pair.ours)
    session, captures = pair.lanewise.transformers_support.generation.session.Session, []
    capture = session._capture
    monkeypatch.setattr(session, "_capture", lambda *args: captures.append(1) or capture(*args))

    mask = pair.padding(*PADDED)
    for _ in range(2):
        pair.check_generation(mask, 4, suppress_tokens=[1, 2])
    prompt = pair.tokens(2, 7)
    prompt[:, 4:6] = 1
    monkeypatch.setattr(pair, "tokens", lambda *_: prompt)
    images = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 2, 4]] * 2)}
    images = {name: each.to(pair.device) for name, each in images.items()}
    pair.check_generation(mask, 4, suppress_tokens=[1, 2], mm_token_type_ids=(prompt == 1).int(), **images)
    described = pair.lanewise.describe(pair.ours)
    assert described["why_not_replayed"] in (None, "the CPU has no graphs") and described["unfused"] == {}
    assert len(captures) == 1
