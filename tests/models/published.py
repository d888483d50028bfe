"""Checkpoints as compressed-tensors writes them, and the same tensors as ModelOpt and Quark name them."""

import json
import re

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn

PROJECTIONS = r"(_proj|\.w[123]|in_proj_\w+)$"


def scheme(preset, targets=PROJECTIONS, **weights):
    group = quantization.preset_name_to_scheme(preset, [f"re:.*{targets}"]).model_dump()
    return {**group, "weights": group["weights"] | weights}


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(
        {key: value.clone().contiguous() for key, value in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def _by_expert(model, tensors):
    """Quantizers give each expert its own linear layers. Some of transformers' classes save stacks."""
    stacked = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?")
    experts = next((module for module in model.modules() if hasattr(module, "_apply_gate")), None)
    for key, value in tensors.items():
        if not (match := stacked.fullmatch(key)):
            yield key, value
            continue
        for index, matrix in enumerate(value.mT if experts.is_transposed and not match[3] else value):
            halves = matrix.chunk(2) if experts.is_concatenated else (matrix[0::2], matrix[1::2])
            parts = {"down": matrix} if match[2] == "down" else dict(zip(("gate", "up"), halves, strict=True))
            for name, part in parts.items():
                yield f"{match[1]}.{index}.{name}_proj.{'bias' if match[3] else 'weight'}", part


def _stacked(model, tensors, like):
    """The reverse, through the place that `_by_expert` gives each element."""
    whole = {key: torch.empty_like(value) for key, value in like.items()}
    for key, view in _by_expert(model, whole):
        view.copy_(tensors[key])
    return whole


def _linear_layers(tensors):
    root = nn.Module()
    for key, value in tensors.items():
        if key.endswith(".weight") and value.dim() == 2:
            *path, name = key.split(".")[:-1]
            parent = root
            for part in path:
                parent = parent._modules.setdefault(part, nn.Module())
            parent._modules[name] = layer = nn.Linear(*value.shape[::-1], False, device="meta")
            layer.weight = nn.Parameter(value.clone())
    return root


def _calibrate(layer):
    weight, arguments, factor = layer.weight, layer.quantization_scheme.weights, None
    for name, parameter in layer.named_parameters():
        if name.startswith("input"):
            parameter.fill_(3)
    if hasattr(layer, "weight_global_scale"):  # Each matrix has its own, gate and up too.
        factor = generate_gparam(*weight.aminmax()) / (1 + 3 * torch.rand(()))
        layer.weight_global_scale.copy_(factor)
    grid = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
    rows, columns = arguments.block_structure or (
        len(weight) // grid[0],
        weight.shape[1] // grid[1],
    )
    high, low = (
        sign * nn.functional.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0]
        for sign in (1, -1)
    )
    scale, zero = calculate_qparams(low, high, arguments, factor)
    layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero.view_as(layer.weight_scale))


def save_compressed(model, root, *schemes, **options):
    """Gives the checkpoint's folder, and that of a dense one with the values that the package decodes."""
    model.save_pretrained(root / "dense")
    original, config = read(root / "dense")
    tensors = dict(_by_expert(model, original))
    layers, groups = _linear_layers(tensors), {f"group_{n}": each for n, each in enumerate(schemes)}
    rest = {key: value for key, value in tensors.items() if key not in layers.state_dict()}
    recipe = quantization.QuantizationConfig(config_groups=groups, **options)
    quantization.apply_quantization_config(layers, recipe)
    for layer in layers.modules():
        if hasattr(layer, "quantization_scheme"):
            _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    compressor.update_config(write(root / "compressed", rest | layers.state_dict(), config))
    compressor.decompress_model(layers)
    decoded = _stacked(model, rest | layers.state_dict(), original)
    return root / "compressed", write(root / "dense", decoded, config)


def as_modelopt(folder):
    """NVFP4's global scale becomes a factor, every scalar loses its dimension, and the cache gets scales."""
    tensors, config = read(folder)
    renamed = {}
    for key, value in tensors.items():
        if key.endswith("_global_scale"):
            key = key.replace("weight_global_scale", "weight_scale_2").replace("input_global", "input")
            value = 1 / value
        if key.endswith("k_proj.weight_scale"):
            renamed[key.replace("weight_scale", "k_scale")] = torch.ones(())
        renamed[key.removesuffix("_packed")] = value.reshape(()) if value.numel() == 1 else value
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    return write(folder, renamed, config)


def as_quark(folder):
    tensors, config = read(folder)
    weight = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}
    config["quantization_config"] = {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": weight | {"is_dynamic": True}},
        "exclude": ["lm_head"],
        "algo_config": {"name": "awq"},  # Later releases write a list.
        "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
    }
    return write(folder, {key.removesuffix("_packed"): value for key, value in tensors.items()}, config)
