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

pinned, graphs = torch.zeros(100, pin_memory=True), {}

if not hasattr(torch.ops.halves, "add"):
    @torch.library.custom_op("halves::add", mutates_args=["out"])
    def add_half(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor, at: int) -> None:
        launch(x[at:], y[at:], out[at:], 50)

def forking(joins_first):
    if not graphs:
        with torch.cuda.graph(graphs.setdefault(0, torch.cuda.CUDAGraph())):
            origin = torch.cuda.current_stream()
            side.wait_stream(origin)
            t = on(side, lambda: a + 0)
            if joins_first: origin.wait_stream(side)
            b.copy_(t)
            origin.wait_stream(side)
    return graphs[0]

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
    "a kernel on a part": "fork(); launch(x, y, out, 50); on(side, lambda: out[50:].copy_((x + y)[50:])); join()",
    "the same values twice": "fork(); launch(x, y, out); on(side, lambda: launch(x, y, out)); join()",
    "picking other elements": "i = torch.arange(50, device='cuda'); out[:50] = (x + y)[:50]; fork(); "
    "t = on(side, lambda: out[i]); out[50:] = (x + y)[50:]; join()",
    "through its handle": "fork(); on(torch.cuda.ExternalStream(side.cuda_stream), lambda: launch(x, y, out)); join()",
    "by a transfer": "torch.tensor([1.0], device='cuda'); on(side, lambda: launch(x, y, out)); join()",
    "to pinned memory": "pinned.copy_(x + y, True); main.synchronize(); out.copy_(pinned.clone())",
    "compiled": "fork(); t = on(side, lambda: compiled(x, y)); join(); out.copy_(t)",
    "a graph that forks": "a.copy_(x + y); forking(joins_first=True).replay(); out.copy_(b)",
    "offloaded and reloaded": "pinned.copy_(x + y, True); out.copy_(pinned.to(x.device, torch.float64, True))",
    "by a number from the first call": "graphs.setdefault(1, x * 0)[0].item(); on(side, lambda: launch(x, y, out)); "
    "join()",
    "by a backward pass": "w = x.clone().requires_grad_(); g = torch.ones_like(x); fork(); "
    "on(side, lambda: w * y).backward(g); out.copy_(x + w.grad)",
    "recorded": "t = x + y; fork(); on(side, lambda: out.copy_(t)); t.record_stream(side); del t; x * 2; join()",
    "freed after the wait": "t = x + y; fork(); on(side, lambda: out.copy_(t)); join(); del t; x * 2",
    "a custom operator on a half each": "fork(); torch.ops.halves.add(x, y, out, 0); "
    "on(side, lambda: torch.ops.halves.add(x, y, out, 50)); join()",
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


# A GPU shows these only if they happen to change the result.
SEEN_ON_A_CPU = {
    "a kernel reads a part too early": "t = x + y; fork(); on(side, lambda: t[99:].add_(0)); launch(t, 0 * y, out)",
    "what a kernel reads is overwritten": "t = x + 0; fork(); on(side, lambda: launch(t, y, out)); t[7:8].zero_()",
    "two kernels write other values": "fork(); on(side, lambda: launch(x, x, out, 1)); launch(x, y, out)",
    "atomics before their zeros": "fork(); out.zero_(); on(side, lambda: accumulate[(1,)](x, out, 100)); join(); "
    "out += y",
    "the first of two readers": "t = x + y; fork(); out.copy_(t); on(side, lambda: (t + 1, t.zero_()))",
    "picking a late element": "i = torch.arange(100, device='cuda'); t = x + y; fork(); "
    "on(side, lambda: t[5:6].add_(0)); out.copy_(t[i])",
    "writing by indices": "i = torch.arange(100, device='cuda'); s, t = x + y, x * 0; fork(); "
    "on(side, lambda: t.index_copy_(0, i, s)); out.copy_(t)",
    "a tensor from no argument": "fork(); t = on(side, lambda: torch.ones(100, device='cuda')); u = t * 2; join(); "
    "out.copy_(x + y + (u - 2))",
    "a tensor from the first call": "t = graphs.setdefault(1, x * 0); fork(); on(side, lambda: launch(x, y, t)); "
    "out.copy_(t * 1)",
    "a stream whose handle was taken": "side.cuda_stream; on(side, lambda: launch(x, y, out))",
    "a copy that is not waited for": "t = on(side, lambda: pinned.zero_().cuda(non_blocking=True)); "
    "out.copy_(x + y + t)",
    "the host reads too early": "pinned.copy_(x + y, True); out.copy_(pinned.clone())",
    "the host overwrites too early": "t = pinned.zero_().cuda(non_blocking=True); pinned.fill_(1); "
    "out.copy_(x + y + t)",
    "the host lists too early": "(x + y).to('cpu', non_blocking=True).tolist(); launch(x, y, out)",
    "freed too early": "t = x + y; fork(); on(side, lambda: out.copy_(t)); del t; x * 2",
    "compiled": "t = on(side, lambda: compiled(x, y)); join(); out.copy_(t)",
    "inside a graph": "a.copy_(x + y); forking(joins_first=False).replay(); out.copy_(b)",
}


