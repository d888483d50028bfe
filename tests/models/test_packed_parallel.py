"""Packed experts and projections, split over two ranks, give what one process gives."""

import pytest
import torch

from tests.support.processes import run_ranks

from . import packed_ranks as ranks
from .published import save_compressed, scheme
from .tiny import DECODER, DECODERS, build, save_gpt_oss

pytestmark = pytest.mark.skipif(
    not hasattr(ranks.DistributedConfig, "ep_size"), reason="this transformers has no ep_size"
)


@pytest.fixture(scope="module")
def root(lanewise, tmp_path_factory):
    """Two processes on loopback run every plan, because starting them is what takes time."""
    root, model = tmp_path_factory.mktemp("ranks"), build("qwen3_moe")
    save_gpt_oss(root / "gpt_oss")
    for name in ranks.DENSE_FOLDERS:
        build(name.removeprefix("dense ")).save_pretrained(root / name)
    with torch.no_grad():
        save_compressed(model, root, scheme("W4A16_ASYM", group_size=32))
    lanewise.quantize_(model, format="mxfp4")
    model.save_pretrained(root / "mxfp4")
    model = build("qwen3_moe", DECODER | DECODERS["qwen3_moe"] | {"tie_word_embeddings": True})
    lanewise.quantize_(model, head="q8_0")
    model.save_pretrained(root / "tied nvfp4")
    run_ranks(ranks, root, CUDA_VISIBLE_DEVICES="")
    return root


@pytest.mark.parametrize("plan", ranks.PLANS)
@pytest.mark.parametrize("folder", ranks.FOLDERS)
def test_two_ranks_give_one_processs_logits_and_router_gradients(lanewise, root, folder, plan):
    lanewise.register_transformers()
    model, saved = ranks.load(root / folder), ranks.load(root / f"{folder} {plan}")
    expected = ranks.outcome(model)
    assert len(expected) == 3
    for rank in range(ranks.WORLD):
        result = torch.load(root / f"{rank}.pt")[folder, plan]
        torch.testing.assert_close(result["outcome"], expected, rtol=0, atol=1e-4)
        assert result["experts held"] == {2} and "is sharded" in result["refusal"]
        assert "the experts are sharded" in result["adapter's refusal"]
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("plan", ranks.PLANS)
@pytest.mark.parametrize("folder", ranks.SWITCHED_FOLDERS)
def test_so_do_two_ranks_of_a_switched_model(lanewise, root, folder, plan):
    lanewise.register_transformers()
    expected = ranks.outcome(ranks.load(root / folder))
    for rank in range(ranks.WORLD):
        result = torch.load(root / f"{rank}.pt")["switched", folder, plan]
        torch.testing.assert_close(result["outcome"], expected, rtol=0, atol=1e-4)
        assert result["served"] >= {"attention", "router", "experts"}
