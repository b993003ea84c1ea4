// One 16-bit float and its pair. narrow_floats.h includes this once for each, having defined NAME, One, Two and FORMAT.
// Pairs go by value, so that the checker sees one 4-byte access where a GPU makes one.

#define NAMED(before, after) KERNELLAB_PASTE(before, NAME, after)
#define FLOATS(what) kernellab::floats::KERNELLAB_PASTE(FORMAT, _, what)
#define RAW(Type) KERNELLAB_PASTE(Type, _, raw)

struct RAW(One) { unsigned short x; };
struct alignas(4) RAW(Two) { unsigned short x, y; };

struct One {
    unsigned short __x;

    One() = default;
    KERNELLAB_INLINE constexpr One(RAW(One) raw) : __x(raw.x) {}
    template <class Number> requires std::is_arithmetic_v<Number>
    KERNELLAB_INLINE One(Number x) : __x(FLOATS(bits)(FLOATS(round)(kernellab::floats::to_odd(x)))) {}
    template <class Other> requires(std::is_class_v<Other> && std::is_convertible_v<Other, float> && !std::is_convertible_v<Other, RAW(One)>)
    KERNELLAB_INLINE explicit One(Other x) : One(float(x)) {}

    template <class Self = One> KERNELLAB_INLINE One(const volatile std::type_identity_t<Self>& other) : __x(other.__x) {}
    template <class Self = One> KERNELLAB_INLINE void operator=(std::type_identity_t<Self> other) volatile { __x = other.__x; }

    KERNELLAB_INLINE operator float() const { return FLOATS(value)(__x); }
    KERNELLAB_INLINE operator float() const volatile { return FLOATS(value)(__x); }
    KERNELLAB_INLINE operator RAW(One)() const { return {__x}; }

#define OPERATOR(sign) \
    KERNELLAB_INLINE friend One operator sign(One a, One b) { return float(a) sign float(b); } \
    KERNELLAB_INLINE friend One& operator sign##=(One& a, One b) { return a = a sign b; }
    OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/)
#undef OPERATOR
#define OPERATOR(sign) KERNELLAB_INLINE friend bool operator sign(One a, One b) { return float(a) sign float(b); }
    OPERATOR(==) OPERATOR(!=) OPERATOR(<) OPERATOR(<=) OPERATOR(>) OPERATOR(>=)
#undef OPERATOR
    KERNELLAB_INLINE friend One operator-(One a) { return RAW(One){(unsigned short)(a.__x ^ 0x8000)}; }
    KERNELLAB_INLINE friend One operator+(One a) { return a; }
    KERNELLAB_INLINE friend One& operator++(One& a) { return a += One(1); }
    KERNELLAB_INLINE friend One& operator--(One& a) { return a -= One(1); }
};

struct alignas(4) Two {
    One x, y;

    Two() = default;
    KERNELLAB_INLINE constexpr Two(One x, One y) : x(x), y(y) {}
    KERNELLAB_INLINE Two(RAW(Two) raw) : x(RAW(One){raw.x}), y(RAW(One){raw.y}) {}
    KERNELLAB_INLINE operator RAW(Two)() const { return {x.__x, y.__x}; }

#define OPERATOR(sign) \
    KERNELLAB_INLINE friend Two operator sign(Two a, Two b) { return {a.x sign b.x, a.y sign b.y}; } \
    KERNELLAB_INLINE friend Two& operator sign##=(Two& a, Two b) { return a = a sign b; }
    OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/)
#undef OPERATOR
#define OPERATOR(sign) KERNELLAB_INLINE friend bool operator sign(Two a, Two b) { return a.x sign b.x && a.y sign b.y; }
    OPERATOR(==) OPERATOR(!=) OPERATOR(<) OPERATOR(<=) OPERATOR(>) OPERATOR(>=)
#undef OPERATOR
    KERNELLAB_INLINE friend Two operator-(Two a) { return {-a.x, -a.y}; }
};

