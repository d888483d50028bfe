"""No kernel uses memory ahead of its PDL wait that an earlier kernel may still be writing.

Such a race is usually won, so these tests make it lost. Each op runs after a kernel that writes its inputs
late, in a build whose every kernel does its own work late, with poison in all that has yet to be written.
"""

import ctypes
import os
from functools import partial
from pathlib import Path

import kernels
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tests.faults import gpu_calls, stalled_builds
from tests.packaging import shell
from tests.support import calls
from tools import compilers, installed

POISONS = (0xFF, 0x00)  # NaN or -1, and then zero, which differs where -1 and NaN might be ignored.
NO_GPU_KERNEL = {
    "adamw_runs",
    "adamw_step",
    "sum_of_squares",
    "checksum_table",
    "refuse_gradient",
    "gpu_paths",
}


def needs_pdl(test):
    has_pdl = (
        torch.cuda.is_available() and torch.version.cuda and torch.cuda.get_device_capability() >= (9, 0)
    )
    return pytest.mark.gpu_sanitized(pytest.mark.skipif(not has_pdl, reason="needs sm_90 or later")(test))


class LateWriter:
    def __init__(self, folder, capability):
        nvcc, path = (
            compilers.find_nvcc(installed.parse_version(torch.version.cuda)),
            folder / "late_writer.so",
        )
        flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", "-arch=sm_{}{}".format(*capability)]
        flags.append(f"-L{nvcc.parents[1] / 'lib'}")  # Where NVIDIA's wheels keep the runtime.
        shell.run(nvcc, *flags, Path(__file__).with_name("late_writer.cu"), "-o", path)
        self._library = ctypes.CDLL(str(path))
        self._library.write_late.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
        self._library.fill.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p]

    def copy(self, targets, sources):
        words = [
            word
            for to, source in zip(targets, sources, strict=True)
            for word in (to.data_ptr(), source.data_ptr(), len(to))
        ]
        table = (ctypes.c_int64 * len(words))(*words)
        assert self._library.write_late(table, len(targets), torch.cuda.current_stream().cuda_stream) == 0

    def poison_free_memory(self, byte):
        """Outputs and scratch come from it. torch could fill them itself, but only between our kernels."""
        stream = torch.cuda.current_stream().cuda_stream
        for segment in torch.cuda.memory_snapshot():
            address, is_own = segment["address"], segment["device"] == torch.cuda.current_device()
            for block in segment["blocks"]:
                if is_own and block["state"] == "inactive":
                    assert self._library.fill(address, byte, block["size"], stream) == 0
                address += block["size"]


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def memory_of(tree):
    storages = {each.untyped_storage().data_ptr(): each for each in tensors_in(tree)}
    return [each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for each in storages.values()]


def is_unmoved_by_a_race(op, arguments, writer):
    """Whether the op's outputs, and what it does to its inputs, keep their bits. Restores the inputs."""
    inputs = memory_of(arguments)
    saved = [each.clone() for each in inputs]

    def restore():
        for each, values in zip(inputs, saved, strict=True):
            each.copy_(values)

    def settled():
        restore()
        return op(*arguments)

    settled()  # Loads the kernels, which would make the host late.
    expected = [each.clone() for each in memory_of(settled()) + inputs]
    is_same = True
    for poison in POISONS:
        settled()  # Leaves torch with free blocks of the sizes that the op asks for.
        for each in inputs:
            each.fill_(poison)
        writer.poison_free_memory(poison)
        writer.copy(inputs, saved)
        results = memory_of(op(*arguments)) + inputs
        is_same &= all(torch.equal(*pair) for pair in zip(results, expected, strict=True))
    restore()
    return is_same


class Races(TorchDispatchMode):
    """Repeats each call that reaches one of our ops, backward passes included, in a stalled build."""

    def __init__(self, build, writer):
        super().__init__()
        self._ops, self._writer = build._ops.ops, writer
        self.seen, self.caught = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op._schema.name.partition("::")[2]
        if "lanewise" in op.namespace and name not in NO_GPU_KERNEL and tensors_in(args):
            self.seen.add(name)
            stalled = partial(getattr(self._ops, name).default, **kwargs or {})
            if not is_unmoved_by_a_race(stalled, args, self._writer):
                self.caught.add(name)
        return op(*args, **(kwargs or {}))


def good_calls(name, dtype):
    """Unlike `gpu_calls.small_calls`, it has no bad offsets, which may leave a result undefined."""
    for tokens in (1, 3, 40, 300):
        calls.with_gradients(calls.good_call(gpu_calls.GPU, name, tokens, dtype), name)


CALLS = gpu_calls.CALLS | {name: partial(good_calls, name) for name in calls.ALL}


@pytest.fixture(scope="module")
def races(tmp_path_factory):
    """$LANEWISE_STALLED_BUILDS may name a folder that `stalled_builds` has already filled."""
    folder = tmp_path_factory.mktemp("stalled")
    builds = Path(os.environ.get("LANEWISE_STALLED_BUILDS") or stalled_builds.build(folder)).absolute()
    writer = LateWriter(folder, torch.cuda.get_device_capability())
    loaded = {
        name: kernels.get_local_kernel(next((builds / name).iterdir())) for name in ("sound", "planted")
    }
    torch.cuda.empty_cache()  # What earlier tests left would be poisoned for each call.
    return lambda name: Races(loaded[name], writer)


def test_each_early_read_still_has_one_place_to_go():
    for source, edits in stalled_builds.EARLY_READS.items():
        text = (shell.ROOT / "kernels-src" / source).read_text()
        assert [text.count(old) for old, _ in edits] == [1] * len(edits)


@needs_pdl
@pytest.mark.parametrize(
    ("call", "culprit"),
    [("norm and rotary", "rms_norm"), ("attention decode, D 128", "flash_attn_func")],
    ids=["of an input", "within an op"],
)
def test_an_early_read_is_caught(gpu, races, call, culprit):
    for build, expected in (("sound", set()), ("planted", {culprit})):
        with races(build) as found:
            CALLS[call](torch.bfloat16)
        assert found.caught == expected, build


@needs_pdl
def test_no_op_reads_early(gpu, dtype, races):
    seen, caught = set(), {}
    for name, call in CALLS.items():
        with races("sound") as found:
            call(dtype)
        seen |= found.seen
        if found.caught:
            caught[name] = found.caught
    assert not caught, str(caught)

    prefix = gpu.lanewise._ops.add_op_namespace_prefix("")
    ops = {
        name.removeprefix(prefix) for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)
    }
    schemas = [getattr(gpu.lanewise._ops.ops, name).default._schema for name in ops - NO_GPU_KERNEL - seen]
    assert [schema.name for schema in schemas if "Tensor" in str(schema)] == []
