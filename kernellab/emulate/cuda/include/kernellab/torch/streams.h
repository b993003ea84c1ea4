// ATen/cuda and c10/cuda: streams, guards and error checks. It serves the small torch headers and the real ones.
#pragma once

namespace c10::cuda {

struct CUDAStream {
    cudaStream_t stream() const { return nullptr; }
    operator cudaStream_t() const { return nullptr; }
    void synchronize() const {}
};
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool = false, int = -1) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline int current_device() { return 0; }
inline int device_count() { return 1; }
inline void set_device(int) {}
inline void device_synchronize() {}

struct CUDAGuard {
    CUDAGuard() = default;
    template <class Place> CUDAGuard(const Place&) {}
};
using OptionalCUDAGuard = CUDAGuard;
using CUDAStreamGuard = CUDAGuard;

}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;

inline cudaDeviceProp* getCurrentDeviceProperties() {
    static cudaDeviceProp properties;
    return &properties;
}
inline cudaDeviceProp* getDeviceProperties(int) { return getCurrentDeviceProperties(); }
inline int warp_size() { return warpSize; }
}  // namespace at::cuda

template <class Type, class Value> KERNELLAB_INLINE Type gpuAtomicAdd(Type* pointer, Value value) {
    return kernellab::update(pointer, [=](Type old) { return old + Type(value); });
}

#define gpuAtomicAddNoReturn gpuAtomicAdd
#ifndef C10_WARP_SIZE
#define C10_WARP_SIZE 32
#endif
#define C10_CUDA_CHECK(call) do { cudaError_t kernellab_error = (call); TORCH_CHECK(!kernellab_error, "CUDA error: ", cudaGetErrorString(kernellab_error)); } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
