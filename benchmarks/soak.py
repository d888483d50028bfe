"""Many `generate` calls of mixed sizes on a tiny model. It fails if memory grows over their second half."""

from __future__ import annotations

import argparse
import ctypes
import gc
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tools import local

from . import command, random_gguf
from .memory import resident_bytes
from .settings import GGUF_MODELS

_SAMPLES = 10
_LONGEST_PROMPT = 600  # A text of over 512 tokens needs another graph.
_LONG_ANSWER = 140  # It outgrows the cache's spare room.
_MOST_BLOCKS_A_CALL, _MOST_TENSOR_GROWTH, _MOST_RESIDENT_GROWTH = 0.5, 2**20, 2**25


class Memory(NamedTuple):
    blocks: int  # Of Python's allocator: about one for each object.
    tensors: int  # In bytes, as is the next.
    resident: int


def memory_of(device: torch.device) -> Memory:
    gc.collect()
    tensors = torch.cuda.memory_allocated(device) if device.type == "cuda" else _host_tensor_bytes()
    sys._clear_type_cache()  # It keeps up to 4,096 strings that were once looked up as attributes.
    ctypes.CDLL(None).malloc_trim(0)  # Freed pages would otherwise count, as after the longest text so far.
    return Memory(sys.getallocatedblocks(), tensors, resident_bytes())


def _host_tensor_bytes() -> int:
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = {each.untyped_storage() for each in tensors if each.is_cpu and torch._C._has_storage(each)}
    return sum(each.nbytes() for each in storages)


# oneDNN keeps a kernel for each of the last thousand or so shapes of torch's 16-bit GEMMs, about 1 GB in all.
@torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
def run_calls(model: Any, count: int, draw: random.Random) -> None:
    """Padded batches, greedy or sampled. A third of the calls continue the cache of the one before."""
    earlier: Any = None
    mask = torch.empty(0)
    for _ in range(count):
        if earlier is not None and draw.random() < 1 / 3:
            ids = F.pad(earlier.sequences, (0, draw.randint(1, 12)), value=1)
            mask = F.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
            cache = {name: value for name, value in earlier.items() if name != "sequences"}
        else:
            batch, length = draw.randint(1, 3), round(_LONGEST_PROMPT ** draw.random())
            ids = torch.randint(1, model.config.vocab_size, (batch, length), device=model.device)
            padding = ids.new_tensor([[draw.randrange(length) if row else 0] for row in range(batch)])
            mask, cache = (torch.arange(length, device=model.device) >= padding).long(), {}
        earlier = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=_LONG_ANSWER if draw.random() < 0.01 else draw.randint(1, 8),
            return_dict_in_generate=True,
            **draw.choice([{}, {"do_sample": True, "top_p": 0.9}]),
            **cache,
        )


def is_flat(before: Memory, after: Memory, calls: int) -> bool:
    bounds = _MOST_BLOCKS_A_CALL * calls, _MOST_TENSOR_GROWTH, _MOST_RESIDENT_GROWTH
    return all(new - old <= bound for old, new, bound in zip(before, after, bounds, strict=True))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", choices=GGUF_MODELS, default="gpt-oss-20b.gguf", help="at a tiny size")
    parser.add_argument("--calls", type=command.positive, default=2000)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    options = parser.parse_args(arguments)
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    lanewise, draw, count = local.load(), random.Random(0), -(-options.calls // _SAMPLES)
    with random_gguf.temporary_file(random_gguf.layout_of(options.model, tiny=True)) as path:
        model = lanewise.load_gguf(path, device=device, progress=False)

    print("calls  Python's blocks  tensors, MB  resident, MB")
    samples = []
    for index in range(1, _SAMPLES + 1):
        run_calls(model, count, draw)
        samples.append(now := memory_of(device))
        print(f"{index * count:5} {now.blocks:16} {now.tensors / 1e6:12.3f} {now.resident / 1e6:13.1f}")
    if (why_not := lanewise.describe(model)["why_not_replayed"]) not in (None, "the CPU has no graphs"):
        sys.exit(f"benchmarks: the steps were not Lanewise's, because {why_not}")
    flat = is_flat(samples[_SAMPLES // 2 - 1], samples[-1], count * _SAMPLES // 2)
    print("Memory stays flat." if flat else "Memory grows.")
    return int(not flat)


if __name__ == "__main__":
    command.exit_with(main)