KERNELLAB_INLINE float NAMED(__, 2float)(One a) { return a; }
KERNELLAB_INLINE One NAMED(__float2, )(float x) { return x; }
KERNELLAB_INLINE One NAMED(__double2, )(double x) { return x; }
KERNELLAB_INLINE One NAMED(__float2, _rn)(float x) { return x; }
KERNELLAB_INLINE One NAMED(__float2, _rz)(float x) { return FLOATS(toward_zero)(x); }
KERNELLAB_INLINE One NAMED(__float2, _ru)(float x) {
    One inner = NAMED(__float2, _rz)(x);
    return RAW(One){(unsigned short)(inner.__x + (float(inner) < x))};
}
KERNELLAB_INLINE One NAMED(__float2, _rd)(float x) { return -NAMED(__float2, _ru)(-x); }

#define CONVERSION(name, Integer, mode) \
    KERNELLAB_INLINE Integer NAMED(__, 2##name##_##mode)(One a) { return kernellab::saturated<Integer>(kernellab::whole<kernellab::Rounding::mode>(float(a))); } \
    KERNELLAB_INLINE One NAMED(__##name##2, _##mode)(Integer x) { return NAMED(__float2, _##mode)(kernellab::floats::to_odd(x)); }
#define CONVERSIONS(name, Integer) CONVERSION(name, Integer, rn) CONVERSION(name, Integer, rz) CONVERSION(name, Integer, ru) CONVERSION(name, Integer, rd)
CONVERSIONS(short, short)
CONVERSIONS(ushort, unsigned short)
CONVERSIONS(int, int)
CONVERSIONS(uint, unsigned)
CONVERSIONS(ll, long long)
CONVERSIONS(ull, unsigned long long)
KERNELLAB_REINTERPRET(NAMED(__, _as_short), short, One)
KERNELLAB_REINTERPRET(NAMED(__, _as_ushort), unsigned short, One)
KERNELLAB_REINTERPRET(NAMED(__short_as_, ), One, short)
KERNELLAB_REINTERPRET(NAMED(__ushort_as_, ), One, unsigned short)

KERNELLAB_INLINE Two NAMED(make_, 2)(One x, One y) { return {x, y}; }
KERNELLAB_INLINE Two NAMED(__halves2, 2)(One x, One y) { return {x, y}; }
KERNELLAB_INLINE Two KERNELLAB_PASTE(NAMED(__, 2), NAME, 2)(One a) { return {a, a}; }
KERNELLAB_INLINE Two NAMED(__float2, 2_rn)(float x) { return {x, x}; }
KERNELLAB_INLINE Two NAMED(__floats2, 2_rn)(float x, float y) { return {x, y}; }
KERNELLAB_INLINE Two NAMED(__float22, 2_rn)(float2 a) { return {a.x, a.y}; }
KERNELLAB_INLINE float2 NAMED(__, 22float2)(Two a) { return {a.x, a.y}; }
KERNELLAB_INLINE float __low2float(Two a) { return a.x; }
KERNELLAB_INLINE float __high2float(Two a) { return a.y; }
KERNELLAB_INLINE One NAMED(__low2, )(Two a) { return a.x; }
KERNELLAB_INLINE One NAMED(__high2, )(Two a) { return a.y; }
KERNELLAB_INLINE Two NAMED(__low2, 2)(Two a) { return {a.x, a.x}; }
KERNELLAB_INLINE Two NAMED(__high2, 2)(Two a) { return {a.y, a.y}; }
KERNELLAB_INLINE Two NAMED(__lows2, 2)(Two a, Two b) { return {a.x, b.x}; }
KERNELLAB_INLINE Two NAMED(__highs2, 2)(Two a, Two b) { return {a.y, b.y}; }
KERNELLAB_INLINE Two __lowhigh2highlow(Two a) { return {a.y, a.x}; }

#define UNARY(one, two, result) \
    KERNELLAB_INLINE One one(One value) { float a = value; return result; } \
    KERNELLAB_INLINE Two two(Two a) { return {one(a.x), one(a.y)}; }
#define BINARY(one, two, result) \
    KERNELLAB_INLINE One one(One first, One second) { float a = first, b = second; return result; } \
    KERNELLAB_INLINE Two two(Two a, Two b) { return {one(a.x, b.x), one(a.y, b.y)}; }
#define FUSED(one, two, result) \
    KERNELLAB_INLINE One one(One a, One b, One c) { double sum = double(a) * double(b) + double(c); return result; } \
    KERNELLAB_INLINE Two two(Two a, Two b, Two c) { return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)}; }
