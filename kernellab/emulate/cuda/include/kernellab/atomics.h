// Atomics. They are the host's own, since blocks really run at the same time.
#pragma once

#include "threads.h"

namespace kernellab {

// Replaces the value with `change` of it, and returns the old one.
template <class Type, class Change> KERNELLAB_INLINE Type update(Type* pointer, Change change) {
    relax();
    auto* bits = (Unsigned<sizeof(Type)>*)pointer;
    auto seen = __atomic_load_n(bits, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(bits, &seen, bits_of(Type(change(from_bits<Type>(seen)))), true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {}
    return from_bits<Type>(seen);
}

}  // namespace kernellab

#define KERNELLAB_ATOMIC_AS(name, Type, changed) \
    KERNELLAB_INLINE Type name(Type* pointer, Type value) { return kernellab::update(pointer, [=](Type old) { return changed; }); }
#define KERNELLAB_ATOMIC(name, Type, changed) \
    KERNELLAB_ATOMIC_AS(name, Type, changed) KERNELLAB_ATOMIC_AS(name##_block, Type, changed) KERNELLAB_ATOMIC_AS(name##_system, Type, changed)

#define KERNELLAB_EXCHANGE(name, Type) \
    KERNELLAB_INLINE Type name(Type* pointer, Type value) { \
        kernellab::relax(); \
        auto* bits = (kernellab::Unsigned<sizeof(Type)>*)pointer; \
        return kernellab::from_bits<Type>(__atomic_exchange_n(bits, kernellab::bits_of(value), __ATOMIC_SEQ_CST)); \
    }
#define KERNELLAB_COMPARE(name, Type) \
    KERNELLAB_INLINE Type name(Type* pointer, Type expected, Type value) { \
        return kernellab::update(pointer, [=](Type old) { return old == expected ? value : old; }); \
    }
#define KERNELLAB_IN_EACH_SCOPE(define, name, Type) define(name, Type) define(name##_block, Type) define(name##_system, Type)

#define KERNELLAB_ORDERED_ATOMICS(Type) \
    KERNELLAB_ATOMIC(atomicMin, Type, old < value ? old : value) \
    KERNELLAB_ATOMIC(atomicMax, Type, old > value ? old : value) \
    KERNELLAB_ATOMIC(atomicAnd, Type, old & value) \
    KERNELLAB_ATOMIC(atomicOr, Type, old | value) \
    KERNELLAB_ATOMIC(atomicXor, Type, old ^ value)
#define KERNELLAB_INTEGER_ATOMICS(Type) \
    KERNELLAB_ORDERED_ATOMICS(Type) \
    KERNELLAB_ATOMIC(atomicAdd, Type, old + value) \
    KERNELLAB_IN_EACH_SCOPE(KERNELLAB_EXCHANGE, atomicExch, Type) \
    KERNELLAB_IN_EACH_SCOPE(KERNELLAB_COMPARE, atomicCAS, Type)

KERNELLAB_INTEGER_ATOMICS(int)
KERNELLAB_INTEGER_ATOMICS(unsigned)
KERNELLAB_INTEGER_ATOMICS(unsigned long long)
KERNELLAB_ORDERED_ATOMICS(long long)
KERNELLAB_ATOMIC(atomicSub, int, old - value)
KERNELLAB_ATOMIC(atomicSub, unsigned, old - value)
KERNELLAB_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
KERNELLAB_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
KERNELLAB_ATOMIC(atomicAdd, float, old + value)
KERNELLAB_ATOMIC(atomicAdd, double, old + value)
KERNELLAB_IN_EACH_SCOPE(KERNELLAB_EXCHANGE, atomicExch, float)
KERNELLAB_COMPARE(atomicCAS, unsigned short)

KERNELLAB_INLINE float2 atomicAdd(float2* pointer, float2 value) { return {atomicAdd(&pointer->x, value.x), atomicAdd(&pointer->y, value.y)}; }
KERNELLAB_INLINE float4 atomicAdd(float4* pointer, float4 value) {
    return {atomicAdd(&pointer->x, value.x), atomicAdd(&pointer->y, value.y), atomicAdd(&pointer->z, value.z), atomicAdd(&pointer->w, value.w)};
}
