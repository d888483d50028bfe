"""Whole models in bf16, with a few of their experts for each token, against eager in f32.

Eager takes the experts that ours chose (examples/near_ties.py). Ours must choose exactly by its own router
logits. Those, the model's logits and its gradients may be off by twice what eager's are in bf16.
"""

import contextlib
import copy
from collections import defaultdict
from itertools import accumulate, pairwise

import pytest
import torch
import transformers

from examples.near_ties import Following, shortfall

from .tiny import DECODER, DECODERS, build

# transformers 5.17 has no other name for it.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

EXPERTS = 8
MODELS = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": EXPERTS, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": EXPERTS, "num_experts_per_tok": 3},
    "zaya": {"num_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
}
# Tokens in each of two rows. On Hopper the prompt reaches the wide matmul, even with one expert for each
# token, and the next piece reaches the narrow one.
PROMPT = 70
PIECES = (PROMPT, 20, 1, 1)
# ZAYA ranks probabilities that it has rounded to bf16, which ties logits this close.
TIE = torch.finfo(torch.bfloat16).eps


@contextlib.contextmanager
def routing_of(model):
    """Collects, for each router, the logits [T, E] and the ids [T, top_k] of each call."""
    calls = defaultdict(list)

    def record(router, _, outputs):
        logits, ids = outputs[0], outputs[2]
        if ids.is_floating_point():  # granite's router gives the ids first in transformers 5.17.
            logits, ids = ids, logits
        calls[router].append((logits[:, :EXPERTS].detach(), ids))

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                stack.enter_context(module.register_forward_hook(record))
        yield calls


def run_recorded(model, run):
    """What `run` gives, and each router's logits and ids for all the tokens of both rows."""
    with routing_of(model) as calls:
        results = run(model)
    joined = [
        [torch.cat([x.unflatten(0, (2, -1)) for x in parts], 1) for parts in zip(*each, strict=True)]
        for each in calls.values()
    ]
    return results, [logits for logits, _ in joined], [ids for _, ids in joined]


def assert_as_near(name, ours, eager, exact):
    """In the norm of all the rows, and in that of the worst."""
    errors, allowed = ((x.float() - exact).norm(dim=-1) for x in (ours, eager))
    assert errors.norm() <= 2 * allowed.norm(), name
    assert errors.max() <= 2 * allowed.max(), name


class Comparison:
    def __init__(self, target, kind, packed=False):
        lanewise, self.device = target.lanewise, target.device
        settings = DECODER | DECODERS[kind] | MODELS[kind]
        self.ours, self.eager = (build(kind, settings).to(self.device, torch.bfloat16) for _ in range(2))
        if packed:
            for model in (self.ours, self.eager):
                lanewise.quantize_(model, progress=False)
            lanewise.dequantize_(self.eager)
        self.exact = copy.deepcopy(self.eager).float()
        lanewise.register_transformers(model=self.ours)

    def check(self, run, run_ours=None, real=...):
        """`run` gives a model's results by name. Only the `real` tokens' router logits count."""
        results, logits, choices = run_recorded(self.ours, run_ours or run)
        references = []
        for model in (self.eager, self.exact):
            with Following(choices):
                references.append(run_recorded(model, run))
        (eager, eager_logits, _), (exact, exact_logits, _) = references
        for ids, *each in zip(choices, logits, eager_logits, exact_logits, strict=True):
            assert shortfall(each[0].float(), ids).max() <= TIE, "the choice of experts"
            assert_as_near("router logits", *(x[real] for x in each))
        for name, expected in exact.items():
            assert_as_near(name, results[name], eager[name], expected)

    def check_prefill_and_decode(self, pieces=PIECES):
        tokens = torch.randint(3, 97, (2, sum(pieces))).to(self.device)
        mask = torch.ones_like(tokens)
        mask[0, :9] = 0
        positions, real = (mask.cumsum(1) - 1).clamp(min=0), mask.bool()

        def at_once(model):
            return {"logits": model(tokens, attention_mask=mask, position_ids=positions).logits[real]}

        def in_steps(model):
            cache = transformers.DynamicCache(config=model.config)
            logits = [
                model(
                    tokens[:, start:end],
                    attention_mask=mask[:, :end],
                    position_ids=positions[:, start:end],
                    past_key_values=cache,
                ).logits
                for start, end in pairwise(accumulate(pieces, initial=0))
            ]
            return {"logits": torch.cat(logits, 1)[real]}

        self.check(at_once, in_steps, real)

    def check_gradients(self):
        tokens = torch.randint(3, 97, (2, PROMPT)).to(self.device)

        @torch.enable_grad()
        def run(model):
            embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
            model.requires_grad_(False)(
                inputs_embeds=embedded, labels=tokens, use_cache=False
            ).loss.backward()
            return {"gradient": embedded.grad}

        self.check(run)


@pytest.mark.parametrize("kind", MODELS)
def test_dense_logits(target, kind):
    Comparison(target, kind).check_prefill_and_decode()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_packed_logits(target, kind):
    Comparison(target, kind, packed=True).check_prefill_and_decode()


@pytest.mark.parametrize(("kind", "packed"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_gradients(target, kind, packed):
    Comparison(target, kind, packed).check_gradients()


def next_best_expert(router, _, outputs):
    """The last token takes the best expert that it left out, in place of its last."""
    logits, _, ids = outputs
    ids[-1, -1] = logits[-1].topk(ids.shape[1] + 1).indices[-1]


def other_experts(experts, inputs):
    """The last token is sent to the neighbours of the experts that it chose."""
    x, ids, weights = inputs
    return x, torch.cat([ids[:-1], (ids[-1:] + 1) % EXPERTS]), weights


@pytest.mark.parametrize("where", ["router", "experts"])
def test_one_token_s_wrong_routing_is_noticed(cpu, where):
    comparison = Comparison(cpu, "qwen3_moe")
    block = comparison.ours.model.layers[-1].mlp
    if where == "router":
        block.gate.register_forward_hook(next_best_expert)
    else:
        block.experts.register_forward_pre_hook(other_experts)
    with pytest.raises(AssertionError, match="^the choice of experts" if where == "router" else "^logits"):
        comparison.check_prefill_and_decode([PROMPT])
