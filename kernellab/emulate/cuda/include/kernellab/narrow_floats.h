// half, bfloat16 and the 8-bit floats. Each operation is done in a wider type and rounded once.
#pragma once

#include "arithmetic.h"
#include "atomics.h"
#include "functions.h"

namespace kernellab::floats {
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using f32 = float;
using f64 = double;
#pragma push_macro("MIN")
#pragma push_macro("MAX")
#undef MIN
#undef MAX
#define INLINE KERNELLAB_INLINE
#define MIN(a, b) ::min(a, b)
#define MAX(a, b) ::max(a, b)
#include "../../../floats.h"
#undef INLINE
#undef SIGN
#undef EXPONENT
#pragma pop_macro("MIN")
#pragma pop_macro("MAX")

// Rounding this further gives what rounding `x` itself would: an inexact float gets an odd last bit.
template <class Number> KERNELLAB_INLINE float to_odd(Number x) {
    if constexpr (std::is_same_v<Number, float>) return x;
    using Exact = std::conditional_t<std::is_integral_v<Number> && sizeof(Number) == 8, long double, double>;
    float nearest = Exact(x);
    if (nearest == Exact(x) || x != x) return nearest;
    return f32_value((f32_bits(nearest) - (std::abs(Exact(nearest)) > std::abs(Exact(x)))) | 1);
}
}  // namespace kernellab::floats

#define KERNELLAB_PASTE_NOW(a, b, c) a##b##c
#define KERNELLAB_PASTE(a, b, c) KERNELLAB_PASTE_NOW(a, b, c)

#define NAME half
#define One __half
#define Two __half2
#define FORMAT f16
#include "sixteen_bits.h"

#define NAME bfloat16
#define One __nv_bfloat16
#define Two __nv_bfloat162
#define FORMAT bf16
#include "sixteen_bits.h"

using half = __half;
using half2 = __half2;
using __nv_half = __half;
using __nv_half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

KERNELLAB_INLINE __nv_fp8_storage_t __nv_cvt_float_to_fp8(float x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
    using namespace kernellab::floats;
    if (format == __NV_E4M3) return saturation == __NV_NOSAT && fabsf(x) > 464 ? 0x7f : f8E4M3FN_bits(f8E4M3FN_round(x));
    return f8E5M2_bits(saturation == __NV_NOSAT && fabsf(x) >= 61440 ? copysignf(INFINITY, x) : f8E5M2_round(x));
}
KERNELLAB_INLINE __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits, __nv_fp8_interpretation_t format) {
    return __half(format == __NV_E4M3 ? kernellab::floats::f8E4M3FN_value(bits) : kernellab::floats::f8E5M2_value(bits));
}
KERNELLAB_INLINE __nv_fp8_storage_t __nv_cvt_halfraw_to_fp8(__half_raw x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
    return __nv_cvt_float_to_fp8(__half(x), saturation, format);
}
KERNELLAB_INLINE __nv_fp8_storage_t __nv_cvt_bfloat16raw_to_fp8(__nv_bfloat16_raw x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
    return __nv_cvt_float_to_fp8(__nv_bfloat16(x), saturation, format);
}
KERNELLAB_INLINE __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
    return __nv_cvt_float_to_fp8(x.x, saturation, format) | __nv_cvt_float_to_fp8(x.y, saturation, format) << 8;
}
KERNELLAB_INLINE __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t bits, __nv_fp8_interpretation_t format) {
    return {__nv_cvt_fp8_to_halfraw(bits, format).x, __nv_cvt_fp8_to_halfraw(bits >> 8, format).x};
}

#define KERNELLAB_EIGHT_BITS(name, format, FORMAT) \
    struct __nv_fp8_##name { \
        __nv_fp8_storage_t __x; \
        __nv_fp8_##name() = default; \
        template <class Number> requires std::is_convertible_v<Number, float> \
        KERNELLAB_INLINE explicit __nv_fp8_##name(Number x) : __x(__nv_cvt_float_to_fp8(kernellab::floats::to_odd(double(x)), __NV_SATFINITE, format)) {} \
        template <class Number> requires std::is_convertible_v<float, Number> \
        KERNELLAB_INLINE explicit operator Number() const { return Number(kernellab::floats::FORMAT##_value(__x)); } \
    }; \
    struct __nv_fp8x2_##name { \
        __nv_fp8x2_storage_t __x; \
        __nv_fp8x2_##name() = default; \
        KERNELLAB_INLINE explicit __nv_fp8x2_##name(float2 x) : __x(__nv_fp8_##name(x.x).__x | __nv_fp8_##name(x.y).__x << 8) {} \
        KERNELLAB_INLINE explicit operator float2() const { \
            unsigned bits = __x; \
            return {kernellab::floats::FORMAT##_value(bits), kernellab::floats::FORMAT##_value(bits >> 8)}; \
        } \
    }; \
    struct __nv_fp8x4_##name { \
        __nv_fp8x4_storage_t __x; \
        __nv_fp8x4_##name() = default; \
        KERNELLAB_INLINE explicit __nv_fp8x4_##name(float4 x) \
            : __x(__nv_fp8x2_##name(float2{x.x, x.y}).__x | __nv_fp8x2_##name(float2{x.z, x.w}).__x << 16) {} \
        KERNELLAB_INLINE explicit operator float4() const { \
            unsigned bits = __x; \
            auto value = [=](int at) { return kernellab::floats::FORMAT##_value(bits >> 8 * at); }; \
            return {value(0), value(1), value(2), value(3)}; \
        } \
    };
KERNELLAB_EIGHT_BITS(e4m3, __NV_E4M3, f8E4M3FN)
KERNELLAB_EIGHT_BITS(e5m2, __NV_E5M2, f8E5M2)