def judged(body, device):
    compiled = "\ncompiled = torch.compile(lambda x, y: x + y)" * ("compiled" in body)
    return only(kl.bench(kernel(START + body + compiled), device=device, budget=0))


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


@needs_triton
@pytest.mark.parametrize("name", SEEN_ON_A_CPU)
def test_a_cpu_finds_a_race_that_leaves_the_result_right(name):
    result = judged(f"{SEEN_ON_A_CPU[name]}; join()", "cpu")
    assert result.status == "RUNTIME_ERROR" and result.message.startswith("Race between"), result.message
    assert "line" in result.message and ("record_stream" in result.message) == ("freed" in name)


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


TWO_STREAMS = (
    CUDA_ADD.partition("\n")[2]
    + """
__global__ void raise(int* flag) { __threadfence(), atomicAdd(flag, 1); }
__global__ void await(int* flag) { while (!atomicAdd(flag, 0)); __threadfence(); }

void run(const float* x, const float* y, float* out, int N) {
    static cudaStream_t one, two;
    static cudaEvent_t event;
    static float* t;
    static int* flag;
    if (!one) {
        cudaStreamCreate(&one), cudaStreamCreate(&two), cudaEventCreate(&event);
        cudaMalloc(&t, 4 * N), cudaMalloc(&flag, 4);
    }
    cudaMemset(flag, 0, 4);
    add<<<1, 256, 0, one>>>(x, y, t, N);
    BETWEEN;
    cudaMemcpyAsync(out, t, 4 * N, cudaMemcpyDeviceToDevice, two);
}
"""
)


@pytest.mark.parametrize(
    ("between", "is_right"),
    [
        ("", False),
        ("cudaEventRecord(event, two), cudaStreamWaitEvent(one, event)", False),
        ("cudaEventRecord(event, one), cudaStreamWaitEvent(two, event)", True),
        ("cudaMemsetAsync(flag, 0, 4, 0)", True),
        ("cudaEventRecord(event, 0)", True),
        ("raise<<<1, 1, 0, one>>>(flag), await<<<1, 1, 0, two>>>(flag)", True),
    ],
)
def test_host_codes_streams_must_wait_for_one_another(between, is_right):
    result = only(kl.bench(kernel(TWO_STREAMS.replace("BETWEEN", between)), device="cpu", budget=0))
    assert result.status == ("PASSED" if is_right else "RUNTIME_ERROR"), result.message
    assert is_right or "a copy reads memory that the kernel add on another stream" in result.message
    assert is_right or "cudaMemcpyAsync(out, t" in result.message


EXTENSION = '''
from torch.utils.cpp_extension import load_inline

ops = load_inline("streams", "void plus(at::Tensor x, at::Tensor y, at::Tensor out, int where);", """
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
__global__ void add(float* x, float* y, float* out) { int i = threadIdx.x; out[i] = x[i] + y[i]; }
void plus(at::Tensor x, at::Tensor y, at::Tensor out, int where) {
    auto outer = at::cuda::getCurrentCUDAStream();
    at::cuda::CUDAStreamGuard guard(where >= 2 ? at::cuda::getStreamFromPool() : outer);
    cudaStream_t stream = where ? at::cuda::getCurrentCUDAStream().stream() : nullptr;
    cudaEvent_t event;
    cudaEventCreate(&event);
    if (where >= 2) cudaEventRecord(event, outer), cudaStreamWaitEvent(stream, event);
    add<<<1, 100, 0, stream>>>(x.data_ptr<float>(), y.data_ptr<float>(), out.data_ptr<float>());
    if (where == 3) cudaEventRecord(event, stream), cudaStreamWaitEvent(outer, event);
}""", functions=["plus"])
side, graphs = torch.cuda.Stream(), []
a, b, c = (torch.zeros(100, device="cuda") for _ in range(3))

def on_side(x, y, out, where):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ops.plus(x + 0, y, out, where)
    torch.cuda.current_stream().wait_stream(side)

def in_graph(x, y, out, where):
    if not graphs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[0]):
            ops.plus(a, b, c, where)
    a.copy_(x), b.copy_(y), graphs[0].replay(), out.copy_(c)

def run(x, y, out):
    '''


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("on_side(x, y, out, 1)", ""),
        ("on_side(x, y, out, 0)", "the kernel add reads memory that add on another stream"),
        ("in_graph(x, y, out, 1)", ""),
        ("in_graph(x, y, out, 0)", "getCurrentCUDAStream"),
        ("in_graph(x, y, out, 3)", ""),
        ("in_graph(x, y, out, 2)", "refuses to end this capture"),
        ("ops.plus(x, y, out, 2)", "It returns while the kernel add may still be running"),
    ],
)
def test_an_extension_must_launch_on_the_current_stream(body, fault):
    result = only(kl.bench(kernel(EXTENSION + body), device="cpu", budget=0))
    assert (result.status == "PASSED") == (not fault) and fault in result.message, result.message


