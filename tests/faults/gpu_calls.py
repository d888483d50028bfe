"""Calls that reach every CUDA kernel, for compute-sanitizer to watch.

python -m tests.faults.gpu_calls bf16|f16 [PART PARTS]
"""

import sys
from functools import partial
from unittest.mock import patch

import torch

from tests.rdna3 import workloads
from tests.support import calls
from tests.support.targets import HALF_DTYPES, Target, native_build
from tests.support.weights import random_mxfp4

GPU = Target("gpu", "cuda")


def out_of_range(tensor):
    """Spoils a third of an argument's ids, lengths or pages."""
    if tensor.dtype not in (torch.int32, torch.int64):
        return tensor
    wild = GPU.tensor([-1, 2**31 - 1, -(2**31), 5000], tensor.dtype)[GPU.randint(0, 4, *tensor.shape)]
    return wild.where(GPU.randint(0, 3, *tensor.shape) == 0, tensor)


def small_calls(name, dtype):
    for tokens in (1, 3, 40, 300):
        call = calls.good_call(GPU, name, tokens, dtype)
        calls.with_gradients(call, name)
        if name in calls.PLACED:  # Its `place`, like the router's counter, is trusted.
            call(lengths=out_of_range(call.arguments["lengths"]))
        elif name == "gated_delta_rule:packed":  # Decreasing offsets may read scratch that nothing wrote.
            call(cu_seqlens=out_of_range(call.arguments["cu_seqlens"]).sort().values)
        elif name not in calls.DECODER and any(
            tensor.dtype in (torch.int32, torch.int64) for tensor in call.tensors()
        ):
            calls.with_gradients(call.mapped(out_of_range), name)


def counted_call(workload, dtype):
    with torch.device("cuda"), patch.object(workloads, "HOST", GPU):
        call = workload.prepare(native_build(), dtype)  # It keeps the tensors that only a table names.
        call.run()


def matmul_that_reuses_its_stages(dtype):
    """From 512 rows, the portable path may call cuBLAS, at whose kernel racecheck stops."""
    native_build().mxfp4_matmul(GPU.randn(500, 640, dtype=dtype), random_mxfp4(GPU, 5120, 640))


def dense_matmul(dtype):
    x, weight = GPU.randn(3, 640, dtype=dtype), GPU.randn(40, 640, dtype=dtype)
    native_build().functional.tokenwise.dense_matmul(x, weight, None)


def sparse_lists(dtype):
    for queries, listed in [(1, 1600), (1, 7000), (150, 130)]:
        q, kv = GPU.randn(1, queries, 64, 512, dtype=dtype), GPU.randn(1, 900, 512, dtype=dtype)
        native_build().sparse_attention(q, kv, GPU.randint(-1, 900, 1, queries, listed))


def attention_that_reuses_its_stages(dtype):
    lanewise, q, (k, v) = (
        native_build(),
        GPU.randn(1, 128, 140, 64, dtype=dtype),
        GPU.randn(2, 1, 128, 140, 64, dtype=dtype),
    )
    lanewise.flash_attn_func(q, k, v)
    q, (k, v) = GPU.randn(1, 128, 1, 128, dtype=dtype), GPU.randn(2, 1, 900, 1, 128, dtype=dtype)
    lanewise.flash_attn_with_kvcache(q, k, v, num_splits=1)
    lanewise.int8_attention(q, k, v)


def loss_without_its_products(dtype):
    """initcheck does not see cuBLAS write the logits, and racecheck stops at its kernel."""
    ops, gain = native_build()._ops.ops, GPU.tensor(0.5, torch.float32)
    for vocabulary in (96, 1001, 151936):
        hidden, weight = GPU.randn(5, 64, dtype=dtype), GPU.randn(vocabulary, 64, dtype=dtype)
        logits, labels = (
            GPU.randn(5, -vocabulary // 8 * -8, dtype=dtype, std=4),
            GPU.tensor([3, 95, -100, -1, 2**30]),
        )
        bias, gains = GPU.randn(vocabulary, dtype=torch.float32), gain.expand(5)
        ops.cross_entropy_rows(
            logits.clone(), hidden, weight, bias, labels, gains, -100, 1.0, 5.0, 0.1, 0.0, True
        )
        ops.cross_entropy_rows(logits, hidden, weight, None, labels, gain, -100, 1.0, 0.0, 0.0, 0.0, False)
        ops.rescale_(logits, gain)
        ops.rescale_(logits, gain.expand(logits.shape[1]))


CALLS = {
    **{name: partial(small_calls, name) for name in calls.ALL if name != "vocab_ce_loss"},
    **{
        name: partial(counted_call, workload)
        for name, workload in workloads.WORKLOADS.items()
        # One-token rows run the same kernel as the others, for longer.
        if name not in workloads.ONE_TOKEN and "loss" not in name
    },
    "matmul that reuses its stages": matmul_that_reuses_its_stages,
    "attention that reuses its stages": attention_that_reuses_its_stages,
    "dense matmul": dense_matmul,
    "sparse lists": sparse_lists,
    "loss without its products": loss_without_its_products,
}


def main(dtype, part=0, parts=1):
    torch.manual_seed(0)
    for name in list(CALLS)[part::parts]:
        print(name, flush=True)
        CALLS[name](dtype)
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(HALF_DTYPES[sys.argv[1]], *map(int, sys.argv[2:]))
