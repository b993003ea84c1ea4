// Stands in for CUDA's runtime under a program's host code. Here is what needs CUDA's own types. runtime.py does the
// rest: each other function of CUDA's that a program uses becomes a KERNELLAB_FORWARD.
#include <cuda_runtime_api.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <exception>
#include <initializer_list>

#include "include/kernellab/forward.h"

#define EXPORTED __attribute__((visibility("default")))

// As in runtime.py.
struct Connection {
    long (*answer)(const char* name, const long* arguments);
    long must_unwind;
    long capability, multiprocessors, max_warps, max_blocks, shared, max_block_shared;
};

// A kernel, a variable or a module of torch's, which announces itself while the library is loaded.
struct Registered { const char* kind; const void* address; const char* name; long unit; };

namespace {

struct Unwinding : std::exception {};

Connection* python;
Registered* registered;
long registered_count, unit_count;
thread_local struct { dim3 grid, block; size_t shared; cudaStream_t stream; } pushed[16];  // an argument of a launch may itself launch
thread_local int depth;
thread_local sigjmp_buf* escape;  // while host code runs on this thread, and Python does not
struct sigaction usual[2];

template <class... Arguments> cudaError_t ask(const char* name, Arguments... arguments) {
    long words[] = {long(arguments)...};
    return cudaError_t(kernellab_ask(name, words));
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream, bool is_cooperative, dim3 cluster = {0, 0, 0}) {
    dim3 sizes[] = {grid, block, cluster};
    return ask("launch", kernel, arguments, shared, is_cooperative, sizes, stream);
}

void stop(const char* how, long value) {
    if (!escape) return;
    long words[] = {value};
    sigjmp_buf* to = escape;
    escape = nullptr, python->answer(how, words), siglongjmp(*to, 1);
}

void on_crash(int number, siginfo_t* what, void*) {
    stop("crashed", long(what->si_addr));
    sigaction(number, &usual[number == SIGBUS], nullptr);  // it is not the host code's, and will now recur
}

}  // namespace

extern "C" {

long kernellab_ask(const char* name, const long* arguments) {
    if (!python) return cudaErrorInitializationError;
    sigjmp_buf* own = escape;
    escape = nullptr;
    long answer = python->answer(name, arguments);
    escape = own;
    if (python->must_unwind && !std::uncaught_exceptions()) throw Unwinding();
    return answer;
}

void kernellab_register(const char* kind, const void* address, const char* name, long unit) {
    registered = (Registered*)realloc(registered, (registered_count + 1) * sizeof(Registered));
    registered[registered_count++] = {kind, address, name, unit};
}

void kernellab_append(char** text, const char* format, ...) {
    va_list values;
    char *part, *whole;
    va_start(values, format);
    if (vasprintf(&part, format, values) < 0 || asprintf(&whole, "%s%s", *text ?: "", part) < 0) throw std::bad_alloc();
    va_end(values);
    free(part), free(*text), *text = whole;
}

EXPORTED void kernellab_connect(Connection* given) { python = given; }
EXPORTED const Registered* kernellab_registered(long number) { return number < registered_count ? &registered[number] : nullptr; }

// Calls host code, and tells Python if it throws, crashes or exits.
EXPORTED void kernellab_guard(void (*function)(const void*), const void* argument) {
    struct sigaction ours = {};
    ours.sa_sigaction = on_crash, ours.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &ours, &usual[0]), sigaction(SIGBUS, &ours, &usual[1]);
    sigjmp_buf here;
    long thrown[1] = {};
    if (!sigsetjmp(here, 1)) {
        try {
            escape = &here, function(argument);
        } catch (const std::exception& error) {
            escape = nullptr, thrown[0] = long(error.what()), python->answer("threw", thrown);
        } catch (...) {
            escape = nullptr, thrown[0] = long("something that is not a std::exception"), python->answer("threw", thrown);
        }
    }
    escape = nullptr, fflush(stdout);
    sigaction(SIGSEGV, &usual[0], nullptr), sigaction(SIGBUS, &usual[1], nullptr);
}

void exit(int status) { stop("exited", status), fflush(nullptr), _Exit(status); }
void abort() { stop("aborted", 0), raise(SIGABRT), _Exit(1); }
void __assert_fail(const char* condition, const char*, unsigned, const char*) { stop("asserted", long(condition)), abort(); }

// What nvcc's own code calls.

void** __cudaRegisterFatBinary(void*) { return (void**)++unit_count; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void** unit, const char* stub, char*, const char* name, ...) { kernellab_register("kernel", stub, name, long(unit) - 1); }
void __cudaRegisterVar(void** unit, char* variable, char*, const char* name, ...) { kernellab_register("variable", variable, name, long(unit) - 1); }
void __cudaRegisterManagedVar(void** unit, void** pointer, char*, const char* name, ...) { kernellab_register("managed", pointer, name, long(unit) - 1); }
cudaError_t __cudaGetKernel(void** kernel, const void* stub) { return *kernel = (void*)stub, cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) { return pushed[depth++ % 16] = {grid, block, shared, stream}, 0; }
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
    auto& last = pushed[--depth % 16];
    return *grid = last.grid, *block = last.block, *shared = last.shared, *(cudaStream_t*)stream = last.stream, cudaSuccess;
}

// Launches.

