// CUDA C++ for the host compiler. Every file is compiled after this, which is precompiled.
#pragma once

// Newer C libraries have some of CUDA's functions, and older ones do not. Theirs are put out of the way.
// So is C++20's lerp, since kernels written for C++17 define their own.
#define lerp c_library_lerp
#define rsqrt c_library_rsqrt
#define rsqrtf c_library_rsqrtf
#define sinpi c_library_sinpi
#define sinpif c_library_sinpif
#define cospi c_library_cospi
#define cospif c_library_cospif
#include <math.h>
#undef lerp
#undef rsqrt
#undef rsqrtf
#undef sinpi
#undef sinpif
#undef cospi
#undef cospif

#ifdef KERNELLAB_REAL_TORCH
#include <torch/extension.h>  // before it can take this for a CUDA compiler
#endif

#include <float.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cstdint>
#include <limits>
#include <new>
#include <type_traits>
#include <utility>

#include "runtime.h"

#include <assert.h>

#define __CUDACC__ 1
#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define CUDA_VERSION 13000
#define CUDART_VERSION 13000

#define __host__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __restrict__  // with it, the compiler would move accesses across barriers
#define __restrict
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
#define CUDART_CB

// In a checked build variables lie far apart, so that an overrun lands in none of them. Calls are inlined, so that
// every access has a line of the user's in its debugging information.
#define __shared__ thread_local __attribute__((aligned(KERNELLAB_SHARED_ALIGNMENT), used))
#ifdef KERNELLAB_CHECKED
#define __global__ __attribute__((flatten))
#define KERNELLAB_UNCHECKED __attribute__((no_sanitize("thread")))
#define KERNELLAB_VARIABLE __attribute__((aligned(4096)))
#define KERNELLAB_END ::kernellab::reach_end_of_kernel();
#else
#define __global__
#define KERNELLAB_UNCHECKED
#define KERNELLAB_VARIABLE
#define KERNELLAB_END
#endif
#define __constant__ KERNELLAB_VARIABLE
#define __managed__ KERNELLAB_VARIABLE

constexpr int warpSize = 32;

#include "arithmetic.h"
#include "atomics.h"
#include "chevrons.h"
#include "functions.h"
#include "groups.h"
#include "host_api.h"
#include "narrow_floats.h"
#include "threads.h"
#include "wmma.h"

namespace cuda {
namespace std = ::std;
}

#ifdef KERNELLAB_SMALL_TORCH
#include "torch/extension.h"
#endif
#ifdef KERNELLAB_REAL_TORCH
#include "torch/real.h"
#endif

// Host code that gives up must not take the notebook with it.
[[noreturn]] KERNELLAB_INLINE void kernellab_exit(int status) { kernellab::stop("exit", status); }
namespace std {
using ::kernellab_exit;
}
#define exit(status) kernellab_exit(status)
