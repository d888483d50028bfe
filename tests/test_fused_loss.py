"""fuse_loss_ against the same model, untouched."""

import copy
import inspect

import pytest
import torch
import transformers

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **ROUTED},
    "gpt_oss": {"num_local_experts": 4, **ROUTED},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.3},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "gemma4_text": {"head_dim": 16, "final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 99},
    "phi": {},
}


def new_model(name="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **{**SIZES, **MODELS.get(name, {}), **options})
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model


def batch(rows=3):
    """Each row ignores another number of labels, so that a wrong divisor shows."""
    ids = torch.randint(3, 99, (rows, 12), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < torch.arange(rows)[:, None], -100)}


def loss_and_gradients(model, **inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), {name: param.grad for name, param in model.named_parameters()}


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("name", MODELS)
def test_gives_stock_s_loss_and_gradients(lanewise, name):
    stock, fused = new_model(name), lanewise.fuse_loss_(new_model(name))
    inputs = batch()
    for extras in ({}, {"num_items_in_batch": torch.tensor(50), "shift_labels": inputs["input_ids"]}):
        assert_close(
            loss_and_gradients(fused, **inputs, **extras), loss_and_gradients(stock, **inputs, **extras)
        )
    ours, expected = fused(**inputs), stock(**inputs)
    assert ours.logits is None and list(ours) == [key for key in expected if key != "logits"]


def test_bf16_on_each_device(native):
    stock, fused = (new_model().to(native.device, torch.bfloat16) for _ in range(2))
    inputs = {key: value.to(native.device) for key, value in batch().items()}
    ours, expected = (
        loss_and_gradients(native.lanewise.fuse_loss_(fused), **inputs),
        loss_and_gradients(stock, **inputs),
    )
    assert ours[0].item() == pytest.approx(expected[0].item(), abs=0.02)
    assert all((ours[1][name] - grad).norm() < 0.05 * grad.norm() for name, grad in expected[1].items())


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_the_trainer_accumulates_and_evaluates_as_with_stock(lanewise, tmp_path, name):
    rows = [
        dict(zip(("input_ids", "labels"), row, strict=True)) for row in zip(*batch(8).values(), strict=True)
    ]
    options = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
    )

    def train(model):
        trainer = transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"], model.state_dict()

    assert_close(train(lanewise.fuse_loss_(new_model(name))), train(new_model(name)))


def test_the_trainer_in_mixed_precision_with_our_optimizer(native, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in batch(8)["input_ids"]]
    options = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        bf16=True,
        logging_steps=1,
        save_strategy="no",
        use_cpu=native.device == "cpu",
        report_to=[],
    )

    def losses(model, optimizer_type):
        choice = optimizer_type, {"lr": 0.01}
        trainer = transformers.Trainer(model, options, train_dataset=rows, optimizer_cls_and_kwargs=choice)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:6]]

    ours = losses(native.lanewise.fuse_loss_(new_model()), native.lanewise.CPUAdamW)
    assert ours == pytest.approx(losses(new_model(), torch.optim.AdamW), abs=0.05) and ours[-1] < ours[0] - 1


def test_everything_but_the_loss_is_as_before(lanewise):
    stock, fused, inputs = new_model(), lanewise.fuse_loss_(new_model()), batch()
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    assert list(fused.state_dict()) == list(stock.state_dict())
    with pytest.raises(RuntimeError, match="vocab_ce_loss: labels"):
        fused(inputs["input_ids"], labels=inputs["labels"][1:])
    assert fused(inputs["input_ids"]).logits.equal(stock(inputs["input_ids"]).logits)
    ours, expected = (model.generate(inputs["input_ids"], max_new_tokens=3) for model in (fused, stock))
    assert ours.equal(expected)


def test_labels_by_position_and_tuples(lanewise):
    stock, fused, inputs = new_model(), lanewise.fuse_loss_(new_model()), batch()
    position = list(inspect.signature(stock.forward).parameters).index("labels")
    ours = fused(
        inputs["input_ids"], *[None] * (position - 1), inputs["labels"], use_cache=False, return_dict=False
    )
    assert_close(ours, (stock(**inputs).loss,))


def test_fusing_again_changes_the_options(lanewise):
    stock, fused, inputs = new_model(), lanewise.fuse_loss_(new_model()), batch(1)
    lanewise.fuse_loss_(fused, z_loss_weight=0.1, logits_in_eval=True)
    expected = stock(**inputs)
    z_loss = 0.1 * expected.logits[:, :-1].logsumexp(-1).square().mean()
    assert_close(fused.train()(**inputs).loss, expected.loss + z_loss)
    ours = fused.eval()(**inputs)
    assert_close((ours.loss, ours.logits), (expected.loss + z_loss, expected.logits))


def test_a_deep_copy_uses_its_own_weights(lanewise):
    fused = lanewise.fuse_loss_(new_model())
    twin = copy.deepcopy(fused)
    assert twin(**batch()).logits is None
    assert_close(loss_and_gradients(twin, **batch()), loss_and_gradients(new_model(), **batch()))
    assert all(param.grad is None for param in fused.parameters())


