"""The wall clock of a plain `generate` on whole models with random weights, beside peers.

The peer of a model named *.gguf is llama.cpp, on the same file. That of the others is stock transformers.
"""

from __future__ import annotations

import argparse
import os

from . import command, tables
from .settings import BF16_MODELS, GGUF_MODELS, MODELS, PHASES, STOCK_ATTENTIONS, Settings

# Each row times its prefill too, as the time to the first token.
_PHASES = {phase: phase for phase in PHASES} | {"decode b1": "b1", "decode b8": "b8", "prefill b1": "b1"}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = command.parser_for("benchmarks.models", __doc__, timeout=600)
    add, positive = parser.add_argument, command.positive
    add("--models", nargs="+", choices=MODELS + GGUF_MODELS + BF16_MODELS, default=MODELS)
    add("--phases", nargs="+", choices=_PHASES, default=PHASES, help="default: all")
    add("--profile", action="store_true", help="print the time of each kernel in a decode step")
    add("--no-launches", action="store_true", help="skip the profiler, which counts the launches")
    add("--dense", action="store_true", help="run Lanewise on bf16 weights")
    add("--stock", nargs="+", choices=STOCK_ATTENTIONS, default=STOCK_ATTENTIONS, help="stock's attentions")
    add("--compile", nargs="*", choices=_PHASES, default=PHASES, help="phases to compile stock for too")
    add("--no-compile", dest="compile", action="store_const", const=(), help="leave compiled stock out")
    add("--jobs", type=positive, help="torch.compile's worker processes")
    add("--context", type=positive, default=Settings.context, help="the prompt's length; 32k has 32 times it")
    add("--steps", type=positive, default=Settings.decode_steps, help="decode steps in a generation")
    add("--layers", type=positive, help="fewer layers, for a device that cannot hold them all")
    add("--tiny", action="store_true", help="shrink the models, to try the benchmark itself")
    options = parser.parse_args(arguments)
    if options.profile and options.no_launches:
        parser.error("--profile needs the profiler, which --no-launches skips")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.jobs:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(options.jobs)
    settings = Settings(
        peers=not options.no_peers,
        context=options.context,
        decode_steps=options.steps,
        layers=options.layers,
        tiny=options.tiny,
        dense=options.dense,
        stock_attentions=tuple(options.stock),
        compiled_phases=tuple(_PHASES[phase] for phase in options.compile),
        count_launches=not options.no_launches,
    )
    rows = [f"generate/{model}/{_PHASES[phase]}" for model in options.models for phase in options.phases]
    run = command.run_rows(options, rows, settings)
    for result in run.results:
        if options.profile and result.kernels:
            print(f"\n{tables.kernel_profile(result)}")
    return int(run.failed)


if __name__ == "__main__":
    command.exit_with(main)