#define ARITHMETIC(name, sign) \
    BINARY(__h##name, __h##name##2, a sign b) \
    BINARY(__h##name##_rn, __h##name##2_rn, a sign b) \
    BINARY(__h##name##_sat, __h##name##2_sat, __saturatef(a sign b))
#define FUNCTION(name) UNARY(h##name, h2##name, name##f(a))
#define COMPARISON(name, result) \
    KERNELLAB_INLINE bool __h##name(One a, One b) { return result; } \
    KERNELLAB_INLINE Two __h##name##2(Two a, Two b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; } \
    KERNELLAB_INLINE bool __hb##name##2(Two a, Two b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
    KERNELLAB_INLINE unsigned __h##name##2_mask(Two a, Two b) { return __h##name(a.x, b.x) * 0xffffu | __h##name(a.y, b.y) * 0xffff0000u; }

ARITHMETIC(add, +) ARITHMETIC(sub, -) ARITHMETIC(mul, *)
BINARY(__hdiv, __h2div, a / b)
BINARY(__hmax, __hmax2, max(a, b))
BINARY(__hmin, __hmin2, min(a, b))
BINARY(__hmax_nan, __hmax2_nan, a > b || a != a ? a : b)
BINARY(__hmin_nan, __hmin2_nan, a < b || a != a ? a : b)
FUSED(__hfma, __hfma2, sum)
FUSED(__hfma_sat, __hfma2_sat, sum > 1 ? 1 : sum > 0 ? sum : 0)
FUSED(__hfma_relu, __hfma2_relu, sum < 0 ? 0 : sum)
UNARY(__hneg, __hneg2, -a)
UNARY(__habs, __habs2, fabsf(a))
UNARY(hrcp, h2rcp, 1 / a)
UNARY(htanh_approx, h2tanh_approx, tanhf(a))
FUNCTION(ceil) FUNCTION(floor) FUNCTION(rint) FUNCTION(trunc) FUNCTION(sqrt) FUNCTION(rsqrt) FUNCTION(sin) FUNCTION(cos)
FUNCTION(exp) FUNCTION(exp2) FUNCTION(exp10) FUNCTION(log) FUNCTION(log2) FUNCTION(log10) FUNCTION(tanh)
COMPARISON(eq, a == b) COMPARISON(ne, a < b || a > b) COMPARISON(equ, !(a < b || a > b)) COMPARISON(neu, a != b)
COMPARISON(lt, a < b) COMPARISON(le, a <= b) COMPARISON(ltu, !(a >= b)) COMPARISON(leu, !(a > b))
COMPARISON(gt, a > b) COMPARISON(ge, a >= b) COMPARISON(gtu, !(a <= b)) COMPARISON(geu, !(a < b))
KERNELLAB_INLINE bool __hisnan(One a) { return a != a; }
KERNELLAB_INLINE Two __hisnan2(Two a) { return {__hisnan(a.x), __hisnan(a.y)}; }
KERNELLAB_INLINE int __hisinf(One a) { return __builtin_isinf_sign(float(a)); }

KERNELLAB_ATOMIC_AS(atomicAdd, One, old + value)
KERNELLAB_ATOMIC_AS(atomicAdd, Two, old + value)

#undef UNARY
#undef BINARY
#undef FUSED
#undef ARITHMETIC
#undef FUNCTION
#undef COMPARISON
#undef CONVERSION
#undef CONVERSIONS
#undef NAMED
#undef FLOATS
#undef RAW
#undef NAME
#undef One
#undef Two
#undef FORMAT
