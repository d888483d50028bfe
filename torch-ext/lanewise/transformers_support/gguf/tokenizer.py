"""Builds a GGUF file's tokenizer, and finds the tokens that end an answer."""

from __future__ import annotations

from typing import Any, NamedTuple

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from .file import GGUFFile

_SPACE = "\u2581"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # Unless the file says otherwise.
# A file records one end token, but a chat model has several. llama.cpp knows the others by their text too.
_END_TOKENS = frozenset(
    [
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<end_of_turn>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
    ]
)


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A file only names it."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is a token is not built by merges.
    adds_bos: bool = False  # Unless the file says otherwise.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(number: str, ending: str) -> str:
    word = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm refact starcoder": _Splitting((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _Splitting((_words(_DIGITS),), True, True),
        "dbrx smaug-bpe": _Splitting((_words(_DIGITS),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(_DIGIT),)),
        "qwen35": _Splitting((_words(_DIGIT, r"\p{L}\p{M}"),)),
        "gpt-4o": _Splitting((_cased_words(_DIGITS, f"{_CONTRACTION}?"),)),
        "tekken": _Splitting((_cased_words(_DIGIT, ""),), True, True),
    }.items()
    for name in names.split()
}


def load_tokenizer(file: GGUFFile) -> Any:
    kind = file.value("tokenizer.ggml.model", "none")
    if kind == "gpt2":
        splitting = _splitting(file)
        backend, adds_bos = _byte_level(file, splitting), splitting.adds_bos
    elif kind in ("llama", "gemma4"):
        backend, adds_bos = _sentencepiece(file), True
    else:
        raise _unknown(file, f"its tokenizer is {kind!r}")
    tokens, ends = file.value("tokenizer.ggml.tokens"), stop_tokens(file)
    special = dict.fromkeys(ends, True)
    for index, token_type in enumerate(file.value("tokenizer.ggml.token_type", ())[: len(tokens)]):
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            special[index] = token_type != TokenType.USER_DEFINED or index in ends
    backend.add_tokens([AddedToken(tokens[i], normalized=False, special=special[i]) for i in sorted(special)])

    ids = special_ids(file)
    # Gemma 4 needs its BOS. llama.cpp adds it even for the early files, which say not to.
    adds_bos = kind == "gemma4" or file.value("tokenizer.ggml.add_bos_token", adds_bos)
    before, after = (
        [role] if role in ids and is_added else []
        for role, is_added in (("bos", adds_bos), ("eos", file.value("tokenizer.ggml.add_eos_token", False)))
    )
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[
            {"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in before + after
        ],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(file),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        padding_side="left",
        **{f"{role}_token": tokens[index] for role, index in ids.items()},
    )


def special_ids(file: GGUFFile) -> dict[str, int]:
    """Those of bos, eos, unk and pad that the file has. With no token for padding, EOS serves."""
    usual = _SENTENCEPIECE_IDS if file.value("tokenizer.ggml.model", None) == "llama" else {}
    named = {role: _token_id(file, key) for role, key in _ROLES.items()}
    ids = usual | {role: index for role, index in named.items() if index is not None}
    return {"pad": ids["eos"], **ids} if "eos" in ids else ids


def _token_id(file: GGUFFile, key: str) -> int | None:
    """Some converters write -1 for none, or an id beyond the vocabulary."""
    index = file.value(f"tokenizer.ggml.{key}_token_id", -1)
    return index if 0 <= index < (len(file.value("tokenizer.ggml.tokens", ())) or 2**31) else None


def stop_tokens(file: GGUFFile) -> list[int]:
    tokens = file.value("tokenizer.ggml.tokens", ())
    by_text = {token: index for index, token in enumerate(tokens) if token in _END_TOKENS}
    if "<|return|>" in by_text:  # In gpt-oss's format, <|end|> closes the reasoning, and the answer follows.
        by_text.pop("<|end|>", None)
    named = [special_ids(file).get("eos"), _token_id(file, "eot"), _token_id(file, "eom")]
    return [index for index in dict.fromkeys([*named, *by_text.values()]) if index is not None]


def _splitting(file: GGUFFile) -> _Splitting:
    name = file.value("tokenizer.ggml.pre", None)
    if name not in _SPLITTINGS:
        raise _unknown(file, f"its pre-tokenizer is {name!r}")
    return _SPLITTINGS[name]


def _unknown(file: GGUFFile, what: str) -> RuntimeError:
    return file.error(f"{what}, which Lanewise cannot build; use AutoTokenizer on the original model")


def _byte_level(file: GGUFFile, splitting: _Splitting) -> Tokenizer:
    vocabulary = _vocabulary(file)
    backend = Tokenizer(
        models.BPE(vocabulary, _merges(file, vocabulary), ignore_merges=splitting.takes_whole_words)
    )
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    if file.value("tokenizer.ggml.normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(file: GGUFFile) -> Tokenizer:
    vocabulary = _vocabulary(file)
    has_merges = "tokenizer.ggml.merges" in file.metadata
    merges = (_merges if has_merges else _merges_by_score)(file, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.value("tokenizer.ggml.add_space_prefix", file.value("tokenizer.ggml.model") == "llama"):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _vocabulary(file: GGUFFile) -> dict[str, int]:
    return {token: index for index, token in enumerate(file.value("tokenizer.ggml.tokens"))}


def _merges(file: GGUFFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Without any that names a missing token: llama.cpp accepts those, and `tokenizers` does not."""
    pairs = (merge.rpartition(" ")[::2] for merge in file.value("tokenizer.ggml.merges"))
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _merges_by_score(file: GGUFFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best token. Among equals, a token goes on growing."""
    scores = file.value("tokenizer.ggml.scores")
    pairs = ((token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token)))
    merges = [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary]
    return sorted(merges, key=lambda pair: (-scores[vocabulary["".join(pair)]], -len(pair[0])))


def _chat_template(file: GGUFFile) -> str | dict[str, str] | None:
    default = file.value("tokenizer.chat_template", None)
    names = file.value("tokenizer.chat_templates", ())
    named = {name: file.value(f"tokenizer.chat_template.{name}") for name in names}
    return {**({"default": default} if default else {}), **named} if named else default
