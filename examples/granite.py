"""A real MoE model on Lanewise's attention and experts, dense and packed, beside stock transformers."""

from __future__ import annotations

import argparse
import sys
import textwrap
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.generation import plain_generate
from benchmarks.timing import wall_seconds
from tools import local

from .demo import encode

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show the steps.",
)


class Answer(NamedTuple):
    tokens: Tensor  # The prompt's too.
    per_second: float  # With the prefill's time.


def generate(model: Any, prompt: Tensor, most_tokens: int) -> Answer:
    run = plain_generate(model, prompt, do_sample=False)
    outputs = [run(2)]
    seconds = wall_seconds(lambda: outputs.append(run(most_tokens)), prompt.device)
    return Answer(outputs[-1], (outputs[-1].shape[1] - prompt.shape[1]) / seconds)


class Comparison:
    """Every variant is scored on the answers of the first, so that all see the same tokens."""

    def __init__(self, tokenizer: Any, prompts: list[Tensor], most_tokens: int) -> None:
        self.tokenizer, self.prompts, self.most_tokens = tokenizer, prompts, most_tokens
        self.texts: list[Tensor] = []
        self.reference = torch.empty(0)
        self.rows = [f"{'':<26}{'KL, nats':>10}{'top-1':>8}{'weights, MB':>13}{'tokens/s':>10}"]

    def add(self, name: str, model: Any) -> None:
        answers = [generate(model, prompt, self.most_tokens) for prompt in self.prompts]
        is_first = not self.texts
        if is_first:
            self.texts = [answer.tokens for answer in answers]
        logits = [
            model(text).logits[0, prompt.shape[1] - 1 : -1]
            for prompt, text in zip(self.prompts, self.texts, strict=True)
        ]
        log_probabilities = torch.cat(logits).float().log_softmax(-1)
        if is_first:
            self.reference = log_probabilities

        divergence = F.kl_div(log_probabilities, self.reference, reduction="batchmean", log_target=True)
        agreement = (log_probabilities.argmax(-1) == self.reference.argmax(-1)).float().mean()
        megabytes = sum(weight.nbytes for weight in model.parameters()) / 1e6
        speed = sum(answer.per_second for answer in answers) / len(answers)
        self.rows.append(f"{name:<26}{divergence:10.4f}{agreement:8.1%}{megabytes:13.0f}{speed:10.1f}")
        text = self.tokenizer.decode(
            answers[0].tokens[0, self.prompts[0].shape[1] :], skip_special_tokens=True
        )
        print(f"\n{name}\n{textwrap.indent(textwrap.fill(text, 100), '  ')}", flush=True)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.granite", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hub name or a local folder (default: %(default)s)")
    parser.add_argument("--prompts", nargs="+", default=PROMPTS)
    parser.add_argument("--format", default="nvfp4", choices=("nvfp4", "mxfp4", "q8_0"))
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens in each answer")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    lanewise = local.load()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.bfloat16, use_kernels=False
        )
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}\nWith no network, pass --model FOLDER.")
    model.to(options.device)
    prompts = [encode(tokenizer, prompt).to(options.device) for prompt in options.prompts]
    comparison = Comparison(tokenizer, prompts, options.tokens)
    comparison.add("stock, bf16", model)

    lanewise.register_transformers(model=model)
    comparison.add("Lanewise, bf16", model)
    lanewise.quantize_(model, format=options.format, skip=["*.self_attn"])
    comparison.add(f"Lanewise, {options.format.upper()} experts", model)
    lanewise.quantize_(model, format=options.format)
    comparison.add(f"Lanewise, all {options.format.upper()}", model)

    print(
        f"\nAgainst stock, over the {len(comparison.reference)} tokens of its answers",
        *comparison.rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
