"""A GPU's stopwatch: its logic against a model of the GPU's queue, and the real thing where there is one."""

import os
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import CUDA_ADD, kernel, only, problem

import kernellab as kl
from kernellab.device import base, gpu_clock
from kernellab.device import gpu as cuda
from kernellab.device.gpu_clock import Activity
from kernellab.run.timing import Subjects, _by_launch, cautions, sample
from kernellab.spec.settings import Settings

L2_BYTES, CYCLES_PER_MS, EVENT_MS = 1000, 2_000_000, 0.002


class FakeGpu:
    """Work starts when it is queued or when its stream's earlier work ends, whichever is later. Times are in ms."""

    def __init__(self):
        self.host = self.busy_until = self.side_until = 0.0
        self.queued, self.activities, self.has_cupti = [], [], False

    def queue(self, name, milliseconds=0.0):
        self.busy_until = self._run(name, self.busy_until, milliseconds)
        return self.busy_until

    def queue_aside(self, name, milliseconds, waits):
        self.side_until = self._run(name, max(self.side_until, self.busy_until if waits else 0), milliseconds)

    def _run(self, name, after, milliseconds):
        self.queued.append(name)
        self.host += 0.005
        start, number = max(after, self.host), len(self.queued)
        if name != "event":
            self.activities.append(Activity(number, "cudaLaunchKernel", False, 0, 0))
            name = "at::cuda::spin_kernel(long)" if name == "sleep" else name
            self.activities.append(
                Activity(number, name, True, round(start * 1e6), round((start + milliseconds) * 1e6))
            )
        return start + (EVENT_MS if name == "event" and self.has_cupti else milliseconds)

    @contextmanager
    def recording(self, timeline):
        yield
        seen = [each for each in self.activities if self.has_cupti and not (each.is_on_gpu and each.name == "dropped")]
        timeline.spans, timeline.trouble = gpu_clock.read_spans(seen, timeline.by_events)
        self.queued.clear()

    def synchronize(self, device=None):
        self.host = max(self.host, self.busy_until, self.side_until)

    def _sleep(self, cycles):
        self.queue("sleep", cycles / CYCLES_PER_MS)

    def get_device_properties(self, device):
        return SimpleNamespace(L2_cache_size=L2_BYTES)

    def Event(self, enable_timing):
        def elapsed_time(end):
            assert enable_timing and end.query()
            return end.at - event.at

        event = SimpleNamespace(query=lambda: event.at <= self.host, elapsed_time=elapsed_time)
        event.record = lambda: setattr(event, "at", self.queue("event"))
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.at))
        return event

    def zeros(self, size, dtype, device):
        def buffer():
            """Unlike a SimpleNamespace, it can be referred to weakly."""

        buffer.zero_ = lambda: self.queue(f"write {size * dtype.itemsize} bytes", 0.03)
        return buffer


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    same = {name: getattr(torch, name) for name in ("device", "uint8", "version", "nan")}
    for module in (cuda, base, gpu_clock):
        monkeypatch.setattr(module, "torch", SimpleNamespace(cuda=fake, zeros=fake.zeros, **same))
    for module in (cuda, gpu_clock):
        monkeypatch.setattr(module, "gpu_sleep", fake._sleep)
    monkeypatch.setattr(cuda, "recording", fake.recording)
    monkeypatch.setattr(gpu_clock, "time", SimpleNamespace(perf_counter=lambda: fake.host / 1000))
    return fake


def timed(gpu, call, cache=None):
    class Restored(Subjects):
        def prepare(self, subject):
            gpu.queue("restore", 0.01)
            return call

    return sample(cuda.CudaDevice(0), Restored(), Settings(samples=5, warmup=0, cache=cache))[0]


def test_the_order_is_restore_flush_sleep_time(gpu):
    timed(gpu, lambda: gpu.queue("kernel", 1))
    assert gpu.queued == ["restore", f"write {2 * L2_BYTES} bytes", "sleep", "event", "kernel", "event"] * 5


