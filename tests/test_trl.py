"""TRL's trainers on a fused model, against the same trainers on stock."""

import copy
import itertools
import json
import math

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.test_fused_loss import batch, new_model, with_adapter

trl = pytest.importorskip("trl")  # It needs Python 3.11.

from examples import sft  # noqa: E402

WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, 99))]
TEXTS = [
    " ".join(WORDS[token] for token in row[: 4 + index]) for index, row in enumerate(batch(8)["input_ids"])
]
ONE_STEP = {"max_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": []}
METRICS = ("loss", "grad_norm", "entropy", "mean_token_accuracy")


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<s>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def completions():
    return sft.datasets.Dataset.from_list([{"prompt": "w3 w4 ", "completion": text} for text in TEXTS])


def trainer_of(model, tokenizer, folder, **options):
    config = trl.SFTConfig(str(folder), **ONE_STEP, **options)
    return trl.SFTTrainer(
        model, config, train_dataset=completions(), eval_dataset=completions(), processing_class=tokenizer
    )


def ops_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.name.rpartition("::")[2] for event in profile.events()}


@pytest.mark.filterwarnings("error:fuse_loss_")
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "gemma2", "phi", "granite"])
def test_packed_training_matches_stock(native, tokenizer, name):
    on_cpu = native.device == "cpu"
    steps = 3 if on_cpu else 2  # In bf16, even stock gpt-oss has left its own f32 run by the third.
    options = {"max_steps": steps, "max_length": 24, "per_device_train_batch_size": 2, "learning_rate": 3e-3}
    options |= {"gradient_accumulation_steps": 2, "bf16": not on_cpu, "use_cpu": on_cpu}

    def log(lanewise):
        return sft.train(new_model(name), tokenizer, completions(), lanewise, **options)

    ours, ops = ops_run_by(lambda: log(native.lanewise))
    assert len(ours) == steps
    for (entry, stock), metric in itertools.product(zip(ours, log(None), strict=True), METRICS):
        bound = 1e-3 if on_cpu else 0.02 * stock[metric] if metric == "grad_norm" else sft.LOSS_BOUND
        assert entry[metric] == pytest.approx(stock[metric], abs=bound), metric
    assert {"vocab_ce_sweep", "adamw_step"} <= ops and any(op.startswith("flash_attn") for op in ops)
    assert ("moe_experts" in ops) == (
        name in ("qwen3_moe", "gpt_oss")
    ) and "ChunkedLogProbFunction" not in ops


@pytest.mark.parametrize("fuse_first", [False, True])
def test_the_z_loss_counts_and_unregistering_undoes_it(lanewise, tokenizer, tmp_path, fuse_first):
    model, stock = new_model(), trainer_of(new_model(), tokenizer, tmp_path)
    trainer = trainer_of(
        lanewise.fuse_loss_(model, z_loss_weight=0.1) if fuse_first else model, tokenizer, tmp_path
    )
    if not fuse_first:
        lanewise.fuse_loss_(model, z_loss_weight=0.1)
    inputs = next(iter(stock.get_eval_dataloader()))
    output = stock.model(**inputs)
    z_loss = 0.1 * output.logits[:, :-1][inputs["labels"][:, 1:] != -100].logsumexp(-1).square().mean()
    assert trainer.evaluate()["eval_loss"] == pytest.approx((output.loss + z_loss).item(), abs=1e-4)
    assert trainer.train().training_loss == pytest.approx((output.loss + z_loss).item(), abs=1e-4)
    assert stock.evaluate()["eval_loss"] == pytest.approx(output.loss.item(), abs=1e-4)
    lanewise.unregister_transformers(model)
    assert "vocab_ce_sweep" not in ops_run_by(trainer.evaluate)[1]


def test_dft_with_lora_on_a_packed_model(lanewise, tokenizer, tmp_path):
    def trained(fuses):
        model = new_model()
        lanewise.quantize_(model, head="q8_0", progress=False)
        model = with_adapter(lanewise.fuse_loss_(model) if fuses else model, target_modules=["q_proj"])
        trainer = trainer_of(model, tokenizer, tmp_path, loss_type="dft", optim="sgd", learning_rate=1.0)
        return trainer.train().training_loss, [param for param in model.parameters() if param.requires_grad]

    ours, ops = ops_run_by(lambda: trained(True))
    assert "vocab_ce_sweep" in ops
    torch.testing.assert_close(ours, trained(False), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("fuses", "adapts"), [(False, True), (True, False)])
def test_a_trained_model_still_generates_on_our_step(lanewise, tokenizer, tmp_path, fuses, adapts):
    def generate(model):
        return model.generate(batch(2)["input_ids"], max_new_tokens=4, do_sample=False)

    model = new_model()
    lanewise.register_transformers(model=model)
    model = lanewise.fuse_loss_(model) if fuses else model
    model = with_adapter(model, target_modules=["q_proj"]) if adapts else model
    trainer_of(model, tokenizer, tmp_path, gradient_checkpointing=True).train()
    tokens, ops = ops_run_by(lambda: generate(model.eval()))
    assert "step_attention" in ops, lanewise.describe(model)["why_not_replayed"]
    # TRL's forward in the copy runs the first model, whose changes the copy would miss.
    assert "has a forward" in lanewise.describe(copy.deepcopy(model))["why_not_replayed"]
    lanewise.unregister_transformers(model)
    assert torch.equal(tokens, generate(model))


def test_what_trl_would_ignore_is_reported(lanewise, tokenizer, tmp_path):
    model = lanewise.fuse_loss_(new_model())
    with pytest.warns(UserWarning, match="this SFTTrainer computes its loss by itself"):
        trainer_of(model, tokenizer, tmp_path, label_smoothing_factor=0.1).train()
    for options in ({"label_smoothing_factor": 0.1}, {"loss_type": "dft"}):
        model = lanewise.fuse_loss_(new_model(), z_loss_weight=0.1)
        with pytest.raises(RuntimeError, match=r"fuse_loss_: .*z_loss_weight would"):
            trainer_of(model, tokenizer, tmp_path, **options).train()


def test_training_on_the_entropy_is_refused(lanewise, tokenizer, tmp_path):
    trainer = trainer_of(lanewise.fuse_loss_(new_model()), tokenizer, tmp_path)
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs, fused_lm_head=True).entropy.sum()
    with pytest.raises(RuntimeError, match="uses the entropy"):
        trainer.train()


def test_dpo_keeps_its_own_loss_and_says_so(lanewise, tokenizer, tmp_path):
    pairs = [{"prompt": "w3 w4 ", "chosen": a, "rejected": b} for a, b in itertools.pairwise(TEXTS)]
    config = trl.DPOConfig(str(tmp_path), **ONE_STEP)
    trainer = trl.DPOTrainer(
        lanewise.fuse_loss_(new_model()),
        new_model(),
        config,
        train_dataset=sft.datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    with pytest.warns(UserWarning, match="this DPOTrainer computes its loss by itself"):
        assert trainer.train().training_loss == pytest.approx(math.log(2))


def test_the_example_runs_on_local_files(tokenizer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sft.datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    new_model().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "data.txt").write_text("\n\n".join(TEXTS))
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    assert sft.load_data(str(tmp_path / "data.txt"))["text"] == TEXTS
    assert sft.main([str(tmp_path / "data.jsonl"), "--model", str(tmp_path / "model"), "--steps", "2"]) == 0
    assert "The losses agree" in capsys.readouterr().out
