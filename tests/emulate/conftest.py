import pytest

from kernellab import host

collect_ignore_glob = [] if host.has_triton() else ["*.py"]


@pytest.fixture(autouse=True)
def emulated(on_cpu):
    pass
