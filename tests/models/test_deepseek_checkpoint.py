"""A checkpoint with the names, dtypes and config of DeepSeek V4 Flash, made without our code."""

import inspect
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

from .deepseek import V4
from .tiny import EAGER, build, our_ops

pytestmark = [
    pytest.mark.skipif(
        "expert_dtype" not in inspect.signature(transformers.FineGrainedFP8Config).parameters,
        reason="this transformers does not tell its FP8 loader of FP4 experts",
    ),
    pytest.mark.filterwarnings("ignore:.*cannot stay packed"),
]
SIZES = {"hidden_size": 256, "q_lora_rank": 128, "head_dim": 128, "o_lora_rank": 64, "index_head_dim": 16}
SIZES |= {"moe_intermediate_size": 128, "intermediate_size": 128, "n_routed_experts": 4}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# From transformers' names to the published ones, in this order.
NAMES = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc": "hc_head",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"compressor\.indexer\.(scorer\.)?(?=weights_proj|q_b)": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    r"(q_a|q_b|kv|o_a|o_b)_proj": r"w\1",
    "e_score_correction_bias": "bias",
    "self_attn": "attn",
    "mlp": "ffn",
    r"shared_experts\.gate_proj": "shared_experts.w1",
    r"shared_experts\.down_proj": "shared_experts.w2",
    r"shared_experts\.up_proj": "shared_experts.w3",
}
IN_FP8 = re.compile(r"(attn\.wkv|w[qo]_[ab]|shared_experts\.w\d)\.weight")


def powers_of_two(lowest, *shape):
    return torch.exp2(torch.randint(lowest, lowest + 3, shape).float())


def fp4(values):
    """Random codes and scales, whose weights it writes to `values`."""
    n, k = values.shape
    codes, scales = torch.randint(16, (n, k)), powers_of_two(-7, n, k // 32)
    values.copy_(E2M1[codes] * scales.repeat_interleave(32, 1))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8), scales


def fp8(values):
    codes, scales = (
        torch.randn(values.shape).to(torch.float8_e4m3fn),
        powers_of_two(-5, *(n // 128 for n in values.shape)),
    )
    values.copy_(codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1))
    return codes, scales


@pytest.fixture(scope="module")
def published():
    """The tensors, and an eager model that holds their values."""
    model, tensors = build("deepseek_v4", V4 | SIZES), {}

    def add(layer, codes, scales):
        tensors.update({f"{layer}.weight": codes, f"{layer}.scale": scales.to(torch.float8_e8m0fnu)})

    for key, value in model.state_dict().items():
        for pattern, name in NAMES.items():
            key = re.sub(pattern, name, key)
        if ".experts." in key:
            for i, matrix in enumerate(value):
                parts = zip((1, 3), matrix.chunk(2), strict=True) if "gate_up" in key else [(2, matrix)]
                for number, part in parts:
                    add(f"{key.rpartition('.')[0]}.{i}.w{number}", *fp4(part))
        elif IN_FP8.search(key):
            add(key.removesuffix(".weight"), *fp8(value))
        else:
            tensors[key] = value.copy_(value.bfloat16()).bfloat16() if key.endswith(".weight") else value
    # The layer that predicts a second token, which transformers does not build.
    tensors |= {
        key.replace("layers.1", "mtp.0"): each.clone() for key, each in tensors.items() if "layers.1" in key
    }
    return tensors, model


def save(folder, tensors, model):
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
    }
    config = model.config.to_dict() | {"architectures": ["DeepseekV4ForCausalLM"], "expert_dtype": "fp4"}
    config |= {"dtype": "bfloat16", "quantization_config": quantization | {"weight_block_size": [128, 128]}}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def load(cpu):
    cpu.lanewise.register_transformers()
    return transformers.AutoModelForCausalLM.from_pretrained


def assert_same_values(model, expected):
    observed = model.state_dict()
    assert observed.keys() == expected.state_dict().keys()
    for key, value in expected.state_dict().items():
        assert observed[key].to(value.dtype).equal(value), key


def test_the_experts_stay_packed_and_no_value_changes(cpu, load, published, tmp_path):
    tensors, eager = published
    model = load(save(tmp_path, *published))
    assert cpu.lanewise.describe(model)["packed"] == [f"model.layers.{i}.mlp.experts" for i in range(3)]
    blocks = model.model.layers[2].mlp.experts.down_proj_blocks
    assert blocks[3].flatten(1).view(torch.int8).equal(tensors["layers.2.ffn.experts.3.w2.weight"])
    assert model.model.layers[0].self_attn.o_a_proj.weight.dtype == torch.bfloat16

    model.save_pretrained(tmp_path / "saved")
    for each in (model, load(tmp_path / "saved")):
        cpu.lanewise.dequantize_(each)
        assert_same_values(each, eager)


def test_it_gives_eager_s_logits(cpu, load, published, tmp_path):
    model, tokens = load(save(tmp_path, *published), dtype=torch.float32), torch.randint(3, 97, (2, 19))
    cpu.lanewise.register_transformers(model=model)

    def check():
        torch.testing.assert_close(model(tokens).logits, published[1](tokens).logits, rtol=0, atol=2e-3)

    calls = our_ops(check)
    assert calls["moe_experts"] == calls["sparse_attention"] == 3


def test_transformers_own_loader_still_expands_it_to_the_same_values(cpu, load, published, tmp_path):
    expanding = transformers.FineGrainedFP8Config(dequantize=True)
    model = load(save(tmp_path, *published), quantization_config=expanding, **EAGER)
    assert not cpu.lanewise.describe(model)["packed"]
    assert_same_values(model, published[1])


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("layers.1.ffn.experts.2.w3.scale", r"experts\.2\.w3"),
        ("layers.1.ffn.experts.2.w3.", "lacks expert 2"),
        ("layers.0.attn.wo_a.scale", "wo_a"),
    ],
)
def test_a_missing_tensor_is_named(load, published, tmp_path, missing, message):
    tensors = {key: value for key, value in published[0].items() if not key.startswith(missing)}
    with pytest.raises(RuntimeError, match=message):
        load(save(tmp_path, tensors, published[1]))
