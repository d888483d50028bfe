"""`transformers serve` on Lanewise: ./run serve MODEL [its options]

MODEL is a GGUF file, REPO:FILE.gguf on the Hub, or whatever `transformers serve` takes.
Packed checkpoints stay packed.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import parse_model_id
from transformers.utils import cached_file

from tools import local


@functools.cache
def lanewise() -> Any:
    package = local.load()
    package.register_transformers()
    return package


def gguf_path(model_id: str) -> str | None:
    repo, revision, file = parse_model_id(model_id)
    if file:
        return cached_file(repo, file, revision=revision)
    return repo if repo.endswith(".gguf") or Path(repo).is_file() else None


class Loader(model_manager.ModelLoader):
    """The server sends this to the process that runs the model."""

    def __init__(self, **options: Any) -> None:
        if options.get("attn_implementation"):
            raise typer.BadParameter("the attention is Lanewise's", param_hint="--attn-implementation")
        super().__init__(**options)

    def load_config(self, model_id: str) -> Any:
        if not (path := gguf_path(model_id)):
            return super().load_config(model_id)
        if self.quantization:
            raise typer.BadParameter("a GGUF file keeps its own formats", param_hint="--quantization")
        model = lanewise().load_gguf(path, device="meta", progress=False)
        model.generation_config.do_sample = True  # Or the server would ignore a request's temperature.
        return model.config, model.generation_config

    def load_processor(self, model_id: str) -> Any:
        path = gguf_path(model_id)
        return lanewise().load_gguf_tokenizer(path) if path else super().load_processor(model_id)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        package = lanewise()  # Before a packed checkpoint is read.
        if path := gguf_path(model_id):
            device = (
                ("cuda" if torch.cuda.is_available() else "cpu") if self.device == "auto" else self.device
            )
            dtype = self.dtype if isinstance(self.dtype, torch.dtype) else torch.bfloat16
            return package.load_gguf(path, device=device, dtype=dtype), self.load_processor(model_id)
        model, processor = super().load_model_and_processor(model_id, on_progress)
        package.register_transformers(model=model)
        return model, processor


if __name__ == "__main__":
    model_manager.ModelLoader = Loader  # type: ignore[misc, assignment]  # The server has no such option.
    typer.run(Serve)
