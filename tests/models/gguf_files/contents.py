"""Reads, changes and writes GGUF files with the gguf package alone."""

import math
import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks import random_gguf

# Where a block's f16 scales are. Most types start with one.
_SCALES = {Type.Q2_K: slice(-4, None), **dict.fromkeys((Type.Q3_K, Type.Q6_K), slice(-2, None))}
_SCALES |= dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), slice(4))
_MINIMUM = {Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5, Type.Q4_1: -7.5, Type.Q5_1: -15.5}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>"
)


def random_blocks(shape, kind, std):
    if kind in (Type.F32, Type.F16, Type.BF16):
        return gguf.quantize((torch.randn(shape) * std).numpy(), kind)
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (math.prod(shape) // size, nbytes), dtype=torch.uint8).numpy()
    if kind == Type.MXFP4:
        blocks[:, 0] = blocks[:, 0] % 2 + (126 + round(math.log2(std / 3)))
    elif kind == Type.NVFP4:
        blocks[:, :4] = blocks[:, :4] % 16 + 8
    else:
        scales, place = (
            np.array([1, _MINIMUM[kind]] if kind in _MINIMUM else [1]),
            _SCALES.get(kind, slice(2)),
        )
        blocks[:, place] = scales.astype(np.float16).view(np.uint8)
        scales = (
            scales
            * std
            / gguf.dequantize(blocks[:64], kind).std()
            * (0.5 + torch.rand(len(blocks), 1).numpy())
        )
        blocks[:, place] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


@dataclass
class Contents:
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # An array and its type, by name.

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        metadata = {
            key: each.contents() for key, each in reader.fields.items() if not key.startswith("GGUF.")
        }
        return cls(metadata, {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors})

    @classmethod
    def random(cls, model):
        """One of the benchmark's files at a tiny size, or a Llama with a tied head."""
        layout = random_gguf.layout_of("qwen3-30b-a3b.gguf" if model == "llama" else model, tiny=True)
        architecture, settings, tensors = layout
        if model == "llama":
            architecture, settings = "llama", {key: settings[key] for key in settings if "expert" not in key}
            tensors = {
                name.replace("_exps", ""): (shape[-2:], kind)
                for name, (shape, kind) in tensors.items()
                if not re.search(r"^output\.|attn_[qk]_norm|gate_inp", name)
            }
        contents = cls({"general.architecture": architecture})
        contents.set(**settings)
        torch.manual_seed(0)
        for name, (shape, kind) in tensors.items():
            values = random_blocks(shape, kind, 0.2 if len(shape) == 1 else shape[-1] ** -0.5)
            contents.tensors[name] = (
                values + ("norm" in name) - name.endswith("ssm_a") if kind == Type.F32 else values,
                kind,
            )
        return contents

    def set(self, **settings):
        architecture = self.metadata["general.architecture"]
        self.metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
        return self

    def values(self, name):
        return gguf.dequantize(*self.tensors[name])

    def retype(self, pattern, kind):
        """New random weights, for the matrices whose names match."""
        names = [name for name in self.tensors if re.search(pattern, name) and name.endswith(".weight")]
        assert names
        for name in names:
            shape = self.values(name).shape
            self.tensors[name] = random_blocks(shape, kind, shape[-1] ** -0.5), kind
        return self

    def stack(self, name, *parts):
        """Joins the rows of the tensors, as the converter's --fuse options do."""
        arrays, kinds = zip(*map(self.tensors.pop, parts), strict=True)
        assert len(set(kinds)) == 1
        self.tensors[name] = (
            np.concatenate(arrays, max(0, arrays[0].ndim - 1 - name.endswith("weight"))),
            kinds[0],
        )
        return self

    def expanded(self):
        return Contents(dict(self.metadata), {name: (self.values(name), Type.F32) for name in self.tensors})

    def with_tokenizer(self):
        """Bytes, a few merges and ChatML's tokens, in a vocabulary of 512."""
        merges = ["t h", "th e", "Ġ the", "1 2"]
        tokens = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges)]
        tokens += [f"[PAD{index}]" for index in range(len(tokens), 508)]
        keys = {"model": "gpt2", "pre": "smollm", "merges": merges, "bos_token_id": 510, "eos_token_id": 509}
        keys["tokens"] = [*tokens, "<think>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        keys["token_type"] = [1] * 260 + [5] * 248 + [4, 3, 3, 3]
        self.metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        self.metadata["tokenizer.chat_template"] = CHAT_TEMPLATE
        return self

    def write(self, path, **options):
        """Gives the path, or that of each part."""
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"], **options)
        for key, value in self.metadata.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (array, kind) in self.tensors.items():
            writer.add_tensor(name, array, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        paths = writer.format_shard_names(path)
        return paths if paths[1:] else path
