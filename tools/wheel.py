"""The hatchling hook behind `pip install .`: one variant, for the user's torch and GPU, as `lanewise`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent.parent))

from tools import build, compilers, installed, plan, target, variant
from tools.errors import ToolError


class VariantHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        if _find_torch():
            return compilers.missing_wheels(_chosen_target())
        return ["torch>=2.10", compilers.nvcc_requirement(target.RELEASE_TOOLKITS["cuda"])]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        _find_torch()
        try:
            chosen = _chosen_target()
            folder = build.build(chosen, Path(self.root) / plan.WORK / "wheel")
        except ToolError as error:
            sys.exit(f"error: {error}")
        # Installed, the folder is called lanewise, so describe() needs the variant's name from elsewhere.
        variant.write_metadata(folder, variant.read_metadata(folder) | {"variant": folder.name})
        build_data["force_include"][str(folder)] = "lanewise"
        build_data.update(pure_python=False, tag=f"cp39-abi3-linux_{chosen.machine}")


def _chosen_target() -> target.Target:
    if archs := os.environ.get("LANEWISE_ARCHS"):
        names = archs.split(",")
        return target.select("cpu") if archs == "cpu" else target.select(target.backend_of(names[0]), names)
    return build.local_targets()[-1]


def _find_torch() -> bool:
    """Installers hide the user's packages from a build. Puts them back, behind the build's own."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    env = {name: value for name, value in os.environ.items() if name not in hiding}
    prefixes = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    # pip builds with the user's interpreter. uv has one of its own, and installs into the active environment.
    for python in [Path(sys.executable), *(Path(prefix, "bin/python") for prefix in prefixes)]:
        if installed.find("torch/version.py") or not python.exists():
            continue
        probe = "import json, sys, torch.version; print(json.dumps([sys.hexversion >> 16, sys.path]))"
        result = subprocess.run([python, "-c", probe], env=env, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            minor_version, paths = json.loads(result.stdout.splitlines()[-1])
            if minor_version == sys.hexversion >> 16:
                sys.path += paths
    return installed.find("torch/version.py") is not None
