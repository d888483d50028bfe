"""Runs each op test on every target that the machine has.

A test asks for one of these fixtures, and with `dtype` beside it runs once for each activation dtype:

    target    every CPU instruction set, both GPU paths and, under `-m emulated`, each RDNA3 code object
    native    the CPU on its default path, and both GPU paths: for what lies above the kernels
    gpu       both paths of a real GPU: for sizes and features that nothing else has
"""

import gc
import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.rdna3 import sampling  # noqa: E402
from tests.support import targets  # noqa: E402


def pytest_configure(config):
    config.pluginmanager.register(sampling)
    config.addinivalue_line(
        "markers",
        "few_processors: also runs on emulated cards with one processor, where a small grid is full",
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """None on a GPU, where one test may take most of its memory."""
    return 0 if torch.cuda.is_available() else min(len(os.sched_getaffinity(0)), 4)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and test items last for the whole run, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    for fixture in {"target", "native", "gpu"}.intersection(metafunc.fixturenames):
        chosen = _targets_for(fixture, metafunc)
        parametrized = (str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize"))
        if "dtype" in metafunc.fixturenames and not any("dtype" in names for names in parametrized):
            names = [fixture, "dtype"]
            cases = [
                pytest.param(target, dtype, id=f"{target.name}-{name}", marks=target.marks)
                for target in chosen
                for name, dtype in target.dtypes.items()
            ]
        else:
            names = [fixture]
            cases = [pytest.param(target, id=target.name, marks=target.marks) for target in chosen]
        metafunc.parametrize(names, cases, indirect=[fixture])


def _targets_for(fixture, metafunc):
    if fixture == "gpu":
        return targets.gpus() or [targets.MISSING_GPU]
    if fixture == "native":
        return [targets.Target("cpu"), *targets.gpus()]
    chosen = targets.cpus() + targets.gpus()
    if "emulated" in metafunc.config.option.markexpr:  # So that `-m kernels_ci` needs no HIP toolchain.
        chosen += targets.emulated(processors=None)
        if metafunc.definition.get_closest_marker("few_processors"):
            chosen += targets.emulated(processors=1)
    return chosen


def _seed(device):
    # Until CUDA starts, torch.manual_seed also saves a stack trace, which takes longer than many a test.
    (torch.default_generator.manual_seed if device == "cpu" else torch.manual_seed)(0)


def _activate(request, poison):
    _seed(request.param.device)
    with request.param.active(poison):
        yield request.param


@pytest.fixture
def target(request):
    yield from _activate(request, poison=True)


@pytest.fixture
def native(request):
    yield from _activate(request, poison=False)


@pytest.fixture
def gpu(request):
    # Poisoning puts fill kernels between ours, which would hide a race between overlapping launches.
    yield from _activate(request, poison=False)


@pytest.fixture
def cpu():
    """For slow tests of what no device changes, such as tracing."""
    _seed("cpu")
    return targets.Target("cpu")


@pytest.fixture(scope="session")
def lanewise():
    return targets.native_build()
