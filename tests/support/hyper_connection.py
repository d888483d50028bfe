"""Parameters for the mixing weights of hyper-connections."""

import torch


def random_parameters(target, streams, hidden, is_head=False):
    outputs, depth = streams if is_head else streams * (streams + 2), streams * hidden
    scale = target.tensor([0.7] if is_head else [0.7, -1.1, 1.6], torch.float32)
    return (
        target.randn(outputs, depth, dtype=torch.float32, std=depth**-0.5),
        target.randn(outputs, dtype=torch.float32),
        scale,
    )
