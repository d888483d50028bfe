"""One call of `generate`: it runs each step as a graph if it can, and as the model's own call if not."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ..step_mask import NotReplayableError, StepMask
from .graph import Graph, audited
from .inspection import Watch, obstacle
from .kv_buffers import KvBuffers, Table, left_padding
from .step import Step

STEPS = "_lanewise_steps"
_MOST_TOKENS = 8
_MOST_GRAPHS = 32
_FEWEST_KEYS = 512  # A graph's grid suits up to this many keys, or 4 times as many, or 16 times, and so on.
_STATIC_INPUTS = ("input_ids", "position_ids")
_RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")


class Steps:
    """A model's graphs, between calls. It does not refer to the model, and a copy of it is empty."""

    def __init__(self) -> None:
        self.idle: list[_Graphs] = []  # A call takes one out, so threads never share.
        self.why_not: str | None = None  # Of the latest call.

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, ()


class _Captured(NamedTuple):
    inputs: list[Tensor]
    graph: Graph | None  # None on the CPU, which runs the step anew each time.
    output_type: type


class _Graphs:
    """What stays valid while the model's fingerprint does."""

    def __init__(self, device: torch.device) -> None:
        self.fingerprint: Any = None
        self.device, self.obstacle = device, None
        self.captured: dict[Any, _Captured | str] = {}  # A string says why a capture failed.
        self.tables: dict[tuple[int, int], Table] = {}
        self.fusions: dict[int, Any] = {}
        self.counter = torch.zeros(1, dtype=torch.int32, device=device)
        if device.type == "cuda":
            self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
            self.last_use = torch.cuda.Event()


def why_not_replayed(model: Any) -> str | None:
    steps = vars(model).get(STEPS)
    if steps is None:
        return "it is not switched; call register_transformers(model=model)"
    return (
        obstacle(model) or steps.why_not or (None if model.device.type == "cuda" else "the CPU has no graphs")
    )


def open_session(model: Any, config: Any, options: dict[str, Any]) -> Session | None:
    """None leaves the whole call to transformers."""
    steps = vars(model).get(STEPS)
    if type(steps) is not Steps:  # Or another build of Lanewise switched it.
        return None
    name = "cache" if "cache" in options else "past_key_values"
    cache = options.get(name)
    if type(cache) is not DynamicCache or cache.offloading or not config.use_cache:
        steps.why_not = "the call did not use the default cache"
    elif any(getattr(config, each, None) or options.get(each) for each in _RECORDED):
        steps.why_not = "the call asked for each layer's outputs"
    elif options.get("synced_gpus") or model.config.is_encoder_decoder:
        steps.why_not = "the call ran on several GPUs, or on an encoder-decoder"
    elif torch.is_autocast_enabled(model.device.type):
        steps.why_not = "the call ran under autocast"
    else:
        return Session(model, name, cache, config, options)
    return None


