"""Our decoding loop shows its caller what transformers' own does."""

import inspect

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .switched import PADDED, Streamer, script

ROWS = ([5, 2, 7, 8, 9, 4], [6, 7, 8, 3, 9, 4])
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.fixture(scope="module")
def tokenizer():
    letters = {chr(32 + i): i for i in range(97)}
    core = Tokenizer(models.WordLevel(letters, unk_token="!"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=" ", padding_side="left")


def both(pair, options):
    """`options()` makes each model's own. Gives each one's output and options, ours first."""
    mask = pair.padding(*PADDED)
    prompt, runs = pair.tokens(*mask.shape), []
    for model in (pair.ours, pair.eager):
        own = {"attention_mask": mask, "max_new_tokens": 6, **options()}
        runs.append((model.generate(prompt, **own), own))
    return runs


def random_state(device):
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@pytest.mark.parametrize(("ends", "count"), [(None, 6), (2, 6), ([2, 3], 4), ([5, 6], 1)])
def test_rows_end_early_and_stream(pair, ends, count):
    (ours, our), (eager, their) = both(
        pair, lambda: {"eos_token_id": ends, "streamer": Streamer(), **script(7, *ROWS)}
    )
    assert ours.equal(eager) and pair.steps == [1] * (count - 1) and our["streamer"].ends == 1
    for chunk, expected in zip(our["streamer"].chunks, their["streamer"].chunks, strict=True):
        torch.testing.assert_close(chunk, expected)


@pytest.mark.parametrize("ends", [None, 96], ids=["unpadded", "padded"])
def test_criteria_and_processors_see_each_step_once(pair, ends):
    def options():
        seen = []

        def process(input_ids, scores):
            seen.append((input_ids.tolist(), scores.dtype, scores.shape))
            return scores.double()

        def stop(input_ids, scores):
            seen.append((input_ids.tolist(), scores))
            return input_ids[:, -1] < 4

        process.seen = seen
        rules = {"logits_processor": [process], "stopping_criteria": [stop]}
        return {"eos_token_id": ends, **rules, **script(7, *ROWS)}

    (ours, our), (eager, their) = both(pair, options)
    assert ours.equal(eager) and pair.steps == [1] * 3
    assert our["logits_processor"][0].seen == their["logits_processor"][0].seen


def test_stop_strings(pair, tokenizer):
    rows = [tokenizer.encode(text) for text in ("abSTOP", "STOPcd")]
    options = {"stop_strings": "TO", "tokenizer": tokenizer, "eos_token_id": 2, **script(7, *rows)}
    (ours, _), (eager, _) = both(pair, lambda: options)
    assert ours.equal(eager) and pair.steps == [1] * 4


def test_no_step_runs_past_the_last_learned_position(cpu, switch):
    pair = switch(cpu, "gpt_bigcode", n_positions=10, n_inner=64)
    options = {"eos_token_id": 2, **script(7, [5, 6, 7, 2])}
    assert pair.generate(pair.tokens(1, 7), 9, **options).sequences.shape == (1, 11) and pair.steps == [1] * 3


@pytest.mark.parametrize("sampled", [False, True], ids=["greedy", "sampled"])
def test_scores_are_processed_and_logits_are_not(pair, sampled):
    mask = pair.padding("1111111", "1111111")
    options = {"do_sample": True, "top_k": 5} if sampled else {}
    output = pair.generate(
        pair.tokens(2, 7), 5, attention_mask=mask, output_scores=True, repetition_penalty=3.0, **options
    )
    pair.check_logits(output, mask)
    for i, (scores, logits) in enumerate(zip(output.scores, output.logits, strict=True)):
        expected = transformers.RepetitionPenaltyLogitsProcessor(3.0)(output.sequences[:, : 7 + i], logits)
        assert scores.equal(transformers.TopKLogitsWarper(5)(None, expected) if sampled else expected)
        assert scores.gather(1, output.sequences[:, 7 + i, None]).isfinite().all()
    assert pair.steps == [1] * 4


def test_inputs_embeds(pair):
    mask = pair.padding(*PADDED)
    prompt = pair.tokens(*mask.shape)
    output = pair.ours.generate(
        inputs_embeds=pair.ours.get_input_embeddings()(prompt),
        attention_mask=mask,
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    output.sequences = torch.cat([prompt, output.sequences], 1)
    pair.check_logits(output, mask)
    assert pair.steps == [1] * 3


@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_input_ids_on_the_cpu(pair):
    mask = pair.padding(*PADDED).cpu()
    output = pair.generate(pair.tokens(2, 7).cpu(), 4, attention_mask=mask, do_sample=True)
    pair.check_logits(output, mask)
    assert output.sequences.is_cpu and pair.steps == [1] * 3


def test_inference_mode_comes_and_goes(native, switch):
    pair = switch(native, "starcoder2")  # It calls dropout even in eval mode.
    for mode in (True, False):
        with torch.inference_mode(mode):
            pair.check_greedy()


def test_pipeline(pair, tokenizer):
    pipeline = transformers.pipeline("text-generation", pair.ours, tokenizer=tokenizer, device=pair.device)
    answers = pipeline(["abc", "defgh"], batch_size=2, max_new_tokens=4, do_sample=False, return_tensors=True)
    assert pair.steps == [1] * 3 and pair.why_not is None
    for (answer,), length in zip(answers, (3, 5), strict=True):
        text = torch.tensor(answer["generated_token_ids"][-length - 4 :], device=pair.device)
        logits = pair.eager(text[None, :-1]).logits[0, -4:]
        pair.assert_close(logits.gather(1, text[-4:, None])[:, 0], logits.amax(1))


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
        {"top_k": 0, "top_p": 0.5},
    ],
    ids=["plain", "all", "top_p"],
)
def test_a_seed_gives_multinomial_s_tokens(pair, options):
    prompt = pair.tokens(3, 4)
    calls = pair.spy(pair.module("tokens"), "sample", lambda _, **given: given)
    torch.manual_seed(1)
    output = pair.generate(prompt, 6, do_sample=True, **options)
    state, options = random_state(pair.device), {name: value for name, value in options.items() if value}
    assert calls == [options] * 6 and pair.steps == [1] * 5

    torch.manual_seed(1)
    warpers = transformers.LogitsProcessorList(WARPERS[name](value) for name, value in options.items())
    tokens = [torch.multinomial(warpers(None, logits).softmax(-1), 1) for logits in output.logits]
    assert output.sequences[:, 4:].equal(torch.cat(tokens, 1)) and state.equal(random_state(pair.device))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "top_p": 0.9, "num_return_sequences": 2},
        {"typical_p": 0.8, "min_p": 0.1, "no_repeat_ngram_size": 1},
        {"eos_token_id": list(range(40))},
    ],
    ids=["kernel", "other warpers", "early end"],
)
def test_a_seed_gives_stock_s_text_and_leaves_the_generator_as_stock_does(cpu, switch, options):
    pair, runs = switch(cpu), []
    prompt = pair.tokens(2, 4)
    for model in (pair.ours, pair.eager):
        torch.manual_seed(1)
        text = model.generate(prompt, max_new_tokens=12, do_sample=True, **options)
        runs.append((text.tolist(), torch.get_rng_state().tolist()))
    assert runs[0] == runs[1] and pair.steps


