"""Machines that are not the usual one: an old driver, several GPUs, ROCm, CUDA 12, and GPUs that lack a data type."""

import importlib.metadata
import pickle
import socket
from multiprocessing.connection import Connection
from types import SimpleNamespace

import pytest
import torch
from support import kernel, needs_triton, only, problem

import kernellab as kl
from kernellab import worker
from kernellab.cli import doctor
from kernellab.cuda import toolkit
from kernellab.device import CudaDevice, open_device
from kernellab.errors import BadInput, Unsupported


def test_a_driver_that_is_too_old_is_explained_and_the_cpu_is_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("_try_nvrtc", "_try_nvcc", "_try_kernel"):
        monkeypatch.setattr(doctor, name, lambda *_: "")
    assert open_device().emulates and "driver is too old" in (report := doctor.report())
    assert "Triton on the CPU" in report and "on the GPU" not in report
    with pytest.raises(BadInput, match="driver is too old"):
        open_device("cuda")


def test_the_spare_worker_warms_up_only_the_gpu_of_the_latest_run(monkeypatch):
    channels = []
    server = SimpleNamespace(request=lambda _, descriptors: channels.append([*map(socket.dup, descriptors[:2])]))
    monkeypatch.setattr(worker, "_parent_server", server)
    monkeypatch.setattr(worker, "_spare", None)
    monkeypatch.setitem(worker._latest, "device", "cuda:1")
    for asked, is_kept in {"cuda:1": True, "cuda:0": False, None: False, "cpu": False}.items():
        worker.keep_worker_ready()
        spare = worker._spare
        with Connection(channels[-1][1]) as theirs:
            assert pickle.loads(theirs.recv_bytes()) == "cuda:1"
        taken = worker._take_process(False, asked)
        assert (taken is spare) == is_kept and spare._connection.closed != is_kept
        taken.close()


def test_on_rocm_cuda_is_refused_clearly_and_events_are_the_timer(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(Unsupported, match="this torch is for ROCm"):
        CudaDevice(0).cuda_backend()
    with CudaDevice(0).timeline() as timeline:
        assert timeline is None


def test_with_cuda_12_the_advice_is_not_to_install_the_extra_again(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"nvidia-cuda-runtime-cu12": "12.8.90"}.__getitem__)
    assert "cuda-nvcc=12.8`" in toolkit.how_to_get_nvcc() and toolkit.INSTALL not in toolkit.how_to_get_nvcc()


WIDEN = 'def run(x: "float8_e4m3fn[N]") -> "float32[N]":\n    return x.float()'
IN_TRITON = """
@triton.jit
def widen(x, out):
    tl.store(out + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)).to(tl.float32))
def run(x, out):
    widen[(1,)](x, out)
"""
IN_PTX = r"""
#include <cuda_fp16.h>
// launch: grid=1, block=64
__global__ void widen(const unsigned char* x, float* out) {
    unsigned both;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"((unsigned short)x[threadIdx.x]));
    out[threadIdx.x] = __half2float(__ushort_as_half(both));
}
"""


@needs_triton
@pytest.mark.parametrize("source", [IN_TRITON, IN_PTX], ids=["triton", "ptx"])
def test_fp8_on_a_gpu_without_it_is_not_the_kernels_fault(source):
    widen = kernel(source, problem(WIDEN, "N=64"))
    assert kl.bench(widen, device="cpu", target="l4", check_only=True).passed
    result = only(kl.bench(widen, device="cpu", target="a6000", check_only=True))
    assert result.status == "UNSUPPORTED" and "no instructions for this data type" in result.message, result.message


@needs_triton
def test_asm_says_that_triton_has_no_tensor_cores_on_a_t4():
    source = """
    @triton.jit
    def dot(a, out):
        at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
        tl.store(out + at, tl.dot(tl.load(a + at), tl.load(a + at)).to(tl.float16))
    def run(a, out):
        dot[(1,)](a, out)
    """
    square = kernel(source, problem('def run(a: "float16[32, 32]") -> "float16[32, 32]": return a @ a', ""))
    assert "only from sm_80 on" in repr(kl.asm(square, "sm_75")) and "MMA" in repr(kl.asm(square, "sm_80"))
