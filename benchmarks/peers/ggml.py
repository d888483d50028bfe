"""llama.cpp's CPU kernels, called through ggml's C interface.

The libraries are looked for in $GGML_LIBRARY_DIR, then beside the `llama-bench` on the PATH. They round the
activations to int8. A build may lack SIMD, as conda-forge's does, so the setting names the widest set in it.
"""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import sys
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..moe import Problem, Projection, Routing
from ..timing import copy_count
from ..weights import Mxfp4
from ..workload import Call, Contender

F32, Q4_0, Q8_0, Q4_K, Q6_K, I32, MXFP4 = 0, 2, 8, 12, 14, 26, 39
# The types that it has repacked kernels for, by CPU feature. It aborts on a weight that it cannot repack.
_REPACKED = {b"AVX2": (Q4_0, Q4_K, MXFP4), b"DOTPROD": (Q4_0, Q4_K, Q6_K, Q8_0, MXFP4)}
_SIMD_WIDEST_FIRST = ("AMX_INT8", "AVX512", "AVX2", "AVX", "SVE", "NEON")


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
    "type_size": (c_size_t, c_int),
    "blck_size": (c_int64, c_int),
    "new_tensor": (c_void_p, c_void_p, c_int, c_int, POINTER(c_int64)),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "mul_mat": (c_void_p,) * 4,
    "mul_mat_id": (c_void_p,) * 5,
    "add_id": (c_void_p,) * 5,
    "swiglu_split": (c_void_p,) * 4,
    "swiglu_oai": (*(c_void_p,) * 4, c_float, c_float),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_dev_by_type": (c_void_p, c_int),
    "backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "backend_dev_backend_reg": (c_void_p, c_void_p),
    "backend_dev_buffer_type": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p,) * 3,
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log_problems(level: int, text: bytes, _: int) -> None:
    if level in (3, 4):  # Warnings and errors.
        sys.stderr.write(text.decode(errors="replace"))


