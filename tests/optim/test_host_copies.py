"""The host's copies of the weights, and the transfers that keep them."""

import gc

import pytest
import torch

from .helpers import BF16, F32, assert_same, randoms, snapshot, step

MOVES = {
    "weights shared": lambda param, state: param.share_memory_(),
    "weights cloned": lambda param, state: setattr(param, "data", param.data.clone()),
    "moment shared": lambda param, state: state["exp_avg"].share_memory_(),
    "moment cloned": lambda param, state: setattr(state["exp_avg_sq"], "data", state["exp_avg_sq"].clone()),
    "moment replaced": lambda param, state: state.update(exp_avg=state["exp_avg"].clone()),
}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("move", MOVES)
def test_a_step_follows_memory_that_moved(lanewise, place, dtype, move):
    results = []
    for moves in (False, True):
        params = place(randoms(0, dtype, [(2500,), (7,)]))
        optimizer = lanewise.CPUAdamW(params)
        for seed in range(3):
            step(optimizer, params, seed)
            if moves:
                MOVES[move](params[0], optimizer.state[params[0]])
        results.append(snapshot(optimizer))
    assert_same(*results)


def host_bytes(root):
    """Of every host tensor that can be reached from `root` through containers and our own objects."""
    storages, seen, pending = {}, set(), [root]
    while pending:
        each = pending.pop()
        if isinstance(each, torch.Tensor):
            if each.is_cpu:
                storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        elif id(each) not in seen and not callable(each):
            seen.add(id(each))
            pending += gc.get_referents(each)
    return sum(storages.values())


@pytest.mark.parametrize(("mode", "bytes_each"), [("shadow", 10), ("master", 12)])
def test_the_host_holds_only_the_state_and_three_buffers(native, chunks, monkeypatch, mode, bytes_each):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1000)
    param = torch.ones(50_000, 2, dtype=BF16, device=native.device)[:, 0]
    param.grad = torch.ones_like(param)
    optimizer = native.lanewise.CPUAdamW([param], mode=mode)
    for _ in range(2):
        optimizer.step()
    state_and_buffers, addresses = 50_000 * bytes_each + 3 * 2000, 50 * 96  # A row for each of 50 chunks.
    assert host_bytes(optimizer) - host_bytes(param) == state_and_buffers + addresses


@pytest.mark.parametrize("count", range(1, 6))
def test_every_chunk_arrives_with_fewer_or_more_chunks_than_buffers(lanewise, place, chunks, count):
    expected = randoms(0, BF16, [(count, chunks.CHUNK_ELEMENTS)])
    params = place(expected)
    for each in (params, expected):
        step(lanewise.CPUAdamW(each, lr=0.1), each, 0)
    assert_same(params, expected)


def test_a_failed_step_trusts_no_host_copy(lanewise, staging, monkeypatch):
    param = torch.ones(50, 2, dtype=BF16)[:, 0]
    optimizer = lanewise.CPUAdamW([param], lr=0, mode="shadow")
    step(optimizer, [param], 0)

    def fail(*_):
        raise RuntimeError("the upload failed")

    optimizer.param_groups[0]["lr"] = 1.0
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the upload failed"):
        patch.setattr(staging._Transfer, "upload", fail)
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert (param == 1).all()


def test_staging_goes_on_when_pinning_is_refused(lanewise, place, staging, monkeypatch):
    empty = torch.empty

    def unpinnable(*shape, pin_memory=None, **options):
        if pin_memory is not None:
            raise RuntimeError("pinning was refused")
        return empty(*shape, **options)

    params, expected = place(randoms(0)), randoms(0)
    step(lanewise.CPUAdamW(expected), expected, 0)
    monkeypatch.setattr(torch, "empty", unpinnable)
    step(lanewise.CPUAdamW(params), params, 0)
    assert_same(params, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mode", ["master", "shadow"])
def test_a_delayed_stream_gives_the_synchronous_result(lanewise, staging, chunks, monkeypatch, mode):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1000)
    step_on_host = staging._Chunk.step

    def run_and_delay_the_upload(*arguments):
        step_on_host(*arguments)
        torch.cuda._sleep(2_000_000)

    monkeypatch.setattr(staging._Chunk, "step", run_and_delay_the_upload)
    (on_host,) = randoms(0, BF16, [(4500,)])
    on_gpu, stream = on_host.cuda(), torch.cuda.Stream()
    ours, reference = (lanewise.CPUAdamW([param], lr=0.1, mode=mode) for param in (on_gpu, on_host))
    torch.cuda.synchronize()
    memory = torch.cuda.memory_allocated()
    for _ in range(3):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            on_gpu.grad = on_gpu * 2
            ours.step()
        seen_from_another_stream = on_gpu.cpu()
        on_host.grad = on_host * 2
        reference.step()
        assert_same(seen_from_another_stream, on_host)
    ours.zero_grad()
    assert torch.cuda.memory_allocated() <= memory
