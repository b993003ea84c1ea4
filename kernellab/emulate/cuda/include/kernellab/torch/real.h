// Follows torch's own headers, for what the small ones lack. The tensors are on the CPU, and are said to be on a GPU.
#pragma once

namespace torch::cuda {
inline void kernellab_synchronize(int = -1) {}
}  // namespace torch::cuda
#define synchronize kernellab_synchronize

#include "streams.h"

namespace at {
template <class Type> struct KernellabRestrictPtrTraits {
    using PtrType = Type*;
};
}  // namespace at

#define RestrictPtrTraits KernellabRestrictPtrTraits
#define is_cuda() is_cpu()
#define cuda() cpu()
#define get_device() get_device() * 0
#define kCUDA kCPU
