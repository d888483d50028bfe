"""Tiny random models, and the comparison of ours with eager."""

import copy
import itertools
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

SMALL = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
DECODER = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
WINDOW = 5
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "moe_layers": [],
        "intermediate_size_mlp": 64,
        "no_rope_layers": [1, 0],
    },
    "qwen3": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"sliding_window": WINDOW, **_EXPERTS},
    "zaya": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "router_hidden_size": 16,
        "layer_types": ["hybrid_sliding", "hybrid"],
        "sliding_window": WINDOW,
    },
    "granitemoe": {"attention_multiplier": 0.3, **_EXPERTS},
}
needs_kernels = pytest.mark.skipif(
    not transformers.utils.is_kernels_available(), reason="this transformers rejects this version of kernels"
)
OURS = {"attn_implementation": "lanewise", "experts_implementation": "lanewise"}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def build(kind, settings=None, auto=transformers.AutoModelForCausalLM, **implementations):
    """The same weights on every call. Biases and sinks are random too, since zeros would hide their loss."""
    settings = DECODER | DECODERS[kind] if settings is None else settings
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.15, **copy.deepcopy(settings))
    torch.manual_seed(0)
    model = auto.from_config(config, **(EAGER | implementations))
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            parameter.data.normal_(std=0.3)
    for name, tensor in model.state_dict().items():
        if name.endswith(("correction_bias", "hc.base", "hc_base")):
            tensor.normal_(std=0.3)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]])
    if model.can_generate():
        model.generation_config.eos_token_id = None
    return model.eval()


