// Barriers, and the operations of a warp.
#pragma once

#include "runtime.h"

KERNELLAB_INLINE void __syncthreads(int line = __builtin_LINE()) { kernellab::barrier(line); }
KERNELLAB_INLINE int __syncthreads_count(int vote, int line = __builtin_LINE()) { return kernellab::barrier(line, vote).x; }
KERNELLAB_INLINE int __syncthreads_or(int vote, int line = __builtin_LINE()) { return kernellab::barrier(line, vote).x != 0; }
KERNELLAB_INLINE int __syncthreads_and(int vote, int line = __builtin_LINE()) { return kernellab::barrier(line, vote).y == 0; }
KERNELLAB_INLINE void __syncwarp(unsigned mask = ~0u) { kernellab::warp_operation(kernellab::WarpOperation::Sync, mask); }
KERNELLAB_INLINE unsigned __activemask() { return kernellab::active_lanes(); }

KERNELLAB_INLINE void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST), kernellab::relax(); }
KERNELLAB_INLINE void __threadfence_block() { kernellab::relax(); }
KERNELLAB_INLINE void __threadfence_system() { __threadfence(); }
KERNELLAB_INLINE void __nanosleep(unsigned) { kernellab::relax(); }
KERNELLAB_INLINE long long clock64() { return kernellab::nanoseconds(); }
[[noreturn]] KERNELLAB_INLINE void __trap() { kernellab::stop("__trap", 0); }

namespace kernellab {

KERNELLAB_INLINE unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
KERNELLAB_INLINE unsigned lane() { return thread_rank() % 32; }

template <int bytes> using Unsigned = std::conditional_t<bytes == 1, uint8_t, std::conditional_t<bytes == 2, uint16_t, std::conditional_t<bytes == 4, uint32_t, uint64_t>>>;
template <class Type> KERNELLAB_INLINE constexpr Unsigned<sizeof(Type)> bits_of(Type value) { return __builtin_bit_cast(Unsigned<sizeof(Type)>, value); }
template <class Type> KERNELLAB_INLINE constexpr Type from_bits(uint64_t bits) { return __builtin_bit_cast(Type, Unsigned<sizeof(Type)>(bits)); }

template <class Type> KERNELLAB_INLINE Type shuffle(unsigned mask, Type value, int source) {
    if constexpr (sizeof(Type) <= 8 && !(sizeof(Type) & (sizeof(Type) - 1))) {
        return from_bits<Type>(warp_operation(WarpOperation::Shuffle, mask, bits_of(value), source));
    } else {
        for (size_t at = 0; at < sizeof(Type); at++) ((char*)&value)[at] = warp_operation(WarpOperation::Shuffle, mask, ((char*)&value)[at], source);
        return value;
    }
}

}  // namespace kernellab

// A lane whose source lies beyond its group of `width` lanes keeps its own value. Only an xor may read an earlier group.
template <class Type> KERNELLAB_INLINE Type __shfl_sync(unsigned mask, Type value, int source, int width = 32) {
    return kernellab::shuffle(mask, value, (kernellab::lane() & -width) | (source & (width - 1)));
}
template <class Type> KERNELLAB_INLINE Type __shfl_up_sync(unsigned mask, Type value, unsigned delta, int width = 32) {
    unsigned lane = kernellab::lane();
    return kernellab::shuffle(mask, value, (lane & (width - 1)) >= delta % 32 ? lane - delta % 32 : lane);
}
template <class Type> KERNELLAB_INLINE Type __shfl_down_sync(unsigned mask, Type value, unsigned delta, int width = 32) {
    unsigned lane = kernellab::lane();
    return kernellab::shuffle(mask, value, (lane & (width - 1)) + delta % 32 < width ? lane + delta % 32 : lane);
}
template <class Type> KERNELLAB_INLINE Type __shfl_xor_sync(unsigned mask, Type value, int flipped, int width = 32) {
    unsigned lane = kernellab::lane(), source = lane ^ (flipped & 31);
    return kernellab::shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

KERNELLAB_INLINE unsigned __ballot_sync(unsigned mask, int vote) { return kernellab::warp_operation(kernellab::WarpOperation::Ballot, mask, vote); }
KERNELLAB_INLINE int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
KERNELLAB_INLINE int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
KERNELLAB_INLINE int __uni_sync(unsigned mask, int vote) { return __all_sync(mask, vote) | !__any_sync(mask, vote); }

template <class Type> KERNELLAB_INLINE unsigned __match_any_sync(unsigned mask, Type value) {
    return kernellab::warp_operation(kernellab::WarpOperation::Match, mask, kernellab::bits_of(value));
}
template <class Type> KERNELLAB_INLINE unsigned __match_all_sync(unsigned mask, Type value, int* all_match) {
    *all_match = __match_any_sync(mask, value) == __ballot_sync(mask, 1);
    return *all_match ? mask : 0;
}

// The runtime compares unsigned numbers. Flipping the sign bit puts signed ones in that order.
#define KERNELLAB_REDUCE(name, Operation, Type, flip) \
    KERNELLAB_INLINE Type __reduce_##name##_sync(unsigned mask, Type value) { \
        return kernellab::warp_operation(kernellab::WarpOperation::Operation, mask, unsigned(value) ^ flip) ^ flip; \
    }
KERNELLAB_REDUCE(add, Add, int, 0)
KERNELLAB_REDUCE(add, Add, unsigned, 0)
KERNELLAB_REDUCE(min, Min, int, 0x80000000u)
KERNELLAB_REDUCE(min, Min, unsigned, 0)
KERNELLAB_REDUCE(max, Max, int, 0x80000000u)
KERNELLAB_REDUCE(max, Max, unsigned, 0)
KERNELLAB_REDUCE(and, And, unsigned, 0)
KERNELLAB_REDUCE(or, Or, unsigned, 0)
KERNELLAB_REDUCE(xor, Xor, unsigned, 0)

// Hints for the caches change nothing here.
#define KERNELLAB_LOAD(name) template <class Type> KERNELLAB_INLINE Type name(const Type* pointer) { return *pointer; }
#define KERNELLAB_STORE(name) template <class Type> KERNELLAB_INLINE void name(Type* pointer, std::type_identity_t<Type> value) { *pointer = value; }
KERNELLAB_LOAD(__ldg) KERNELLAB_LOAD(__ldca) KERNELLAB_LOAD(__ldcg) KERNELLAB_LOAD(__ldcs) KERNELLAB_LOAD(__ldlu) KERNELLAB_LOAD(__ldcv)
KERNELLAB_STORE(__stwb) KERNELLAB_STORE(__stcg) KERNELLAB_STORE(__stcs) KERNELLAB_STORE(__stwt)

// Only inline PTX has a use for the result, and that reports itself.
KERNELLAB_INLINE size_t __cvta_generic_to_shared(const void* pointer) { return (size_t)pointer; }

// An asynchronous copy is done at once.
KERNELLAB_INLINE void __pipeline_memcpy_async(void* to, const void* from, size_t bytes, size_t zeros = 0) {
    if (zeros) memcpy(to, from, bytes - zeros), memset((char*)to + bytes - zeros, 0, zeros);
    else if (bytes == 16) *(int4*)to = *(const int4*)from;
    else if (bytes == 8) *(int2*)to = *(const int2*)from;
    else *(int*)to = *(const int*)from;
}
KERNELLAB_INLINE void __pipeline_commit() {}
KERNELLAB_INLINE void __pipeline_wait_prior(size_t) {}
