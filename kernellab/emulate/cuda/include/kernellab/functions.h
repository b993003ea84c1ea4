// The mathematical functions that CUDA has beyond C's. The fast approximations are computed exactly.
#pragma once

#include "vectors.h"

// As templates they give way to functions of these names in .cpp files, which nvcc compiles without them.
#define KERNELLAB_MIN_MAX(Result, First, Second) \
    template <int = 0> KERNELLAB_INLINE constexpr Result min(First a, Second b) { return (Result)a < (Result)b ? a : b; } \
    template <int = 0> KERNELLAB_INLINE constexpr Result max(First a, Second b) { return (Result)a > (Result)b ? a : b; }
#define KERNELLAB_INTEGER_MIN_MAX(Type) \
    KERNELLAB_MIN_MAX(Type, Type, Type) KERNELLAB_MIN_MAX(unsigned Type, unsigned Type, unsigned Type) \
    KERNELLAB_MIN_MAX(unsigned Type, Type, unsigned Type) KERNELLAB_MIN_MAX(unsigned Type, unsigned Type, Type)
#define KERNELLAB_REAL_MIN_MAX(Result, First, Second) \
    template <int = 0> KERNELLAB_INLINE constexpr Result min(First a, Second b) { return a < b || b != b ? a : b; } \
    template <int = 0> KERNELLAB_INLINE constexpr Result max(First a, Second b) { return a > b || b != b ? a : b; }
KERNELLAB_INTEGER_MIN_MAX(int)
KERNELLAB_INTEGER_MIN_MAX(long)
KERNELLAB_INTEGER_MIN_MAX(long long)
KERNELLAB_REAL_MIN_MAX(float, float, float)
KERNELLAB_REAL_MIN_MAX(double, double, double)
KERNELLAB_REAL_MIN_MAX(double, float, double)
KERNELLAB_REAL_MIN_MAX(double, double, float)
template <int = 0> KERNELLAB_INLINE unsigned umin(unsigned a, unsigned b) { return min(a, b); }
template <int = 0> KERNELLAB_INLINE unsigned umax(unsigned a, unsigned b) { return max(a, b); }
template <int = 0> KERNELLAB_INLINE long long llmin(long long a, long long b) { return min(a, b); }
template <int = 0> KERNELLAB_INLINE long long llmax(long long a, long long b) { return max(a, b); }
template <int = 0> KERNELLAB_INLINE unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
template <int = 0> KERNELLAB_INLINE unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

// glibc declares these names, and does not define them.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __powf kernellab_fast_powf
KERNELLAB_INLINE float kernellab_fast_powf(float x, float y) { return exp2f(y * log2f(x)); }  // NaN for x < 0, as on a GPU
KERNELLAB_INLINE float __fdividef(float x, float y) { return x / y; }
KERNELLAB_INLINE float fdividef(float x, float y) { return x / y; }
KERNELLAB_INLINE float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

namespace kernellab {

// The x at which erfc is y, for y up to 1, by Newton's method on the logarithm, which converges from any start.
inline double invert_erfc(double y) {
    if (!(y > 0)) return y == 0 ? INFINITY : NAN;
    double x = sqrt(-log(y));
    for (int step = 0; step < 8; step++) x += log(erfc(x) / y) * erfc(x) / (M_2_SQRTPI * exp(-x * x));
    return x;
}

inline double scaled_erfc(double x) {
    if (x < 26) return exp((long double)x * x) * erfc((long double)x);
    double sum = 1, term = 1;
    for (int n = 1; n < 8; n++) sum += term *= -(2 * n - 1) / (2 * x * x);
    return sum * M_2_SQRTPI / (2 * x);
}

// Whole turns come off first, so that whole numbers give exact zeros.
inline double sine_of_half_turns(double x) {
    double within = remainder(x, 2);
    return sin(M_PI * (fabs(within) > 0.5 ? copysign(1, within) - within : within));
}

}  // namespace kernellab

#define KERNELLAB_FUNCTION(name, result) \
    KERNELLAB_INLINE double name(double x) { return result; } \
    KERNELLAB_INLINE float name##f(float x) { return name(double(x)); } \
    KERNELLAB_INLINE float name(float x) { return name##f(x); }
KERNELLAB_FUNCTION(rsqrt, 1 / sqrt(x))
KERNELLAB_FUNCTION(rcbrt, 1 / cbrt(x))
KERNELLAB_FUNCTION(sinpi, kernellab::sine_of_half_turns(x))
KERNELLAB_FUNCTION(cospi, kernellab::sine_of_half_turns(0.5 - fabs(remainder(x, 2))))
KERNELLAB_FUNCTION(erfcx, kernellab::scaled_erfc(x))
KERNELLAB_FUNCTION(erfcinv, x > 1 ? -kernellab::invert_erfc(2 - x) : kernellab::invert_erfc(x))
KERNELLAB_FUNCTION(erfinv, fabs(x) < 1e-4 ? x * (1 + M_PI / 12 * x * x) / M_2_SQRTPI : copysign(erfcinv(1 - fabs(x)), x))
KERNELLAB_FUNCTION(normcdf, erfc(-x * M_SQRT1_2) / 2)
KERNELLAB_FUNCTION(normcdfinv, -M_SQRT2 * erfcinv(2 * x))

#define KERNELLAB_FUNCTIONS_OF_SEVERAL(Real, suffix) \
    KERNELLAB_INLINE void sincospi##suffix(Real x, Real* sine, Real* cosine) { *sine = sinpi(x), *cosine = cospi(x); } \
    KERNELLAB_INLINE Real rhypot##suffix(Real x, Real y) { return 1 / hypot(x, y); } \
    KERNELLAB_INLINE Real norm3d##suffix(Real x, Real y, Real z) { return hypot(hypot(x, y), z); } \
    KERNELLAB_INLINE Real rnorm3d##suffix(Real x, Real y, Real z) { return 1 / norm3d##suffix(x, y, z); } \
    KERNELLAB_INLINE Real norm4d##suffix(Real x, Real y, Real z, Real w) { return hypot(hypot(x, y), hypot(z, w)); }
KERNELLAB_FUNCTIONS_OF_SEVERAL(float, f)
KERNELLAB_FUNCTIONS_OF_SEVERAL(double, )
KERNELLAB_INLINE void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
