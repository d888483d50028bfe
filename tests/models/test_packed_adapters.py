"""PEFT on packed layers gives what it gives on the same values held dense, or is refused."""

import copy

import pytest
import torch
import transformers

from .tiny import DECODER, EAGER, OURS, SMALL, build

peft = pytest.importorskip("peft")

TOKENS = torch.tensor([[5, 9, 3, 17, 30, 4, 11, 8]])
TARGETS = {"target_modules": ["q_proj", "o_proj"]}


def lora(**options):
    return peft.LoraConfig(**{"r": 4, **TARGETS, **options})


def packed_and_dense(lanewise, kind="llama"):
    packed = build(kind)
    lanewise.quantize_(packed, progress=False)
    dense = copy.deepcopy(packed)
    lanewise.dequantize_(dense)
    return packed, dense


def adapt(base, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model


def loss_and_gradients(model):
    with torch.enable_grad():
        (loss := model(TOKENS, labels=TOKENS).loss).backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


METHODS = {
    "dora": lambda: lora(use_dora=True),
    "orthogonal": lambda: lora(init_lora_weights="orthogonal"),
    "ia3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=[]),
    "loha": lambda: peft.LoHaConfig(r=4, **TARGETS),
    "vera": lambda: peft.VeraConfig(r=4, **TARGETS),
    "oft": lambda: peft.OFTConfig(oft_block_size=8, **TARGETS),
    "hra": lambda: peft.HRAConfig(r=4, **TARGETS),
}


@pytest.mark.parametrize("method", METHODS)
def test_methods_train_as_on_dense_weights(lanewise, method):
    results = [loss_and_gradients(adapt(base, METHODS[method]())) for base in packed_and_dense(lanewise)]
    assert results[0][1]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_initializations_that_change_the_base_are_refused_but_may_come_first(lanewise, start):
    model, _ = packed_and_dense(lanewise)
    before = model(TOKENS).logits
    with pytest.raises(RuntimeError, match=r"packed weight cannot be changed.*dequantize_"):
        peft.get_peft_model(model, lora(init_lora_weights=start))
    assert torch.equal(model(TOKENS).logits, before)
    assert lanewise.quantize_(peft.get_peft_model(build("llama"), lora(init_lora_weights=start)))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_until_the_model_is_dense(lanewise, options, safe_merge):
    model = adapt(packed_and_dense(lanewise)[0], lora(**options))
    expected, trained = model(TOKENS).logits, set(loss_and_gradients(model)[1])
    with pytest.raises(RuntimeError, match=r"packed weight cannot be changed.*dequantize_"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(TOKENS).logits, expected)
    lanewise.dequantize_(model)
    assert set(loss_and_gradients(model)[1]) == trained
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("way", ["get_peft_model", "add_adapter"])
def test_quantize_after_adapters_packs_the_base_and_keeps_them(lanewise, tmp_path, way):
    lanewise.register_transformers()
    config = lora(r=32, target_modules=["q_proj", "o_proj", "lm_head"], init_lora_weights=False)
    skip, first, second = "model.layers.0.self_attn.q_proj", build("qwen3_moe"), build("qwen3_moe")
    names = lanewise.quantize_(first, skip=skip)
    models = []
    for base in (first, second):
        torch.manual_seed(0)
        models.append(
            peft.get_peft_model(base, config) if way == "get_peft_model" else base.add_adapter(config) or base
        )
    assert len(lanewise.quantize_(models[1], skip=skip)) == len(names)
    assert list(second.config.quantization_config["modules"]) == names
    results = [loss_and_gradients(model) for model in models]
    assert len(results[1][1]) == 10
    torch.testing.assert_close(*results, rtol=0, atol=0)
    if way == "get_peft_model":
        models[1].unload().save_pretrained(tmp_path)
        assert torch.equal(
            type(second).from_pretrained(tmp_path, **EAGER)(TOKENS).logits, second(TOKENS).logits
        )


def test_what_an_adapter_trains_whole_or_by_parameter_stays_dense(lanewise):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "down_proj_bias"]}
    model = adapt(build("gpt_oss"), lora(**targets, modules_to_save=["k_proj"]))
    trained = set(loss_and_gradients(model)[1])
    names = lanewise.quantize_(model)
    assert len(names) == 6 and not any("experts" in name or "k_proj" in name for name in names)
    assert set(loss_and_gradients(model)[1]) == trained