def test_a_warper_that_the_caller_changes(pair):
    warper = transformers.TopKLogitsWarper(90)
    streamer = Streamer(lambda: setattr(warper, "top_k", 1), at=2)
    options = {"do_sample": True, "top_k": 0, "logits_processor": [warper], "streamer": streamer}
    output = pair.generate(pair.tokens(4, 3), 6, **options)
    logits = torch.stack(output.logits[2:], 1)
    assert logits.gather(2, output.sequences[:, 5:, None])[..., 0].equal(logits.amax(2))


def test_sampling_from_nan_raises(pair):
    def spoil(input_ids, scores):
        scores[1, 5] = torch.nan if input_ids.shape[1] == 9 else 0
        return scores

    with pytest.raises(RuntimeError, match="NaN"):
        pair.generate(pair.tokens(2, 7), 6, do_sample=True, logits_processor=[spoil])
    pair.check_greedy()


def checks_drafts_through_a_hook():
    return "get_compiled_call" in inspect.getsource(transformers.GenerationMixin._assisted_decoding)


@pytest.mark.parametrize("most", [1, 7, 8])
def test_prompt_lookup(pair, most):
    """Every token is in the prompt, so there is always a draft. Those of over 8 tokens are not ours."""
    prompt = torch.cat([torch.randperm(97), torch.arange(3, 12)])[None].to(pair.device)
    output = pair.generate(prompt, 14, prompt_lookup_num_tokens=most)
    pair.check_logits(output, torch.ones_like(prompt))
    assert output.sequences.shape[1] == 106 + 14 and pair.why_not is None
    assert (most + 1 in pair.steps) == (most < 8 and checks_drafts_through_a_hook())


