"""The tools' choices and messages. Nothing is compiled, so these run everywhere."""

import shutil

import pytest

from tests.packaging import shell
from tools import config, python_checks, sources, target


@pytest.mark.parametrize(
    ("spelling", "arch"),
    [("sm_90a", "9.0a"), ("9.0", "9.0a"), ("sm_110", "11.0"), ("8.6", "8.6"), ("12.1", "12.1")],
)
def test_cuda_architectures_have_two_spellings(spelling, arch):
    assert target.select("cuda", [spelling]).archs == (arch,)


@pytest.mark.parametrize(
    ("archs", "code_objects"),
    [
        ([], ["gfx11-generic", "gfx1100", "gfx1151"]),
        (["gfx1151"], ["gfx1151"]),
        (["gfx1102", "gfx1150"], ["gfx11-generic"]),
        (["gfx11-generic"], ["gfx11-generic"]),
    ],
)
def test_two_radeons_have_their_own_code_and_the_others_share(archs, code_objects):
    chosen = target.select("rocm", archs)
    assert chosen.code_objects == code_objects
    assert "gfx11-generic" not in chosen.archs  # `kernels` compares the card's own name.


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (["metal"], {}, "choose from cpu, cuda, rocm"),
        (["--arch", "7.5"], {}, "8.0 or later"),
        (["--arch", "gfx1201"], {}, "need RDNA3 or RDNA3.5 (gfx1100, gfx1101,"),
        (["cpu", "--arch", "gfx1100"], {}, "is for rocm, which is not being built"),
        (["cpu"], {"CXX": "no-such-compiler"}, "install g++ or clang++"),
        (["cpu"], {"MAX_JOBS": "many"}, "MAX_JOBS must be"),
    ],
)
def test_a_build_that_cannot_work_says_why(arguments, env, expected, tmp_path):
    assert expected in shell.tool("build", *arguments, "--out", tmp_path, env=env, fails=True)
    assert not any(tmp_path.iterdir())


def test_a_new_or_edited_source_is_noticed_until_the_refresh(tmp_path):
    for path in sources.build_inputs(shell.ROOT):
        copy = tmp_path / path.relative_to(shell.ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    sources.refresh(tmp_path)
    (tmp_path / "kernels-src/arch/new.cuh").touch()
    (tmp_path / "torch-ext/binding/library.cpp").write_text("")
    assert sources.stale(tmp_path) == [
        "build.toml's src lists differ from the files in the tree",
        "kernels-src/arch/new.cuh is not in SHA256SUMS",
        "torch-ext/binding/library.cpp differs from SHA256SUMS",
    ]
    sources.refresh(tmp_path)
    assert sources.stale(tmp_path) == []
    assert (tmp_path / "build.toml").read_text().count("arch/new.cuh") == 2


def test_run_refuses_an_unknown_command_before_installing_anything():
    output = shell.tool("run", "tset", fails=True)
    assert "no command tset" in output and "Installing" not in output


def test_the_package_imports_only_torch_at_load():
    assert list(python_checks.problems(config.ROOT / "torch-ext/lanewise")) == []


@pytest.mark.parametrize(
    ("entry", "problems"),
    [("def late():\n    from . import sub", 0), ("from . import sub", 1), ("from .sub.other import x", 1)],
)
def test_a_subpackage_may_import_more_only_if_it_loads_late(tmp_path, entry, problems):
    (tmp_path / "sub").mkdir()
    files = {
        "sub/__init__": "from . import inner, other",
        "sub/inner": "import transformers",
        "sub/other": "x = 1",
    }
    for name, text in {"__init__": entry, **files}.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert len(list(python_checks.problems(tmp_path))) == problems
