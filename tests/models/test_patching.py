"""A switched or fused model can be undone, copied, freed and wrapped by other libraries."""

import copy
import functools
import gc
import inspect
import io
import itertools
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch.nn.utils import parametrize

from .tiny import build, needs_kernels, our_ops

TOKENS = torch.arange(3, 9)[None]
KERNELS = {"flash_attn_func", "moe_route", "moe_experts", "rms_norm", "dense_matmul"}


def changed(lanewise, kind="qwen3_moe", **options):
    model = build(kind, **options)
    lanewise.register_transformers(model=model)
    return lanewise.fuse_loss_(model)


def attributes(model):
    """Of every module, and of those in which `kernels` wraps functions."""
    modules = dict(model.named_modules())
    for name, module in list(modules.items()):
        modules |= {f"{name}.{key}": value for key, value in vars(module).get("_kernel_funcs", {}).items()}
    return {name: (set(vars(module)), len(module._forward_pre_hooks)) for name, module in modules.items()}


def assert_matches_stock(model, stock):
    torch.testing.assert_close(model(TOKENS).logits, stock(TOKENS).logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(model(TOKENS, labels=TOKENS).loss, stock(TOKENS, labels=TOKENS).loss)


def assert_is_ours(model, stock):
    assert set(our_ops(lambda: model(TOKENS))) >= KERNELS
    assert model(TOKENS, labels=TOKENS).logits is None
    assert_matches_stock(model, stock)


def assert_is_stock(model, stock):
    assert not our_ops(lambda: model(TOKENS, labels=TOKENS))
    assert model(TOKENS, labels=TOKENS).logits.equal(stock(TOKENS).logits)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_unregistering_leaves_no_trace(lanewise, attention):
    stock, model = (
        build("qwen3_moe", attn_implementation=attention),
        changed(lanewise, attn_implementation=attention),
    )
    lanewise.register_transformers(model=lanewise.fuse_loss_(model))  # Twice is as once.
    assert_is_ours(model, stock)
    lanewise.unregister_transformers(model)
    assert attributes(model) == attributes(stock)
    assert model.config._attn_implementation == attention
    assert_is_stock(model, stock)


def test_unregistering_a_model_that_was_loaded_by_name_gives_the_defaults(lanewise):
    lanewise.register_transformers()
    model = build("qwen3_moe", attn_implementation="lanewise", experts_implementation="lanewise")
    lanewise.unregister_transformers(model)
    assert_is_stock(model, build("qwen3_moe", attn_implementation=None, experts_implementation=None))


@needs_kernels
@pytest.mark.parametrize("pack_first", [False, True])
def test_a_dequantized_model_is_still_switched(lanewise, pack_first):
    model = build("qwen3_moe") if pack_first else changed(lanewise)
    lanewise.quantize_(model, progress=False)
    if pack_first:
        lanewise.register_transformers(model=model)
    lanewise.dequantize_(model)
    assert list(lanewise.describe(model)["stock"]) == ["model.embed_tokens"]
    with torch.enable_grad():
        model(TOKENS, labels=TOKENS).loss.backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()


def test_unregistering_keeps_the_packing(lanewise):
    stock, model = build("qwen3_moe"), changed(lanewise)
    for each in (stock, model):
        lanewise.quantize_(each, progress=False)
    lanewise.unregister_transformers(model)
    assert set(our_ops(lambda: model(TOKENS))) == {"moe_experts", "linear"}
    assert model(TOKENS).logits.equal(stock(TOKENS).logits)


@pytest.mark.parametrize("parts", [("attn", "experts"), ("experts", "attn")])
def test_transformers_setters_switch_back(lanewise, parts):
    stock, model = build("qwen3_moe"), build("qwen3_moe")
    lanewise.register_transformers(model=model)
    for part in parts:
        assert "rms_norm" in our_ops(lambda: model(TOKENS))
        getattr(model, f"set_{part}_implementation")("eager")
        assert_matches_stock(model, stock)
    assert attributes(model) == attributes(stock)
    assert_is_stock(model, stock)


def test_switching_back_keeps_the_fused_loss(lanewise):
    model = changed(lanewise, "llama")
    model.set_attn_implementation("eager")
    assert set(our_ops(lambda: model(TOKENS, labels=TOKENS))) == {"vocab_ce_sweep", "cross_entropy_rows"}
    assert_matches_stock(model, build("llama"))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_stands_alone(lanewise, duplicate):
    stock, model = build("qwen3_moe"), changed(lanewise)
    twin = duplicate(model)
    for weight in model.parameters():
        weight.zero_()
    assert_is_ours(twin, stock)
    lanewise.unregister_transformers(twin)
    assert attributes(twin) == attributes(stock) and model(TOKENS, labels=TOKENS).logits is None


def test_another_process_needs_only_the_build_to_load_a_pickle(lanewise, tmp_path):
    torch.save((changed(lanewise), TOKENS, build("qwen3_moe")(TOKENS).logits), tmp_path / "model.pt")
    script = """if True:
        import sys, torch, tools.local
        tools.local.load()
        model, tokens, logits = torch.load(sys.argv[1], weights_only=False)
        torch.testing.assert_close(model(tokens).logits, logits, rtol=0, atol=1e-4)
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_the_weights_are_freed_at_once(lanewise, duplicate):
    model = duplicate(changed(lanewise))
    model(TOKENS, labels=TOKENS)
    weights = list(map(weakref.ref, model.parameters()))
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_threads_share_a_model(lanewise):
    stock, model = build("llama"), changed(lanewise, "llama")
    rows = torch.randint(3, 97, (3, 100, 1, 6), generator=torch.Generator().manual_seed(0))

    def work(model, number):
        # The last asks for logits while the others ask for a loss.
        return torch.stack([model(row, labels=row if number < 2 else None)[0] for row in rows[number]])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(torch.no_grad(work), [model] * 3, range(3)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(results, [work(stock, number) for number in range(3)], rtol=0, atol=1e-4)
    assert model.generate(TOKENS, max_new_tokens=3).equal(stock.generate(TOKENS, max_new_tokens=3))


def hook_every_module(model):
    for module in model.modules():
        add_hook_to_module(module, ModelHook())


def offload(model):
    accelerate.cpu_offload(model, "cpu")


@pytest.mark.parametrize("hook", [hook_every_module, offload])
@pytest.mark.parametrize("hook_first", [False, True])
@pytest.mark.parametrize("unhook_first", [False, True])
def test_accelerate_s_hooks(lanewise, hook, hook_first, unhook_first):
    stock, model = build("qwen3_moe"), build("qwen3_moe")
    steps = [hook, lambda model: lanewise.register_transformers(model=lanewise.fuse_loss_(model))]
    for step in steps if hook_first else reversed(steps):
        step(model)
    assert_is_ours(model, stock)
    if unhook_first:
        remove_hook_from_module(model, recurse=True)
        assert_is_ours(model, stock)
    lanewise.unregister_transformers(model)
    assert_is_stock(model, stock)


@pytest.mark.parametrize("order", ["fp", "pf", "fpf", "pfp", "wfp", "fpp"])
@pytest.mark.parametrize("undone", [False, True])
def test_accelerate_s_mixed_precision(lanewise, accelerator, order, undone):
    """The model is fused, prepared, and wrapped by other code, in that order."""

    def wrap(model):
        model.forward = functools.update_wrapper(functools.partial(type(model).forward, model), model.forward)

    def prepare(model):
        accelerator.prepare_model(model)

    stock, model = build("llama"), build("llama")
    for step in order:
        {"f": lanewise.fuse_loss_, "p": prepare, "w": wrap}[step](model)
    if undone:
        lanewise.unregister_transformers(model)
    for unwrap in (False, True):
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=not unwrap)
        output = model(TOKENS, labels=TOKENS)
        assert (output.logits is not None) == undone
        assert output.loss.item() == pytest.approx(stock(TOKENS, labels=TOKENS).loss.item(), abs=0.05)
        assert inspect.signature(model.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("prepare_first", [False, True])
def test_a_copy_of_a_prepared_model_stands_alone(lanewise, accelerator, prepare_first):
    model, steps = build("llama"), [accelerator.prepare, lanewise.fuse_loss_]
    for step in steps if prepare_first else reversed(steps):
        model = step(model)
    twin, expected = copy.deepcopy(model), model(TOKENS, labels=TOKENS).loss
    model.lm_head.weight.zero_()
    assert twin(TOKENS, labels=TOKENS).loss == expected
    twin = saved_and_loaded(accelerator.unwrap_model(twin, keep_fp32_wrapper=False))
    assert twin(TOKENS, labels=TOKENS).logits is None
    assert_matches_stock(twin, build("llama"))  # In f32 again.


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("switch_first", [False, True])
def test_parametrizations(lanewise, switch_first):
    stock, model = build("qwen3_moe"), changed(lanewise) if switch_first else build("qwen3_moe")
    names = ("mlp.gate", "self_attn.q_proj", "input_layernorm")
    layers = [
        each.model.layers[0].get_submodule(name) for each, name in itertools.product((stock, model), names)
    ]
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", Doubled())
    if not switch_first:
        lanewise.register_transformers(model=lanewise.fuse_loss_(model))
    assert our_ops(lambda: model(TOKENS))["moe_route"] == 2
    assert_is_ours(copy.deepcopy(model), stock)
    for layer in layers:
        parametrize.remove_parametrizations(layer, "weight")
    assert_is_ours(model, stock)


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_parametrized_experts_are_computed_once_for_each_call(lanewise, name):
    model, doubled, calls = changed(lanewise).requires_grad_(False), Doubled(), []
    parametrize.register_parametrization(model.model.layers[0].mlp.experts, name, doubled)
    doubled.register_forward_hook(lambda *_: calls.append(name))
    with torch.enable_grad():
        assert our_ops(lambda: model(TOKENS))["moe_experts"] == 2
    assert calls == [name]


@pytest.mark.parametrize("switch_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj"], "modules_to_save": ["gate", "norm"]},
        {"target_modules": [], "target_parameters": ["experts.down_proj", "gate.weight"]},
    ],
)
def test_lora_gets_stock_s_loss_and_gradients(lanewise, options, switch_first):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))

    def loss_and_gradients(model):
        with torch.enable_grad():
            loss = model(TOKENS, labels=TOKENS).loss
            return loss, torch.autograd.grad(
                loss, [each for each in model.parameters() if each.requires_grad]
            )

    stock, model = (
        adapted(build("qwen3_moe")),
        adapted(changed(lanewise) if switch_first else build("qwen3_moe")),
    )
    if not switch_first:
        lanewise.register_transformers(model=lanewise.fuse_loss_(model))
    torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(stock), rtol=1e-3, atol=1e-4)
    assert_is_ours(model, stock)
    lanewise.unregister_transformers(model)
    assert_is_stock(model, stock)


def test_a_compiled_forward(lanewise):
    torch.compiler.reset()
    model = changed(lanewise, "llama")
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    assert model(TOKENS, labels=TOKENS).logits is None
    assert_matches_stock(model, build("llama"))


@pytest.mark.parametrize("prepared", [False, True])
def test_accelerate_s_regional_compilation(lanewise, accelerator, prepared):
    """It runs a shallow copy, which has its own training flag and its own compiled layers."""
    torch.compiler.reset()
    model, graphs = changed(lanewise, "llama").train(), []
    model = accelerator.prepare(model) if prepared else model
    lanewise.fuse_loss_(model, logits_in_eval=True)
    compiled = accelerate.utils.compile_regions(model, backend=lambda graph, _: graphs.append(graph) or graph)
    output = compiled.eval()(TOKENS, labels=TOKENS)
    assert graphs and output.logits is not None
    assert output.loss.item() == pytest.approx(build("llama")(TOKENS, labels=TOKENS).loss.item(), abs=0.05)


def wrap_head(head):
    forward = head.forward
    head.forward = lambda x: forward(x) / 2


CHANGES_TO_THE_HEAD = {
    "hook": lambda head: head.register_forward_hook(lambda _, __, logits: logits / 2),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda _, args: (args[0] / 2,)),
    "forward": wrap_head,
}


@pytest.mark.parametrize("change", CHANGES_TO_THE_HEAD)
@pytest.mark.parametrize("offloaded", [False, True])
def test_a_change_to_the_head_counts_once_or_is_refused(lanewise, change, offloaded):
    stock, model = build("llama"), changed(lanewise, "llama")
    for each in (stock, model):
        CHANGES_TO_THE_HEAD[change](each.lm_head)
    if offloaded:
        offload(model)
    if offloaded or change == "forward":
        with pytest.raises(RuntimeError, match=r"fuse_loss_: .*the output head"):
            model(TOKENS, labels=TOKENS)
    else:
        assert_matches_stock(model, stock)


def test_a_layer_that_gets_a_new_class_runs_that(lanewise):
    class Halved(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) / 2

    stock, model = build("llama"), changed(lanewise, "llama")
    for each in (stock, model):
        each.model.layers[0].mlp.down_proj.__class__ = Halved
    assert_matches_stock(model, stock)
    assert_matches_stock(copy.deepcopy(model), stock)


def test_a_head_that_is_replaced_is_fused_too(lanewise):
    stock, model = build("llama"), changed(lanewise, "llama")
    for each in (stock, model):
        torch.manual_seed(0)
        each.set_output_embeddings(torch.nn.Linear(64, 97, bias=False))
    assert model(TOKENS, labels=TOKENS).logits is None
    assert_matches_stock(model, stock)


def test_the_trainer_gets_logits_only_when_it_predicts(lanewise, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 97, (4, 6))]
    options = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])

    def evaluate(model, compute_metrics):
        trainer = transformers.Trainer(model, options, eval_dataset=rows, compute_metrics=compute_metrics)
        return {
            key: value for key, value in trainer.evaluate().items() if key in ("eval_loss", "eval_logits")
        }

    def metrics(result):
        return {"logits": result.predictions.std().item()}

    # Granite divides its logits, and the fused loss takes that from it.
    stock, model, seen = build("granitemoe"), changed(lanewise, "granitemoe"), []
    stock.config.logits_scaling = model.config.logits_scaling = 3.0
    model.register_forward_hook(lambda _, __, output: seen.append(output.logits is not None))
    for each in (metrics, None):
        assert evaluate(model, each) == pytest.approx(evaluate(stock, each), abs=1e-4)
    assert seen == [True, False]
