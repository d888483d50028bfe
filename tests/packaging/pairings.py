"""A pytest plugin for CI's runs of the op tests: -p tests.packaging.pairings

Each case still runs in every dtype and on every instruction set, but not in every pairing of the two.
"""

import zlib
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--more-pairings",
        action="store_true",
        help="each test meets every pairing, and each case meets others than it would without this",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    tests = defaultdict(lambda: defaultdict(dict))
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if {"target", "dtype"} <= parameters.keys():
            case = tuple(id(value) for name, value in parameters.items() if name not in ("target", "dtype"))
            tests[item.nodeid.partition("[")[0]][case][
                parameters["target"].name, str(parameters["dtype"])
            ] = item
    more = config.getoption("more_pairings")
    dropped = {item for name, cases in tests.items() for item in _spare(name, cases.values(), more)}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _spare(name, cases, more):
    """From one case to the next, the instruction sets move on by one against the dtypes."""
    for turn, pairs in enumerate(cases, start=zlib.crc32(name.encode()) + more):
        targets, dtypes = (sorted(set(side)) for side in zip(*pairs, strict=True))
        if more and len(cases) < len(targets):
            continue
        steps = range(max(len(targets), len(dtypes)))
        kept = {(targets[(turn + step) % len(targets)], dtypes[step % len(dtypes)]) for step in steps}
        yield from (item for pair, item in pairs.items() if pair not in kept)