def save_gpt_oss(folder):
    """A checkpoint with the keys, shapes and quantization_config of gpt-oss, made without our code."""
    model, tensors = build("gpt_oss").bfloat16(), {}
    for key, value in model.state_dict().items():
        if key.endswith("_proj"):
            experts, k, n = value.shape
            tensors[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(121, 124, (experts, n, k // 32), dtype=torch.uint8)
        else:
            tensors[key] = value
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": dense}
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class LargestFloats(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


def random_packed(lanewise, format, shape):
    """Any codes, under scales that are finite and keep the weights near 0.1."""
    if format in ("mxfp4", "nvfp4", "q8_0"):
        return lanewise.quantize(0.1 * torch.randn(shape), format)
    if format == "int4":
        codes, zeros = (torch.randint(16, (*shape[:-1], n), dtype=torch.uint8) for n in (shape[-1], 1))
        scales = torch.full(zeros.shape, 0.02, dtype=torch.bfloat16)
        return lanewise.functional.checkpoint_formats.from_int4(codes, scales, zeros)
    layout = lanewise.functional.formats.FORMATS[format]
    start, *factors = {"q5_0": (0, 0.01), "q4_k": (0, 4e-4, 3e-3), "q6_k": (208, 6e-5)}[format]
    raw = torch.randint(256, (*shape[:-1], shape[-1] // layout.block_size, layout.gguf_block_bytes)).byte()
    raw[..., start : start + 2 * len(factors)] = torch.tensor(factors).half().view(torch.uint8)
    return lanewise.from_gguf(raw.flatten(-2), layout.ggml_type)


def mix_formats(lanewise, model):
    """Gives the embedding and each projection random weights, in the next format that fits."""
    packing, used = lanewise.transformers_support.packing, set()
    formats = itertools.cycle(["q6_k", "q4_k", "nvfp4", "int4", "q5_0", "mxfp4", "q8_0"])
    for name, module in list(model.named_modules()):
        if name.endswith(("_proj", "experts", "embed_tokens")):
            weights = [
                random_packed(
                    lanewise, next(f for f in formats if shape[-1] % 256 == 0 or "_k" not in f), shape
                )
                for shape in (weight.shape for weight in packing.convert.weights_of(module))
            ]
            device = next(module.parameters()).device
            used.update(packing.convert.swap_in(model, name, *(each.to(device) for each in weights)).formats)
    if model.config.tie_word_embeddings:
        packing.convert.swap_in(model, "lm_head", model.get_input_embeddings().packed())
    packing.saving.record_packing(model)
    return used


def our_ops(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return Counter(
        event.name.partition("::")[2] for event in profile.events() if event.name.startswith("_lanewise")
    )


def _route_without_near_ties(model):
    """Sixteen bits may swap two experts whose scores nearly tie. With every expert chosen, none can be.

    That suits tests of masks, caches and graphs. test_bfloat16.py tests the routing.
    """
    for module in model.modules():
        is_router = "Router" in type(module).__name__ and not hasattr(module, "tid2eid")
        if is_router and getattr(module, "top_k", 1) > 1:
            module.top_k = module.num_experts
            if hasattr(module, "topk_group"):
                module.topk_group = module.num_group


class Pair:
    """One random model twice: with our attention and experts, and with eager ones in f32."""

    def __init__(self, target, kind, settings=None, auto=transformers.AutoModelForCausalLM):
        self.lanewise = target.lanewise
        self.lanewise.register_transformers()
        self.device = torch.device(target.device)
        self.is_exact = not target.runs_gpu_kernels
        self.tolerance = 1e-4 if self.is_exact else 2e-2
        dtype = torch.float32 if self.is_exact else torch.float16
        self.ours = build(kind, settings, auto, **OURS).to(self.device, dtype)
        self.eager = build(kind, settings, auto).to(self.device)
        self.eager.load_state_dict(self.ours.state_dict())
        if not self.is_exact:
            self.remove_near_ties()

    def pack(self, format="nvfp4"):
        """Ours is packed, in a format of quantize_'s or in a "mix", and eager gets the same values."""
        if format == "mix":
            mix_formats(self.lanewise, self.ours)
        else:
            self.lanewise.quantize_(self.ours, format=format, progress=False)
        dense = copy.deepcopy(self.ours)
        self.lanewise.dequantize_(dense)
        self.eager.load_state_dict(dense.state_dict())

    def remove_near_ties(self):
        for model in (self.ours, self.eager):
            _route_without_near_ties(model)

    def tokens(self, *shape):
        return torch.randint(3, 97, shape).to(self.device)

    def padding(self, *rows):
        return torch.tensor([[int(digit) for digit in row] for row in rows], device=self.device)

    def positions(self, *rows):
        return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(self.device)

    def assert_close(self, ours, eager):
        bound = self.tolerance * eager.abs().max().item()
        torch.testing.assert_close(ours.float(), eager.float(), rtol=0, atol=bound)

    def check(self, tokens, real=..., **inputs):
        self.assert_close(*(model(tokens, **inputs)[0][real] for model in (self.ours, self.eager)))

    def check_generation(self, mask, new_tokens=6, ours_options=None, **options):
        """Greedy tokens and logits. In sixteen bits ours follows eager's tokens, past any near tie."""
        prompt = self.tokens(*mask.shape)
        options.update(attention_mask=mask, max_new_tokens=new_tokens, do_sample=False)
        options.update(output_logits=True, return_dict_in_generate=True, disable_compile=True)
        eager = self.eager.generate(prompt, **options)
        if not self.is_exact:
            rows = eager.sequences.tolist()
            options["prefix_allowed_tokens_fn"] = lambda row, so_far: [rows[row][len(so_far)]]
        ours = self.ours.generate(prompt, **(options | (ours_options or {})))
        assert ours.sequences.tolist() == eager.sequences.tolist()
        self.assert_close(torch.stack(ours.logits), torch.stack(eager.logits))

    def check_autocast(self):
        self.remove_near_ties()
        self.ours.float()
        self.tolerance, mask = 2e-2, self.padding("0011111", "1111111")
        tokens = self.tokens(*mask.shape)
        with torch.autocast(self.device.type, torch.float16):
            ours = self.ours(tokens, attention_mask=mask).logits
        assert ours.dtype == torch.float16
        self.assert_close(ours[mask.bool()], self.eager(tokens, attention_mask=mask).logits[mask.bool()])

    def check_gradients(self):
        tokens, positions = self.tokens(2, 14), self.positions([7, 1, 6], [2, 12])
        for model in (self.ours, self.eager):
            model.requires_grad_()
            with torch.enable_grad():
                model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss.backward()
        for ours, eager in zip(self.ours.parameters(), self.eager.parameters(), strict=True):
            self.assert_close(ours.grad, eager.grad + 1e-30)

    def compiled_decode_step(self):
        """What the one graph that `generate` compiles calls."""
        torch.compiler.reset()
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph

        compiling = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
        compiling._compile_all_devices = True
        options = {"compile_config": compiling, "disable_compile": False}
        self.check_generation(self.padding("0011111", "1111111"), 3, options, cache_implementation="static")
        return " ".join(str(node.target) for node in graphs[0].graph.nodes)
