"""How calls run: on which stream, device and threads, with which copies, and to the same bits each time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import calls, layouts
from tests.support.attention import random_qkv
from tests.support.bounds import assert_same
from tests.support.calls import captured, good_call, with_gradients
from tests.support.moe import Layer
from tests.support.weights import FORMATS, each_part

each_op = pytest.mark.parametrize("name", calls.ALL)
each_size = pytest.mark.parametrize("tokens", [1, 5, 150])


@each_op
@each_size
def test_results_are_the_same_bits_on_any_number_of_threads(target, name, tokens):
    call, threads = good_call(target, name, tokens), torch.get_num_threads()
    if name in calls.APPENDING:
        call()
    inputs = [tensor.clone() for tensor in call.tensors()]
    results = []
    try:
        for count in (1, 2, 5) if not target.runs_gpu_kernels else (threads, threads):
            torch.set_num_threads(count)
            results.append(with_gradients(call, name))
    finally:
        torch.set_num_threads(threads)
    for result in results[1:]:
        assert_same(result, results[0])
    assert_same(call.tensors(), inputs)


# These tie one tensor's strides to another's, and have such tests of their own.
TIED = {"project_qkv", "project_qkv:planar", "project_qkvz", "project_gated", "routed_experts:shared"}


@pytest.mark.parametrize("name", sorted(set(calls.ALL) - TIED - set(calls.PLACED)))
@pytest.mark.parametrize("tokens", [3, 40])
def test_any_stride_may_reach_past_32_bits(target, name, tokens):
    call = good_call(target, name, tokens).mapped(torch.Tensor.contiguous)
    expected = with_gradients(call, name)
    for tensor in call.tensors():
        for dim in (dim for dim in range(tensor.dim() - 1) if tensor.shape[dim] > 1):
            spread = call.replacing(tensor, layouts.far_apart(tensor, dim))
            assert_same(with_gradients(spread, name), expected)


def test_calls_from_several_threads_at_once(native):
    work = [good_call(native, name, tokens) for name in calls.ALL for tokens in (2, 40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda call: call(), work)), [call() for call in work])


@each_op
def test_calls_from_two_threads_on_two_streams(gpu, name):
    work = [good_call(gpu, name, tokens) for tokens in (2, 150)]
    expected = [with_gradients(call, name) for call in work]
    torch.cuda.synchronize()

    def repeat_on_a_new_stream(call):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [with_gradients(call, name) for _ in range(20)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results, alone in zip(pool.map(repeat_on_a_new_stream, work), expected, strict=True):
            assert_same(results, [alone] * len(results))


@each_op
def test_inference_mode(native, name):
    expected = (call := good_call(native, name))()
    with torch.inference_mode():
        assert_same(call.relaid(layouts.offset_by_one)(), expected)


@pytest.mark.parametrize("name", sorted(set(calls.ALL) - {"vocab_ce_loss"}))  # It copies rows of hidden.
def test_contiguous_inputs_are_not_copied(native, name):
    assert layouts.copied_shapes(good_call(native, name)) == []


def test_usual_views_are_read_in_place(native):
    attend = native.lanewise.flash_attn_func
    fused = native.randn(2, 9, 8, 64).split([4, 2, 2], dim=2)
    heads_first = [x.transpose(1, 2) for x in random_qkv(native, torch.bfloat16, 2, 4, 4, 9, 9, 64)]
    matmul = good_call(native, "mxfp4_matmul")
    wide = native.randn(2, 3, 2048)
    assert (
        layouts.copied_shapes(lambda: (attend(*fused), attend(*heads_first), matmul(x=wide[..., 1024:])))
        == []
    )
    misaligned = layouts.offset_by_one(fused[0])
    assert layouts.copied_shapes(lambda: attend(misaligned, *fused[1:])) == [[2, 9, 4, 64]]


@pytest.mark.parametrize("weight_format", FORMATS)
def test_shared_experts_are_never_expanded(native, weight_format):
    layer = Layer.random(native, torch.bfloat16, weight_format, 3, 2, 16, 64, 32)

    def copies_with(layout):
        down = each_part(lambda part: layout(part[:1]).expand(part.shape), layer.down)
        return layouts.copied_shapes(lambda: layer.run(native, down=down))

    assert copies_with(lambda one: one) == []
    copied_experts = {shape[0] for shape in copies_with(layouts.offset_by_one)}
    assert copied_experts == ({1} if native.runs_gpu_kernels else set())  # A CPU reads at any alignment.


@each_op
@each_size
def test_graph_replay_follows_changed_inputs(gpu, name, tokens):
    call = good_call(gpu, name, tokens)
    with_gradients(call, name)
    graph, result = captured(lambda: with_gradients(call, name))
    for _ in range(2):
        fresh = good_call(gpu, name, tokens)  # Kept, since one of its tensors may hold another's address.
        for tensor, values in zip(call.tensors(), fresh.tensors(), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_same(result, with_gradients(call, name))


@each_op
def test_work_goes_on_the_current_stream_without_a_sync(gpu, name):
    source = good_call(gpu, name)
    expected, late = source(), source.mapped(torch.zeros_like)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())  # For the zeros.
    with torch.cuda.stream(stream):
        late()  # A stream's first allocations may synchronize.
        torch.cuda.synchronize()
        torch.cuda._sleep(40_000_000)
        for tensor, values in zip(late.tensors(), source.tensors(), strict=True):
            tensor.copy_(values)
        result = late()
        assert not stream.query()
    stream.synchronize()
    assert_same(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", sorted(set(calls.ALL) - set(calls.PLACED)))
def test_inputs_on_another_gpu_run_there(gpu, name):
    call = good_call(gpu, name)
    assert_same(call.mapped(lambda tensor: tensor.to("cuda:1"))(), call())
    assert torch.cuda.current_device() == 0


def test_describe_reports_the_forced_path(target):
    description = target.lanewise.describe()
    assert description["cpu_isas"][-1] == "scalar"
    assert description["cpu_isa"] == target.environment.get("LANEWISE_CPU_ISA", description["cpu_isa"])
    if target.runs_gpu_kernels:
        assert description["gpu_path"] == target.environment.get("LANEWISE_GPU_PATH", "portable")
        assert description["archs"]


def test_the_fastest_paths_are_the_default(lanewise, monkeypatch):
    monkeypatch.delenv("LANEWISE_CPU_ISA", raising=False)
    monkeypatch.setenv("LANEWISE_GPU_PATH", "")
    description = lanewise.describe()
    assert description["cpu_isa"] == description["cpu_isas"][0]
    assert description["gpu_path"] == next(iter(description["gpu_paths"]), None)


def test_a_path_that_the_machine_lacks_is_refused(target, monkeypatch):
    description, call = target.lanewise.describe(), good_call(target, "mxfp4_matmul")
    if target.runs_gpu_kernels:
        variable, known, available = "LANEWISE_GPU_PATH", {"hopper"}, description["gpu_paths"]
    else:
        variable, known, available = "LANEWISE_CPU_ISA", {"avx2", "avx512", "neon"}, description["cpu_isas"]
    for missing in {"fastest", *known} - set(available):
        with monkeypatch.context() as patch:
            patch.setenv(variable, missing)
            with pytest.raises(RuntimeError, match=f'{variable} is "{missing}".*{available[-1]}'):
                call()


def test_every_public_name_is_exported(lanewise):
    public = {
        name for name in dir(lanewise) if not name.startswith("_") and callable(getattr(lanewise, name))
    }
    assert public | {"layers"} == set(lanewise.__all__)
