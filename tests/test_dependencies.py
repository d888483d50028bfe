"""Includes and imports point down only, as docs/architecture.md lays them out."""

import ast
import graphlib
import re
import sys
from importlib.util import resolve_name
from pathlib import PurePosixPath

import pytest

from tools.config import ROOT

SUFFIXES = (".h", ".cpp", ".cuh", ".cu")
# What a family may include of another. All may include arch/ and formats/.
BORROWED = {
    "moe": ("linear/", "select/order.h"),
    "decoder": ("attention/", "linear/", "moe/", "select/order.h", "tokenwise/"),
}
# A decoder's header, and every translation unit that an edit to it may rebuild.
DECODERS = {
    "formats/mxfp4/{nvidia,rdna3,scale_bands}.cuh": (
        "{linear/gpu/gemm,linear/gpu/gemm_hopper,linear/gpu/gemv,linear/gpu/linear,"
        "decoder/gpu/projections}.cu"
    ),
    "formats/mxfp4/{decode_simd}.h": "linear/cpu/{linear}.cpp",
    "formats/mxfp4/{tables}.h": "{linear/cpu/linear,quant/cpu}.cpp",
    "formats/q4_0/{nvidia,rdna3}.cuh": "linear/gpu/{w4a4}.cu",
}
# The Python package's layers, lowest first. Those of one rank do not import each other.
RANKS = {"_ops": 0, "functional": 1, "modules": 2, "optim": 2, "transformers_support": 3}
RANKS |= {"layers": 4, "_describe": 4, "__init__": 5}


def expand(pattern):
    before, choices, after = re.split("[{}]", pattern)
    return {before + choice + after for choice in choices.split(",")}


@pytest.fixture(scope="module")
def sources():
    """The text of each C++ file, by the name that includes it."""
    folders = ROOT / "kernels-src", ROOT / "torch-ext"
    paths = [(folder, path) for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES]
    return {path.relative_to(folder).as_posix(): path.read_text() for folder, path in paths}


@pytest.fixture(scope="module")
def includes(sources):
    """Both sides of every #if count, and so does the file that for_each_isa.h is told to include."""
    named = re.compile(r'^#(?:include|define LANEWISE_SIMD_SOURCE) "(.+)"', re.MULTILINE)
    return {name: set(named.findall(text)) - {"registration.h"} for name, text in sources.items()}


def may_include(source, header):
    layer, other = source.split("/")[0], header.split("/")[0]
    own, theirs = (PurePosixPath(name).parent.parts for name in (source, header))
    if header.endswith(".cuh") and not source.endswith((".cuh", ".cu")):
        return False
    if other == "arch":
        return True
    if layer in ("arch", "binding"):
        return other == layer
    if layer == "ops":
        is_kernel = {"cpu", "gpu"} & set(theirs) or header.endswith("_simd.h")
        return not is_kernel and not header.endswith("/tables.h")
    if source == "formats/list.h":
        return other == layer
    if other == layer:
        # A file sees its own folder and those above it. In attention, each op also sees common/.
        if theirs[1:2] == ("common",) and len(own) > 1:
            own = (layer, "common", *own[2:])
        return own[: len(theirs)] == theirs
    return other == "formats" or header.startswith(BORROWED.get(layer, ()))


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("arch/gpu.cuh", "formats/mxfp4/format.h"),
        ("formats/q4_0/gpu.cuh", "formats/mxfp4/format.h"),
        ("formats/q4_0/gpu.cuh", "linear/params.h"),
        ("quant/convert.cu", "linear/params.h"),
        ("linear/params.h", "linear/cpu/product.h"),
        ("linear/gpu/gemv.cu", "linear/cpu/product.h"),
        ("linear/gpu/gemv.cu", "moe/params.h"),
        ("select/gpu/indexer.cuh", "attention/common/gpu/kv_access.cuh"),
        ("attention/common/gpu/merge.cu", "attention/dense/gpu/forward.cuh"),
        ("attention/sparse/gpu/sparse.cu", "attention/dense/gpu/forward.cuh"),
        ("loss/cpu.cpp", "arch/gpu.cuh"),
        ("loss/cpu.cpp", "binding/call.h"),
        ("binding/call.h", "linear/params.h"),
        ("ops/linear.cpp", "linear/cpu/product.h"),
        ("ops/linear.cpp", "formats/mxfp4/tables.h"),
    ],
)
def test_the_rules_refuse(source, header):
    assert not may_include(source, header)


def test_includes_point_down(includes):
    edges = [(source, header) for source, headers in includes.items() for header in headers]
    assert [edge for edge in edges if edge[1] not in includes] == [], "name a header by its whole path"
    assert [edge for edge in edges if not may_include(*edge)] == []
    graphlib.TopologicalSorter(includes).prepare()  # Raises on a cycle.


def test_only_the_binding_includes_torch(sources):
    users = [name for name, text in sources.items() if re.search("#include <(torch|ATen|c10)/", text)]
    assert {name.split("/")[0] for name in users} - {"ops"} == {"binding"}


def test_arch_names_no_weight_format(sources):
    formats = "|".join({path.name for path in (ROOT / "kernels-src/formats").glob("*/")} - {"dense"})
    arch = {name: text for name, text in sources.items() if name.startswith("arch/")}
    assert arch and [name for name, text in arch.items() if re.search(formats, text, re.IGNORECASE)] == []


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_decoder_reaches_only_the_kernels_that_use_it(includes, decoder):
    def reaches(source, header):
        return header in includes[source] or any(reaches(each, header) for each in includes[source])

    units = [name for name in includes if name.endswith((".cpp", ".cu"))]
    for header in expand(decoder):
        assert {unit for unit in units if reaches(unit, header)} == expand(DECODERS[decoder]), header


@pytest.fixture(scope="module")
def imports():
    """(file, layer, module) for every import in the package, those inside functions included."""
    found = []
    for path in (ROOT / "torch-ext/lanewise").rglob("*.py"):
        parts = path.relative_to(ROOT / "torch-ext").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = ""
                if isinstance(node, ast.ImportFrom):
                    prefix = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1])) + "."
                found += [("/".join(parts), parts[1], (prefix + name.name).split(".")) for name in node.names]
    return found


def test_imports_point_down(imports):
    edges = {(file, layer, module[1]) for file, layer, module in imports if module[0] == "lanewise"}
    assert {layer for _, layer, _ in imports} == RANKS.keys() - {"_ops"}
    top = RANKS["__init__"]  # Whose names are the only other ones in the package.
    assert [(file, to) for file, own, to in edges if to != own and RANKS.get(to, top) >= RANKS[own]] == []


def test_only_transformers_support_imports_more_than_torch(imports):
    allowed = {"lanewise", "torch", *sys.stdlib_module_names}
    assert {layer for _, layer, module in imports if module[0] not in allowed} == {"transformers_support"}
