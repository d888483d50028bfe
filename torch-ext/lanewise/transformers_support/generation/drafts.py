"""Assisted decoding keeps transformers' loop, and checks each draft through the hook for a compiled step."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Callable

from .session import Session, open_session

_current: ContextVar[Session | None] = ContextVar("lanewise_drafts", default=None)


def assisted_decoding(original: Callable[..., Any], model: Any, /, *args: Any, **options: Any) -> Any:
    session = open_session(model, args, options)
    if session is None:
        return original(model, *args, **options)
    token = _current.set(session)
    try:
        with session:
            return original(model, *args, **options)
    finally:
        _current.reset(token)


def _session_of(model: Any) -> Session | None:
    session = _current.get()
    return session if session is not None and session.model is model else None


def valid_auto_compile_criteria(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> bool:
    return _session_of(model) is not None or original(model, *args, **kwargs)


def compiled_call(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    session = _session_of(model)
    return original(model, *args, **kwargs) if session is None else session.forward
