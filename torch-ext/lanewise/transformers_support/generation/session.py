"""One call of `generate`: it runs each step as a graph if it can, and as the model's own call if not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import torch
from transformers import PrefixConstrainedLogitsProcessor

from .. import internals
from ..step_mask import NotReplayableError
from .audit import Audit
from .buffers import Table, cached_tokens, left_padding
from .caches import buffers_and_step
from .obstacles import RECORDED, obstacle_in_call, obstacle_in_model
from .pinned import PinnedBuffers
from .store import STORE, Captured, Store
from .watch import Watch

_MOST_TOKENS = 8
_FEWEST_KEYS = 512  # A graph's grid suits up to this many keys, or 4 times as many, or 16 times, and so on.
_STATIC_INPUTS = ("input_ids", "position_ids")
# `generate` passes its tokenizers on to the model, and what says where the prompt's images and sounds are.
_UNREAD_INPUTS = (
    *("tokenizer", "assistant_tokenizer", "mm_token_type_ids", "image_grid_thw", "video_grid_thw"),
    *("image_position_ids", "video_position_ids", "input_features_mask"),
)


def open_session(model: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Session | None:
    """Takes the arguments of a decoding loop. None leaves the whole call to transformers."""
    store = vars(model).get(STORE)
    # Another build of Lanewise may have switched it, and `generate` names all arguments but the first.
    if type(store) is not Store or len(args) != 1:
        return None
    name = "cache" if "cache" in options else "past_key_values"
    store.why_not = why_not = obstacle_in_call(
        model, options["generation_config"], options, options.get(name)
    )
    return None if why_not else Session(model, name, options)


def _has_own_code(callbacks: Iterable[Any]) -> bool:
    """Whether any runs the caller's own code, which may change the model."""
    return any(
        not type(each).__module__.startswith("transformers.")
        or type(each) is PrefixConstrainedLogitsProcessor
        for each in callbacks
        if each is not None
    )


