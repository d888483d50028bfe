"""A model that changes never meets a stale graph, and one that no graph can serve runs its own step."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.models.llama import modeling_llama as llama

from .switched import CACHE, PADDED, Streamer


def adapt(pair, *names):
    """Gives both models the same random adapters."""
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    config.task_type = "CAUSAL_LM"
    for side in ("ours", "eager"):
        torch.manual_seed(1)
        model = peft.get_peft_model(getattr(pair, side), copy.deepcopy(config), names[0])
        for name in names[1:]:
            model.add_adapter(name, copy.deepcopy(config))
        setattr(pair, side, model.eval())


def down(model):
    return model.model.layers[1].mlp.down_proj


def replace_module(model):
    layers = model.model.layers
    layers[1].mlp = copy.deepcopy(layers[0].mlp)


CHANGES = {
    "data": lambda model: setattr(down(model).weight, "data", -down(model).weight.data),
    "parameter": lambda model: setattr(down(model), "weight", torch.nn.Parameter(-down(model).weight)),
    "buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq / 3),
    "number": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "module": replace_module,
}


def test_a_write_in_place_needs_no_new_graph(pair):
    pair.check_greedy()
    for model in (pair.ours, pair.eager):
        down(model).weight.data.neg_()
    pair.check_greedy()
    assert len(pair.captures) == 1


def test_changes_between_calls(pair):
    pair.check_greedy()
    for count, change in enumerate(CHANGES.values(), 2):
        change(pair.ours), change(pair.eager)
        pair.check_greedy()
        assert len(pair.captures) == count


def test_a_new_object_at_an_old_address_is_a_change(cpu, switch):
    pair = switch(cpu)
    watch, fingerprints = pair.module("watch").Watch, []
    for _ in range(4):
        pair.ours.function = None
        pair.ours.function = lambda: None
        fingerprints.append(watch(pair.ours).fingerprint)
    assert all(fingerprints.count(each) == 1 for each in fingerprints)


@pytest.mark.parametrize(
    "change",
    [
        *CHANGES.values(),
        lambda model: setattr(down(model), "added", None),
        lambda model: vars(down(model)).update(renamed=vars(down(model)).pop("in_features") + 1),
        lambda model: down(model).register_forward_hook(print),
        lambda model: model.config.layer_types.reverse(),
        lambda model: model.train(),
    ],
    ids=[*CHANGES, "added", "renamed", "hook", "config", "mode"],
)
def test_the_check_at_each_step_sees_what_the_fingerprint_does(cpu, switch, change):
    pair = switch(cpu, "qwen3")
    watch = pair.module("watch").Watch
    before = watch(pair.ours)
    assert before.is_untouched() and watch(pair.ours).fingerprint == before.fingerprint
    change(pair.ours)
    assert not before.is_untouched() and watch(pair.ours).fingerprint != before.fingerprint


def test_moving_and_packing(pair):
    pair.check_greedy()
    dtype = pair.ours.dtype
    pair.ours.to("cpu", torch.float64)
    occupied = [torch.zeros_like(each, dtype=dtype, device=pair.device) for each in pair.ours.parameters()]
    pair.ours.to(pair.device, dtype)
    pair.check_greedy()
    pair.pack()
    pair.check_greedy()
    assert len(pair.captures) == 3 and not any(each.any() for each in occupied)


def test_lora_between_calls(pair):
    pair.check_greedy()
    adapt(pair, "first", "second")
    pair.check_greedy()
    assert len(pair.lanewise.describe(pair.ours)["unfused"]) == 2
    pair.check_greedy()
    assert len(pair.captures) == 2
    with pair.ours.disable_adapter(), pair.eager.disable_adapter():
        pair.check_greedy()
    for method, *arguments in (("set_adapter", "second"), ("merge_adapter",), ("unmerge_adapter",)):
        for model in (pair.ours, pair.eager):
            getattr(model, method)(*arguments)
        pair.check_greedy()
    pair.ours = pair.ours.merge_and_unload()
    pair.check_greedy()
    assert len(pair.captures) == 7 and pair.lanewise.describe(pair.ours)["unfused"] == {}


def test_lora_on_packed_weights(native, switch):
    pair = switch(native, packed=True)
    adapt(pair, "first")
    pair.check_greedy()


def calling(way, act):
    """Options under which `generate` calls `act` once, in its third step."""

    def process(input_ids, scores):
        if input_ids.shape[1] == 9:
            act()
        return scores

    def stop(input_ids, scores):
        return process(input_ids[:, 1:], torch.zeros_like(input_ids[:, 0], dtype=torch.bool))

    ways = {"streamer": Streamer(act), "logits_processor": [process], "stopping_criteria": [stop]}
    return {way: ways[way]}


@pytest.mark.parametrize(
    ("way", "change"),
    [
        ("streamer", lambda model: model.set_adapter("second")),
        ("streamer", lambda model: model.merge_adapter()),
        ("streamer", lambda model: CHANGES["data"](model.get_base_model())),
        ("logits_processor", lambda model: model.base_model.disable_adapter_layers()),
        ("stopping_criteria", lambda model: model.set_adapter("second")),
    ],
    ids=["switch", "merge", "weight", "disable", "switch in a criterion"],
)
def test_a_change_from_a_callback(pair, way, change):
    adapt(pair, "first", "second")
    ours, eager = (calling(way, lambda model=model: change(model)) for model in (pair.ours, pair.eager))
    pair.check_generation(pair.padding(*PADDED), 6, ours, **eager)
    assert pair.steps == [1] * 5 and len(pair.captures) == 2


def test_unregistering_from_a_callback(pair):
    streamer = Streamer(lambda: pair.lanewise.unregister_transformers(pair.ours))
    pair.check_generation(pair.padding(*PADDED), 6, {"streamer": streamer})
    assert pair.steps == [1] * 2
    pair.check_greedy(why_not="not switched")
    pair.lanewise.register_transformers(model=pair.ours)
    pair.check_greedy()


@pytest.mark.parametrize("where", ["after", "before", "all modules"])
def test_a_hook_is_called_at_every_step(pair, where):
    pair.check_greedy()
    layer, calls = down(pair.ours), []
    register = {
        "after": layer.register_forward_hook,
        "before": layer.register_forward_pre_hook,
        "all modules": torch.nn.modules.module.register_module_forward_hook,
    }[where]
    with register(lambda module, *_: calls.append(module)):
        pair.check_greedy(why_not="forward hook")
    assert calls.count(layer) == 4
    pair.check_greedy()


def test_only_transformers_idle_hooks_are_let_through(cpu, switch):
    def reduce(module, inputs, output):
        return 2 * output

    pair, reduce.__module__ = switch(cpu), "transformers.integrations.tensor_parallel"
    for model in (pair.ours, pair.eager):
        down(model).register_forward_hook(reduce)
    pair.check_greedy(why_not="forward hook")


def test_offloading(pair):
    pair.check_greedy()
    accelerate.cpu_offload(pair.ours.model.layers[1], pair.device)
    pair.check_greedy(why_not="is offloaded")


@pytest.mark.parametrize("has_fused_loss", [False, True])
def test_a_trainer_s_mixed_precision_until_it_is_unwrapped(cpu, switch, accelerator, has_fused_loss):
    pair = switch(cpu)
    if has_fused_loss:
        cpu.lanewise.fuse_loss_(pair.ours)
    accelerator.prepare_model(pair.ours)
    pair.generate(pair.tokens(1, 5), 3)
    assert "unwrap_model(model, keep_fp32_wrapper=False)" in pair.why_not and not pair.steps
    accelerator.unwrap_model(pair.ours, keep_fp32_wrapper=False)
    pair.check_greedy()


def test_the_caller_s_own_module_is_called_at_every_step(pair):
    calls = []

    class Recorder(torch.nn.SiLU):
        def forward(self, x):
            calls.append(x.shape[1])
            return super().forward(x)

    pair.ours.model.layers[0].mlp.act_fn = Recorder()
    pair.check_greedy(why_not=f"model.layers.0.mlp.act_fn has a forward from {__name__}")
    assert calls[:4] == [7, 1, 1, 1]


def _count(module, x):
    module.calls = getattr(module, "calls", 0) + 1


@pytest.mark.parametrize("inference_mode", [False, True], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize(
    ("act", "why_not"),
    [
        (lambda module, x: x.sum().item(), "between the host and the device"),
        (lambda module, x: bool(x.any()), "between the host and the device"),
        (lambda module, x: x[x > 0], "between the host and the device"),
        (_count, "changes its own attributes"),
    ],
    ids=["item", "branch", "boolean index", "state"],
)
def test_what_a_model_does_in_its_step(native, switch, monkeypatch, act, why_not, inference_mode):
    pair, own = switch(native), llama.LlamaRotaryEmbedding.forward

    def forward(module, x, *args, **kwargs):
        act(module, x)
        return own(module, x, *args, **kwargs)

    forward.__module__ = llama.__name__
    monkeypatch.setattr(llama.LlamaRotaryEmbedding, "forward", forward)
    with torch.inference_mode(inference_mode):
        pair.check_greedy(why_not=why_not)


def test_a_failed_capture_is_not_tried_again(native, switch):
    pair = switch(native, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    for _ in range(2):
        pair.check_greedy(why_not="between the host and the device")
    assert len(pair.captures) == 1


def test_dropout_draws_what_it_draws_in_stock(cpu, switch):
    pair, texts = switch(cpu), []
    prompt = pair.tokens(2, 4)
    for model in (pair.ours, pair.eager):
        model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Dropout())
        torch.manual_seed(1)
        texts.append(model.generate(prompt, max_new_tokens=6))
    assert texts[0].equal(texts[1]) and "draws random numbers" in pair.why_not


@pytest.mark.parametrize(
    ("kind", "settings", "why_not"),
    [
        ("llama4_text", {}, "its step raised"),  # It reads the mask, to find its chunks.
        ("zaya", {}, "its cache has a"),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64}, "reads the cache's length"),
        ("diffllama", {}, "other keys than those that it caches"),
        ("llama", {"head_dim": 12}, "head size of 12"),
    ],
)
def test_models_that_keep_their_own_step(native, switch, kind, settings, why_not):
    switch(native, kind, **settings).check_greedy(why_not=why_not)


def test_threads_take_turns_at_every_token(pair):
    masks, turn = [pair.padding(*rows) for rows in (PADDED, ("0111", "0011"))], threading.Barrier(2)
    prompts = [pair.tokens(*mask.shape) for mask in masks]

    def wait(input_ids, scores):
        turn.wait(60)
        return scores

    def run(prompt, mask):
        return pair.generate(prompt, 6, attention_mask=mask, logits_processor=[wait])

    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            for output, mask in zip(list(pool.map(run, prompts, masks)), masks, strict=True):
                pair.check_logits(output, mask)
    assert pair.steps == [1] * 20 and len(pair.captures) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_graphs_of_its_own(pair, duplicate):
    pair.check_greedy()
    original, pair.ours = pair.ours, duplicate(pair.ours)
    down(original).weight.data.zero_()
    pair.check_greedy()
    assert len(pair.captures) == 2


@pytest.mark.parametrize("ending", ["replayed", "refused", "raised"])
def test_a_call_keeps_nothing_alive(pair, ending):
    def fail():
        raise ZeroDivisionError

    pair.generate(pair.tokens(1, 3), 3)  # Lazy imports hold their callers' frames until a collection.
    gc.collect(1)
    gc.disable()
    try:
        cache, buffers = transformers.DynamicCache(config=pair.ours.config), []
        streamer = Streamer(fail if ending == "raised" else None)
        pair.spy(streamer, "put", lambda _: buffers.extend(storages(weak_cache())))
        weak_cache, mask = weakref.ref(cache), pair.padding("1011" if ending == "refused" else "0111")
        with contextlib.suppress(ZeroDivisionError):
            pair.generate(pair.tokens(1, 4), 5, attention_mask=mask, streamer=streamer, **{CACHE: cache})
        del cache
        assert weak_cache() is None and buffers and all(each.expired() for each in buffers)

        weight = StorageWeakRef(down(pair.ours).weight.untyped_storage())
        CHANGES["parameter"](pair.ours)
        assert weight.expired()
        model, pair.ours = weakref.ref(pair.ours), None
        assert model() is None
    finally:
        gc.enable()


def storages(cache):
    return [StorageWeakRef(layer.keys.untyped_storage()) for layer in cache.layers if layer.is_initialized]
