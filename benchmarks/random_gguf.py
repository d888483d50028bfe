"""GGUF files at real models' shapes and tensor types, with random weights. llama.cpp runs them too."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from .random_models import EOS

Shape = tuple[int, ...]
Tensors = dict[str, tuple[Shape, Type]]

_POOL_BLOCKS = 125_003  # A prime, so that no two rows of a matrix start at the same block.
_PARTS = 16  # Threads cannot write one file at once, but each can write a part of a split one.


class Layout(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    tensors: Tensors


def _vector(size: int) -> tuple[Shape, Type]:
    return (size,), Type.F32


def _sizes(hidden: int, inner: int, vocabulary: int, experts: int, used: int) -> dict[str, Any]:
    return {
        "context_length": 131072,
        "vocab_size": vocabulary,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "expert_feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": used,
        "rope.freq_base": 150000.0,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _heads(heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": head_dim, "value_length": head_dim}
    return {f"attention.{key}": size for key, size in sizes.items()}


def _layout(
    architecture: str, settings: dict[str, Any], ends: tuple[Type, Type], blocks: list[Tensors]
) -> Layout:
    table = settings["vocab_size"], settings["embedding_length"]
    tensors: Tensors = {"token_embd.weight": (table, ends[0]), "output.weight": (table, ends[1])}
    tensors["output_norm.weight"] = _vector(table[1])
    for layer, block in enumerate(blocks):
        for name, tensor in block.items():
            tensors[f"blk.{layer}.{name}{'' if '.' in name or name == 'ssm_a' else '.weight'}"] = tensor
    return Layout(architecture, settings | {"block_count": len(blocks)}, tensors)


def _gpt_oss(tiny: bool, layers: int | None) -> Layout:
    """As it is published: MXFP4 experts, and Q8_0 elsewhere."""
    hidden, experts, vocabulary, heads, kv_heads = (64, 8, 512, 4, 2) if tiny else (2880, 32, 201088, 64, 8)
    settings = _sizes(hidden, hidden, vocabulary, experts, 4) | _heads(heads, kv_heads, 64)
    linears: Tensors = {
        "attn_q": ((heads * 64, hidden), Type.Q8_0),
        "attn_k": ((kv_heads * 64, hidden), Type.Q8_0),
        "attn_v": ((kv_heads * 64, hidden), Type.Q8_0),
        "attn_output": ((hidden, heads * 64), Type.Q8_0),
        "ffn_gate_inp": ((experts, hidden), Type.F32),
        **{f"ffn_{part}_exps": ((experts, hidden, hidden), Type.MXFP4) for part in ("gate", "up", "down")},
    }
    block = linears | {f"{name}.bias": (shape[:-1], Type.F32) for name, (shape, _) in linears.items()}
    block |= {
        "attn_norm": _vector(hidden),
        "post_attention_norm": _vector(hidden),
        "attn_sinks": _vector(heads),
    }
    settings["attention.sliding_window"] = 128
    return _layout("gpt-oss", settings, (Type.Q8_0, Type.Q8_0), [block] * (layers or (2 if tiny else 24)))


def _wide(layer: int) -> Type:
    """Q4_K_M has Q6_K for the head, and for half of the V and down projections."""
    return Type.Q6_K if layer % 2 else Type.Q4_K


def _mlp(suffix: str, experts: Shape, hidden: int, inner: int, layer: int) -> Tensors:
    inward = {f"ffn_{part}_{suffix}": ((*experts, inner, hidden), Type.Q4_K) for part in ("gate", "up")}
    return inward | {f"ffn_down_{suffix}": ((*experts, hidden, inner), _wide(layer))}


def _attention(hidden: int, heads: int, kv_heads: int, head_dim: int, layer: int, gated: bool) -> Tensors:
    return {
        "attn_q": ((heads * head_dim * (1 + gated), hidden), Type.Q4_K),
        "attn_k": ((kv_heads * head_dim, hidden), Type.Q4_K),
        "attn_v": ((kv_heads * head_dim, hidden), _wide(layer)),
        "attn_output": ((hidden, heads * head_dim), Type.Q4_K),
        "attn_q_norm": _vector(head_dim),
        "attn_k_norm": _vector(head_dim),
    }


def _qwen3(tiny: bool, layers: int | None) -> Layout:
    hidden, inner, vocabulary, experts = (256, 256, 512, 16) if tiny else (2048, 768, 151936, 128)
    heads = (4, 2, 64) if tiny else (32, 4, 128)
    blocks = [
        {
            "attn_norm": _vector(hidden),
            "ffn_norm": _vector(hidden),
            "ffn_gate_inp": ((experts, hidden), Type.F32),
        }
        | _attention(hidden, *heads, layer, gated=False)
        | _mlp("exps", (experts,), hidden, inner, layer)
        for layer in range(layers or (2 if tiny else 48))
    ]
    settings = _sizes(hidden, inner, vocabulary, experts, 8) | _heads(*heads)
    return _layout("qwen3moe", settings, (Type.Q4_K, Type.Q6_K), blocks)


def _delta_net(hidden: int, key_heads: int, layer: int) -> Tensors:
    """With two value heads for each key head, all of size 128."""
    heads, values, channels = 2 * key_heads, 256 * key_heads, 512 * key_heads
    return {
        "attn_qkv": ((channels, hidden), _wide(layer)),
        "attn_gate": ((values, hidden), Type.Q4_K),
        "ssm_conv1d": ((channels, 4), Type.F32),
        "ssm_alpha": ((heads, hidden), Type.Q4_K),
        "ssm_beta": ((heads, hidden), Type.Q4_K),
        "ssm_dt.bias": _vector(heads),
        "ssm_a": _vector(heads),
        "ssm_norm": _vector(128),
        "ssm_out": ((hidden, values), Type.Q4_K),
    }


def _qwen35(tiny: bool, layers: int | None) -> Layout:
    hidden, inner, vocabulary, experts = (256, 256, 512, 16) if tiny else (2048, 512, 248320, 256)
    heads, key_heads, interval = ((2, 1, 256), 2, 2) if tiny else ((16, 2, 256), 16, 4)
    blocks = [
        {"attn_norm": _vector(hidden), "post_attention_norm": _vector(hidden)}
        | {"ffn_gate_inp": ((experts, hidden), Type.F32), "ffn_gate_inp_shexp": _vector(hidden)}
        | (
            _delta_net(hidden, key_heads, layer)
            if (layer + 1) % interval
            else _attention(hidden, *heads, layer, gated=True)
        )
        | _mlp("exps", (experts,), hidden, inner, layer)
        | _mlp("shexp", (), hidden, inner, layer)
        for layer in range(layers or (2 if tiny else 40))
    ]
    settings = _sizes(hidden, inner, vocabulary, experts, 8) | _heads(*heads)
    settings |= {
        "expert_shared_feed_forward_length": inner,
        "full_attention_interval": interval,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": 2 * key_heads,
        "ssm.inner_size": 256 * key_heads,
    }
    return _layout("qwen35moe", settings, (Type.Q4_K, Type.Q6_K), blocks)


_LAYOUTS = {"gpt-oss-20b.gguf": _gpt_oss, "qwen3-30b-a3b.gguf": _qwen3, "qwen3.5-35b-a3b.gguf": _qwen35}


def layout_of(name: str, tiny: bool = False, layers: int | None = None) -> Layout:
    return _LAYOUTS[name](tiny, layers)


@contextlib.contextmanager
def temporary_file(layout: Layout) -> Iterator[Path]:
    """The first part of a split file under $TMPDIR, with the same bytes every time."""
    with tempfile.TemporaryDirectory(prefix="lanewise-") as folder:
        yield _write(layout, Path(folder, "random.gguf"))


def _write(layout: Layout, path: Path) -> Path:
    writer = gguf.GGUFWriter(
        path, layout.architecture, split_max_tensors=math.ceil(len(layout.tensors) / _PARTS)
    )
    for key, value in layout.settings.items():
        add: Any = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{layout.architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    writer.add_eos_token_id(EOS)
    for name, (shape, kind) in layout.tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    pools = {name: _pool_for(name, *tensor) for name, tensor in layout.tensors.items()}

    def write_part(stream: BinaryIO, tensors: dict[str, Any]) -> None:
        for name, tensor in tensors.items():
            writer.write_padding(stream, stream.tell())
            zeros = tensor.nbytes // tensor.shape[0] if name == "output.weight" else 0  # The row of EOS.
            stream.write(bytes(zeros))
            _write_around(stream, pools[name], zlib.crc32(name.encode()), tensor.nbytes - zeros)
        writer.write_padding(stream, stream.tell())

    with contextlib.closing(writer), ThreadPoolExecutor(_PARTS) as threads:
        list(threads.map(write_part, writer.fout or (), writer.tensors))
    return writer.format_shard_names(path)[0]


def _write_around(stream: BinaryIO, pool: np.ndarray, first_block: int, nbytes: int) -> None:
    piece = pool[first_block % len(pool) :]
    while nbytes:
        nbytes -= stream.write(piece.reshape(-1)[:nbytes].data)
        piece = pool


def _pool_for(name: str, shape: Shape, kind: Type) -> np.ndarray:
    """Scaled as random_models.py's weights are, and for the same reasons."""
    if "norm" in name or name.endswith("ssm_a"):
        value = -1 if name.endswith("ssm_a") else 0.4 if name.startswith("blk.") else 1
        return np.full((shape[0], 1), value, np.float32).view(np.uint8)
    if len(shape) == 1 or name.endswith(".bias"):
        return _pool(kind, 0.01)
    return _pool(
        kind, 4 if "token_embd" in name else (8 if "ffn_gate_inp" in name else 1) * shape[-1] ** -0.5
    )


@functools.cache
def _pool(kind: Type, std: float) -> np.ndarray:
    """Random blocks, [blocks, bytes], whose scales give the values about this spread and no bias."""
    random = np.random.default_rng(0)
    if kind == Type.F32:
        return random.normal(0, std, (_POOL_BLOCKS, 1)).astype(np.float32).view(np.uint8)
    pool = random.integers(256, size=(_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Type.MXFP4:
        pool[:, 0] = 127 + round(math.log2(std / 3))
    else:
        place, scales = {
            Type.Q8_0: (slice(2), [1 / 74]),
            Type.Q4_K: (slice(4), [1 / 260, 7.5 / 260]),
            Type.Q6_K: (slice(-2, None), [1 / 1370]),
        }[kind]
        pool[:, place] = (np.array(scales) * std).astype(np.float16).view(np.uint8)
    return pool
