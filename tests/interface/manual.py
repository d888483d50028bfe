"""The pages of the manual, and the code in them."""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
_TOP_PAGES = [ROOT / name for name in ("README.md", "CARD.md", "CONTRIBUTING.md")]
PAGES = {path.name: path for path in [*_TOP_PAGES, *sorted(ROOT.glob("docs/*.md"))]}
# A name and its parameters, over as many lines as are indented. What it is assigned to does not matter.
_SIGNATURE = re.compile(r"^(?:[\w, ]+ = )?([\w.]+)(\((?:.*,\n +)*.*?\))(?: +#.*)?$", re.MULTILINE)


class Block(NamedTuple):
    page: str
    code: str

    @property
    def is_example(self):
        """The reference gives a signature by its bare name, and an example goes through `lanewise`."""
        return bool(re.search(r"\b(lanewise|import)\b", self.code))


def blocks():
    return [
        Block(name, code)
        for name, path in PAGES.items()
        for code in re.findall(r"^```python\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)
    ]


def signatures(text):
    """Gives each name with its parameters, and fails on any other line."""
    assert not _SIGNATURE.sub("", text).strip()
    for name, parameters in _SIGNATURE.findall(text):
        yield name, parameters_of(eval(f"lambda {parameters[1:-1]}: 0".replace("\n", ""), {"torch": torch}))


def parameters_of(function):
    return [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