@pytest.mark.parametrize("launch_delay", [0, 0.3, 5])
def test_the_hosts_delay_is_not_counted(gpu, launch_delay):
    def call():
        gpu.host += launch_delay
        gpu.queue("kernel", 0.002)

    samples = timed(gpu, call)
    assert samples.milliseconds == pytest.approx([0.002] * 5) and not samples.includes_host_time


@pytest.mark.parametrize("has_cupti", [False, True])
def test_a_callable_that_synchronises_is_timed_all_the_same_and_flagged(gpu, has_cupti):
    gpu.has_cupti = has_cupti

    def call():
        gpu.queue("kernel", 1)
        gpu.synchronize()
        gpu.host += 2

    samples = timed(gpu, call)
    assert samples.includes_host_time and samples.median == pytest.approx(3, abs=0.02)
    assert samples.timer == "events" and gpu.queued[-3:] == ["event", "kernel", "event"]  # and not while recording


def test_a_warm_cache_is_not_flushed(gpu):
    timed(gpu, lambda: gpu.queue("kernel", 1), "warm")
    assert gpu.queued == ["restore", "sleep", "event", "kernel", "event"] * 5


def test_cupti_gives_a_short_kernels_own_time_and_each_launchs(gpu):
    gpu.has_cupti = True
    samples = timed(gpu, lambda: [gpu.queue(name, 0.0013) for name in ("void first(int)", "second", "second")])
    assert samples.timer == "cupti" and samples.milliseconds == pytest.approx([0.0039] * 5, abs=2e-6)
    parts = {part.name: part.latency_ms for part in _by_launch(samples)[0].parts}
    assert parts == pytest.approx({"first(int)": 0.0013, "second": 0.0026}, abs=2e-6)


@pytest.mark.parametrize("has_cupti", [True, False])
def test_work_that_is_left_on_a_side_stream_is_timed(gpu, has_cupti):
    gpu.has_cupti = has_cupti
    samples = timed(gpu, lambda: gpu.queue_aside("kernel", 1, waits=True))
    assert samples.median == pytest.approx(1, abs=0.01) and not any(span.is_awaited for span in samples.spans)
    assert samples.timer == ("cupti" if has_cupti else "events")


def test_work_that_runs_during_the_sleep_counts_and_the_sleep_does_not(gpu):
    gpu.has_cupti = True
    samples = timed(gpu, lambda: (gpu.queue_aside("early", 0.02, waits=False), gpu.queue("kernel", 0.01)))
    assert samples.median == pytest.approx(0.03 + EVENT_MS, abs=1e-5) and all(span.is_awaited for span in samples.spans)


@pytest.mark.parametrize(
    ("name", "said"), [("dropped", "dropped some kernels"), ("sleep", "could not be matched"), ("event", "less work")]
)
def test_events_remain_where_cuptis_record_is_not_whole(gpu, name, said):
    def call():
        gpu.queue("kernel", 0.1)
        gpu.queue(name)
        gpu.busy_until += 0.1

    gpu.has_cupti = True
    samples = timed(gpu, call)
    assert samples.timer == "events" and samples.median > 0.2 and said in next(cautions("k", samples, 0))


def test_ranks_meet_after_their_sleeps(gpu):
    reading = cuda.CudaDevice(0).stopwatch("warm", lambda: gpu.queue("all-reduce", 5))(lambda: gpu.queue("kernel", 1))
    assert gpu.queued[:3] == ["sleep", "all-reduce", "event"] and reading.milliseconds == pytest.approx(1)


def test_the_real_profilers_events_can_be_read():
    with torch.autograd.profiler.profile(use_kineto=True) as profiler:
        torch.ones(1)
    (ones,) = (each for each in gpu_clock.activities_of(profiler) if each.name == "aten::ones")
    assert ones.call > 0 and ones.end_ns > ones.start_ns and not ones.is_on_gpu


def test_each_side_stream_is_held_back_once(gpu):
    class Base:
        def __enter__(self):
            gpu.queued.append("with")

    gpu.current_stream, gpu.is_current_stream_capturing = lambda: "main", lambda: False
    gpu.set_stream, gpu.Stream = (real := gpu.queued.append), type("Stream", (Base,), {})
    with cuda.CudaDevice(0).checked_call([], None):
        for stream in ("side", "main", "side"):
            gpu.set_stream(stream)
        gpu.Stream().__enter__()
    assert gpu.queued == ["side", "sleep", "main", "side", "with", "sleep"]
    assert gpu.set_stream is real and "__enter__" not in vars(gpu.Stream)


