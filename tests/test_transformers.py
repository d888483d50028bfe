"""attn_implementation="lanewise" either matches eager attention or refuses."""

import copy
import inspect
import random

import pytest
import torch
import transformers

SMALL = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
DECODER = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {
        "attention_chunk_size": 5,
        "moe_layers": [],
        "intermediate_size_mlp": 64,
        "no_rope_layers": [1, 0],
    },
}
REFUSED = 'attn_implementation="lanewise" does not support '


class Pair:
    """One random model twice: with our attention, and with eager attention in f32."""

    def __init__(self, target, kind, settings, auto=transformers.AutoModelForCausalLM):
        target.lanewise.register_transformers()
        self.device = torch.device(target.device)
        dtype = torch.float32 if self.device.type == "cpu" else torch.float16
        self.tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.15, **settings)
        config._experts_implementation = "eager"
        ours = auto.from_config(copy.deepcopy(config), attn_implementation="lanewise")
        self.ours = ours.to(self.device, dtype).eval()
        self.eager = auto.from_config(config, attn_implementation="eager").to(self.device).eval()
        self.eager.load_state_dict(self.ours.state_dict())

    def tokens(self, *shape):
        return torch.randint(3, 97, shape).to(self.device)

    def padding(self, *rows):
        return torch.tensor([[int(digit) for digit in row] for row in rows], device=self.device)

    def assert_close(self, ours, eager):
        torch.testing.assert_close(
            ours.float(), eager, rtol=0, atol=self.tolerance * eager.abs().max().item()
        )

    def check(self, tokens, real=..., **inputs):
        self.assert_close(*(model(tokens, **inputs)[0][real] for model in (self.ours, self.eager)))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=DECODERS)
def decoder(request, native):
    return Pair(native, request.param, DECODER | DECODERS[request.param])


@pytest.fixture
def llama(native):
    return Pair(native, "llama", DECODER)


def test_whole_rows(decoder):
    decoder.check(decoder.tokens(2, 19))


@pytest.mark.parametrize(
    "rows", [("0001111111111", "1111111111111"), ("1111111110000", "0011111111100", "0" * 13)]
)
def test_padded_rows(decoder, rows):
    mask = decoder.padding(*rows)
    decoder.check(decoder.tokens(*mask.shape), mask.bool(), attention_mask=mask)


def test_packed_rows_keep_their_documents_apart(decoder):
    lengths = ([7, 1, 6], [2, 12])
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths]).to(decoder.device)
    decoder.check(decoder.tokens(2, 14), position_ids=positions, use_cache=False)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [("1111",), ("00011111", "11111111")])
def test_generation(decoder, cache, rows):
    chunked_options = inspect.signature(transformers.masking_utils.create_chunked_causal_mask).parameters
    if (decoder.ours.config.model_type, cache) == (
        "llama4_text",
        "static",
    ) and "block_sequence_ids" not in chunked_options:
        pytest.skip("this transformers cannot generate with chunked attention and a static cache")
    mask = decoder.padding(*rows)
    prompt, forced = decoder.tokens(*mask.shape), decoder.tokens(30).tolist()
    ours, eager = (
        model.generate(
            prompt,
            attention_mask=mask,
            max_new_tokens=6,
            cache_implementation=cache,
            disable_compile=True,
            prefix_allowed_tokens_fn=lambda _, so_far: [
                forced[len(so_far)]
            ],  # A near tie must not part them.
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        for model in (decoder.ours, decoder.eager)
    )
    decoder.assert_close(torch.stack(ours), torch.stack(eager))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 has no other name for it.
@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_pieces_with_no_mask(decoder, static):
    pieces = decoder.tokens(2, 15).split([4, 1, 7, 3], 1)

    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        if static:
            cache = transformers.StaticCache(config=model.config, max_cache_len=32)
        return torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1)

    decoder.assert_close(run(decoder.ours), run(decoder.eager))


@pytest.mark.parametrize(("kind", "settings"), [("bert", {}), ("modernbert", {"local_attention": 6})])
@pytest.mark.parametrize("rows", [("1" * 12,) * 2, ("111111111000", "111111111111")])
def test_encoders(native, kind, settings, rows):
    settings = SMALL | settings | {"num_attention_heads": 4, "pad_token_id": 0}
    pair = Pair(native, kind, settings, transformers.AutoModel)
    mask = pair.padding(*rows)
    pair.check(pair.tokens(*mask.shape), mask.bool(), attention_mask=mask)


