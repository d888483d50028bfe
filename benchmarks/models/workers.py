"""Worker processes, which start and compile side by side, and then have the device in turn.

A fault or a hang costs one worker's lines.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import multiprocessing
import warnings
from multiprocessing.connection import Connection
from typing import Any

from .lines import Entry, Line


def _serve(parent: Connection, name: str, lines: list[Line], options: argparse.Namespace) -> None:
    import torch  # Only a worker may start the device.
    import transformers

    from tools import local

    from .. import machine, tables
    from .contest import Contest
    from .shapes import packed_skeleton, shape_of, with_random_weights

    warnings.filterwarnings("ignore", "Dynamo detected")  # Of transformers' own code, in every worker.
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    lanewise = local.load()
    lanewise.register_transformers()
    shape = shape_of(name, options.tiny, options.layers)

    def contest(skeleton: Any) -> Contest:
        return Contest(lanewise, with_random_weights(skeleton, device), options.context, options.compile_mode)

    if lines[0].compiled:
        small = {"num_hidden_layers": 2 if "sliding_window" in shape else 1, "vocab_size": 128}
        contest(packed_skeleton(lanewise, shape | small)).rehearse(lines[0])
        gc.collect()
        torch.cuda.empty_cache()
    skeleton = packed_skeleton(lanewise, shape)
    about = machine.describe(lanewise, device) | {"transformers": transformers.__version__}
    parent.send(tables.machine_lines(about))

    parent.recv()
    whole, entries = contest(skeleton), []
    for line in lines:
        entries.append(whole.time(line))
        parent.send(entries[-1])
    # After all the timing, since a profiler slows every later launch.
    for entry in reversed(entries):
        if entry.line.layers and entry.line.phase in options.profile:
            entry.profile, entry.shares = whole.profile(entry.line)
            parent.send(entry)


class Worker:
    def __init__(self, name: str, lines: list[Line], options: argparse.Namespace) -> None:
        self.name, self._lines, self._timeout = name, lines, options.timeout
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, name, lines, options), daemon=True)
        self._process.start()
        far_end.close()

    def wait_until_ready(self) -> list[str]:
        """Gives a description of the machine, or nothing if the worker failed."""
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipe.poll(self._timeout):
                return self._pipe.recv()
        self._process.kill()
        return []

    def take_turn(self) -> list[Entry]:
        entries = {line: Entry(line) for line in self._lines}
        with contextlib.suppress(EOFError, ConnectionError):
            self._pipe.send(None)
            while self._pipe.poll(self._timeout):
                entry = self._pipe.recv()
                if not entry.profile:
                    print(f"  {self.name}, {entry.line}: {entry.milliseconds:.2f} ms", flush=True)
                entries[entry.line] = entry
        self._process.kill()
        self._process.join()
        return list(entries.values())
