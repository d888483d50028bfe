"""What ./run does: make the environment, enter it, build, and hand over to a command."""

import os
import sys
from pathlib import Path

from tools import environment
from tools.errors import ToolError, run_command

COMMANDS = {
    "demo": "examples.demo",
    "serve": "examples.serve",
    "finetune": "examples.finetune",
    "sft": "examples.sft",
    "test": "pytest",
    "bench": "benchmarks",
    "report": "benchmarks.report",
}
USAGE = """\
usage: ./run COMMAND [ARGUMENTS]

  demo      a small language model answers a prompt on Lanewise's kernels
  serve     transformers' OpenAI server, on a GGUF file or any other model
  finetune  a model trains on our attention, loss and optimizer, beside stock PyTorch
  sft       the same through TRL's SFTTrainer
  test      the tests that this machine can run (ARGUMENTS go to pytest)
  bench     our time beside the peer's, for each workload
  report    checks and benchmarks, as a short report to paste into an issue

Each makes its own Python environment and builds first. Set PYTHON to choose the interpreter."""
_ENTERED = "--entered"


def _build() -> None:
    from tools import build, compilers  # These need the environment's packages.

    targets = build.local_targets()
    if len(targets) == 1 and any(Path(node).exists() for node in ("/dev/kfd", "/dev/nvidiactl")):
        hint = "To use it, activate an environment whose torch (2.10 or later) does, and run this again."
        print(f"This machine has a GPU that torch does not see. {hint}", file=sys.stderr)
    for target in targets:
        if wheels := compilers.missing_wheels(target):
            # nvcc looks for its headers beside itself, so none may be borrowed from another environment.
            environment.pip_install(Path(sys.executable), "--ignore-installed", *wheels)
        build.build(target)


def main() -> None:
    is_inside = sys.argv[1:2] == [_ENTERED]
    name, *arguments = sys.argv[1 + is_inside :] or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
    elif name not in COMMANDS:
        raise ToolError(f"no command {name}\n{USAGE}")
    elif is_inside:
        if not os.environ.get("LANEWISE_BUILD"):
            _build()
        if name == "test":
            arguments = ["-n=auto", "--dist=loadfile", *arguments]
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # An idle thread yields to other workers.
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each new process compiles torch again.
        os.execv(sys.executable, [sys.executable, "-m", COMMANDS[name], *arguments])
    else:
        python = environment.prepare()
        os.execve(
            python,
            [str(python), "-m", "tools.run", _ENTERED, name, *arguments],
            environment.activated(python),
        )


if __name__ == "__main__":
    run_command(main)
