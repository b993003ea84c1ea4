// Intrinsics for integers and bits, conversions, and arithmetic with a stated rounding.
#pragma once

#include "threads.h"

KERNELLAB_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
KERNELLAB_INLINE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
KERNELLAB_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
KERNELLAB_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
KERNELLAB_INLINE int __ffs(int x) { return __builtin_ffs(x); }
KERNELLAB_INLINE int __ffsll(long long x) { return __builtin_ffsll(x); }
KERNELLAB_INLINE unsigned long long __brevll(unsigned long long x) {
    x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
    x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
    return __builtin_bswap64((x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f));
}
KERNELLAB_INLINE unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
KERNELLAB_INLINE unsigned __fns(unsigned mask, unsigned base, int offset) {
    if (offset == 0) return mask >> base & 1 ? base : ~0u;
    for (int step = offset > 0 ? 1 : -1; base < 32; base += step)
        if (mask >> base & 1 && (offset -= step) == 0) return base;
    return ~0u;
}
KERNELLAB_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned picked = 0;
    for (int at = 0; at < 4; at++) picked |= ((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * at & 7) & 255) << 8 * at;
    return picked;
}
KERNELLAB_INLINE unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) << (by < 32 ? by : 32) >> 32; }
KERNELLAB_INLINE unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) >> (by < 32 ? by : 32); }
KERNELLAB_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return __funnelshift_lc(low, high, by % 32); }
KERNELLAB_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return __funnelshift_rc(low, high, by % 32); }

KERNELLAB_INLINE int __mul24(int x, int y) { return (x << 8 >> 8) * (y << 8 >> 8); }
KERNELLAB_INLINE unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
KERNELLAB_INLINE int __mulhi(int x, int y) { return int64_t(x) * y >> 32; }
KERNELLAB_INLINE unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
KERNELLAB_INLINE long long __mul64hi(long long x, long long y) { return __int128(x) * y >> 64; }
KERNELLAB_INLINE unsigned long long __umul64hi(unsigned long long x, unsigned long long y) { return (unsigned __int128)x * y >> 64; }
KERNELLAB_INLINE int __hadd(int x, int y) { return (int64_t(x) + y) >> 1; }
KERNELLAB_INLINE int __rhadd(int x, int y) { return (int64_t(x) + y + 1) >> 1; }
KERNELLAB_INLINE unsigned __uhadd(unsigned x, unsigned y) { return (uint64_t(x) + y) >> 1; }
KERNELLAB_INLINE unsigned __urhadd(unsigned x, unsigned y) { return (uint64_t(x) + y + 1) >> 1; }
KERNELLAB_INLINE unsigned __sad(int x, int y, unsigned sum) { return sum + (x > y ? x - y : y - x); }
KERNELLAB_INLINE unsigned __usad(unsigned x, unsigned y, unsigned sum) { return sum + (x > y ? x - y : y - x); }

#define KERNELLAB_DOT(Sum, Pair, Bytes) \
    KERNELLAB_INLINE Sum __dp2a_lo(Sum a, Sum b, Sum sum) { \
        Pair pair = kernellab::from_bits<Pair>(a); \
        return sum + pair.x * kernellab::from_bits<Bytes>(b).x + pair.y * kernellab::from_bits<Bytes>(b).y; \
    } \
    KERNELLAB_INLINE Sum __dp2a_hi(Sum a, Sum b, Sum sum) { return __dp2a_lo(a, b >> 16, sum); } \
    KERNELLAB_INLINE Sum __dp4a(Bytes a, Bytes b, Sum sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; } \
    KERNELLAB_INLINE Sum __dp4a(Sum a, Sum b, Sum sum) { return __dp4a(kernellab::from_bits<Bytes>(a), kernellab::from_bits<Bytes>(b), sum); }
KERNELLAB_DOT(int, short2, char4)
KERNELLAB_DOT(unsigned, ushort2, uchar4)

