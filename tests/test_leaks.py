"""No call leaves anything on the heap."""

import ctypes
import itertools

import pytest

from tests.support import calls

CALLS = 16


class MallInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("after", ctypes.c_int * 2))


libc = ctypes.CDLL(None)
mallinfo = libc.mallinfo
mallinfo.restype = MallInfo


def leaks(function):
    """A leak keeps showing, and a cache that fills does not. malloc's least block has 32 bytes."""

    def growth():
        before = mallinfo().in_use
        for _ in range(CALLS):
            function()
        return mallinfo().in_use - before

    # The collector or another thread may free something, which hides a leak for one round.
    flat = (True for _ in range(14) if growth() < 16 * CALLS)
    return len(list(itertools.islice(flat, 3))) < 3


@pytest.mark.parametrize("name", calls.ALL)
def test_a_call_and_its_gradients_leak_nothing(cpu, name):
    call = calls.good_call(cpu, name)
    assert not leaks(lambda: calls.with_gradients(call, name))


def test_the_least_leak_is_seen():
    if not mallinfo().in_use:
        pytest.skip("another allocator, such as a sanitizer's, has replaced glibc's")
    assert leaks(lambda: libc.malloc(1))
