"""The counts that the kernels are tuned to, on both targets."""

import pytest

from tests.rdna3 import counts, emulator, workloads
from tests.rdna3.workloads import HALF_DTYPES, WORKLOADS, count

pytestmark = [pytest.mark.emulated, pytest.mark.parametrize("arch", emulator.ARCHS)]
each_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES)


def test_no_kernel_uses_scratch(arch):
    kernels = emulator.kernels_in_library(arch)
    assert kernels
    assert {kernel.name: kernel.scratch for kernel in kernels if kernel.scratch} == {}


@each_dtype
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in workloads.LARGE_HEADS])
def test_four_waves_fit_each_simd(arch, name, dtype):
    waves = [(launch.waves_per_simd, launch.kernel.name) for launch in count(name, arch, dtype).launches]
    assert min(waves)[0] >= 4, min(waves)


@each_dtype
@pytest.mark.parametrize("name", workloads.PREFILL | workloads.TILED)
def test_wmma_fills_the_main_loop(arch, name, dtype):
    launches = [each for each in count(name, arch, dtype).launches if counts.wmma_share(each.instructions)]
    shares = [(counts.wmma_share(launch.main_loop), launch.kernel.name) for launch in launches]
    assert min(shares)[0] >= 0.6, min(shares)


@each_dtype
@pytest.mark.parametrize("name", workloads.ONE_TOKEN)
def test_one_token_takes_four_lane_operations_a_weight(arch, name, dtype):
    operations = count(name, arch, dtype).lane_operations_a_weight
    assert 0 < operations <= 4


@each_dtype
@pytest.mark.parametrize("name", workloads.ONE_TOKEN)
def test_one_token_loads_codes_128_bits_at_a_time(arch, name, dtype):
    counted = count(name, arch, dtype)
    reads = [reads for weight in counted.codes for reads in counts.reads_at(counted.launches, weight.address)]
    assert {8 * width for each in reads for width, _ in each.bytes_by_width} == {128}


@each_dtype
@pytest.mark.parametrize("name", workloads.ONE_TOKEN | workloads.FEW_TOKENS)
def test_each_active_weight_byte_is_read_once(arch, name, dtype):
    counted = count(name, arch, dtype)
    assert counted.weights
    for label, weight in counted.weights.items():
        (reads,) = counts.reads_at(counted.launches, weight.address)
        assert reads.total_bytes == reads.distinct_bytes == weight.needed_bytes, label


def test_report_covers_every_kernel(arch):
    launches = [
        launch for name in WORKLOADS for dtype in HALF_DTYPES for launch in count(name, arch, dtype).launches
    ]
    counted = {launch.kernel.symbol for launch in launches}
    assert [kernel.name for kernel in emulator.kernels_in_library(arch) if kernel.symbol not in counted] == []