def test_cross_attention_to_a_padded_source_of_the_same_length(native):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    settings = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    pair = Pair(
        native, "bart", settings | {"vocab_size": 97, "d_model": 64, "init_std": 0.15}, transformers.AutoModel
    )
    mask = pair.padding("111100", "111111")
    pair.check(pair.tokens(2, 6), attention_mask=mask, decoder_input_ids=pair.tokens(2, 6))


def test_any_mask_tensor_matches_or_is_refused(native):
    native.lanewise.register_transformers()
    attend = transformers.AttentionInterface()["lanewise"]
    choose, accepted = random.Random(0), 0
    torch.manual_seed(0)
    for _ in range(300):
        queries, keys = choose.randint(1, 5), choose.randint(1, 7)
        visible = torch.ones(2, 1, queries, keys, dtype=torch.bool)
        visible = visible.tril(choose.randint(-1, 7)).triu(choose.randint(-5, 1))
        for shape in ((2, 1, 1, keys), (2, 1, queries, 1), visible.shape):
            visible = visible & (torch.rand(shape) > choose.choice([0, 0, 0.2]))
        q, k, v = (torch.randn(2, 2, length, 8).half() for length in (queries, keys, keys))
        try:
            out, _ = attend(None, *(tensor.to(native.device) for tensor in (q, k, v, visible)))
        except RuntimeError as error:
            assert REFUSED in str(error)
            continue
        accepted += 1
        scores = (q.double() @ k.double().mT / 8**0.5).masked_fill(~visible, -torch.inf)
        expected = (scores.softmax(-1).nan_to_num() @ v.double()).transpose(1, 2)
        torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=5e-3)
    assert 100 < accepted < 300


def test_an_additive_mask_is_honoured(llama):
    hidden = torch.ones(6, 6, dtype=torch.bool, device=llama.device).triu(3)
    llama.check(llama.tokens(1, 6), attention_mask=torch.where(hidden, -torch.inf, 0.0)[None, None])


def test_what_cannot_be_honoured_is_refused_by_name(llama):
    tokens, prefix = llama.tokens(1, 6), torch.ones(1, 1, 6, 6, dtype=torch.bool, device=llama.device).tril()
    prefix[..., :3] = True
    cases = {
        "this attention mask": {"attention_mask": prefix},
        "a mask that adds a bias": {"attention_mask": torch.randn(1, 1, 6, 6, device=llama.device)},
        "a mask of shape": {"attention_mask": prefix.expand(1, 4, 6, 6)},
        "output_attentions": {"output_attentions": True},
        "a position bias": {"position_bias": prefix},
        "packed rows": {"cu_seq_lens_q": torch.tensor([0, 2, 6]), "use_cache": True},
    }
    for what, inputs in cases.items():
        with pytest.raises(RuntimeError, match=REFUSED + what):
            llama.ours(tokens, **inputs)


def test_a_mask_that_no_layer_uses_is_not_refused(native):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    pair = Pair(native, "qwen2_moe", DECODER | sizes | {"num_experts": 2, "num_experts_per_tok": 2})
    mask = pair.padding("00111", "11111")
    pair.check(pair.tokens(2, 5), mask.bool(), attention_mask=mask)


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_model_with_its_own_attention_is_refused(native, kind):
    pair = Pair(
        native, kind, {"vocab_size": 97, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    )
    with pytest.raises((RuntimeError, AttributeError), match=REFUSED + "this model"):
        pair.ours(pair.tokens(1, 6))


def test_training_is_refused_rather_than_left_without_gradients(llama):
    tokens = llama.tokens(1, 6)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="flash_attn_func"):
        llama.ours(tokens, labels=tokens).loss.backward()


def test_unpadded_rows_compile_as_one_graph(llama):
    llama.ours = torch.compile(llama.ours, fullgraph=True, backend="eager")
    llama.check(llama.tokens(2, 9))


def test_padded_rows_compile_with_breaks(llama):
    llama.ours = torch.compile(llama.ours, backend="eager")
    for mask in (llama.padding("00111", "11111"), llama.padding("11111", "00001")):
        llama.check(llama.tokens(2, 5), mask.bool(), attention_mask=mask)
