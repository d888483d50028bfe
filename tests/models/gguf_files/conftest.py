import itertools

import pytest
import torch


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()
    return lambda contents, **options: contents.write(tmp_path / f"model{next(numbers)}.gguf", **options)


@pytest.fixture
def load(lanewise, write):
    """Writes the contents to a new file, and loads that in f32."""

    def loaded(contents, **options):
        return lanewise.load_gguf(write(contents), **{"dtype": torch.float32, "progress": False} | options)

    return loaded
