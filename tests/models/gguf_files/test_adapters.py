"""A model from a GGUF file takes adapters."""

import pytest
import torch

from benchmarks.settings import GGUF_MODELS

from ..test_expert_adapters import BOTH
from ..test_packed_adapters import adapt, lora, loss_and_gradients
from .contents import Contents


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_lora_on_the_experts_trains_as_on_the_expanded_file(load, name):
    contents, config = Contents.random(name), {"target_modules": [], "target_parameters": BOTH}
    ours, dense = (
        loss_and_gradients(adapt(load(each), lora(**config))) for each in (contents, contents.expanded())
    )
    assert ours[1]
    torch.testing.assert_close(ours, dense, rtol=1e-3, atol=1e-4)
