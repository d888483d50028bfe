"""The demo, on a tiny random model."""

import argparse

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import demo

TINY = {**demo.SMOLLM2_SHAPE, "vocab_size": 64, "hidden_size": 96, "intermediate_size": 64}
TINY.update(num_hidden_layers=2, num_attention_heads=6)


def test_every_part_runs_and_passes_its_check(monkeypatch, capsys):
    monkeypatch.setattr(demo, "SMOLLM2_SHAPE", TINY)
    monkeypatch.setattr(demo, "MOE_SHAPE", (8, 2, 64, 96))
    monkeypatch.setattr(demo, "ADAM_ELEMENTS", 1000)
    assert demo.main(["--random", "--tokens", "4"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("tokens/s"), printed.count(") ok")) == (2, 3)
    assert "14 NVFP4 layers" in printed


@pytest.fixture
def options(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).save_pretrained(tmp_path)
    return argparse.Namespace(random=False, model=str(tmp_path), prompt="w5 w6 w7", tokens=3, skip=[])


def test_a_local_folder_gives_text(native, options, capsys):
    assert demo.show_model(native.lanewise, torch.device(native.device), options)
    assert capsys.readouterr().out.count("\n    w") == 2


def test_a_packed_folder_runs_as_it_is(native, options, capsys):
    model = transformers.LlamaForCausalLM.from_pretrained(options.model)
    native.lanewise.quantize_(model, format="q8_0", progress=False)
    model.save_pretrained(options.model)
    assert demo.show_model(native.lanewise, torch.device(native.device), options)
    printed = capsys.readouterr().out
    assert "in the file's formats" in printed and "NVFP4" not in printed


def test_wrong_logits_fail_the_check(lanewise, options):
    def skew(module, inputs, output):
        is_ours = isinstance(module, lanewise.modules.QuantizedLinear)
        return -output if is_ours else None

    with torch.nn.modules.module.register_module_forward_hook(skew):
        assert not demo.show_model(lanewise, torch.device("cpu"), options)


def test_a_folder_with_no_model_says_what_to_do(tmp_path):
    with pytest.raises(SystemExit, match="--random"):
        demo.main(["--model", str(tmp_path)])
