"""One of two gloo ranks that load packed folders in parallel. test_packed_parallel.py starts them."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

from tests.support import targets

peft = pytest.importorskip("peft")

WORLD = 2
TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
PLANS = {"ep and tp": {"ep_size": 2, "tp_size": 2}}
if torch.__version__ >= "2.13":  # In 2.11, FSDP raises for a parameter of bytes.
    PLANS["ep and fsdp"] = {"ep_size": 2, "fsdp_size": 2}
FOLDERS = ("gpt_oss", "mxfp4", "tied nvfp4", "compressed")
DENSE_FOLDERS = ("dense gpt_oss", "dense qwen3_moe")
SWITCHED_FOLDERS = ("gpt_oss", "tied nvfp4", *DENSE_FOLDERS)


def load(folder, plan=None):
    parallel = {"distributed_config": DistributedConfig(**plan)} if plan else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **parallel)


def outcome(model):
    """The logits of inference, and the gradients of routers and of dense experts."""
    with torch.no_grad():
        results = {"logits": model(TOKENS).logits}
    with torch.enable_grad():
        model(TOKENS, labels=TOKENS).loss.backward()
    for name, weight in model.named_parameters():
        if name.endswith(("router.weight", "gate.weight", "experts.down_proj")):
            results[name] = weight.grad.full_tensor() if hasattr(weight, "full_tensor") else weight.grad
    return results


def main(rank, root):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD))
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=WORLD)
    lanewise, results = targets.native_build(), {}
    lanewise.register_transformers()
    for folder in FOLDERS:
        for name, plan in PLANS.items():
            model = load(root / folder, plan)
            held = [len(weight.to_local()) for weight in model.model.layers[0].mlp.experts.parameters()]
            results[folder, name] = {"outcome": outcome(model), "experts held": set(held)}
            model.save_pretrained(root / f"{folder} {name}")
            try:
                lanewise.dequantize_(model)
            except RuntimeError as error:
                results[folder, name]["refusal"] = str(error)
            try:
                model.add_adapter(peft.LoraConfig(target_parameters=["experts.down_proj"]))
            except RuntimeError as error:
                results[folder, name]["adapter's refusal"] = str(error)
    for folder in SWITCHED_FOLDERS:
        for name, plan in PLANS.items():
            model = load(root / folder, plan)
            lanewise.register_transformers(model=model)
            served = set(lanewise.describe(model)["lanewise"].values())
            results["switched", folder, name] = {"outcome": outcome(model), "served": served}
    torch.save(results, root / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