def test_a_compiled_model(lanewise):
    compiled = torch.compile(lanewise.fuse_loss_(new_model()), backend="aot_eager")
    ours, expected = loss_and_gradients(compiled, **batch()), loss_and_gradients(new_model(), **batch())
    assert_close((ours[0], *ours[1].values()), (expected[0], *expected[1].values()))


@pytest.mark.parametrize("fuse_first", [False, True])
def test_lora(lanewise, fuse_first):
    import peft

    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    fused = (
        adapted(lanewise.fuse_loss_(new_model())) if fuse_first else lanewise.fuse_loss_(adapted(new_model()))
    )
    assert fused(**batch()).logits is None
    assert_close(loss_and_gradients(fused, **batch()), loss_and_gradients(adapted(new_model()), **batch()))


ADAPTERS = {
    "lora": {"target_modules": ["lm_head"], "r": 3, "lora_dropout": 0.3},
    "lora with a bias": {"target_modules": ["lm_head", "q_proj"], "lora_bias": True},
    "a trained copy": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def with_adapter(model, **options):
    import peft

    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for param in model.parameters():
        if param.requires_grad:
            torch.nn.init.normal_(param, std=0.2)
    return model.train()


def assert_trains_alike(fused, stock):
    results = []
    for model in (fused, stock):
        torch.manual_seed(2)  # For dropout.
        results.append(loss_and_gradients(model, **batch()))
    assert_close(*results)
    assert fused(**batch()).logits is None


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_head_with_an_adapter(lanewise, adapter):
    stock = with_adapter(new_model("phi"), **ADAPTERS[adapter])
    fused = with_adapter(lanewise.fuse_loss_(new_model("phi")), **ADAPTERS[adapter])
    assert_trains_alike(fused, stock)
    with fused.disable_adapter(), stock.disable_adapter():
        assert_close(fused(**batch()).loss, stock(**batch()).loss)
    for model in (fused, stock):
        model.requires_grad_()
    assert_trains_alike(fused, stock)
    assert_close(*(model.merge_and_unload()(**batch()).loss for model in (fused, stock)))


@pytest.mark.parametrize("adapter", [None, "lora"])
@pytest.mark.parametrize("name", ["gemma2", "phi"])
def test_a_packed_head(lanewise, name, adapter):
    def packed(model):
        lanewise.quantize_(model, head="q8_0", progress=False)
        assert "lm_head" in lanewise.describe(model)["packed"]
        return with_adapter(model, **ADAPTERS[adapter]) if adapter else model

    assert_trains_alike(packed(lanewise.fuse_loss_(new_model(name))), packed(new_model(name)))


def test_an_adapted_head_in_sixteen_bits(native, dtype):
    stock, fused = (
        with_adapter(new_model("gemma2"), target_modules=["lm_head"]).to(native.device) for _ in range(2)
    )
    inputs = {key: value.to(native.device) for key, value in batch().items()}
    expected = loss_and_gradients(stock, **inputs)
    with torch.autocast(native.device, dtype, enabled=dtype != torch.float32):
        loss = native.lanewise.fuse_loss_(fused, skip_ignored=True)(**inputs).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected[0].item(), abs=0.02)
    for name, param in fused.named_parameters():
        assert not param.requires_grad or (param.grad - expected[1][name]).norm() < 0.05 * param.grad.norm()


def test_a_trainer_that_goes_around_the_loss_is_reported(lanewise, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in batch()["input_ids"]]
    options = transformers.TrainingArguments(
        str(tmp_path), max_steps=1, label_smoothing_factor=0.1, save_strategy="no", use_cpu=True, report_to=[]
    )
    model = lanewise.fuse_loss_(new_model())
    with pytest.warns(UserWarning, match="the fused loss does not run"):
        transformers.Trainer(model, options, train_dataset=rows).train()
    with pytest.raises(RuntimeError, match="z_loss_weight would have no effect"):
        transformers.Trainer(
            lanewise.fuse_loss_(model, z_loss_weight=0.1), options, train_dataset=rows
        ).train()


def test_what_cannot_be_fused_is_refused(lanewise):
    hooked = with_adapter(new_model("phi"), target_modules=["lm_head"])
    hooked.lm_head.base_layer.register_forward_hook(lambda _, __, logits: logits / 2)
    for message, model in {
        "DoRA": with_adapter(new_model("phi"), target_modules=["lm_head"], use_dora=True),
        "an adapter, and also a hook": hooked,
        "NoneType": new_model().model,
        "must be a transformers causal LM": torch.nn.Linear(2, 2),
    }.items():
        with pytest.raises(RuntimeError, match=f"fuse_loss_: .*{message}"):
            lanewise.fuse_loss_(model)
        assert not any("forward" in vars(module) for module in model.modules())

    for message, change in {"applies relu": torch.relu, "caps its logits twice": torch.tanh}.items():
        model = lanewise.fuse_loss_(new_model("gemma2"))
        model.lm_head.register_forward_hook(lambda _, __, logits, change=change: change(logits))
        with pytest.raises(RuntimeError, match=f"fuse_loss_: the model {message}"):
            model(**batch())
