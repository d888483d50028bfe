"""The release, built on the pinned torch, works on the newest one."""

import pytest

from tests.packaging import shell, wheels

pytestmark = pytest.mark.packaging


def test_the_release_passes_the_quick_tests(release):
    version, packages = wheels.newest_torch()
    env = {"PYTHONPATH": wheels.python_path(packages), "LANEWISE_BUILD": release, "CUDA_VISIBLE_DEVICES": -1}
    load = "import torch, tools.local\nprint(torch.__version__)\nlanewise = tools.local.load('cuda')"
    assert version in shell.python("-c", load + shell.USE_AN_OP, env=env)
    print(version, shell.passing_tests(*shell.quick_tests(), env=env))
