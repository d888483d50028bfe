"""Runs TRL's SFTTrainer with packing, stock and then on Lanewise, and compares the losses."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import datasets
import torch
import transformers
import trl

from tools import local

from .finetune import MANUAL, MODEL, paragraphs_of

LOSS_BOUND = 0.05


def load_data(source: str | None) -> datasets.Dataset:
    """A file of rows in one of TRL's layouts, a text whose paragraphs are documents, or a name on the Hub."""
    if source is None or source.endswith((".txt", ".md")):
        return datasets.Dataset.from_dict({"text": paragraphs_of([Path(source)] if source else MANUAL)})
    if suffix := re.search(r"\.(json|csv|parquet)l?$", source):
        return getattr(datasets.Dataset, f"from_{suffix[1]}")(source)
    return datasets.load_dataset(source, split="train")


def train(
    model: Any, tokenizer: Any, data: Any, lanewise: ModuleType | None, **options: Any
) -> list[dict[str, float]]:
    """Each step's log. `options` are SFTConfig's. Without `lanewise`, everything is stock."""
    optimizer: Any = torch.optim.AdamW
    if lanewise:
        lanewise.register_transformers(model=model)  # Attention and experts.
        lanewise.fuse_loss_(model)
        optimizer = lanewise.CPUAdamW
    with tempfile.TemporaryDirectory() as folder:
        # Both runs need the same batches. TRL would pad only SDPA's, and a router's loss counts padding.
        options |= {"packing": True, "pad_to_multiple_of": None}
        config = trl.SFTConfig(folder, logging_steps=1, save_strategy="no", report_to=[], **options)
        trainer = trl.SFTTrainer(
            model,
            config,
            train_dataset=data,
            processing_class=tokenizer,
            optimizer_cls_and_kwargs=(optimizer, {"lr": config.learning_rate}),
        )
        trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.sft", description=__doc__)
    parser.add_argument(
        "data", nargs="?", help="a .jsonl, .json, .csv, .parquet, .txt or .md file, or a data set on the Hub"
    )
    parser.add_argument("--model", default=MODEL, help="a causal LM on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, help="in each step (default: 2048 on a GPU, 256 on the CPU)")
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args(arguments)
    if options.steps < 1 or (options.tokens is not None and options.tokens < 2):
        parser.error("it takes at least one step and two tokens")
    data, tokenizer = load_data(options.data), transformers.AutoTokenizer.from_pretrained(options.model)
    has_gpu = torch.cuda.is_available()

    def losses(lanewise: ModuleType | None) -> list[float]:
        log = train(
            transformers.AutoModelForCausalLM.from_pretrained(
                options.model, dtype=torch.float32, use_kernels=False
            ),
            tokenizer,
            data,
            lanewise,
            max_steps=options.steps,
            max_length=options.tokens or (2048 if has_gpu else 256),
            per_device_train_batch_size=1,
            learning_rate=options.lr,
            bf16=has_gpu,
            use_cpu=not has_gpu,
        )
        return [entry["loss"] for entry in log]

    pairs = list(zip(losses(None), losses(local.load()), strict=True))
    print("step     stock  Lanewise")
    for step, (stock, ours) in enumerate(pairs, 1):
        print(f"{step:4} {stock:9.4f} {ours:9.4f}")
    agree = all(abs(ours - stock) <= LOSS_BOUND for stock, ours in pairs)
    print(f"The losses {'agree' if agree else 'do not agree'} within {LOSS_BOUND}.")
    return int(not agree)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        sys.exit(f"sft: {error}")
