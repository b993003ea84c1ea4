// CUDA's runtime API. Every call is done when it returns, so streams and events have nothing to wait for.
// The functions have C++ linkage, which keeps them apart from the real ones that torch may have loaded.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum cudaError {
    cudaSuccess = 0, cudaErrorInvalidValue = 1, cudaErrorMemoryAllocation = 2, cudaErrorInvalidConfiguration = 9,
    cudaErrorNoDevice = 100, cudaErrorInvalidDevice = 101, cudaErrorNotReady = 600, cudaErrorIllegalAddress = 700,
    cudaErrorLaunchOutOfResources = 701, cudaErrorAssert = 710, cudaErrorLaunchFailure = 719,
    cudaErrorNotSupported = 801, cudaErrorUnknown = 999,
};
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8, cudaFuncAttributePreferredSharedMemoryCarveout };
enum cudaFuncCache { cudaFuncCachePreferNone, cudaFuncCachePreferShared, cudaFuncCachePreferL1, cudaFuncCachePreferEqual };
enum cudaSharedCarveout { cudaSharedmemCarveoutDefault = -1, cudaSharedmemCarveoutMaxL1, cudaSharedmemCarveoutMaxShared = 100 };
enum cudaDeviceAttr {
    cudaDevAttrMaxThreadsPerBlock, cudaDevAttrMaxGridDimX, cudaDevAttrMaxSharedMemoryPerBlock, cudaDevAttrWarpSize,
    cudaDevAttrMultiProcessorCount, cudaDevAttrL2CacheSize, cudaDevAttrMaxThreadsPerMultiProcessor,
    cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
    cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrCooperativeLaunch,
};
constexpr unsigned cudaStreamDefault = 0, cudaStreamNonBlocking = 1, cudaEventDefault = 0, cudaEventBlockingSync = 1,
                   cudaEventDisableTiming = 2, cudaHostAllocDefault = 0, cudaMemAttachGlobal = 1;

using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
struct CUstream_st {};
struct CUevent_st { uint64_t nanoseconds; };
constexpr cudaStream_t cudaStreamLegacy = nullptr, cudaStreamPerThread = nullptr;

// An H100's, so that host code takes the path it would take there.
struct cudaDeviceProp {
    char name[256] = "kernellab emulator";
    int major = 9, minor = 0, multiProcessorCount = 132, warpSize = 32, cooperativeLaunch = 0;
    int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048, maxBlocksPerMultiProcessor = 32;
    int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {0x7fffffff, 65535, 65535};
    int regsPerBlock = 65536, regsPerMultiprocessor = 65536, l2CacheSize = 50 << 20;
    size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = kernellab::MaxSharedBytes, sharedMemPerMultiprocessor = 228 << 10;
    size_t totalGlobalMem = size_t(80) << 30, totalConstMem = 64 << 10;
};

#pragma GCC visibility push(default)
namespace kernellab {
cudaError_t allocate_memory(void** pointer, size_t bytes, bool is_managed);
cudaError_t free_memory(void* pointer);
cudaError_t copy_memory(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t fill_memory(void* to, int value, size_t bytes);
cudaError_t allow_shared_memory(const void* kernel, size_t bytes);
cudaError_t last_error(bool clear);
}  // namespace kernellab
#pragma GCC visibility pop

#ifndef KERNELLAB_RUNTIME
#define KERNELLAB_API KERNELLAB_INLINE cudaError_t

template <class Type> KERNELLAB_API cudaMalloc(Type** pointer, size_t bytes) { return kernellab::allocate_memory((void**)pointer, bytes, false); }
template <class Type> KERNELLAB_API cudaMallocAsync(Type** pointer, size_t bytes, cudaStream_t) { return cudaMalloc(pointer, bytes); }
template <class Type> KERNELLAB_API cudaMallocManaged(Type** pointer, size_t bytes, unsigned = 0) { return kernellab::allocate_memory((void**)pointer, bytes, true); }
template <class Type> KERNELLAB_API cudaMallocHost(Type** pointer, size_t bytes, unsigned = 0) { return cudaMallocManaged(pointer, bytes); }
template <class Type> KERNELLAB_API cudaHostAlloc(Type** pointer, size_t bytes, unsigned) { return cudaMallocManaged(pointer, bytes); }
template <class Type> KERNELLAB_API cudaMallocPitch(Type** pointer, size_t* pitch, size_t width, size_t height) {
    return cudaMalloc(pointer, (*pitch = (width + 511) / 512 * 512) * height);
}
KERNELLAB_API cudaFree(void* pointer) { return kernellab::free_memory(pointer); }
KERNELLAB_API cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
KERNELLAB_API cudaFreeHost(void* pointer) { return cudaFree(pointer); }

KERNELLAB_API cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) { return kernellab::copy_memory(to, from, bytes, kind); }
KERNELLAB_API cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t = nullptr) { return cudaMemcpy(to, from, bytes, kind); }
KERNELLAB_API cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                                cudaMemcpyKind kind, cudaStream_t = nullptr) {
    for (size_t row = 0; row < height; row++)
        if (cudaError_t error = cudaMemcpy((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width, kind)) return error;
    return cudaSuccess;
}
KERNELLAB_API cudaMemset(void* to, int value, size_t bytes) { return kernellab::fill_memory(to, value, bytes); }
KERNELLAB_API cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t = nullptr) { return cudaMemset(to, value, bytes); }