namespace kernellab {

template <class Integer, class Value> KERNELLAB_INLINE Integer clamped(Value value) {
    using Limits = std::numeric_limits<Integer>;
    return value <= Value(Limits::min()) ? Limits::min() : value >= Value(Limits::max()) ? Limits::max() : Integer(value);
}

// A GPU's conversions to integers saturate. NaN becomes 0, or the sign bit where 64 bits are involved.
template <class Integer, class Real> KERNELLAB_INLINE Integer saturated(Real value) {
    if (value != value) return sizeof(Integer) == 8 || sizeof(Real) == 8 ? Integer(1ull << (8 * sizeof(Integer) - 1)) : 0;
    return clamped<Integer>(value);
}

enum class Rounding { rn, rz, ru, rd };

template <Rounding mode, class Real> KERNELLAB_INLINE Real whole(Real x) {
    return mode == Rounding::rn ? std::nearbyint(x) : mode == Rounding::rz ? std::trunc(x) : mode == Rounding::ru ? std::ceil(x) : std::floor(x);
}

// `exact` has more digits than Real.
template <class Real, Rounding mode, class Wide> KERNELLAB_INLINE Real rounded(Wide exact) {
    Real nearest = exact;
    bool down = mode == Rounding::rd || (mode == Rounding::rz && exact > 0), up = mode == Rounding::ru || (mode == Rounding::rz && exact < 0);
    return down && nearest > exact ? std::nextafter(nearest, Real(-INFINITY)) : up && nearest < exact ? std::nextafter(nearest, Real(INFINITY)) : nearest;
}

// The sum, nudged towards what was lost in rounding it, so that it lies on the right side of every float.
KERNELLAB_INLINE long double nudged_sum(double a, double b) {
    double sum = a + b, of_b = sum - a, lost = (a - (sum - of_b)) + (b - of_b);
    return lost > 0 || lost < 0 ? sum + __builtin_copysignl(sum * 0x1p-60L, lost) : sum;
}

template <class Lane, class Operation> KERNELLAB_INLINE unsigned lanewise(unsigned a, unsigned b, Operation operation) {
    unsigned result = 0;
    for (int at = 0; at < 32; at += 8 * sizeof(Lane)) result |= unsigned(std::make_unsigned_t<Lane>(operation(int(Lane(a >> at)), int(Lane(b >> at))))) << at;
    return result;
}

}  // namespace kernellab

#define KERNELLAB_LANEWISE(name, Type, result) \
    KERNELLAB_INLINE unsigned name(unsigned x, unsigned y) { using Lane = Type; return kernellab::lanewise<Lane>(x, y, [](int a, int b) { return result; }); }