EARLY = {
    "NumPy reads": "pinned.copy_(x + y, True); WAIT; out.copy_(torch.tensor(pinned.numpy().copy()))",
    "NumPy reads a view": "v = pinned.numpy(); pinned.copy_(x + y, True); WAIT; out.copy_(torch.tensor(v + 0))",
    "NumPy reads a kernel's": "launch(x, y, pinned); WAIT; out.copy_(torch.tensor(pinned.numpy() + 0))",
    "NumPy reads a new copy": "h = (x + y).to('cpu', non_blocking=True); WAIT; out.copy_(torch.tensor(h.numpy() + 0))",
    "NumPy writes": "v = pinned.numpy(); v[:] = 0; t = pinned.cuda(non_blocking=True); WAIT; v[:] = 1; "
    "out.copy_(x + y + t)",
    "NumPy reads the half that is late": "s, v = x + y, pinned.numpy(); pinned[:50].copy_(s[:50], True); "
    "done.record(); pinned[50:].copy_(s[50:], True); done.synchronize(); h = list(v[:50]); WAIT; "
    "out.copy_(torch.tensor(h + [*v[50:]]))",
}


@needs_triton
@pytest.mark.parametrize("name", EARLY)
def test_numpy_must_wait_for_pinned_memory(name):
    waited, early = (judged(EARLY[name].replace("WAIT", wait), "cpu") for wait in ("main.synchronize()", "pass"))
    assert waited.status == "PASSED", waited.message
    assert early.status != "PASSED" and early.message.startswith("With results reaching pinned"), early.message


SHARING = (
    CUDA_ADD.partition("\n")[2]
    + """
#include <vector>
__managed__ float variable[100];
float plain[100];
void run(const float* x, const float* y, float* out, int N) {
    static float* shared;
    if (!shared) ALLOCATE;
    shared[N - 1] = 1e9;
    add<<<1, 256>>>(x, y, shared, N);
    WAIT;
    std::vector<float> read(shared, shared + N);
    cudaMemcpy(out, read.data(), 4 * N, cudaMemcpyHostToDevice);
}
"""
)


@pytest.mark.parametrize(
    "allocate",
    [
        "cudaMallocManaged(&shared, 4 * N)",
        "cudaMallocHost(&shared, 4 * N)",
        "shared = variable",
        "cudaHostRegister(shared = plain, 4 * N, 0)",
    ],
)
def test_host_code_must_wait_for_managed_and_pinned_memory(allocate):
    waited, early = (
        only(kl.bench(kernel(SHARING.replace("ALLOCATE", allocate).replace("WAIT", wait)), device="cpu", budget=0))
        for wait in ("cudaDeviceSynchronize()", "")
    )
    assert waited.status == "PASSED", waited.message
    assert early.status == "INCORRECT_NUMERICAL" and "cudaStreamSynchronize:" in early.message, early.message


def test_a_flag_that_host_code_polls_keeps_its_old_value_meanwhile():
    source = "__global__ void tell(volatile int* flag) { __threadfence_system(); *flag = 1; }\n" + SHARING
    source = source.replace("if (!shared) ALLOCATE", "static int* flag; if (!shared) ALLOCATE; *flag = 0")
    source = source.replace("ALLOCATE", "cudaMallocHost(&shared, 4 * N), cudaMallocHost(&flag, 4)")
    source = source.replace("WAIT", "tell<<<1, 1>>>(flag); while (!*(volatile int*)flag) {}")
    result = only(kl.bench(kernel(source), device="cpu", budget=0))
    assert result.status == "PASSED", result.message


def test_host_code_may_poll_for_a_result():
    polls = "while (!(fabsf(((volatile float*)shared)[N - 1] - last) < 1e-3f))"
    last = (
        "float a, b; cudaMemcpy(&a, x + N - 1, 4, cudaMemcpyDefault); cudaMemcpy(&b, y + N - 1, 4, cudaMemcpyDefault);"
    )
    source = SHARING.replace("ALLOCATE", f"cudaMallocHost(&shared, 4 * N); {last} float last = a + b")
    result = only(kl.bench(kernel(source.replace("WAIT", polls)), device="cpu", budget=0))
    assert result.status == "PASSED", result.message