template <class Symbol> KERNELLAB_API cudaMemcpyToSymbolAsync(const Symbol& symbol, const void* from, size_t bytes, size_t offset = 0,
                                                              cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t = nullptr) {
    return cudaMemcpy((char*)&symbol + offset, from, bytes, kind);
}
template <class Symbol> KERNELLAB_API cudaMemcpyFromSymbolAsync(void* to, const Symbol& symbol, size_t bytes, size_t offset = 0,
                                                                cudaMemcpyKind kind = cudaMemcpyDeviceToHost, cudaStream_t = nullptr) {
    return cudaMemcpy(to, (const char*)&symbol + offset, bytes, kind);
}
template <class Symbol> KERNELLAB_API cudaGetSymbolAddress(void** pointer, const Symbol& symbol) { return *pointer = (void*)&symbol, cudaSuccess; }
#define cudaMemcpy2D cudaMemcpy2DAsync
#define cudaMemcpyToSymbol cudaMemcpyToSymbolAsync
#define cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync

KERNELLAB_API cudaGetLastError() { return kernellab::last_error(true); }
KERNELLAB_API cudaPeekAtLastError() { return kernellab::last_error(false); }
inline const char* cudaGetErrorString(cudaError_t error) {
    return error == cudaSuccess ? "no error" : error == cudaErrorInvalidValue ? "invalid argument"
         : error == cudaErrorMemoryAllocation ? "out of memory" : error == cudaErrorInvalidDevice ? "invalid device ordinal"
         : error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "unknown error";
}
inline const char* cudaGetErrorName(cudaError_t error) {
    return error == cudaSuccess ? "cudaSuccess" : error == cudaErrorInvalidValue ? "cudaErrorInvalidValue"
         : error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : error == cudaErrorInvalidDevice ? "cudaErrorInvalidDevice"
         : error == cudaErrorInvalidConfiguration ? "cudaErrorInvalidConfiguration" : "cudaErrorUnknown";
}

KERNELLAB_API cudaStreamCreate(cudaStream_t* stream) { return *stream = new CUstream_st, cudaSuccess; }
KERNELLAB_API cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
KERNELLAB_API cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
KERNELLAB_API cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
KERNELLAB_API cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
KERNELLAB_API cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
KERNELLAB_API cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned = 0) { return cudaSuccess; }
KERNELLAB_API cudaEventCreate(cudaEvent_t* event, unsigned = 0) { return *event = new CUevent_st(), cudaSuccess; }
KERNELLAB_API cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
KERNELLAB_API cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
KERNELLAB_API cudaEventRecord(cudaEvent_t event, cudaStream_t = nullptr) { return event->nanoseconds = kernellab::nanoseconds(), cudaSuccess; }
KERNELLAB_API cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
KERNELLAB_API cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
KERNELLAB_API cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return *milliseconds = int64_t(end->nanoseconds - start->nanoseconds) / 1e6, cudaSuccess;
}

KERNELLAB_API cudaDeviceSynchronize() { return cudaSuccess; }
KERNELLAB_API cudaProfilerStart() { return cudaSuccess; }
KERNELLAB_API cudaProfilerStop() { return cudaSuccess; }
KERNELLAB_API cudaMemPrefetchAsync(const void*, size_t, ...) { return cudaSuccess; }
KERNELLAB_API cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
KERNELLAB_API cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
KERNELLAB_API cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
KERNELLAB_API cudaGetDeviceProperties(cudaDeviceProp* properties, int device) { return *properties = {}, cudaSetDevice(device); }
KERNELLAB_API cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    cudaDeviceProp gpu;
    int in_order[] = {
        gpu.maxThreadsPerBlock, gpu.maxGridSize[0], int(gpu.sharedMemPerBlock), gpu.warpSize, gpu.multiProcessorCount,
        gpu.l2CacheSize, gpu.maxThreadsPerMultiProcessor, gpu.major, gpu.minor, int(gpu.sharedMemPerMultiprocessor),
        int(gpu.sharedMemPerBlockOptin), gpu.cooperativeLaunch,
    };
    return *value = in_order[attribute], cudaSetDevice(device);
}

template <class Kernel> KERNELLAB_API cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
    return attribute == cudaFuncAttributeMaxDynamicSharedMemorySize ? kernellab::allow_shared_memory((const void*)kernel, value) : cudaSuccess;
}
template <class Kernel> KERNELLAB_API cudaFuncSetCacheConfig(Kernel*, cudaFuncCache) { return cudaSuccess; }

// As if registers and static shared memory set no limit.
template <class Kernel> KERNELLAB_API cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads, size_t shared) {
    cudaDeviceProp gpu;
    int by_threads = gpu.maxThreadsPerMultiProcessor / (threads < 64 ? 64 : threads), by_memory = gpu.sharedMemPerMultiprocessor / (shared + 1024);
    return *blocks = by_threads < by_memory ? by_threads : by_memory, cudaSuccess;
}
template <class Kernel> KERNELLAB_API cudaOccupancyMaxPotentialBlockSize(int* blocks, int* threads, Kernel kernel, size_t shared = 0, int limit = 0) {
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, *threads = limit && limit < 1024 ? limit : 1024, shared);
    return *blocks *= cudaDeviceProp().multiProcessorCount, cudaSuccess;
}

template <class Kernel> KERNELLAB_API cudaLaunchCooperativeKernel(Kernel*, dim3, dim3, void**, size_t = 0, cudaStream_t = nullptr) {
    kernellab::unsupported("a cooperative launch");
}
#endif
