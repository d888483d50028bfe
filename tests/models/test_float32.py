"""An f32 model keeps f32's precision on our attention, on a GPU too."""

import pytest
import torch

from .test_fallbacks import loss_and_gradients
from .tiny import build, our_ops


def assert_close(ours, eager):
    for mine, theirs in zip(ours, eager, strict=True):
        assert (mine - theirs).norm() <= 2e-5 * theirs.norm()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_training_by_name(target, kind):
    target.lanewise.register_transformers()
    eager, model = (
        build(kind).to(target.device),
        build(kind, attn_implementation="lanewise").to(target.device),
    )
    tokens, results = target.randint(3, 97, 2, 9, dtype=torch.int64), []
    ops = our_ops(lambda: results.extend(loss_and_gradients(model, tokens)))
    assert ops["flash_attn_func"] == ops["flash_attn_backward"] == model.config.num_hidden_layers
    loss, gradients = loss_and_gradients(eager, tokens)
    assert_close([results[0], *results[1]], [loss, *gradients])


def test_a_switched_model_generates_as_eager_does(native):
    eager, model = (build("qwen3_moe").to(native.device) for _ in range(2))
    native.lanewise.register_transformers(model=model)
    assert native.lanewise.describe(model)["lanewise"]["model.layers.0.self_attn"] == "attention"
    prompt = native.randint(3, 97, 2, 5, dtype=torch.int64)
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    options["attention_mask"] = native.tensor([[0, 0, 1, 1, 1], [1] * 5], torch.int64)
    results = []
    assert our_ops(lambda: results.extend(model.generate(prompt, **options).logits))["flash_attn_func"]
    assert_close(results, eager.generate(prompt, **options).logits)


def test_a_dtype_that_the_step_lacks_runs_without_it(native):
    eager, model = (build("llama").to(native.device, torch.float64) for _ in range(2))
    native.lanewise.register_transformers(model=model)
    prompt = native.randint(3, 97, 1, 5, dtype=torch.int64)
    ours, theirs = (each.generate(prompt, max_new_tokens=4, do_sample=False) for each in (model, eager))
    assert ours.equal(theirs)
    assert "torch.float64" in native.lanewise.describe(model)["why_not_replayed"]
