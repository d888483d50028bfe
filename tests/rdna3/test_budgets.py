"""The counts that the kernels are tuned to. Those that need a run are sampled as the op tests are."""

import pytest

from tests.rdna3 import counts, emulator, sampling, workloads
from tests.rdna3.chips import ARCHS, CHIPS, FULL
from tests.rdna3.workloads import HALF_DTYPES, WORKLOADS, count

pytestmark = pytest.mark.emulated
each_arch = pytest.mark.parametrize("arch", ARCHS)


def each_run_of(names):
    runs = [(arch, name, dtype) for arch in ARCHS for name in names for dtype in HALF_DTYPES]
    return pytest.mark.parametrize(
        ("arch", "name", "dtype"), [run for run in runs if run[0] == FULL or sampling.is_drawn(run)]
    )


def launches_of(names):
    return [launch for name in names for dtype in HALF_DTYPES for launch in count(name, FULL, dtype).launches]


@each_arch
def test_no_kernel_uses_scratch(arch):
    kernels = emulator.kernels_in_library(arch)
    assert kernels
    assert {kernel.name: kernel.scratch for kernel in kernels if kernel.scratch} == {}


@each_arch
def test_the_largest_block_of_each_kernel_fits(arch):
    kernels = emulator.kernels_in_library(arch)
    assert [kernel.name for kernel in kernels if not kernel.waves_per_simd(arch, kernel.max_threads, 0)] == []


@each_arch
def test_four_waves_fit_1536_registers(arch):
    """The host's code gives a block the same shape on every chip, so one card's launches serve for all."""
    kernels = {kernel.symbol: kernel for kernel in emulator.kernels_in_library(arch)}
    waves = {
        (name, launch.kernel.name): kernels[launch.kernel.symbol].waves_per_simd(
            arch, launch.threads, launch.dynamic_lds
        )
        for name in WORKLOADS.keys() - workloads.LARGE_HEADS.keys()
        for launch in launches_of([name])
    }
    least = 4 * CHIPS[arch].registers_per_simd / 1536
    assert {launch: number for launch, number in waves.items() if number < least} == {}


@each_run_of(workloads.PREFILL | workloads.GEMMS)
def test_wmma_fills_the_main_loop(arch, name, dtype):
    launches = [each for each in count(name, arch, dtype).launches if counts.wmma_share(each.instructions)]
    shares = [(counts.wmma_share(launch.main_loop), launch.kernel.name) for launch in launches]
    assert min(shares)[0] >= 0.6, min(shares)


@each_run_of([name for name in workloads.PREFILL if "backward" in name])
def test_wmma_fills_the_whole_backward_pass(arch, name, dtype):
    """Every launch counts, with its set-up and its stores."""
    launches = count(name, arch, dtype).launches
    assert counts.wmma_share([each for launch in launches for each in launch.instructions]) >= 0.55


def test_documents_cost_little_more_by_ids_than_by_offsets():
    by_offsets, by_ids = (counts.lane_operations(launches_of([name])) for name in workloads.PACKED_TRAINING)
    assert by_ids <= 1.15 * by_offsets


@each_run_of(workloads.ONE_TOKEN)
def test_one_token_takes_four_lane_operations_a_weight(arch, name, dtype):
    operations = count(name, arch, dtype).lane_operations_a_weight
    assert 0 < operations <= 4


@each_run_of(workloads.PLANAR_TOKEN)
def test_one_token_takes_six_for_a_planar_weight(arch, name, dtype):
    assert 0 < count(name, arch, dtype).lane_operations_a_weight <= 6


@each_run_of(workloads.ONE_TOKEN | workloads.PLANAR_TOKEN)
def test_one_token_loads_codes_128_bits_at_a_time(arch, name, dtype):
    counted = count(name, arch, dtype)
    reads = [reads for weight in counted.codes for reads in counts.reads_at(counted.launches, weight.address)]
    assert {8 * width for each in reads for width, _ in each.bytes_by_width} == {128}


@each_run_of(workloads.ONE_TOKEN | workloads.PLANAR_TOKEN | workloads.FEW_TOKENS)
def test_each_active_weight_byte_is_read_once(arch, name, dtype):
    counted = count(name, arch, dtype)
    assert counted.weights
    for label, weight in counted.weights.items():
        (reads,) = counts.reads_at(counted.launches, weight.address)
        assert reads.distinct_bytes == weight.needed_bytes, label
        # NVFP4's factor, or a word of zero points, spans several waves' parts of a row, and each reads it.
        shared = (
            4 / 256 * counted.codes[0].elements
            if "scales" in label and name.startswith(("nvfp4", "int4"))
            else 0
        )
        assert reads.total_bytes <= weight.needed_bytes + shared, label


@each_run_of(["attention decode, D 128, FP8 cache"])
def test_an_fp8_cache_is_read_once_for_ten_lane_operations_a_byte(arch, name, dtype):
    """At full bandwidth a 7900 XTX has about 16 to spend."""
    counted = count(name, arch, dtype)
    for cache in counted.weights.values():
        (reads,) = counts.reads_at(counted.launches, cache.address)
        assert reads.distinct_bytes == reads.total_bytes == cache.needed_bytes
    cache_bytes = sum(cache.needed_bytes for cache in counted.weights.values())
    assert 0 < counts.lane_operations(counted.launches) <= 10 * cache_bytes


def test_report_covers_every_kernel():
    counted = {launch.kernel.symbol for launch in launches_of(WORKLOADS)}
    assert [kernel.name for kernel in emulator.kernels_in_library(FULL) if kernel.symbol not in counted] == []
