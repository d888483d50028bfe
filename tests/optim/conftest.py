import importlib

import pytest
import torch


@pytest.fixture
def optim(lanewise):
    """Finds one of the optimizer's modules."""
    return lambda name: importlib.import_module(f"{lanewise.CPUAdamW.__module__.rpartition('.')[0]}.{name}")


@pytest.fixture
def staging(optim):
    return optim("staging")


@pytest.fixture
def chunks(optim):
    return optim("chunks")


PLACES = ["cpu", "cpu-strided"] + ["cuda", "cuda-strided"] * torch.cuda.is_available()


@pytest.fixture(params=PLACES)
def place(request, chunks, monkeypatch):
    """Makes parameters. All but plain CPU ones go through the staging buffers, here in many chunks."""
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1000)
    device, _, strided = request.param.partition("-")

    def place(tensors):
        moved = [
            torch.stack([t, t], -1).to(device)[..., 0] if strided else t.to(device, copy=True)
            for t in tensors
        ]
        return [torch.nn.Parameter(tensor) for tensor in moved]

    return place
