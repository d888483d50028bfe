"""CUDA variants whose kernels start the next one, and then stall before they do their own work.

python -m tests.faults.stalled_builds FOLDER [ARCH]
"""

import sys
import tempfile
from pathlib import Path

import torch

from tests.packaging import shell

STALL = {"CUDAFLAGS": "-DLANEWISE_PDL_STALL=100000"}
# Each moves a wait down, past a kernel's first loads. The norm then reads its input early, and the merge
# reads the splits that attention has yet to write.
EARLY_READS = {
    "tokenwise/tokenwise.cu": [
        ("  pdl_wait_and_trigger();\n  if (row >= params.rows) return;", "  if (row >= params.rows) return;"),
        ("  if (!is_narrow) {\n", "  pdl_wait_and_trigger();\n  if (!is_narrow) {\n"),
    ],
    "attention/common/gpu/merge.cu": [
        ("  pdl_wait();\n", ""),
        ("  ExpSum mine;\n", "  pdl_wait();\n  ExpSum mine;\n"),
    ],
}


def build(folder, arch=None):
    """Makes `sound` and `planted` under the folder. By default they are for this machine's GPU."""
    major, minor = (0, 0) if arch else torch.cuda.get_device_capability()
    command = ["build", "--arch", arch or f"sm_{major}{minor}{'a' * (major == 9)}", "--out"]
    shell.tool(*command, folder / "sound", env=STALL)
    with tempfile.TemporaryDirectory() as temporary:
        copy = shell.copy_with_objects(Path(temporary))
        for source, edits in EARLY_READS.items():
            for old, new in edits:
                shell.edit(copy / "kernels-src" / source, old, new)
        shell.tool(*command, folder / "planted", cwd=copy, env=STALL)
    return folder


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute(), *sys.argv[2:])
