"""Each tensor of a packed checkpoint is used as stored, or the load fails and names it."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from .tiny import EAGER, build, save_gpt_oss

TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
EXPERTS, O_PROJ = "model.layers.1.mlp.experts", "model.layers.1.self_attn.o_proj"
LAYER_1_ON_DISK = {
    **dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    ),
    "model.layers.1": "disk",
}


class Checkpoint:
    """A copy of a folder, to edit and then load in one of the ways that a tensor can take."""

    def __init__(self, source, folder, way="one file"):
        self.folder, self.way = shutil.copytree(source, folder / "copy"), way
        self.tensors = load_file(source / "model.safetensors")
        self.config = json.loads((source / "config.json").read_text())
        (self.folder / "model.safetensors").unlink()

    def write_shards(self, *shards):
        files = {f"model-{number:05}-of-00002.safetensors": shard for number, shard in enumerate(shards, 1)}
        for file, shard in files.items():
            save_file(shard, self.folder / file)
        index = {"metadata": {}, "weight_map": {key: file for file in files for key in files[file]}}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def load(self, auto=transformers.AutoModelForCausalLM, **options):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        items = sorted(self.tensors.items())
        if self.way == "shards":  # Blocks and their scales end up in different files.
            self.write_shards(dict(items[0::2]), dict(items[1::2]))
        elif self.way == "pickle":
            torch.save({key: value.clone() for key, value in items}, self.folder / "pytorch_model.bin")
        elif self.way != "written":
            save_file(self.tensors, self.folder / "model.safetensors")
        if self.way == "offloaded":
            options |= {"device_map": LAYER_1_ON_DISK, "offload_folder": self.folder / "offload"}
        return auto.from_pretrained(self.folder, **{"dtype": torch.float32, **EAGER, **options})

    def assert_refused(self, message, **options):
        with pytest.raises(RuntimeError, match=re.escape(message)):
            self.load(**options)


@pytest.fixture(scope="module")
def sources(lanewise, tmp_path_factory):
    """gpt-oss as it is published, and a folder of ours, each with its logits."""
    lanewise.register_transformers()
    published, ours = save_gpt_oss(tmp_path_factory.mktemp("published")), tmp_path_factory.mktemp("ours")
    expand = transformers.Mxfp4Config(dequantize=True)
    dense = transformers.AutoModelForCausalLM.from_pretrained(published, quantization_config=expand, **EAGER)
    model = build("qwen3_moe")
    lanewise.quantize_(model, format="mxfp4", progress=False)
    model.save_pretrained(ours)
    lanewise.dequantize_(model)
    with torch.no_grad():
        return {"published": (published, dense.float()(TOKENS).logits), "ours": (ours, model(TOKENS).logits)}


@pytest.fixture
def copy_of(sources, tmp_path):
    return lambda kind, way="one file": Checkpoint(sources[kind][0], tmp_path, way)


@pytest.fixture
def assert_right(sources):
    return lambda model, kind: torch.testing.assert_close(
        model(TOKENS).logits, sources[kind][1], rtol=0, atol=1e-4
    )


each_kind = pytest.mark.parametrize("kind", ["published", "ours"])
each_way = pytest.mark.parametrize("way", ["one file", "shards", "pickle", "offloaded"])
held_or_offloaded = pytest.mark.parametrize("way", ["one file", "offloaded"])


@each_kind
@each_way
@pytest.mark.parametrize(
    ("blocks", "scales", "reshape"),
    [
        (torch.int8, torch.float8_e8m0fnu, False),
        (torch.float4_e2m1fn_x2, torch.int8, True),
        (None, None, True),
    ],
)
def test_every_dtype_and_shape_in_the_manual_loads_as_bytes(
    copy_of, assert_right, kind, way, blocks, scales, reshape
):
    checkpoint = copy_of(kind, way)
    for key, value in checkpoint.tensors.items():
        if key.endswith("_scales"):
            checkpoint.tensors[key] = value.view(scales or torch.uint8)
        elif value.dtype == torch.uint8:
            other_shape = value.flatten(2) if value.dim() == 4 else value.unflatten(1, (-1, 16))
            checkpoint.tensors[key] = (other_shape if reshape else value).view(blocks or torch.uint8)
    model = checkpoint.load()
    assert_right(model, kind)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32, torch.uint8}
    checkpoint.config.pop("dtype", None)  # transformers then looks for it among the tensors.
    assert checkpoint.load(dtype="auto").dtype == (torch.bfloat16 if kind == "published" else torch.float32)


@held_or_offloaded
@pytest.mark.parametrize(
    ("kind", "key", "dtype"),
    [
        ("published", f"{EXPERTS}.down_proj_blocks", torch.bfloat16),
        ("published", f"{EXPERTS}.gate_up_proj_scales", torch.float8_e4m3fn),
        ("published", f"{EXPERTS}.down_proj_blocks", torch.int32),
        ("published", f"{O_PROJ}.weight", torch.int8),
        ("ours", f"{O_PROJ}.weight", torch.float32),
        ("ours", f"{O_PROJ}.weight_scales", torch.float16),
    ],
)
def test_numbers_for_bytes_and_bytes_for_numbers_are_refused(copy_of, way, kind, key, dtype):
    checkpoint = copy_of(kind, way)
    checkpoint.tensors[key] = checkpoint.tensors[key].to(dtype)
    checkpoint.assert_refused(f"{key} is {dtype}")


@each_kind
@held_or_offloaded
@pytest.mark.parametrize(
    "key", [f"{EXPERTS}.down_proj_scales", f"{EXPERTS}.down_proj_blocks", f"{O_PROJ}.weight"]
)
def test_a_missing_tensor_or_a_wrong_shape_is_named(copy_of, kind, way, key):
    checkpoint = copy_of(kind, way)
    whole = checkpoint.tensors.pop(key)
    checkpoint.assert_refused(f"has no {key}")
    checkpoint.tensors[key] = whole[1:].clone()
    checkpoint.assert_refused(f"{key} is {list(whole[1:].shape)}", ignore_mismatched_sizes="experts" in key)


@each_kind
@pytest.mark.parametrize("key", ["lm_head.weight", "model.norm.weight", "model.embed_tokens.weight"])
def test_nothing_is_left_random(copy_of, kind, key):
    checkpoint = copy_of(kind)
    del checkpoint.tensors[key]
    checkpoint.assert_refused(f"has no {key}")


@each_way
def test_fp8_with_a_scale_is_refused(copy_of, way):
    checkpoint = copy_of("published", way)
    checkpoint.tensors[f"{O_PROJ}.weight"] = (64 * checkpoint.tensors[f"{O_PROJ}.weight"]).to(
        torch.float8_e4m3fn
    )
    checkpoint.tensors[f"{O_PROJ}.weight_scale"] = torch.tensor(1 / 64)
    checkpoint.assert_refused(f"has {O_PROJ}.weight_scale, which nothing")


@pytest.mark.parametrize(
    "key",
    [
        f"{O_PROJ}.bias",
        f"{EXPERTS}.down_proj_bias",
        f"{EXPERTS}.down_proj",
        "model.layers.2.x",
        "lm_head.bias",
        "x",
    ],
)
def test_a_tensor_that_is_left_over_is_named(copy_of, key):
    checkpoint = copy_of("ours")
    checkpoint.tensors[key] = torch.ones(64)
    checkpoint.assert_refused(f"has {key}, which nothing")


@each_kind
def test_tensors_that_change_nothing_are_passed_over(copy_of, assert_right, kind):
    checkpoint = copy_of(kind)
    for key in ("k_scale", "v_proj.v_scale", "rotary_emb.inv_freq"):
        checkpoint.tensors[f"model.layers.0.self_attn.{key}"] = torch.ones(1)
    checkpoint.tensors["v_head.summary.weight"] = torch.ones(1, 64)
    assert_right(checkpoint.load(), kind)


@each_kind
def test_another_head_may_be_new_but_the_body_may_not(copy_of, kind):
    checkpoint, auto = copy_of(kind), transformers.AutoModelForSequenceClassification
    body = checkpoint.load(transformers.AutoModel, dtype="auto")
    assert torch.equal(checkpoint.load(auto, dtype="auto").model(TOKENS)[0], body(TOKENS)[0])
    del checkpoint.tensors["model.norm.weight"]
    checkpoint.assert_refused("has no model.norm.weight", auto=auto)


def test_a_key_in_two_shards_must_be_the_same(copy_of, assert_right):
    checkpoint, key = copy_of("published", "written"), f"{EXPERTS}.down_proj_scales"
    checkpoint.write_shards(checkpoint.tensors, {key: checkpoint.tensors[key]})
    assert_right(checkpoint.load(), "published")
    checkpoint.write_shards(checkpoint.tensors, {key: checkpoint.tensors[key] + 1})
    checkpoint.assert_refused(f"differ in {key}")


@each_kind
def test_a_shard_that_did_not_download_is_named(copy_of, kind):
    checkpoint = copy_of(kind, "shards")
    checkpoint.load()
    checkpoint.way, shard = "written", checkpoint.folder / "model-00002-of-00002.safetensors"
    whole = shard.read_bytes()
    for size in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        shard.write_bytes(whole[:size])
        checkpoint.assert_refused(f"{shard}: it is truncated")
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    checkpoint.assert_refused(f"{shard}: it is a Git LFS pointer")


def test_integers_are_not_packed_as_numbers(lanewise, tmp_path):
    lanewise.register_transformers()
    build("llama").save_pretrained(tmp_path / "dense")
    checkpoint = Checkpoint(tmp_path / "dense", tmp_path)
    checkpoint.tensors[f"{O_PROJ}.weight"] = checkpoint.tensors[f"{O_PROJ}.weight"].int()
    checkpoint.assert_refused(f"no {O_PROJ}.weight_scale", quantization_config={"quant_method": "lanewise"})


def test_a_state_dict_argument_is_held_to_the_same_rule(copy_of, sources, assert_right):
    tensors, key = copy_of("published").tensors, f"{EXPERTS}.down_proj_scales"
    config = transformers.AutoConfig.from_pretrained(sources["published"][0])
    tensors[key] = tensors[key].view(torch.float8_e8m0fnu)
    model = transformers.GptOssForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32
    )
    assert_right(model, "published")


@pytest.mark.parametrize(
    "pattern",
    ["*.1.mlp*", "*.layers.1", "model.layers.1.", "1.mlp.experts", r"model\.layers\.[1-9]", r"re:.*\.1\.mlp"],
)
def test_modules_to_not_convert_takes_globs_suffixes_and_regular_expressions(
    lanewise, copy_of, assert_right, pattern
):
    checkpoint = copy_of("published")
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        packed = [checkpoint.tensors.pop(f"{name}_{part}") for part in ("blocks", "scales")]
        checkpoint.tensors[name] = lanewise.mxfp4_dequantize(packed).mT.contiguous()
    checkpoint.config["quantization_config"]["modules_to_not_convert"] = ["*.self_attn*", "(", pattern]
    model = checkpoint.load()
    assert [hasattr(layer.mlp.experts, "is_mxfp4") for layer in model.model.layers] == [True, False]
    assert_right(model, "published")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"modules": None}, "modules is None, but must be a dict"),
        ({"modules": {O_PROJ: ["q2_k"]}}, "is in ['q2_k'], which this version of Lanewise does not have"),
        ({"modules": {O_PROJ: ["q4_k"]}}, "['q4_k'] does not fit its weights"),
        ({"modules": {EXPERTS: ["mxfp4"]}}, "['mxfp4'] does not fit its weights"),
        ({"format": 1}, "but must be a list of names"),
        ({"format": "1"}, "format is '1', but must be 1"),
        ({"modules": {"model.norm": ["mxfp4"]}}, "model.norm is packed, but its class is"),
        ({"modules": {}}, "has no model.layers.0.mlp.experts.down_proj"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(copy_of, edit, message):
    checkpoint = copy_of("ours")
    checkpoint.config["quantization_config"] |= edit
    checkpoint.assert_refused(message)


def test_packed_tensors_are_not_dropped_when_the_config_lost_its_method(copy_of):
    checkpoint = copy_of("published")
    del checkpoint.config["quantization_config"]
    checkpoint.assert_refused("has model.layers.0.mlp.experts.down_proj_blocks")
