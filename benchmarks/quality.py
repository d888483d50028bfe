"""What each format costs a real model on a text, and our perplexity beside llama.cpp's on GGUF files.

As in llama-perplexity, the text is cut into windows, and the second half of each is scored.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from tools import local

from . import command
from .peers import llama_cpp

_FORMATS = ("q8_0", "nvfp4", "mxfp4", "int4")
_INT4_GROUP = 128
_LARGEST_GAP = 0.01  # Between our perplexity and llama.cpp's.
_MOST_CHARACTERS = 8  # For each token that is needed.


def passage(text: str, first_words: str, length: int) -> str:
    """Drops Project Gutenberg's line breaks inside paragraphs, and its underscores for italics."""
    text = re.sub(r"(?<!\n)\n(?!\n)", " ", text).replace("_", "")
    if first_words not in text:
        raise ValueError(f"the text does not contain {first_words!r}")
    return text[text.index(first_words) :][:length].strip()


class Scorer:
    """Scores models on one text, against the first that it is given."""

    def __init__(self, tokenizer: Any, text: str, window: int, windows: int) -> None:
        ids = tokenizer(text)["input_ids"]
        if len(ids) < max(2, windows) * window:  # llama-perplexity asks for two.
            raise ValueError(
                f"the text has {len(ids)} tokens, too few for {max(2, windows)} windows of {window}"
            )
        self.ids, self.windows = ids, torch.tensor(ids[: windows * window]).view(windows, window)
        if ids[0] == tokenizer.bos_token_id:
            self.windows[:, 0] = ids[0]
        self.reference: Tensor | None = None

    @torch.no_grad()
    def score(self, model: Any, *, generates: bool = False) -> tuple[float, float, float]:
        """The perplexity, the KL divergence in nats, and how often the top token agrees.

        With `generates`, the scored tokens go through `generate` and its cache, one at a time.
        """
        scored = self.windows.shape[1] - self.windows.shape[1] // 2 - 1
        windows = self.windows.to(model.device)
        if generates:
            logits = _generated_logits(model, windows, scored).unbind()
        else:
            logits = tuple(
                model(each[None, :-1], use_cache=False, logits_to_keep=scored).logits[0] for each in windows
            )
        predicted = torch.cat(logits).float().log_softmax(-1).cpu()
        if self.reference is None:
            self.reference = predicted
        loss = F.nll_loss(predicted, self.windows[:, -scored:].flatten())
        divergence = F.kl_div(predicted, self.reference, reduction="batchmean", log_target=True)
        agreement = (predicted.argmax(-1) == self.reference.argmax(-1)).float().mean()
        return loss.exp().item(), divergence.item(), agreement.item()


def _generated_logits(model: Any, windows: Tensor, scored: int) -> Tensor:
    def follow_the_text(input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -math.inf).scatter_(1, windows[:, input_ids.shape[1], None], 0.0)

    prompts = windows[:, :-scored]
    options = {"max_new_tokens": scored, "do_sample": False, "eos_token_id": None, "output_logits": True}
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=[follow_the_text],
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits, 1)


def _int4(lanewise: ModuleType, weight: Tensor) -> Any:
    """compressed-tensors' W4A16, rounded to nearest. Where 128 does not divide K, groups are smaller."""
    group = math.gcd(weight.shape[-1], _INT4_GROUP)
    groups = weight.float().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1) / 7.5).clamp(min=1e-12).to(weight.dtype)
    codes = (groups / scales[..., None]).round().clamp(-8, 7).add(8).to(torch.uint8).flatten(-2)
    return importlib.import_module(f"{lanewise.__name__}.functional.checkpoint_formats").from_int4(
        codes, scales
    )