class Session:
    def __init__(self, model: Any, cache_name: str, cache: Any, config: Any, options: dict[str, Any]) -> None:
        self.model, self.cache_name, self.cache = model, cache_name, cache
        self.is_replaying = False
        self._steps: Steps = vars(model)[STEPS]
        self._steps.why_not = None
        self._returns_cache = config.return_dict_in_generate or getattr(cache, "_is_user_defined", True)
        # The caller's own code runs between the steps, and may change the model.
        callbacks = [*options["logits_processor"], *options["stopping_criteria"], options.get("streamer")]
        self._has_callbacks = any(
            each is not None and not type(each).__module__.startswith("transformers.") for each in callbacks
        )
        self._graphs: Any = None
        self._buffers: Any = None
        self._table: Any = None
        self._has_given_up = False

    def __enter__(self) -> Session:
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if self._buffers and self._returns_cache and error is None:
            self._buffers.release()
        if self._graphs and error is None:  # An interrupted capture may have left them half made.
            if self._graphs.device.type == "cuda":
                self._graphs.last_use.record(torch.cuda.current_stream(self._graphs.device))
            self._steps.idle.append(self._graphs)

    def forward(self, **inputs: Any) -> Any:
        """Stands in for `model(**inputs)`."""
        if not self.start(inputs):
            return self.model(**inputs)
        outputs = self.commit()
        outputs.logits = outputs.logits.clone()
        return outputs

    def is_current(self) -> bool:
        """Whether the model is as it was when the last step started."""
        if self._graphs and self._has_callbacks and not self._watch.is_unchanged():
            self._graphs = self._buffers = self._table = None
            self.is_replaying = False
        return self._graphs is not None

    def start(self, inputs: dict[str, Any]) -> bool:
        """Queues the step, if it is one that we run. The cache does not show it until `commit`."""
        ids = inputs.get("input_ids")
        if (
            self._has_given_up
            or ids is None
            or ids.shape[1] > _MOST_TOKENS
            or not self.cache.get_seq_length()
        ):
            return False
        try:
            if not self.is_current():
                self._take_graphs(ids.device)
            self._start(inputs)
        except NotReplayableError as error:
            self._steps.why_not, self._has_given_up = str(error), True
        self.is_replaying = not self._has_given_up
        return self.is_replaying

    def commit(self) -> Any:
        """The started step's outputs. Its logits last until the next step starts."""
        tokens, output_type, logits = self._started
        self._buffers.commit(tokens)
        return output_type(logits=logits, **{self.cache_name: self.cache})

    def _take_graphs(self, device: torch.device) -> None:
        self._watch = Watch(self.model)
        try:
            graphs = self._steps.idle.pop()
        except IndexError:
            graphs = None
        if graphs and graphs.device.type == "cuda":
            graphs.last_use.synchronize()  # Its last step may be on another stream.
        if not graphs or graphs.fingerprint != self._watch.fingerprint or len(graphs.captured) > _MOST_GRAPHS:
            graphs = _Graphs(device)
            graphs.fingerprint, graphs.obstacle = self._watch.fingerprint, obstacle(self.model)
        self._graphs = graphs
        if graphs.obstacle:
            raise NotReplayableError(graphs.obstacle)

    def _start(self, inputs: dict[str, Any]) -> None:
        graphs, given = self._graphs, [inputs.get(name) for name in _STATIC_INPUTS]
        (batch, tokens), length = inputs["input_ids"].shape, self.cache.get_seq_length()
        options = self._constant_inputs(inputs)
        mask = inputs.get("attention_mask")
        if given[1] is None or (mask is not None and getattr(mask, "shape", ()) != (batch, length + tokens)):
            raise NotReplayableError("it takes no position_ids, or makes an attention mask of its own")
        if self._table is None:
            self._buffers, size = KvBuffers(self.cache), (batch, len(self.cache.layers))
            if size not in graphs.tables:
                graphs.tables[size] = Table(*size, graphs.device)
            self._table = graphs.tables[size]
            self._table.lengths[1:] = 0 if mask is None else left_padding(mask)
        self._buffers.make_room(tokens, self._table)

        most_keys = _FEWEST_KEYS
        while most_keys < length + tokens:
            most_keys *= 4
        shapes = [(tensor.shape, tensor.dtype) for tensor in given]  # type: ignore[union-attr]
        key = (*shapes, *options.items(), mask is None, most_keys, self._buffers.form)

        def run(tensors: list[Any]) -> Any:
            step = Step(self._buffers, self._table, most_keys, graphs.fusions, graphs.counter)
            own = {self.cache_name: step, "attention_mask": None if mask is None else StepMask(step)}
            outputs = self.model(**options, **own, **dict(zip(_STATIC_INPUTS, tensors)), return_dict=True)
            step.check_every_layer_appended()
            return outputs

        if key not in graphs.captured:
            graphs.captured[key] = self._capture(run, given)
        captured = graphs.captured[key]
        if isinstance(captured, str):
            raise NotReplayableError(captured)
        if captured.graph:
            torch._foreach_copy_(captured.inputs, given)  # type: ignore[arg-type]
        logits = captured.graph.replay() if captured.graph else run(given).logits
        self._started = tokens, captured.output_type, logits

    def _constant_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        own = (*_STATIC_INPUTS, "attention_mask", "return_dict", self.cache_name)
        options = {name: value for name, value in inputs.items() if name not in own and value is not None}
        for name, value in options.items():
            if not isinstance(value, (bool, int, float, str)) or (name in _RECORDED and value):
                raise NotReplayableError(f"its step takes {name}")
        return options

    def _capture(self, run: Callable[[list[Any]], Any], given: list[Any]) -> _Captured | str:
        graphs, inputs = self._graphs, [tensor.clone() for tensor in given]
        try:
            outputs = run(inputs)
            if extra := set(outputs) - {"logits", self.cache_name}:
                return f"its step also gives {min(extra)}"
            # That run may have left what it probed on the modules. A later one must leave nothing.
            self._watch = Watch(self.model)
            graphs.fingerprint = self._watch.fingerprint
            graph = None
            if graphs.device.type == "cuda":
                graph = Graph(lambda: run(inputs).logits, graphs.stream, graphs.pool)
            else:
                audited(lambda: run(inputs).logits)
        except torch.OutOfMemoryError:
            raise
        except NotReplayableError as error:
            return str(error)
        except Exception as error:  # The model used the step in some other way. A real fault raises again.
            return f"its step raised {type(error).__name__}: {error}"
        if not self._watch.is_unchanged():
            return "a module changes its own attributes at each step"
        return _Captured(inputs, graph, type(outputs))
