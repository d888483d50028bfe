"""The greedy and sampling loop of `generate`, which keeps the GPU busy while the host reads each token.

The next step is queued before this token is known to be the last. If it is, that step is never committed
to the cache. Processors, criteria and the random generator see just what transformers' own loop shows them.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from .. import internals
from .prefill import prefill
from .session import Session, open_session
from .stopping import Stopping
from .tokens import TokenChooser


def sample(original: Callable[..., Any], model: Any, /, *args: Any, **options: Any) -> Any:
    session = open_session(model, args, options)
    if session is None:
        return original(model, *args, **options)
    with session:
        return _decode(session, *args, **options)


def _decode(
    session: Session,
    input_ids: Tensor,
    /,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **kwargs: Any,
) -> Any:
    model, config = session.model, generation_config
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    chooser = TokenChooser(logits_processor, config.do_sample, keeps_scores=scores is not None)
    stopping = Stopping(stopping_criteria, internals.pad_token_of(config), input_ids)

    def next_inputs() -> dict[str, Any]:
        return model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **kwargs)

    outputs = prefill(model, kwargs[session.cache_name], input_ids, config, kwargs)
    while True:
        kwargs = internals.kwargs_after(model, outputs, kwargs)
        logits = outputs.logits[:, -1].to(input_ids.device)
        if raw_logits is not None:
            raw_logits += (logits.to(torch.float32, copy=True),)
        tokens, processed = chooser.choose(input_ids, logits)
        del outputs, logits  # The prefill's may be large.
        if scores is not None:
            scores += (processed,)
        # A row that gave no token raises below, but must not first send -1 to the embedding.
        input_ids = torch.cat([input_ids, stopping.padded(chooser.valid(tokens))[:, None]], -1)
        stopping.start(input_ids, tokens, scores)

        if session.has_own_rules:
            session.notice_changes()
        # The first step may have to be captured, which must not hold the first token back.
        inputs = next_inputs() if session.is_replaying and stopping.may_go_on else None
        is_ahead = inputs is not None and session.start(inputs)
        on_host = stopping.finish()
        if streamer is not None:
            streamer.put(on_host)
        if stopping.is_over:
            break
        if session.has_own_streamer:
            session.notice_changes()
        if is_ahead and session.is_replaying:
            outputs = session.commit()
        else:
            inputs = inputs or next_inputs()
            outputs = session.commit() if session.start(inputs) else model(**inputs, return_dict=True)

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    fields: dict[str, Any] = {"sequences": input_ids, session.cache_name: kwargs[session.cache_name]}
    return GenerateDecoderOnlyOutput(**fields, scores=scores, logits=raw_logits)
