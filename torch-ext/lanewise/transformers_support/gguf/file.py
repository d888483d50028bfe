"""The metadata of a GGUF file, or of all the parts of a split one, and where its tensors lie."""

from __future__ import annotations

import math
import os
import re
import struct
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from ..downloads import why_unreadable

_REQUIRED: Any = object()
_NOT_OURS = "damaged, or made for a fork or an old release of llama.cpp"
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


class Stored(NamedTuple):
    """One tensor's place in a file."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]  # In torch's order.
    type: gguf.GGMLQuantizationType
    factors: tuple[float, ...] = (1.0,)  # NVFP4's scale, for the tensor or for each expert.

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes

    def narrow(self, start: int, length: int) -> Stored:
        """Along the first dimension."""
        offset = self.offset + self.nbytes // self.shape[0] * start
        factors = self.factors[start : start + length] if self.factors[1:] else self.factors
        return self._replace(offset=offset, shape=(length, *self.shape[1:]), factors=factors)

    def error(self, cause: str) -> RuntimeError:
        return refusal(self.path, f"{self.name} {cause}")


class GGUFFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.metadata, self.tensors = _read_header(self.path)
        if self.metadata.get("split.count", 0) > 1:
            self._join_parts()
        if (kind := self.value("general.type", "model")) != "model":
            raise self.error(f"its type is {kind!r}, not a model")

    @property
    def architecture(self) -> str:
        return self.value("general.architecture")

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata and default is _REQUIRED:
            raise self.error(f"its metadata lacks {key}")
        return self.metadata.get(key, default)

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        """A value under the architecture's name. A list in which all layers agree gives that one value."""
        value = self.value(f"{self.architecture}.{key}", default)
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def positive(self, key: str, default: Any = _REQUIRED) -> Any:
        """A `setting` that is a size or a scale, or one for each layer."""
        value = self.setting(key, default)
        numbers = value if isinstance(value, list) else [value]
        if not all(isinstance(each, (int, float)) and 0 < each < math.inf for each in numbers):
            raise self.error(f"its {self.architecture}.{key} is {value!r}, but must be a positive number")
        return value

    def expect(self, key: str, *usual: Any) -> None:
        """For a `setting` that llama.cpp follows and the model here cannot."""
        if (value := self.setting(key, usual[0])) not in usual:
            raise self.error(f"its {self.architecture}.{key} is {value!r}, and Lanewise runs only {usual[0]}")

    def tensor(self, name: str) -> Stored:
        if name not in self.tensors:
            raise self.error(f"it lacks the tensor {name}")
        return self.tensors[name]

    def discard(self, *prefixes: str) -> None:
        """Forgets tensors that the model is right not to use."""
        self.tensors = {name: each for name, each in self.tensors.items() if not name.startswith(prefixes)}

    def error(self, cause: str) -> RuntimeError:
        return refusal(self.path, cause)

    def _join_parts(self) -> None:
        count, total = self.value("split.count"), self.value("split.tensors.count")
        named = _PART_NAME.fullmatch(self.path.name)
        if not named:
            raise self.error(
                f"it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"
            )
        paths = [self.path.with_name(f"{named[1]}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]
        if missing := [path.name for path in paths if not path.exists()]:
            raise self.error(f"it has {count} parts, and the folder is missing {', '.join(missing)}")
        given, self.tensors = (self.metadata, self.tensors), {}
        for number, path in enumerate(paths):
            metadata, tensors = given if path == self.path else _read_header(path)
            if [metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")] != [
                number,
                count,
                total,
            ]:
                raise self.error(f"{path.name} is not part {number + 1} of the same model")
            if number == 0:
                self.metadata = metadata
            self.tensors.update(tensors)
        if len(self.tensors) != total:
            raise self.error(
                f"its parts hold {len(self.tensors)} of {total} tensors, so they are of different splits"
            )


def refusal(path: Path, cause: str) -> RuntimeError:
    return RuntimeError(f"Cannot load {path}: {cause}")


def truncation(path: Path) -> RuntimeError:
    cause = f"it is truncated, at {path.stat().st_size:,} bytes; download it again"
    return refusal(path, why_unreadable(path) or cause)


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    with path.open("rb") as stream:
        magic = stream.read(4)
    if not b"GGUF".startswith(magic):
        raise refusal(path, why_unreadable(path) or "it is not a GGUF file")
    if magic != b"GGUF":
        raise truncation(path)
    try:
        reader = _Reader(path)
        metadata = {key: _contents(field) for key, field in reader.fields.items()}
    except (EOFError, struct.error):
        raise truncation(path) from None
    except (KeyError, OverflowError, ValueError) as error:
        raise refusal(path, f"it is {_NOT_OURS}, or needs a newer gguf package ({error})") from error
    if reader.byte_order != "I":
        raise refusal(path, "it is big-endian; gguf-convert-endian converts it")
    tensors = {
        each.name: Stored(
            each.name, path, each.data_offset, tuple(each.shape[::-1].tolist()), each.tensor_type
        )
        for each in reader.tensors
    }
    _check_extents(list(tensors.values()), int(reader.alignment))
    return metadata, tensors


def _check_extents(tensors: list[Stored], alignment: int) -> None:
    """Tensors lie end to end. If not, a type's number means something else here than to the file's writer."""
    ordered = sorted(tensors, key=lambda each: each.offset)
    for stored, following in zip(ordered, [*ordered[1:], None]):
        room = (following.offset if following else stored.path.stat().st_size) - stored.offset
        if 0 <= room - stored.nbytes < alignment:
            continue
        if following:
            raise stored.error(
                f"has {room:,} bytes, but as {stored.type.name} must have {stored.nbytes:,}; the file is "
                f"{_NOT_OURS}"
            )
        warnings.warn(  # llama.cpp opens such a file, and it may be sound.
            f"load_gguf: {stored.path} goes on for {room - stored.nbytes:,} bytes after its last tensor. If "
            "its download was resumed at the wrong place, its weights are wrong: compare its checksum",
            stacklevel=2,
        )


def _contents(field: gguf.ReaderField) -> Any:
    if field.types == [gguf.GGUFValueType.STRING]:  # llama.cpp takes any bytes.
        return field.parts[-1].tobytes().decode(errors="replace")
    value = field.contents()
    # The shortest decimal, so that a config says 1e-05 and not 9.999999747e-06.
    return float(str(np.float32(value))) if field.types == [gguf.GGUFValueType.FLOAT32] else value


class _Reader(gguf.GGUFReader):
    """Tells a short file from a damaged one, and reads each array whole.

    gguf's own makes two numpy arrays for every token, which for a large vocabulary takes many seconds and
    more memory than a small model.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, *args, **kwargs)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        kinds = gguf.GGUFValueType
        if raw_type != kinds.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, start = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == kinds.STRING:
            strings, end = [], start
            for _ in range(count):
                (length,) = struct.unpack_from("<Q", data, end)
                end += 8 + length
                strings.append(str(data[end - length : end], "utf-8", "replace"))
            items = np.array(strings, dtype=object)
        elif kind in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        # Typed as numbers, for which `contents` gives the items as they are.
        return end - orig_offs, [items], [0], [kinds.ARRAY, kinds.UINT8]
