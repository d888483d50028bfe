"""`kv_cache="fp8"`: gives the cache of each `generate` call FP8 layers, or says why it cannot."""

from __future__ import annotations

from typing import Any, NoReturn

from transformers import Cache, DynamicCache, GenerationMixin
from transformers.cache_utils import LinearAttentionLayer

from .. import internals, patching
from ..names import FP8_CACHE
from .caches import has_own_buffers
from .fp8_layers import FP8_CLASSES, Fp8Layer, round_in_place


def choose(models: list[Any], *, is_wanted: bool) -> None:
    """`models` are a model and those inside it. If it raises, none has changed."""
    generators: list[Any] = [each for each in models if isinstance(each, GenerationMixin)]
    if is_wanted and (why_not := _why_not_among(generators)):
        raise RuntimeError(f'register_transformers: this model cannot use kv_cache="fp8", because {why_not}')
    for model in generators:
        patching.remove(model, FP8_CACHE)
        if is_wanted:
            patching.wrap(model, FP8_CACHE, _prepare_cache, internals.PREPARE_CACHE)
            patching.wrap(model, FP8_CACHE, _update_kwargs, internals.UPDATE_KWARGS)
            patching.wrap(model, FP8_CACHE, _refuse_batching, "init_continuous_batching")


def _why_not_among(generators: list[Any]) -> str | None:
    if not generators:
        return "it has no generate"
    return next(filter(None, map(_why_not_in_model, generators)), None)


def _why_not_in_model(model: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if has_own_buffers(model):
        return "its cache is latent or compressed"
    return _why_not_in_cache(DynamicCache(config=model.config.get_text_config(decoder=True)))


def _why_not_in_cache(cache: Any) -> str | None:
    if type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}, not a DynamicCache"
    # A recurrent layer's state does not grow, and stays as it is.
    growing = [
        each
        for each in cache.layers
        if type(each) is not LinearAttentionLayer and not internals.caches_nothing(each)
    ]
    for layer in growing:
        if type(layer) not in FP8_CLASSES and not isinstance(layer, Fp8Layer):
            return f"its cache has a {type(layer).__name__}"
    return "it caches no keys or values" if cache.layers and not growing else None


def _prepare_cache(_: Any, inner: Any, config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
    result = inner(config, model_kwargs, *args, **kwargs)
    if not _convert_cache_among(model_kwargs) and config.use_cache:
        _refuse("the model makes a cache of its own")
    return result


def _update_kwargs(_: Any, inner: Any, *args: Any, **kwargs: Any) -> Any:
    """A model may have put a new cache in the place of the call's, as Phi-3 does when its rotary changes."""
    model_kwargs = inner(*args, **kwargs)
    _convert_cache_among(model_kwargs)
    return model_kwargs


def _refuse_batching(*_: Any, **__: Any) -> NoReturn:
    _refuse("continuous batching has a paged cache of its own")


def _convert_cache_among(model_kwargs: dict[str, Any]) -> bool:
    cache: Any = next((each for each in model_kwargs.values() if isinstance(each, Cache)), None)
    if cache is None:
        return False
    if why_not := _why_not_in_cache(cache):
        _refuse(why_not)
    if cache.layer_class_to_replicate is not None:  # A cache that was made with no config.
        cache.layer_class_to_replicate = Fp8Layer
    for layer in cache.layers:
        if type(layer) in FP8_CLASSES:
            round_in_place(layer)
    return True


def _refuse(why_not: str) -> NoReturn:
    raise RuntimeError(
        f'lanewise: this call cannot use kv_cache="fp8", because {why_not}. '
        "Call register_transformers(model=model) to go back to the model's own cache."
    )
