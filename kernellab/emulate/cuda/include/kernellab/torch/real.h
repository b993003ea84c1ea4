// Follows torch's own headers, for what the small ones lack. The tensors are on the CPU, and are said to be on a GPU.
#pragma once

#include "streams.h"

namespace at {
template <class Type> struct KernellabRestrictPtrTraits {
    using PtrType = Type*;
};
}  // namespace at

#define RestrictPtrTraits KernellabRestrictPtrTraits
#define is_cuda() is_cpu()
#define kCUDA kCPU
