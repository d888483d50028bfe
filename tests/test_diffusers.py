"""Tiny diffusers models on our SDPA, and its flash backends on our functions, against stock."""

import copy
from importlib.util import find_spec

import pytest
import torch

from tests.models.tiny import our_ops
from tests.support.attention_gradients import relative_error

pytestmark = pytest.mark.skipif(not find_spec("diffusers"), reason="needs diffusers")


def tiny_flux():
    """A model, and a function that runs it on fixed inputs. Its heads have 12 channels, which we pad."""
    from diffusers import FluxTransformer2DModel

    widths = {
        "in_channels": 4,
        "attention_head_dim": 12,
        "joint_attention_dim": 8,
        "pooled_projection_dim": 8,
    }
    model = FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=2, axes_dims_rope=(4, 4, 4), **widths
    )
    inputs = {
        "hidden_states": torch.randn(2, 36, 4),
        "encoder_hidden_states": torch.randn(2, 7, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(6, (36, 3)),
        "txt_ids": torch.zeros(7, 3),
    }
    return model, lambda model: model(**{name: x.to(model.dtype) for name, x in inputs.items()}).sample


def tiny_pixart():
    """Its cross-attention masks the prompt's padding."""
    from diffusers import PixArtTransformer2DModel

    model = PixArtTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=1, cross_attention_dim=16, sample_size=8
    )
    image, prompt, mask = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16), torch.ones(2, 5).tril(2)
    return (
        model,
        lambda model: (
            model(
                image.to(model.dtype),
                prompt.to(model.dtype),
                torch.tensor([3, 500]),
                encoder_attention_mask=mask,
            ).sample
        ),
    )


def output_and_gradient(model, run):
    out = run(model)
    gradients = torch.autograd.grad(out.square().sum(), list(model.parameters()))
    return out, torch.cat([gradient.flatten() for gradient in gradients])


def assert_follows_stock(make, switch, op):
    model, run = make()
    expected, actual = output_and_gradient(copy.deepcopy(model).double(), run), []
    switch(model)
    assert our_ops(lambda: actual.extend(output_and_gradient(model, run)))[op] == 2
    assert max(map(relative_error, actual, expected)) < 1e-4


@pytest.fixture
def use_our_sdpa(cpu, monkeypatch):
    ours = cpu.lanewise.scaled_dot_product_attention
    return lambda *_: monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)


@pytest.mark.parametrize("make", [tiny_flux, tiny_pixart])
def test_a_transformer_on_our_sdpa(use_our_sdpa, make):
    assert_follows_stock(make, use_our_sdpa, "flash_attn_func")


@torch.no_grad()
def test_a_vae_on_our_sdpa(use_our_sdpa):
    from diffusers import AutoencoderKL

    with torch.device("meta"):  # Its 512 channels are one head, as in Stable Diffusion.
        vae = AutoencoderKL(block_out_channels=(512,), layers_per_block=0)
    vae.to_empty(device="cpu")
    for parameter in vae.parameters():
        parameter.uniform_(-1, 1).mul_(2 * parameter[0].numel() ** -0.5)
    image, actual = torch.randn(1, 3, 6, 6), []
    expected = vae(image).sample
    use_our_sdpa()
    assert our_ops(lambda: actual.append(vae(image).sample))["flash_attn_func"] == 2
    assert relative_error(actual[0], expected.double()) < 1e-4


@pytest.mark.parametrize(
    ("backend", "op"), [("flash", "flash_attn_func"), ("flash_varlen", "flash_attn_varlen_func")]
)
def test_the_flash_backends_on_our_functions(cpu, monkeypatch, backend, op):
    from diffusers.models import attention_dispatch

    monkeypatch.setattr(attention_dispatch, op, getattr(cpu.lanewise, op))
    monkeypatch.setattr(attention_dispatch, "_CAN_USE_FLASH_ATTN", True)
    assert_follows_stock(tiny_flux, lambda model: model.set_attention_backend(backend), op)
