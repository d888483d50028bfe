import pytest
import torch


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def accelerator():
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # Any Trainer leaves one.
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