def test_the_base_of_a_method_that_writes_to_it_stays_dense(lanewise):
    model = adapt(build("llama"), peft.PacaConfig(r=4, **TARGETS))
    assert len(lanewise.quantize_(model)) == 10 and len(loss_and_gradients(model)[1]) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": ["mlp.router.weight", "down_proj_bias"]},
        {"target_parameters": ["v_proj.weight"]},
        {"modules_to_save": ["v_proj"]},
        {"modules_to_save": ["mlp"]},
    ],
)
def test_an_adapter_that_needs_a_dense_weight_is_refused(lanewise, options):
    model, _ = packed_and_dense(lanewise, "gpt_oss")
    before = dict(model.named_modules())
    with pytest.raises(RuntimeError, match=r"the adapter's .* but model\.layers\.0\..* is packed"):
        peft.get_peft_model(model, lora(**options))
    assert before == dict(model.named_modules())


def test_dropout_on_the_mlp_s_names_leaves_packed_experts_out(lanewise, tmp_path):
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    lanewise.register_transformers()
    model = build("qwen3_moe", **OURS)
    lanewise.quantize_(model)
    model.save_pretrained(tmp_path / "base")
    with pytest.warns(UserWarning, match="is packed, and gets no adapter"):
        trained = adapt(model, lora(target_modules=targets, lora_dropout=0.1)).eval()
    trained.save_pretrained(tmp_path / "adapter")
    again = type(model).from_pretrained(tmp_path / "base", **OURS)
    again.load_adapter(str(tmp_path / "adapter"))
    torch.testing.assert_close(again(TOKENS).logits, trained(TOKENS).logits)


def test_adapter_tensors_for_packed_experts_are_never_dropped(lanewise):
    model, _ = packed_and_dense(lanewise, "qwen3_moe")
    key = "model.layers.0.mlp.experts.0.up_proj.lora_A.weight"
    with pytest.raises(RuntimeError, match=f"{key} has no adapter"):
        model.load_state_dict({key: torch.ones(4, 64)}, strict=False)


def test_the_usual_qlora_recipe_merges_in_float32(lanewise):
    base = build("llama").bfloat16()
    lanewise.quantize_(base, progress=False)
    model = adapt(peft.prepare_model_for_kbit_training(base), lora())  # It casts through `param.data`.
    expected = model(TOKENS).logits
    assert base.model.layers[0].mlp.up_proj.weight.dtype == torch.float32
    lanewise.dequantize_(model)
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected, rtol=0, atol=1e-4)


def test_weights_that_are_assigned_bring_their_dtype(lanewise):
    stored, model = build("llama").bfloat16(), build("llama").to("meta")
    for each in (stored, model):
        lanewise.quantize_(each, progress=False)
    model.load_state_dict(stored.state_dict(), assign=True)
    lanewise.dequantize_(model)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_a_merged_adapter_is_refused_since_it_could_not_be_unmerged(lanewise):
    model = adapt(build("llama"), lora())
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="quantize_: an adapter is merged"):
        lanewise.quantize_(model)
    assert not lanewise.describe(model)["packed"]


def test_a_classifier_of_several_layers_stays_dense_and_trains(lanewise):
    settings = SMALL | {"num_attention_heads": 4, "pad_token_id": 0}
    base = build("roberta", settings, transformers.AutoModelForSequenceClassification)
    assert not any("classifier" in name for name in lanewise.quantize_(base, progress=False))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    assert any("classifier" in name and weight.requires_grad for name, weight in model.named_parameters())


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word")
def test_an_adapter_on_a_packed_embedding_and_head_opens_on_other_formats(lanewise, tmp_path):
    def base(format):
        model = build("llama", DECODER | {"tie_word_embeddings": True})
        lanewise.quantize_(model, head=format, progress=False)
        return model

    trained = adapt(base("q8_0"), lora(target_modules=["embed_tokens", "lm_head"]))
    trained.save_pretrained(tmp_path)
    lanewise.dequantize_(dense := base("q8_0"))
    for model in (dense, base("q8_0")):
        opened = peft.PeftModel.from_pretrained(model, tmp_path)
        torch.testing.assert_close(opened(TOKENS).logits, trained(TOKENS).logits, rtol=0, atol=1e-4)
    opened = peft.PeftModel.from_pretrained(base("nvfp4"), tmp_path)
    expected = adapt(base("nvfp4"), lora(target_modules=["embed_tokens", "lm_head"]))
    assert torch.equal(opened(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.filterwarnings("error:Lanewise")
def test_training_a_packed_model_whole_warns(lanewise):
    packed, dense = packed_and_dense(lanewise)
    with pytest.warns(UserWarning, match="trains only its dense ones.*dequantize_"):
        packed.train()
    packed.eval()
    dense.train()
    adapt(packed, lora()).train()
