"""Runs under qemu: prints what the build makes of this processor, then hands its arguments to pytest."""

import os
import sys


def main():
    # OPENBLAS_CORETYPE can hold numpy to instructions that the guest lacks, and the op tests need no numpy.
    sys.modules["numpy"] = None
    import pytest

    from tools import local

    # Thor's variant also names a function of CUDA torch, which its CPU kernels never call.
    sys.setdlopenflags(os.RTLD_LAZY)
    found = local.load().describe()
    print(f"{found['variant']} chose {found['cpu_isa']} from {' '.join(sorted(found['cpu_isas']))}.")
    return pytest.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
