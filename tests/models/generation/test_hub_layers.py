"""Models that have transformers' default Hub layers, as `from_pretrained` leaves them on a GPU."""

import copy
from types import MethodType

import accelerate.hooks
import kernels
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from tests.models.tiny import needs_kernels, our_ops

pytestmark = needs_kernels
NAMES = ("RMSNorm", "RMSNormGated", "SiLU", "rotary_pos_emb", "chunk_gated_delta_rule")


@pytest.fixture
def hub(native, monkeypatch):
    """Mock layers for the test's device. They note their calls and, like the real ones, refuse a probe."""
    from kernels._internals.layer import layer as loader

    calls = []

    def load(repository, cls):
        def forward(self, *args, **kwargs):
            if not is_open:
                raise RuntimeError("this layer takes only GPU tensors")
            calls.append(cls.kernel_layer_name)
            return cls.forward(self, *args, **kwargs)

        forward.__module__ = native.lanewise.layers.__name__  # Any package that `kernels` has loaded.
        return type("Layer", (torch.nn.Module,), {"forward": forward, "can_torch_compile": True})

    def kernelize(model, *, opened=False):
        nonlocal is_open
        is_open = opened
        model.set_use_kernels(True)
        return calls

    is_open = False
    device = "rocm" if torch.version.hip and native.device != "cpu" else native.device
    mapping = {
        name: {device: kernels.LayerRepository("mock/layers", layer_name=name, version=1)} for name in NAMES
    }
    monkeypatch.setattr(loader, "_get_layer_memoize", load)
    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda: None)
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        yield kernelize


def before_switching(pair):
    pair.lanewise.unregister_transformers(pair.ours)
    return pair.ours


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "qwen3_5_moe_text"])
def test_they_change_nothing_in_a_switched_model(native, switch, hub, kind):
    pair = switch(native, kind)
    expected = pair.lanewise.describe(pair.ours)
    hub(before_switching(pair))
    pair.lanewise.register_transformers(model=pair.ours)
    for model in (pair.ours, pair.ours.train().eval(), copy.deepcopy(pair.ours).train().eval()):
        assert pair.lanewise.describe(model) == expected and not expected["unfused"]
    pair.check_greedy()


def test_under_accelerate_s_hooks(native, switch, hub):
    pair = switch(native, "llama")
    accelerate.hooks.attach_align_device_hook(before_switching(pair), execution_device=pair.device)
    hub(pair.ours)
    pair.lanewise.register_transformers(model=pair.ours)
    pair.check_greedy()


def test_experts_that_are_packed_first_are_still_fused(native, switch, hub):
    pair = switch(native, "qwen3_moe")
    hub(before_switching(pair))
    pair.pack("nvfp4")
    pair.lanewise.register_transformers(model=pair.ours)
    assert not pair.lanewise.describe(pair.ours)["unfused"]
    pair.check_greedy()


def test_a_change_of_mode_keeps_our_layers_where_the_hub_has_none(native, switch, hub):
    pair = switch(native, "llama")
    tokens = pair.tokens(1, 12)
    expected = our_ops(lambda: pair.ours(tokens))
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        hub(pair.ours)
        pair.ours.train().eval()
    assert our_ops(lambda: pair.ours(tokens)) == expected and expected["rms_norm"]


def test_training_keeps_the_layers_that_we_have_no_kernel_for(native, switch, hub):
    pair = switch(native, "qwen3_5_text")
    calls = hub(pair.ours, opened=True)
    with torch.enable_grad():
        pair.ours.train()(pair.tokens(1, 5))
    assert set(calls) == {"chunk_gated_delta_rule"}


def test_switching_back_restores_them(native, switch, hub):
    pair = switch(native, "llama")
    calls = hub(pair.ours, opened=True)
    before_switching(pair)(pair.tokens(1, 5))
    assert set(calls) == {"RMSNorm", "SiLU", "rotary_pos_emb"}


def test_those_of_a_kernel_config_stay(native, switch, hub):
    pair = switch(native, "llama")
    calls = hub(before_switching(pair), opened=True)
    pair.ours.kernel_config = transformers.KernelConfig({})
    pair.lanewise.register_transformers(model=pair.ours)
    pair.check_greedy(why_not="other code has replaced")
    assert "RMSNorm" in calls


def test_a_forward_that_was_put_over_one_stays(native, switch, hub):
    pair = switch(native, "llama")
    hub(before_switching(pair))
    norm = pair.ours.model.norm
    norm.forward = MethodType(lambda _, x: x * 0, norm)
    pair.lanewise.register_transformers(model=pair.ours)
    assert not pair.ours(pair.tokens(1, 3)).logits.any()