#define LAUNCHER(name, is_cooperative) \
    cudaError_t name(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) { return launch(kernel, grid, block, arguments, shared, stream, is_cooperative); }
LAUNCHER(__cudaLaunchKernel, false) LAUNCHER(cudaLaunchKernel, false) LAUNCHER(cudaLaunchCooperativeKernel, true)

static cudaLaunchAttributeValue attribute(const cudaLaunchConfig_t* how, cudaLaunchAttributeID id) {
    for (const cudaLaunchAttribute* each = how->attrs; each < how->attrs + how->numAttrs; each++) if (each->id == id) return each->val;
    return {};
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
    auto [x, y, z] = attribute(how, cudaLaunchAttributeClusterDimension).clusterDim;
    return launch(kernel, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes, how->stream, attribute(how, cudaLaunchAttributeCooperative).cooperative, {x, y, z});
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel, const cudaLaunchConfig_t* how) {
    auto [x, y, z] = attribute(how, cudaLaunchAttributeClusterDimension).clusterDim;
    cudaError_t error = ask("cudaOccupancyMaxActiveBlocksPerMultiprocessor", count, kernel, how->blockDim.x * how->blockDim.y * how->blockDim.z, how->dynamicSmemBytes);
    return *count = error ? 0 : *count * python->multiprocessors / (x * y * z ?: 1), error;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
    if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) return ask("allow_large_clusters", kernel, value);
    return attribute == cudaFuncAttributeMaxDynamicSharedMemorySize ? ask("allow_shared", kernel, value) : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernels, const void* kernel) {
    long used[5] = {};
    cudaError_t error = ask("describe", kernel, used);
    *kernels = {};
    kernels->numRegs = used[0], kernels->sharedSizeBytes = used[1], kernels->localSizeBytes = used[2];
    kernels->maxThreadsPerBlock = used[3], kernels->maxDynamicSharedSizeBytes = used[4];
    kernels->ptxVersion = kernels->binaryVersion = python ? python->capability : 0;
    return error;
}

// The device. Each line has an attribute, its field among the properties, and its value.

#define PROPERTIES(each) \
    each(ComputeCapabilityMajor, major, gpu.capability / 10) each(ComputeCapabilityMinor, minor, gpu.capability % 10) \
    each(MultiProcessorCount, multiProcessorCount, gpu.multiprocessors) \
    each(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor, gpu.max_warps * 32) \
    each(MaxBlocksPerMultiprocessor, maxBlocksPerMultiProcessor, gpu.max_blocks) \
    each(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor, gpu.shared) \
    each(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin, gpu.max_block_shared) \
    each(ReservedSharedMemoryPerBlock, reservedSharedMemPerBlock, gpu.shared - gpu.max_block_shared) \
    each(MaxSharedMemoryPerBlock, sharedMemPerBlock, 48 << 10) each(TotalConstantMemory, totalConstMem, 64 << 10) \
    each(MaxRegistersPerBlock, regsPerBlock, 65536) each(MaxRegistersPerMultiprocessor, regsPerMultiprocessor, 65536) \
    each(MaxThreadsPerBlock, maxThreadsPerBlock, 1024) each(WarpSize, warpSize, 32) each(L2CacheSize, l2CacheSize, 50 << 20) \
    each(MaxBlockDimX, maxThreadsDim[0], 1024) each(MaxBlockDimY, maxThreadsDim[1], 1024) each(MaxBlockDimZ, maxThreadsDim[2], 64) \
    each(MaxGridDimX, maxGridSize[0], 0x7fffffff) each(MaxGridDimY, maxGridSize[1], 65535) each(MaxGridDimZ, maxGridSize[2], 65535) \
    each(CooperativeLaunch, cooperativeLaunch, 1) each(ClusterLaunch, clusterLaunch, gpu.capability >= 90) \
    each(UnifiedAddressing, unifiedAddressing, 1) each(ManagedMemory, managedMemory, 1)

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    const Connection& gpu = python ? *python : Connection{};
#define ANSWER(name, field, answer) if (attribute == cudaDevAttr##name) return *value = answer, cudaSuccess;
    PROPERTIES(ANSWER)
    return *value = 0, cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    const Connection& gpu = python ? *python : Connection{};
    *properties = {"kernellab's stand-in for a GPU"};
#define FILL(name, field, answer) properties->field = answer;
    PROPERTIES(FILL)
    size_t free;
    return ask("cudaMemGetInfo", &free, &properties->totalGlobalMem);
}

// The one function of the driver's that is here, and the way in which most code finds it.

int cuTensorMapEncodeTiled(void* map, unsigned type, unsigned rank, void* address, void* sizes, void* strides, void* box, void* steps,
                           unsigned interleave, unsigned swizzle, unsigned, unsigned fill) {
    unsigned numbers[] = {type, rank, interleave, swizzle, fill};
    void* arrays[] = {sizes, strides, box, steps};
    return ask("encode_tensor_map", map, address, numbers, arrays);
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long, cudaDriverEntryPointQueryResult* result) {
    if (result) *result = cudaDriverEntryPointSuccess;
    *function = (void*)cuTensorMapEncodeTiled;
    return strcmp(name, "cuTensorMapEncodeTiled") ? ask(name, 0) : cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long flags, cudaDriverEntryPointQueryResult* result) {
    return cudaGetDriverEntryPoint(name, function, flags, result);
}

}