def test_late_inputs_hold_nan_during_the_sleep(gpu, monkeypatch):
    x, indices, seen = torch.ones(2), torch.arange(2), []
    monkeypatch.setattr(cuda, "gpu_sleep", lambda _: seen.extend([x.isnan().all(), indices.tolist()]))
    cuda.CudaDevice(0).delay([x, indices])
    assert seen == [True, [0, 1]] and x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("reasons", "pids", "said"),
    [
        (0x1, [os.getpid()], []),
        (0x44, [], ["throttled by its power cap and heat"]),
        (0, [os.getpid(), 2**22 + 1], ["Another process"]),
        (0, [2**22 + 1, 2**22 + 2], []),
    ],
)
def test_throttling_and_other_processes_are_reported(monkeypatch, reasons, pids, said):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-1": 7}.__getitem__,
        "nvmlDeviceGetCurrentClocksEventReasons": {7: reasons}.__getitem__,
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [SimpleNamespace(pid=pid) for pid in pids],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pytest.importorskip("pynvml"), name, answer)
    notes = list(cuda.disturbances("1"))
    assert len(notes) == len(said) and all(part in note for part, note in zip(said, notes, strict=True))


def test_the_fake_has_only_what_torch_has():
    for name in ("synchronize", "_sleep", "get_device_properties", "Event", "set_stream", "current_stream"):
        assert callable(getattr(torch.cuda, name))
    assert all(hasattr(torch.cuda.Event, name) for name in ("record", "query", "elapsed_time", "synchronize"))
    assert callable(torch.cuda.Stream.__enter__)


@pytest.mark.gpu
def test_on_a_gpu_host_delay_is_left_out_and_synchronising_is_flagged():
    x = torch.ones(8, device="cuda")
    delayed = kl.time_call(lambda x: (time.sleep(0.003), x + 1), x)
    assert delayed.latency_ms < 1 and "waits for the GPU" not in repr(delayed)
    assert "waits for the GPU" in repr(kl.time_call(lambda x: x.sum().item(), x))


@pytest.mark.gpu
def test_on_a_gpu_a_tiny_kernel_is_timed_without_the_events_overhead():
    timed = only(kl.bench(kernel(CUDA_ADD))).performance
    assert timed.timer == "cupti" and timed.latency_ms < 0.003 and "add" in timed.breakdowns[0].parts[0].name


ON_A_SIDE_STREAM = """
side = torch.cuda.Stream()
def run(x, y, out):
    main = torch.cuda.current_stream()
    {before}
    with side:
        torch.add(x, y, out=out)
    {after}
"""
ON_A_STREAM_OF_ITS_OWN = """
void run(const float* x, const float* y, float* out, int N) {
    static cudaStream_t own;
    static cudaEvent_t ready;
    if (!own) cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking), cudaEventCreate(&ready);
    cudaEventRecord(ready);
    cudaStreamWaitEvent(own, ready);
    add<<<(N + 255) / 256, 256, 0, own>>>(x, y, out, N);
}
"""
BEFORE, AFTER = "side.wait_stream(main)", "main.wait_stream(side)"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (ON_A_SIDE_STREAM.format(before=BEFORE, after=AFTER), ""),
        (ON_A_SIDE_STREAM.format(before=BEFORE, after=""), "current stream wait"),
        (ON_A_SIDE_STREAM.format(before="", after=AFTER), "still writing its inputs"),
        (CUDA_ADD.partition("\n")[2] + ON_A_STREAM_OF_ITS_OWN, "current stream wait"),
    ],
    ids=["ordered", "not joined", "does not wait", "in C++"],
)
def test_on_a_gpu_another_stream_must_be_ordered_at_both_ends(source, words):
    result = only(kl.bench(kernel(source, problem(axes="N=2**24"))))
    assert (result.status == "PASSED") == (not words) and words in result.message
