"""`transformers serve` on Lanewise: python -m examples.serve MODEL [its options]

MODEL is a GGUF file, or whatever `transformers serve` takes. Packed checkpoints stay packed.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from tools import local


@functools.cache
def lanewise() -> Any:
    package = local.load()
    package.register_transformers()
    return package


def is_gguf(model_id: str) -> bool:
    return model_id.endswith(".gguf")


class Loader(model_manager.ModelLoader):
    """The server sends this to the process that runs the model."""

    def load_config(self, model_id: str) -> Any:
        if not is_gguf(model_id):
            return super().load_config(model_id)
        model = lanewise().load_gguf(model_id, device="meta", progress=False)
        return model.config, model.generation_config

    def load_processor(self, model_id: str) -> Any:
        return (
            lanewise().load_gguf_tokenizer(model_id)
            if is_gguf(model_id)
            else super().load_processor(model_id)
        )

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        package = lanewise()  # Before a packed checkpoint is read.
        if is_gguf(model_id):
            device = (
                ("cuda" if torch.cuda.is_available() else "cpu") if self.device == "auto" else self.device
            )
            dtype = self.dtype if isinstance(self.dtype, torch.dtype) else torch.bfloat16
            return package.load_gguf(model_id, device=device, dtype=dtype), self.load_processor(model_id)
        model, processor = super().load_model_and_processor(model_id, on_progress)
        package.register_transformers(model=model)
        return model, processor


if __name__ == "__main__":
    model_manager.ModelLoader = Loader  # type: ignore[misc]  # The server has no option for this.
    typer.run(Serve)
