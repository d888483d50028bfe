import pytest

pytest.register_assert_rewrite(f"{__package__}.switched")

from .switched import Switched  # noqa: E402


@pytest.fixture
def switch(monkeypatch):
    def switched(target, kind="llama", packed=False, **settings):
        return Switched(target, monkeypatch, kind, packed, settings)

    return switched


@pytest.fixture
def pair(native, switch):
    """Qwen3, with one full layer and one that slides."""
    return switch(native, "qwen3")
