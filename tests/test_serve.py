"""How the server's example reads a model's name and its options."""

import pytest
import transformers

if not transformers.utils.is_serve_available():
    pytest.skip("needs transformers[serving]", allow_module_level=True)
pytest.importorskip("transformers", minversion="5.27")

from examples import serve
from tests.models.gguf_files.contents import Contents


def test_every_way_to_name_a_gguf_file(tmp_path):
    for name in ("model.gguf", "blob"):
        (tmp_path / name).touch()
        assert serve.gguf_path(str(tmp_path / name)) == str(tmp_path / name)
    assert serve.gguf_path(f"{tmp_path}:model.gguf") == str(tmp_path / "model.gguf")
    assert serve.gguf_path("absent.gguf@main") == "absent.gguf"  # The server takes it for a Hub name.
    assert serve.gguf_path(str(tmp_path)) is None


def test_options_that_would_have_no_effect_are_refused():
    with pytest.raises(serve.typer.BadParameter, match="the attention is Lanewise's"):
        serve.Loader(attn_implementation="eager")
    with pytest.raises(serve.typer.BadParameter, match="keeps its own formats"):
        serve.Loader(quantization="bnb-4bit").load_config("model.gguf")


def test_a_gguf_file_samples_and_its_folder_has_only_our_layers(lanewise, tmp_path):
    path, folder = str(Contents.random("llama").with_tokenizer().write(tmp_path / "a.gguf")), tmp_path / "b"
    loader = serve.Loader(device="cpu")
    assert loader.load_config(path)[1].do_sample
    for part in loader.load_model_and_processor(path):
        part.save_pretrained(folder)
    model, _ = loader.load_model_and_processor(str(folder))
    about = lanewise.describe(model)
    assert about["packed"] and not (about["stock"] or about["unfused"])
