"""Times whole models in transformers: stock at its best setting, and Lanewise in bf16 and MXFP4."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys

# Named here too, because importing their modules would start torch before the fork.
MODELS = ("gpt-oss-20b", "qwen3-30b-a3b")
PHASES = ("decode b1", "decode b8", "prefill b1")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--layers", type=int, help="fewer layers, for a device that cannot hold them all")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the benchmark itself")
    parser.add_argument(
        "--compile", action="store_true", help="torch.compile both sides: minutes for each line"
    )
    parser.add_argument("--no-profile", action="store_true", help="skip the summary of where the time goes")
    parser.add_argument("--timeout", type=float, help="seconds before a model counts as hung")
    return parser.parse_args(arguments)


def run(name: str, options: argparse.Namespace) -> None:
    import torch  # Only the worker pays for the imports.
    import transformers

    from tools import local

    from .. import machine, tables
    from .contest import Contest
    from .shapes import random_packed_model, shape_of

    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    lanewise = local.load()
    lanewise.register_transformers()
    shape = shape_of(name, options.tiny, options.layers)
    print("", *tables.machine_lines(machine.describe(lanewise, device)), sep="\n")
    size = f"{'tiny, ' if options.tiny else ''}{shape['num_hidden_layers']} layers, context {options.context}"
    print(f"\n{name}: {size}, transformers {transformers.__version__}", flush=True)

    contest = Contest(
        lanewise, random_packed_model(lanewise, shape, device), options.context, options.compile
    )
    try:
        contest.time_everything(options.phases)
    finally:
        lines, holds = contest.table()
        print("", *lines, sep="\n", flush=True)
    if not options.no_profile:
        contest.print_profiles(options.phases)
    sys.exit(int(not holds))


def main() -> int:
    options, failed = parse(), False
    # Packing and expanding 60 GB in place would otherwise fragment the device's memory.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    for name in options.models:  # A fault or a hang costs one model.
        worker = multiprocessing.get_context("fork").Process(target=run, args=(name, options))
        worker.start()
        worker.join(options.timeout)
        worker.kill()
        worker.join()
        if worker.exitcode:
            print(f"{name} failed, with exit code {worker.exitcode}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
