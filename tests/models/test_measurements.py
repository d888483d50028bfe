"""The whole-model benchmark, the host-time table and the granite example, at tiny sizes."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import generation, layouts, measure, random_models, timing
from benchmarks import models as command
from benchmarks.results import Limit, Run
from benchmarks.settings import GGUF_MODELS, MODELS, PHASES, Settings
from benchmarks.workloads import generate, generate_deepseek, generate_gemma, host_time
from examples import granite

from .tiny import build

TINY = Settings(context=5, decode_steps=6, tiny=True, compiled_phases=())


@pytest.fixture
def measured(monkeypatch):
    """Gives a row's result. A generation takes 10 ms to its first token, and 1 ms for each other."""
    time_generate = generation.time_generate

    def by_a_steady_clock(run, count, device):
        timed = time_generate(run, count, device, most_samples=1)
        return replace(timed, decode_seconds=timed.steps / 1e3, first_token_seconds=0.01)

    def result_of(target, row, with_peers=False):
        with torch.no_grad():
            return list(measure.measure(row, target.lanewise, torch.device(target.device), with_peers))[-1]

    monkeypatch.setattr(generate, "time_generate", by_a_steady_clock)
    monkeypatch.setattr(measure, "limit_of", lambda workload, device: Limit("read", 250.0))
    yield result_of
    generate.release_model()


def row_of(name, phase, settings=TINY):
    return next(row for row in generate.rows(settings) if row.name == f"generate/{name}/{phase}")


def test_every_model_has_a_shape_and_every_phase_a_row():
    assert list(MODELS) == list(random_models.SHAPES) == list(generate._STOCK_ATTENTIONS)
    assert list(PHASES) == list(generate.PHASES)


@pytest.mark.parametrize("name", MODELS)
def test_ours_and_stock_choose_the_tokens_that_a_prefill_ranks_first(native, measured, monkeypatch, name):
    monkeypatch.setattr(generate, "_EAGER_CHUNK", 64)
    results = [measured(native, row_of(name, phase), with_peers=phase == "32k") for phase in PHASES]
    timings = [timing for result in results for timing in (result.ours, *result.peers)]
    assert len(timings) > len(results) and [timing.problem for timing in timings] == [None] * len(timings)
    _, single, batched, long, _ = layouts.generate(results)
    assert (single[1:3], batched[1], single[6], long[-1]) == (
        ["1000", "10"],
        "8000",
        "25% read",
        "1000 (1.00x)",
    )


def test_a_card_with_kernels_of_its_own_is_timed_and_checked_on_both_paths(cpu, measured, monkeypatch):
    def wrong_if_portable(model, prompt):
        run = generation.plain_generate(model, prompt)
        return lambda count: run(count).roll(int(os.environ.get("LANEWISE_GPU_PATH") == "portable"), 1)

    monkeypatch.setattr(generate.portable, "has_own_kernels", lambda device: True)
    cells = dict(zip(*layouts.generate([measured(cpu, row_of(MODELS[1], "b8"))]), strict=True))
    assert cells["portable path"] == "8000, 10 ms"
    monkeypatch.setattr(generate, "plain_generate", wrong_if_portable)
    assert "off by" in measured(cpu, row_of(MODELS[1], "b1")).ours.problem


def test_deepseek_s_row(native, measured):
    result = measured(native, generate_deepseek.rows(TINY)[0], with_peers=True)
    assert [timing.problem for timing in (result.ours, *result.peers)] == [None, None]


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_a_gguf_file_is_timed_and_a_missing_llama_cpp_reported(native, measured, monkeypatch, name):
    monkeypatch.setattr(generate.llama_cpp.shutil, "which", lambda program: None)
    result = measured(native, row_of(name, "b1"), with_peers=True)
    assert result.ours.problem is None and result.ours.figures["read_bytes"] > 0
    assert [peer.problem for peer in result.peers] == ["RuntimeError: llama-bench is not on the PATH"]


def test_gemma_s_row(native, measured):
    result = measured(
        native, generate_gemma.rows(replace(TINY, stock_attentions=("sdpa",)))[0], with_peers=True
    )
    assert [timing.problem for timing in (result.ours, *result.peers)] == [None, None]


def test_one_model_serves_all_its_rows(cpu, measured, monkeypatch):
    built, make = [], random_models.random_packed_model
    monkeypatch.setattr(random_models, "random_packed_model", lambda *on: built.append(1) or make(*on))
    assert all(measured(cpu, row_of(MODELS[0], phase)).ours.counted for phase in ("b1", "sampled"))
    assert len(built) == 1


@pytest.mark.parametrize("phase", ["b1", "sampled"])
def test_wrong_tokens_do_not_count(cpu, measured, monkeypatch, phase):
    def off_by_one(model, prompt, **options):
        run = generation.plain_generate(model, prompt, **options)
        return lambda count: run(count).roll(1, 1)

    monkeypatch.setattr(generate, "plain_generate", off_by_one)
    result = measured(cpu, row_of(MODELS[1], phase))
    assert "off by" in result.ours.problem and layouts.generate([result])[1][1] == "wrong"