class _Library:
    """ggml's functions without their prefix, and its CPU backend."""

    def __init__(self, folder: Path) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml.so"))
        self.log_set(_log_problems, None)
        if not self.backend_dev_by_type(0):
            self.backend_load_all_from_path(bytes(folder))
        device = self.backend_dev_by_type(0)
        if not device:
            raise RuntimeError("this ggml has no CPU backend")
        registry = self.backend_dev_backend_reg(device)

        def extension(name: str, *signature: Any) -> Any:
            return CFUNCTYPE(*signature)(self.backend_reg_get_proc_address(registry, name.encode()))

        def until_null(array: Any, stride: int = 1) -> list[Any]:
            items: list[Any] = []
            while item := array[len(items) * stride]:
                items.append(item)
            return items

        self.backend = self.backend_dev_init(device, None)
        extension("ggml_backend_set_n_threads", None, c_void_p, c_int)(self.backend, torch.get_num_threads())
        features = until_null(
            extension("ggml_backend_get_features", POINTER(c_char_p), c_void_p)(registry), 2
        )
        self.simd = next((name for name in _SIMD_WIDEST_FIRST if name.encode() in features), "no SIMD")

        extras = extension("ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p)(device)
        self.plain = self.backend_dev_buffer_type(device)
        self._repacked: set[int] = set()
        for extra in until_null(extras):
            if self.backend_buft_name(extra) == b"CPU_REPACK":
                self._repacking = extra
                self._repacked = {kind for name in features for kind in _REPACKED.get(name, ())}

    def weight_buffers(self, kind: int) -> dict[str, int]:
        repacked = {f"{self.simd}, repacked": self._repacking} if kind in self._repacked else {}
        return {self.simd: self.plain} | repacked

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function


@functools.cache
def _library() -> _Library:
    if folder := os.environ.get("GGML_LIBRARY_DIR"):
        return _Library(Path(folder))
    if program := shutil.which("llama-bench"):
        beside = Path(program).resolve().parent
        return _Library(beside if (beside / "libggml.so").exists() else beside.parent / "lib")
    raise RuntimeError("llama.cpp was not found: set GGML_LIBRARY_DIR")


class _Context:
    """Owns ggml tensors, and frees them when it goes."""

    def __init__(self) -> None:
        self._ggml = _library()
        self.handle = self._ggml.init(_InitParams(2**20, None, True))
        self._contents: list[tuple[int, Tensor]] = []
        weakref.finalize(self, self._ggml.free, self.handle)

    def tensor(self, data: Tensor, kind: int = F32) -> int:
        shape = list(data.shape)
        if data.dtype == torch.uint8:
            shape[-1] = shape[-1] // self._ggml.type_size(kind) * self._ggml.blck_size(kind)
        handle = self._ggml.new_tensor(self.handle, kind, len(shape), (c_int64 * len(shape))(*shape[::-1]))
        self._contents.append((handle, (data.float() if kind == F32 else data).contiguous()))
        return handle

    def allocate(self, buffer_type: int) -> None:
        buffer = self._ggml.backend_alloc_ctx_tensors_from_buft(self.handle, buffer_type)
        if not buffer:
            raise MemoryError("ggml could not allocate its tensors")
        weakref.finalize(self, self._ggml.backend_buffer_free, buffer)
        while self._contents:
            handle, data = self._contents.pop()
            self._ggml.backend_tensor_set(handle, data.data_ptr(), 0, data.nbytes)


class _Graph(_Context):
    def __init__(self, weights: _Context) -> None:
        super().__init__()
        self._weights = weights  # Keeps them alive.

    def build(self, output: int, *shape: int) -> None:
        self._graph = self._ggml.new_graph(self.handle)
        self._ggml.build_forward_expand(self._graph, output)
        self.allocate(self._ggml.plain)
        floats = (c_float * torch.Size(shape).numel()).from_address(self._ggml.get_data(output))
        self._output = torch.frombuffer(floats, dtype=torch.float32).view(shape)

    def __call__(self) -> Tensor:
        if status := self._ggml.backend_graph_compute(self._ggml.backend, self._graph):
            raise RuntimeError(f"ggml failed with status {status}")
        return self._output.clone()


def _contenders(kind: int, prepare: Callable[[int], list[Call]]) -> list[Contender]:
    try:
        buffers = _library().weight_buffers(kind)
    except (OSError, RuntimeError, AttributeError):
        return [Contender("llama.cpp", lambda: prepare(_library().plain))]  # Raises again, to be reported.
    return [Contender("llama.cpp", partial(prepare, buffer), setting) for setting, buffer in buffers.items()]


def matmul(x: Tensor, raw: Tensor, kind: int) -> list[Contender]:
    def copy(buffer_type: int) -> Call:
        weights = _Context()
        weight = weights.tensor(raw, kind)
        weights.allocate(buffer_type)
        graph = _Graph(weights)
        graph.build(_library().mul_mat(graph.handle, weight, graph.tensor(x)), len(x), len(raw))
        return graph

    return _contenders(
        kind, lambda buffer_type: [copy(buffer_type) for _ in range(copy_count(raw.nbytes, x.device))]
    )


def experts(problem: Problem) -> list[Contender]:
    """The graph that llama.cpp builds for the layer. It keeps gate and up as two matrices."""
    model, x = problem.model, problem.x

    def halves(tensor: Tensor) -> tuple[Tensor, ...]:
        return (tensor[:, ::2], tensor[:, 1::2]) if model.gpt_oss else tensor.chunk(2, 1)

    def raw(part: Projection) -> Tensor:
        return torch.stack([Mxfp4(*expert).gguf() for expert in zip(*part.tensors, strict=True)])

    def call(weights: _Context, matrices: list[int], routing: Routing) -> Call:
        ggml, graph = _library(), _Graph(weights)
        ids = graph.tensor(routing.ids, I32)
        first_bias, down_bias = (part.bias for part in problem.layer)
        biases = [None] * 3 if first_bias is None else [*halves(first_bias), down_bias]

        def project(index: int, rows: int) -> int:
            out, bias = ggml.mul_mat_id(graph.handle, matrices[index], rows, ids), biases[index]
            return out if bias is None else ggml.add_id(graph.handle, out, graph.tensor(bias), ids)

        rows = graph.tensor(x[:, None])
        gate_and_up = graph.handle, project(0, rows), project(1, rows)
        inner = (
            ggml.swiglu_oai(*gate_and_up, 1.702, 7.0) if model.gpt_oss else ggml.swiglu_split(*gate_and_up)
        )
        graph.build(project(2, inner), len(x), model.top_k, model.hidden)
        return lambda: torch.bmm(routing.weights[:, None], graph())[:, 0]

    def prepare(buffer_type: int) -> list[Call]:
        gate_up, down = map(raw, problem.layer)
        calls = []
        for _ in range(problem.copies):
            weights = _Context()
            matrices = [weights.tensor(matrix, MXFP4) for matrix in (*halves(gate_up), down)]
            weights.allocate(buffer_type)
            calls += [call(weights, matrices, routing) for routing in problem.routings]
        return calls

    return _contenders(MXFP4, prepare)