def _packed_copy(lanewise: ModuleType, stock: Any, format: str) -> Any:
    model = copy.deepcopy(stock)
    names = lanewise.quantize_(model, format="q8_0" if format == "int4" else format, progress=False)
    if format == "int4":  # `quantize_` does not make it, but has chosen the modules.
        swap_in = importlib.import_module(f"{lanewise.__name__}.transformers_support.packing.convert").swap_in
        model = copy.deepcopy(stock)
        for name in names:
            dense = model.get_submodule(name)
            weights = [each.detach() for key, each in dense.named_parameters() if not key.endswith("bias")]
            is_transposed = getattr(dense, "is_transposed", False)
            swap_in(model, name, *(_int4(lanewise, each.mT if is_transposed else each) for each in weights))
    lanewise.register_transformers(model=model)
    return model


def _line(name: str, model: Any, scores: tuple[float, float, float], peer: str = "") -> str:
    megabytes = sum(weight.nbytes for weight in model.parameters()) / 1e6
    return f"| {name} | {megabytes:.0f} | {scores[1]:.4f} | {scores[2]:.1%} | {scores[0]:.3f} | {peer} |"


def table(lanewise: ModuleType, options: argparse.Namespace, text: str, faults: list[str]) -> Iterator[str]:
    if options.gguf:
        tokenizer = lanewise.load_gguf_tokenizer(options.gguf[0])
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    scorer = Scorer(tokenizer, text, options.window, options.windows)
    stock: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    yield "| weights | MB | KL, nats | top-1 | perplexity | llama.cpp's |\n|---|--:|--:|--:|--:|--:|"
    yield _line("bf16, stock transformers", stock, scorer.score(stock.to(options.device)))
    for kv_cache in (None, "fp8") if options.kv_cache else ():
        lanewise.register_transformers(model=(model := copy.deepcopy(stock)), kv_cache=kv_cache)
        yield _line(
            f"bf16, generate with its cache in {kv_cache or 'bf16'}",
            model,
            scorer.score(model, generates=True),
        )
    for format in options.formats:
        model = _packed_copy(lanewise, stock, format)
        yield _line(format, model, scorer.score(model))
    for file in options.gguf:
        model = lanewise.load_gguf(file, device=options.device, progress=False)
        scores, peer = scorer.score(model), ""
        if not options.no_peers:
            with tempfile.TemporaryDirectory() as folder:
                (copy_of_text := Path(folder, "text")).write_text(text, "utf-8")
                if llama_cpp.tokens(file, copy_of_text) != scorer.ids:
                    faults.append(f"{file.name}: llama.cpp's tokens differ from ours")
                theirs = llama_cpp.perplexity(file, copy_of_text, options.window, options.windows)
            if not abs(gap := scores[0] / theirs - 1) <= _LARGEST_GAP:
                faults.append(f"{file.name}: our perplexity differs from llama.cpp's by {gap:+.2%}")
            peer = f"{theirs:.3f}"
        yield _line(file.name, model, scores, peer)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("model", help="the unquantized model: a Hub name or a folder")
    add("text", type=Path, help="a file of prose")
    add("--start", default="", metavar="WORDS", help="the words of the text to start at")
    add("--formats", nargs="*", choices=_FORMATS, default=_FORMATS, help="round the model to these")
    add("--kv-cache", action="store_true", help="also score generate, with each format of cache")
    add("--gguf", nargs="+", type=Path, default=(), metavar="FILE", help="llama.cpp's files of the model")
    add("--window", type=command.positive, default=512, help="tokens")
    add("--windows", type=command.positive, default=4)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--no-peers", action="store_true", help="do not run llama-tokenize and llama-perplexity")
    options = parser.parse_args(arguments)
    length = _MOST_CHARACTERS * options.window * max(2, options.windows)
    text, faults = passage(options.text.read_text("utf-8"), options.start, length), list[str]()
    for line in table(local.load(), options, text, faults):
        print(line, flush=True)
    for fault in faults:
        print(f"FAILED {fault}")
    return int(bool(faults))


if __name__ == "__main__":
    command.exit_with(main)
