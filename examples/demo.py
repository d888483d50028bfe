"""A real model answers a prompt on Lanewise's kernels. Then one MoE layer and one Adam step are checked."""

from __future__ import annotations

import argparse
import statistics
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.generation import Generation, plain_generate, time_generate
from benchmarks.timing import wall_seconds
from tools import local

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
MOE_SHAPE = (
    32,
    8,
    2048,
    768,
)  # Experts, top k, hidden and inner: Qwen3-30B-A3B, with a quarter of its experts.
ADAM_ELEMENTS = 2**24
LARGEST_CHECKED = 10**9  # In bytes, of a model that comes packed.
DTYPE = torch.bfloat16


def seconds(call: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """The median wall time, Python included."""
    return statistics.median(wall_seconds(call, device) for _ in range(repeats))


def relative_error(result: Tensor, reference: Tensor) -> float:
    """The worst element's error, as a share of the largest reference value."""
    return float((result.double() - reference.double()).abs().max() / reference.abs().max())


def verdict(name: str, error: float, bound: float) -> bool:
    passed = error <= bound
    print(f"  {name}: {error:.2g} of the largest value (bound {bound:.2g}) {'ok' if passed else 'FAILED'}")
    return passed


def speed(answer: Generation) -> str:
    first = f"the first token after {answer.first_token_seconds * 1e3:.0f} ms"
    if not answer.steps or answer.decode_seconds <= 0:
        return f"too short an answer to count tokens/s, {first}"
    return f"{answer.steps / answer.decode_seconds:.1f} tokens/s, {first}"


def load_model(lanewise: ModuleType, device: torch.device, options: argparse.Namespace) -> tuple[Any, Any]:
    """The model, and its tokenizer if it has one. Packed weights stay packed."""
    if options.random:
        config = transformers.LlamaConfig(**SMOLLM2_SHAPE, eos_token_id=None)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).to(device).eval(), None
    if is_gguf(options):
        try:
            tokenizer = lanewise.load_gguf_tokenizer(options.model)
            return lanewise.load_gguf(options.model, device=device), tokenizer
        except (OSError, RuntimeError) as error:
            sys.exit(str(error))
    lanewise.register_transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=DTYPE, use_kernels=False
        )
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}\nWith no network, pass --model FOLDER or --random.")
    return model.to(device), tokenizer


def is_gguf(options: argparse.Namespace) -> bool:
    return options.model.endswith(".gguf") or Path(options.model).is_file()


def encode(tokenizer: Any, prompt: str) -> Tensor:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def weight_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def show_answer(name: str, model: Any, tokenizer: Any, prompt: Tensor, most_tokens: int) -> Tensor:
    generate = plain_generate(model, prompt, do_sample=False)
    answer = time_generate(generate, most_tokens, prompt.device, most_samples=1)
    print(f"\n  {name}: {speed(answer)}, {weight_bytes(model) / 1e6:.0f} MB of weights")
    if tokenizer:
        text = tokenizer.decode(answer.tokens[0, prompt.shape[1] :], skip_special_tokens=True)
        print(textwrap.indent("\n".join(textwrap.fill(line, 100) for line in text.splitlines()), "    "))
    return answer.tokens


def check_logits(lanewise: ModuleType, model: Any, tokens: Tensor) -> bool:
    """Four bits change a model. To see the kernels' error alone, stock code gets the same weights."""
    logits = model(tokens).logits
    lanewise.dequantize_(model)
    lanewise.unregister_transformers(model)
    stock_logits = model(tokens).logits
    exact = model.float()(tokens).logits
    stock_error = relative_error(stock_logits, exact)
    agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
    print("\nLogits against stock transformers in f32, on the same dequantized weights")
    print(f"  the top token agrees at {agreement:.0%} of {exact.shape[1]} positions")
    print(f"  stock's own error in bf16: {stock_error:.2g} of the largest value")
    return verdict("Lanewise's error in bf16", relative_error(logits, exact), max(0.02, 3 * stock_error))