def test_a_generation_that_ends_early_does_not_count(cpu, measured, monkeypatch):
    def ending(model, prompt):
        return generation.plain_generate(model, prompt, max_time=0)

    monkeypatch.setattr(generate, "plain_generate", ending)
    assert "ended after 0 of 6 steps" in measured(cpu, row_of(MODELS[1], "b1")).ours.problem


def test_decode_time_leaves_out_the_prefill_and_what_happens_once(monkeypatch):
    now, once = [0.0], {1: 0.25, 101: 2.0}

    def run(count):
        now[0] += 0.5 + 0.002 * (count - 1) + once.pop(count, 0)
        return torch.zeros(1, 7 + count)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    timed = generation.time_generate(run, 101, torch.device("cpu"))
    assert (timed.steps, timed.tokens.shape[1]) == (100, 108)
    figures = (timed.decode_seconds, timed.first_token_seconds, timed.first_call_extra_seconds)
    assert figures == pytest.approx((0.2, 0.5, 2.0))


def test_launches_are_those_of_one_decode_step(native):
    x = torch.ones(64, device=native.device)

    def run(count):
        for _ in range(50):
            x.cos_()
        for _ in range(count - 1):
            x.sin_().sin_().abs_()
        return x

    assert sorted(kernel.launches for kernel in generation.decode_kernels(run, x.device)) == [1, 2]


def test_a_step_reads_each_active_expert_once_and_only_the_window(lanewise):
    shape = random_models.shape_of("gpt-oss-20b", tiny=True)
    model = random_models.random_packed_model(lanewise, shape, torch.device("cpu"))

    def read(ids, length):
        return generate.step_bytes(model, [torch.tensor(ids)[:, None]] * 2, length)

    def packed(n, k):
        return n * k * 17 // 32 + 2 * n  # With its bias.

    expert, key_and_value = packed(128, 64) + packed(64, 64), 2 * 2 * 64 * 2
    attention = packed(256, 64) + 2 * packed(128, 64) + packed(64, 256) + 2 * 4
    layer = attention + 4 * expert + 2 * (32 * 65 + 2 * 64)  # The router and two norms.
    assert read([[0, 1, 2, 3]], 0) == 2 * layer + 2 * (512 * 64 + 64)
    assert read([[0, 1, 2, 3], [3, 2, 1, 9]], 0) - read([[0, 1, 2, 3]], 0) == 2 * expert
    assert read([[0, 1, 2, 3]], 1000) - read([[0, 1, 2, 3]], 0) == (128 + 1000) * key_and_value


@pytest.mark.parametrize("name", MODELS)
def test_random_weights_spread_the_routing_and_never_end_the_text(lanewise, name):
    model = random_models.random_packed_model(
        lanewise, random_models.shape_of(name, True), torch.device("cpu")
    )
    with torch.no_grad(), generate._recorded_routings(model) as routings:
        logits = model(torch.arange(1, 512)[None]).logits
    for ids in routings:
        counts = ids.flatten().bincount()
        assert (counts > 0).float().mean() > 0.9 and counts.max() < 5 * counts.float().mean()
    assert (logits.topk(50).indices != random_models.EOS).all()


def test_the_command_times_then_profiles_and_saves(tmp_path, capsys):
    arguments = ["--tiny", "--no-peers", "--models", MODELS[1], "--phases", "decode b8", "--context", "2"]
    assert command.main([*arguments, "--steps", "48", "--profile", "--json", str(tmp_path / "run.json")]) == 0
    run = Run.load(tmp_path / "run.json")
    (result,) = run.results
    assert run.machine["settings"]["tiny"] and result.limit and result.ours.figures["batch"] == 8
    printed = capsys.readouterr().out
    assert "| qwen3-30b-a3b/b8 |" in printed and result.kernels[0].name in printed


def test_host_time_has_a_line_for_each_op(native, measured, monkeypatch):
    monkeypatch.setattr(timing, "_LAUNCH_SAMPLES", 1)
    _, sdpa, *ours = layouts.host_time([measured(native, row) for row in host_time.rows()])
    assert sdpa[-1] == "1.00" and len(ours) == 7
    assert all(float(microseconds) > 0 for _, microseconds, _ in ours)


def test_the_example_sees_what_four_bits_cost(tmp_path, capsys):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(97)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("granitemoe").save_pretrained(tmp_path)
    granite.main(["--model", str(tmp_path), "--prompts", "w5 w6 w7", "w8 w9", "--tokens", "8"])
    cells = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[-4:]]
    stock, dense, _, packed = (float(row[0]) for row in cells)
    assert (stock, cells[0][1]) == (0, "100.0%")
    assert dense < packed / 4
