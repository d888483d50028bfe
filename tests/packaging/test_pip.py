"""Each way of installing with pip gives an `import lanewise` that needs no checkout."""

import json
import shutil
import venv
import zipfile

import pytest

from tests.packaging import shell
from tools import environment

pytestmark = pytest.mark.packaging

USE = "import lanewise, torch" + shell.USE_AN_OP + "print(lanewise.__file__, lanewise.describe())"


@pytest.fixture
def python(tmp_path):
    """A user's environment, which already has torch."""
    venv.create(tmp_path / "environment", symlinks=True)  # It borrows pip too, which is slow to install.
    program = tmp_path / "environment/bin/python"
    environment.borrow_packages(program)
    return program


@pytest.fixture
def checkout(built_here, tmp_path):
    return shell.copy_with_objects(tmp_path / "checkout")


def check_install(python, checkout):
    shutil.rmtree(checkout)
    output = shell.run(python, "-I", "-c", USE, cwd=python.parent)
    assert str(python.parents[1]) in output and "torch-stable-abi210-cpu-x86_64-linux" in output
    assert not list(python.parents[1].glob("lib/*/site-packages/torch")), "pip fetched another torch"
    assert not list(python.parents[1].glob("lib/*/site-packages/torch-ext"))
    return output


def pip(python, *arguments, cwd, **env):
    variables = {"LANEWISE_ARCHS": None, "CUDA_VISIBLE_DEVICES": -1} | env
    return shell.run(python, "-m", "pip", "--verbose", *arguments, cwd=cwd, env=variables)


def test_an_activated_environment_has_its_own_pip(tmp_path):
    python = environment.create(tmp_path)
    found = shutil.which("pip", path=environment.activated(python)["PATH"])
    assert found == str(python.with_name("pip"))


def test_install_from_a_folder_builds_against_the_users_torch(python, checkout):
    output = pip(python, "install", ".", cwd=checkout)
    # Another torch's headers would have compiled the whole binding again.
    assert "link" in output and "torch-ext/ops/linear.cpp" not in output
    check_install(python, checkout)


def build_wheel(python, checkout, archs=None):
    pip(python, "wheel", "--no-deps", "--wheel-dir", checkout.parent, ".", cwd=checkout, LANEWISE_ARCHS=archs)
    (wheel,) = checkout.parent.glob("lanewise-1.*-cp39-abi3-linux_x86_64.whl")
    return wheel


def test_install_from_a_wheel(python, checkout, tmp_path):
    pip(python, "install", build_wheel(python, checkout), cwd=tmp_path)
    check_install(python, checkout)


@pytest.fixture(scope="module")
def rocm_built_here(tmp_path_factory):
    """In the checkout itself, where the emulated tests find the same objects."""
    shell.tool("build", "rocm", "--out", tmp_path_factory.mktemp("rocm"))


def test_a_wheel_for_gpus_that_are_not_there(rocm_built_here, python, checkout):
    with zipfile.ZipFile(build_wheel(python, checkout, archs="gfx1100,gfx1151,gfx1102")) as archive:
        assert all(name.startswith("lanewise") for name in archive.namelist())
        metadata = json.loads(archive.read("lanewise/metadata.json"))
        assert b"amdhsa--gfx11-generic" in archive.read(f"lanewise/{metadata['id']}.abi3.so")
    assert metadata["backend"] == {"type": "rocm", "archs": ["gfx1100", "gfx1102", "gfx1151"]}


def test_install_from_git(python, checkout, tmp_path):
    clone = shell.copy_sources(tmp_path / "clone")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "--all"], [*identity, "commit", "--message", "Test"]):
        shell.run("git", *arguments, cwd=clone)
    # pip's own clone gets the built objects, and its sources look older than they are.
    hook = tmp_path / "post-checkout"
    hook.write_text(f"#!/bin/sh\ngit ls-files -z | xargs -0 touch -d 2000-01-01; cp -a '{checkout}/.build' .")
    hook.chmod(0o755)
    hooks = {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": "core.hooksPath", "GIT_CONFIG_VALUE_0": tmp_path}
    output = pip(python, "install", "--no-cache-dir", f"git+file://{clone}", cwd=tmp_path, **hooks)
    assert "linear.cpp" not in output
    check_install(python, clone)


def test_run_borrows_a_torch_that_drives_a_gpu(tmp_path):
    checkout = shell.copy_sources(tmp_path / "checkout")
    prepare = "import tools.environment as e; e._has_gpu_torch = lambda: True; print(e.prepare())"
    before = shell.python("-m", "pip", "freeze", "--all")
    program = shell.python("-c", prepare, cwd=checkout).splitlines()[-1]

    where = ["-c", "import torch; print(torch.__file__)"]
    assert program.startswith(str(checkout / ".build"))
    assert shell.run(program, *where) == shell.python(*where)
    assert shell.python("-m", "pip", "freeze", "--all") == before
    assert shell.python("-c", prepare, cwd=checkout).splitlines() == [program], "it installed again"
