"""Defers Ctrl-C and similar signals while the state changes."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

# Signals whose handlers commonly raise or save a checkpoint. Ctrl-C is deferred first and restored last.
_HELD = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)


def uninterrupted(work: Callable[[], object]) -> None:
    """The Python handler of a signal that arrives during `work` runs after it."""
    arrived: list[int] = []
    handlers: dict[int, Callable[..., object]] = {}
    if threading.current_thread() is threading.main_thread():  # No other thread runs handlers.
        handlers = {number: handler for number in _HELD if callable(handler := signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        work()
    finally:
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        with ExitStack() as pending:  # Each runs, even if one before it raises.
            for each in reversed(arrived):
                # The caller's frame, since the one that was interrupted would keep the gradients in a cycle.
                pending.callback(handlers[each], each, sys._getframe(1))