class Session:
    def __init__(self, model: Any, cache_name: str, options: dict[str, Any]) -> None:
        self.model, self.cache_name = model, cache_name
        self._cache: Any = options[cache_name]
        self.is_replaying = False
        self.has_own_rules = _has_own_code([*options["logits_processor"], *options["stopping_criteria"]])
        self.has_own_streamer = _has_own_code([options.get("streamer")])
        self._store: Store = vars(model)[STORE]
        returns_dict = options["generation_config"].return_dict_in_generate
        self._cache_outlives = returns_dict or internals.is_given_by_caller(self._cache)
        self._graphs: Any = None
        self._watch: Any = None
        self._buffers: Any = None
        self._table: Any = None
        self._has_given_up = False

    def __enter__(self) -> Session:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._give_graphs_back(is_cache_needed=self._cache_outlives)
        if self._buffers and self._cache_outlives and error is None:  # The error may be a lack of memory.
            self._buffers.release()

    def forward(self, **inputs: Any) -> Any:
        """Stands in for `model(**inputs)`."""
        if self.has_own_rules or self.has_own_streamer:
            self.notice_changes()
        if not self.start(inputs):
            return self.model(**inputs)
        outputs = self.commit()
        outputs.logits = outputs.logits.clone()
        return outputs

    def notice_changes(self) -> None:
        """If the model has changed, it drops the graphs, and any step that was started."""
        if self._graphs and self._has_changed():
            self._give_graphs_back()
            self._table, self.is_replaying = None, False

    def start(self, inputs: dict[str, Any]) -> bool:
        """Queues the step, if it is one that we run. The cache does not show it until `commit`."""
        self.is_replaying, ids = False, inputs.get("input_ids")
        if self._has_given_up:
            return False
        cache: Any = inputs.get(self.cache_name)
        if cache is not self._cache:
            self._store.why_not = "it put another cache in the place of the call's"
        elif ids is not None and ids.shape[1] <= _MOST_TOKENS and cached_tokens(self._cache):
            try:
                self._start(inputs)
                self.is_replaying = True
            except NotReplayableError as error:
                self._store.why_not, self._has_given_up = str(error), True
                self._give_graphs_back()
        return self.is_replaying

    def commit(self) -> Any:
        """The started step's outputs. Its logits last until the next step starts."""
        tokens, output_type, logits = self._started
        self._buffers.commit(tokens)
        return output_type(logits=logits, **{self.cache_name: self._cache})

    def _has_changed(self) -> bool:
        if self._watch.is_untouched():
            return False
        self._watch = Watch(self.model)
        return self._watch.fingerprint != self._graphs.fingerprint

    def _give_graphs_back(self, *, is_cache_needed: bool = True) -> None:
        if isinstance(self._buffers, PinnedBuffers):
            self._buffers.close(is_cache_needed=is_cache_needed)
            self._buffers = None
        if self._graphs:
            self._store.give_back(self._graphs)
        self._graphs = self._watch = None

    def _start(self, inputs: dict[str, Any]) -> None:
        if not self._graphs:
            self._watch = Watch(self.model)
            self._graphs = self._store.take(self.model, self._watch.fingerprint)
        graphs, mask = self._graphs, inputs.get("attention_mask")
        if graphs.obstacle:
            raise NotReplayableError(graphs.obstacle)
        given: list[Any] = [inputs.get(name) for name in _STATIC_INPUTS]
        (batch, tokens), length = given[0].shape, cached_tokens(self._cache)
        options = self._constant_inputs(inputs)
        if given[1] is None or (mask is not None and getattr(mask, "shape", ()) != (batch, length + tokens)):
            raise NotReplayableError("it takes no position_ids, or makes an attention mask of its own")
        if self._table is None:
            size = batch, len(self._cache.layers)
            if size not in graphs.tables:
                graphs.tables[size] = Table(*size, graphs.device)
            self._table = graphs.tables[size]
            self._table.lengths[1:] = 0 if mask is None else left_padding(mask)
            self._buffers, self._step_type = buffers_and_step(self.model, self._cache, self._table, graphs)

        most_keys = _FEWEST_KEYS
        while most_keys < length + tokens:
            most_keys *= 4
        shapes = [(tensor.shape, tensor.dtype) for tensor in given]
        key = (*shapes, *options.items(), mask is None, most_keys, self._buffers.form_for(tokens))

        def run(tensors: list[Any]) -> Any:
            step = self._step_type(self._buffers, self._table, most_keys, graphs.fusions, graphs.counter)
            own = {self.cache_name: step, "attention_mask": step.attention_mask(mask)}
            outputs = self.model(**options, **own, **dict(zip(_STATIC_INPUTS, tensors)), return_dict=True)
            step.check_every_layer_advanced()
            return outputs

        captured = graphs.captured.get(key)
        if not isinstance(captured, str):
            self._buffers.make_room(tokens, self._table)
        if captured is None:
            captured = graphs.captured[key] = self._capture(run, given)
        if isinstance(captured, str):
            raise NotReplayableError(captured)
        if captured.graph:
            torch._foreach_copy_(captured.inputs, given)
        logits = captured.graph.replay() if captured.graph else run(given).logits
        self._started = tokens, captured.output_type, logits

    def _constant_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        own = (*_STATIC_INPUTS, *_UNREAD_INPUTS, "attention_mask", "return_dict", self.cache_name)
        options = {name: value for name, value in inputs.items() if name not in own and value is not None}
        for name, value in options.items():
            if not isinstance(value, (bool, int, float, str)) or (name in RECORDED and value):
                raise NotReplayableError(f"its step takes {name}")
        return options

    def _capture(self, run: Callable[[list[Any]], Any], given: list[Any]) -> Captured | str:
        graphs, inputs, graph = self._graphs, [tensor.clone() for tensor in given], None
        try:
            with Audit(may_sync=True):
                outputs = run(inputs)
            if extra := set(outputs) - {"logits", self.cache_name, internals.ROPE_DELTAS}:
                return f"its step also gives {min(extra)}"
            # That run may have left what it probed on the modules. A later one must leave nothing.
            if self._has_changed():
                graphs.fingerprint = self._watch.fingerprint
                # Another thread may have changed it instead, so no earlier graph can be trusted.
                graphs.captured.clear()
                graphs.obstacle = obstacle_in_model(self.model)
            if graphs.stream is not None:
                graph = graphs.capture(lambda: run(inputs).logits)
            else:
                with Audit():
                    run(inputs)
        except torch.OutOfMemoryError:
            raise
        except NotReplayableError as error:
            return str(error)
        except Exception as error:  # The model used the step in some other way. A real fault raises again.
            return f"its step raised {type(error).__name__}: {error}"
        if self._has_changed():
            return "a module changes its own attributes at each step"
        return Captured(inputs, graph, type(outputs))