#define KERNELLAB_SIGNED_OR_NOT(sign, count, Type) \
    KERNELLAB_LANEWISE(__vadd##sign##s##count, Type, kernellab::clamped<Lane>(a + b)) \
    KERNELLAB_LANEWISE(__vsub##sign##s##count, Type, kernellab::clamped<Lane>(a - b)) \
    KERNELLAB_LANEWISE(__vmax##sign##count, Type, a > b ? a : b) \
    KERNELLAB_LANEWISE(__vmin##sign##count, Type, a < b ? a : b) \
    KERNELLAB_LANEWISE(__vcmpgt##sign##count, Type, -(a > b)) \
    KERNELLAB_LANEWISE(__vcmplt##sign##count, Type, -(a < b)) \
    KERNELLAB_LANEWISE(__vabsdiff##sign##count, Type, a > b ? a - b : b - a)
#define KERNELLAB_PACKED(count, Signed, Unsigned) \
    KERNELLAB_SIGNED_OR_NOT(s, count, Signed) KERNELLAB_SIGNED_OR_NOT(u, count, Unsigned) \
    KERNELLAB_LANEWISE(__vadd##count, Unsigned, a + b) KERNELLAB_LANEWISE(__vsub##count, Unsigned, a - b) \
    KERNELLAB_LANEWISE(__vcmpeq##count, Unsigned, -(a == b)) KERNELLAB_LANEWISE(__vcmpne##count, Unsigned, -(a != b))
KERNELLAB_PACKED(2, int16_t, uint16_t)
KERNELLAB_PACKED(4, int8_t, uint8_t)

#define KERNELLAB_REINTERPRET(name, To, From) KERNELLAB_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
KERNELLAB_REINTERPRET(__float_as_int, int, float)
KERNELLAB_REINTERPRET(__float_as_uint, unsigned, float)
KERNELLAB_REINTERPRET(__int_as_float, float, int)
KERNELLAB_REINTERPRET(__uint_as_float, float, unsigned)
KERNELLAB_REINTERPRET(__double_as_longlong, long long, double)
KERNELLAB_REINTERPRET(__longlong_as_double, double, long long)
KERNELLAB_INLINE int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
KERNELLAB_INLINE int __double2loint(double x) { return __double_as_longlong(x); }
KERNELLAB_INLINE double __hiloint2double(int high, int low) { return __longlong_as_double(uint64_t(high) << 32 | unsigned(low)); }

#define KERNELLAB_CONVERSIONS(Real, name, Integer, mode) \
    KERNELLAB_INLINE Integer __##Real##2##name##_##mode(Real x) { return kernellab::saturated<Integer>(kernellab::whole<kernellab::Rounding::mode>(x)); } \
    KERNELLAB_INLINE Real __##name##2##Real##_##mode(Integer x) { return kernellab::rounded<Real, kernellab::Rounding::mode>((long double)x); }
#define KERNELLAB_REAL_CONVERSIONS(Real, mode) \
    KERNELLAB_CONVERSIONS(Real, int, int, mode) KERNELLAB_CONVERSIONS(Real, uint, unsigned, mode) \
    KERNELLAB_CONVERSIONS(Real, ll, long long, mode) KERNELLAB_CONVERSIONS(Real, ull, unsigned long long, mode)
#define KERNELLAB_ROUNDED(name, mode, parameters, nearest, exact) \
    KERNELLAB_INLINE float name##_##mode parameters { \
        if constexpr (kernellab::Rounding::mode == kernellab::Rounding::rn) return nearest; \
        else return kernellab::rounded<float, kernellab::Rounding::mode>(exact); \
    }
#define KERNELLAB_ROUNDING(mode) \
    KERNELLAB_REAL_CONVERSIONS(float, mode) KERNELLAB_REAL_CONVERSIONS(double, mode) \
    KERNELLAB_ROUNDED(__double2float, mode, (double x), x, x) \
    KERNELLAB_ROUNDED(__fadd, mode, (float x, float y), x + y, kernellab::nudged_sum(x, y)) \
    KERNELLAB_ROUNDED(__fsub, mode, (float x, float y), x - y, kernellab::nudged_sum(x, -y)) \
    KERNELLAB_ROUNDED(__fmul, mode, (float x, float y), x * y, double(x) * y) \
    KERNELLAB_ROUNDED(__fdiv, mode, (float x, float y), x / y, double(x) / y) \
    KERNELLAB_ROUNDED(__frcp, mode, (float x), 1 / x, 1.0 / x) \
    KERNELLAB_ROUNDED(__fsqrt, mode, (float x), sqrtf(x), sqrt(double(x))) \
    KERNELLAB_ROUNDED(__fmaf, mode, (float x, float y, float z), fmaf(x, y, z), kernellab::nudged_sum(double(x) * y, z))
KERNELLAB_ROUNDING(rn)
KERNELLAB_ROUNDING(rz)
KERNELLAB_ROUNDING(ru)
KERNELLAB_ROUNDING(rd)

KERNELLAB_INLINE float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
KERNELLAB_INLINE double __dadd_rn(double x, double y) { return x + y; }
KERNELLAB_INLINE double __dsub_rn(double x, double y) { return x - y; }
KERNELLAB_INLINE double __dmul_rn(double x, double y) { return x * y; }
KERNELLAB_INLINE double __ddiv_rn(double x, double y) { return x / y; }
KERNELLAB_INLINE double __drcp_rn(double x) { return 1 / x; }
KERNELLAB_INLINE double __dsqrt_rn(double x) { return sqrt(x); }
KERNELLAB_INLINE double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