@pytest.mark.parametrize("assistant", ["itself", "eager", "another"])
def test_an_assistant(native, switch, pair, assistant):
    """The first two draft well, and the last does not."""
    if assistant == "eager" and transformers.__version__.startswith("5.17."):
        pytest.skip("its eager attention fails in an assistant that slides")
    model = (
        switch(native).ours if assistant == "another" else pair.ours if assistant == "itself" else pair.eager
    )
    model.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    prompt = pair.tokens(1, 7)
    output = pair.generate(prompt, 12, assistant_model=model)
    pair.check_logits(output, torch.ones_like(prompt))
    assert output.sequences[:, 7:].equal(torch.stack(output.logits, 1).argmax(-1))
    assert (4 in pair.steps) == checks_drafts_through_a_hook()


@pytest.mark.parametrize(
    ("options", "why_not"),
    [
        ({"cache_implementation": "static", "disable_compile": True}, "did not use the default cache"),
        ({"use_cache": False}, "did not use the default cache"),
        ({"output_hidden_states": True}, "each layer's outputs"),
    ],
    ids=["static", "no cache", "hidden states"],
)
def test_calls_that_keep_transformers_loop(pair, options, why_not):
    output = pair.check_greedy(why_not=why_not, **options)
    assert len(output.hidden_states or ()) == 4 * ("output_hidden_states" in options)
    pair.check_greedy()  # transformers has now left hooks of its own on the layers.


def test_autocast(pair):
    pair.tolerance = 2e-2
    with torch.autocast(pair.device.type, torch.float16):
        output = pair.generate(pair.tokens(1, 7), 3)
    pair.check_logits(output, pair.padding("1111111"))
    assert "autocast" in pair.why_not and not pair.steps


def test_beam_search(cpu, switch):
    pair = switch(cpu, "qwen3")
    (ours, _), (eager, _) = both(pair, lambda: {"num_beams": 2})
    assert ours.equal(eager) and not pair.steps


def test_the_private_methods_are_wrapped_and_pass_any_other_call_on(cpu, switch):
    pair, calls = switch(cpu), []
    internals = pair.module("internals", "transformers_support")
    for name in (internals.SAMPLING_LOOP, internals.ASSISTED_LOOP, internals.WANTS_COMPILING):
        assert getattr(transformers.GenerationMixin, name)._lanewise_builds
    assert transformers.PreTrainedModel.get_compiled_call._lanewise_builds
    for wrapper in (pair.module("loop").sample, pair.module("drafts").assisted_decoding):
        wrapper(lambda *args, **kwargs: calls.append((args, kwargs)), pair.eager, 1, 2, model=3)
    assert calls == [((pair.eager, 1, 2), {"model": 3})] * 2
