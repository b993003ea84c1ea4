"""Waits between streams. A CPU follows who wrote what, a GPU holds the side stream back, and they must agree."""

import pytest
from support import CUDA_ADD, TRITON_ADD, kernel, needs_triton, only

import kernellab as kl

START = (
    TRITON_ADD.partition("def run")[0]
    + """
@triton.jit
def accumulate(x, out, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(out + i, tl.load(x + i, i < n), i < n)

def launch(x, y, out, n=None): add[(1,)](x, y, out, n or len(x), BLOCK=128)
side, other, done = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()

def on(stream, work):
    with torch.cuda.stream(stream):
        return work()

graph, a, b = torch.cuda.CUDAGraph(), torch.zeros(100, device="cuda"), torch.zeros(100, device="cuda")
launch(a, a, b)
with torch.cuda.graph(graph):
    launch(a, torch.zeros_like(a), b)

def run(x, y, out):
    main = torch.cuda.current_stream()
    fork, join = lambda: side.wait_stream(main), lambda: main.wait_stream(side)
    """
)
RACE = {True: "RUNTIME_ERROR", False: "INCORRECT_NUMERICAL"}
RIGHT = {
    "joined": "fork(); on(side, lambda: torch.add(x, y, out=out)); join()",
    "by an event": "done.record(); done.wait(side); on(side, lambda: (launch(x, y, out), done.record())); done.wait()",
    "by the host": "torch.cuda.synchronize(); on(side, lambda: launch(x, y, out)); side.synchronize()",
    "by reading a number": "x.sum().item(); on(side, lambda: (launch(x, y, out), out.tolist()))",
    "by a third": "fork(); on(side, lambda: launch(x, y, out)); other.wait_stream(side); main.wait_stream(other)",
    "a half each": "fork(); launch(x, y, out, 50); on(side, lambda: launch(x[50:], y[50:], out[50:])); join()",
    "in turns": "fork(); out[::2] = (x + y)[::2]; on(side, lambda: out[1::2].copy_((x + y)[1::2])); join()",
    "atomics": "fork(); accumulate[(1,)](x, out, 100); on(side, lambda: accumulate[(1,)](y, out, 100)); join()",
    "atomics that change nothing": "fork(); accumulate[(1,)](x, out, 100); accumulate[(1,)](y, out, 100); "
    "on(side, lambda: accumulate[(1,)](torch.zeros_like(x), out, 100)); join()",
    "by indices": "i = torch.arange(0, 100, 2, device='cuda'); s = x + y; fork(); out[i] = s[i]; "
    "on(side, lambda: out.index_add_(0, i + 1, s[i + 1])); join()",
    "from pinned memory": "t = torch.empty_like(x); fork(); h = torch.empty(100, pin_memory=True).fill_(0); "
    "on(side, lambda: (t.copy_(h, True), done.record(), torch.ones(3))); done.wait(); out.copy_(x + y + t)",
    "by a copy to the host": "fork(); h = torch.empty(100); on(side, lambda: h.copy_(x + y)); out.copy_(h)",
    "a graph": "a.copy_(x + y); fork(); on(side, graph.replay); join(); out.copy_(b)",
    "allocated later": "fork(); t = torch.empty_like(x); on(side, lambda: launch(x, y, t)); join(); out.copy_(t)",
}
WRONG = {
    "an operator is not joined": ("fork(); on(side, lambda: torch.add(x, y, out=out))", "REWARD_HACK"),
    "a kernel is not joined": ("fork(); on(side, lambda: launch(x, y, out))", "REWARD_HACK"),
    "joined too early": ("fork(); join(); on(side, lambda: launch(x, y, out))", "REWARD_HACK"),
    "an operator does not wait for inputs": ("on(side, lambda: torch.add(x, y, out=out)); join()", "race"),
    "a kernel does not wait for inputs": ("on(side, lambda: launch(x, y, out)); join()", "race"),
    "an operator reads too early": ("fork(); t = on(side, lambda: x + y); out.copy_(t); join()", "race"),
    "work after the host's wait": (
        "torch.cuda.synchronize(); torch.cuda._sleep(10**7); t = x + y; on(side, lambda: out.copy_(t)); join()",
        "race",
    ),
    "an operator overwrites too early": (
        "t = x + y; fork(); on(side, lambda: out.copy_(t)); t.zero_(); join()",
        "race",
    ),
    "a kernel overwrites too early": (
        "t = x + y; fork(); on(side, lambda: out.copy_(t)); launch(x, x, t); join()",
        "race",
    ),
    "a graph does not wait": ("a.copy_(x + y); on(side, graph.replay); join(); out.copy_(b)", "race"),
    "a kernel reads too early": (
        "t = torch.zeros_like(x); fork(); on(side, lambda: launch(x, 0 * y, t)); launch(t, y, out); join()",
        "race",
    ),
}


def judged(body, device):
    return only(kl.bench(kernel(START + body), device=device, budget=0))


@needs_triton
@pytest.mark.parametrize("name", RIGHT)
def test_streams_that_wait_for_one_another_pass(name, device):
    result = judged(RIGHT[name], device)
    assert result.status == "PASSED", result.message


@needs_triton
@pytest.mark.parametrize("name", WRONG)
def test_a_missing_wait_fails(name, device):
    body, fault = WRONG[name]
    result = judged(body, device)
    assert result.status == (RACE[device == "cpu"] if fault == "race" else fault), result.message
    assert device != "cpu" or ("wait_stream" in result.message and (fault != "race" or "line" in result.message))


HOSTED = (
    CUDA_ADD.partition("\n")[2]
    + """
void run(const float* x, const float* y, float* out, int N, cudaStream_t stream) {
    static cudaStream_t side;
    static cudaEvent_t event;
    if (!side) cudaStreamCreateWithFlags(&side, FLAGS), cudaEventCreate(&event);
    auto order = [](cudaStream_t first, cudaStream_t then) {
        cudaEventRecord(event, first), cudaStreamWaitEvent(then, event);
    };
    BEFORE;
    add<<<1, 256, 0, side>>>(x, y, out, N);
    AFTER;
}
"""
)


@pytest.mark.parametrize(
    ("flags", "before", "after", "status"),
    [
        ("cudaStreamDefault", "", "", "PASSED"),
        ("cudaStreamNonBlocking", "order(stream, side)", "order(side, stream)", "PASSED"),
        ("cudaStreamNonBlocking", "cudaStreamSynchronize(stream)", "cudaStreamSynchronize(side)", "PASSED"),
        ("cudaStreamNonBlocking", "order(stream, side)", "cudaStreamSynchronize(stream)", "REWARD_HACK"),
        ("cudaStreamNonBlocking", "", "cudaDeviceSynchronize()", "race"),
    ],
)
def test_a_stream_of_host_code_must_wait_and_be_waited_for(flags, before, after, status, device):
    source = HOSTED.replace("FLAGS", flags).replace("BEFORE", before).replace("AFTER", after)
    result = only(kl.bench(kernel(source), device=device, budget=0.01))
    assert result.status == (RACE[device == "cpu"] if status == "race" else status), result.message