@torch.no_grad()
def show_model(lanewise: ModuleType, device: torch.device, options: argparse.Namespace) -> bool:
    model, tokenizer = load_model(lanewise, device, options)
    print(f"\n{'Random weights at the shape of ' + MODEL if options.random else options.model}")
    if tokenizer:
        print(f"  Prompt: {options.prompt}")
    prompt = (
        encode(tokenizer, options.prompt) if tokenizer else torch.randint(model.config.vocab_size, (1, 40))
    )
    answer = partial(
        show_answer, model=model, tokenizer=tokenizer, prompt=prompt.to(device), most_tokens=options.tokens
    )
    if not is_gguf(options) and not lanewise.describe(model)["packed"]:
        answer("stock transformers, bf16")
        # This is all that it takes.
        lanewise.register_transformers(model=model)
        swapped = lanewise.quantize_(model, skip=options.skip)
        return check_logits(lanewise, model, answer(f"Lanewise, {len(swapped)} NVFP4 layers"))
    lanewise.register_transformers(model=model)
    tokens = answer("Lanewise, in the file's formats")
    if weight_bytes(model) <= LARGEST_CHECKED:
        return check_logits(lanewise, model, tokens)
    print("\nThe logits are not checked, since that would expand the model to f32")
    return True


@torch.no_grad()
def show_moe(lanewise: ModuleType, device: torch.device) -> bool:
    experts, top_k, hidden, inner = MOE_SHAPE
    print(f"\nOne token through a MoE layer: {top_k} of {experts} experts, {hidden} by {inner}")
    config = transformers.Qwen3MoeConfig(num_experts=experts, hidden_size=hidden, moe_intermediate_size=inner)
    config._experts_implementation = "eager"
    with torch.device("meta"):
        stock = Qwen3MoeExperts(config).to(DTYPE)
    stock.to_empty(device=device)
    packed = []
    for weight in (stock.gate_up_proj, stock.down_proj):
        packed.append(lanewise.mxfp4_quantize(weight.uniform_(-0.04, 0.04)))
        weight.copy_(lanewise.mxfp4_dequantize(packed[-1]))
    x, logits = torch.randn(1, hidden, device=device, dtype=DTYPE), torch.randn(1, experts, device=device)

    def ours() -> Tensor:
        return lanewise.moe_experts(x, *lanewise.moe_route(logits, top_k), *packed)

    def theirs(x: Tensor = x) -> Tensor:
        scores, ids = logits.topk(top_k)
        return stock(x, ids, scores.softmax(-1).to(x.dtype))

    ours_ms, theirs_ms = (1e3 * seconds(layer, device, repeats=15) for layer in (ours, theirs))
    print(f"  Lanewise, MXFP4: {ours_ms:.2f} ms; transformers' eager experts, bf16: {theirs_ms:.2f} ms")
    stock.float()
    return verdict("error against the same in f32", relative_error(ours(), theirs(x.float())), 0.02)


def show_adam(lanewise: ModuleType) -> bool:
    size, host = ADAM_ELEMENTS, torch.device("cpu")
    print(f"\nOne AdamW step on the CPU: {size / 1e6:.0f} M f32 parameters")
    ours = torch.randn(size)
    theirs = ours.clone()
    ours.grad = theirs.grad = torch.randn(size)
    optimizers = lanewise.CPUAdamW([ours]), torch.optim.AdamW([theirs], fused=True)
    ours_ms, theirs_ms = (1e3 * seconds(optimizer.step, host, repeats=9) for optimizer in optimizers)
    print(f"  Lanewise: {ours_ms:.1f} ms; torch with fused=True: {theirs_ms:.1f} ms")
    return verdict("difference in the weights after 9 steps", relative_error(ours, theirs), 2e-6)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model", default=MODEL, help="a Hub name, a local folder or a GGUF file (default: %(default)s)"
    )
    source.add_argument(
        "--random", action="store_true", help="random weights at that shape, with no download"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--skip", nargs="*", default=[], help="layers to keep in bf16, as globs")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU")

    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    lanewise = local.load()
    about = lanewise.describe()
    if device.type == "cuda":
        print(f"Lanewise {about['variant']} on {torch.cuda.get_device_name()}, {about['gpu_path']} path")
    else:
        print(f"Lanewise {about['variant']} on {torch.get_num_threads()} CPU threads, {about['cpu_isa']}")
    torch.manual_seed(0)
    return int(
        not all([show_model(lanewise, device, options), show_moe(lanewise, device), show_adam(lanewise)])
    )


if __name__ == "__main__":
    sys.exit(main())
