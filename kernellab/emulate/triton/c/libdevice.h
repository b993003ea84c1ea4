/* What libdevice has and the C library lacks. Only a kernel that calls libdevice includes this. */

#include <fenv.h>
#include <math.h>

#define ROOT_OF_PI 1.7724538509055160273

/* An expression of x, y and z under one rounding mode. Being volatile, they are not worked out before it is set. */
#define MODE_n FE_TONEAREST
#define MODE_z FE_TOWARDZERO
#define MODE_d FE_DOWNWARD
#define MODE_u FE_UPWARD
#define DIRECTED(mode, Result, Operand, expression, first, second, third) ({ \
    volatile Operand x = first, y = second, z = third; \
    fesetround(MODE_##mode); \
    volatile Result result = expression; \
    fesetround(FE_TONEAREST); \
    result; })

static u64 kl_reversed(u64 bits) {
    u64 reversed = 0;
    for (int bit = 0; bit < 64; bit++) reversed = reversed << 1 | (bits >> bit & 1);
    return reversed;
}

static u32 kl_permuted(u64 bytes, u32 selectors) {
    u32 chosen = 0;
    for (int byte = 0; byte < 4; byte++) chosen |= (u32)(u8)(bytes >> 8 * (selectors >> 4 * byte & 7)) << 8 * byte;
    return chosen;
}

static f64 kl_sinpi(f64 x) {
    f64 turn = remainder(x, 2);
    return sin(M_PI * (fabs(turn) > 0.5 ? copysign(1, turn) - turn : turn));
}

static f64 kl_cospi(f64 x) {
    f64 turn = fabs(remainder(x, 2));
    return turn < 0.25 ? cos(M_PI * turn) : sin(M_PI * (0.5 - turn));
}

/* By their power series, whose terms all have one sign. */
static f64 modified_bessel(f64 x, int order) {
    f64 term = order ? x / 2 : 1, sum = term;
    for (int k = 1; fabs(term) > 1e-18 * fabs(sum); k++) sum += term *= x / 2 / k * (x / 2 / (k + order));
    return x != x ? x : sum;
}
#define kl_cyl_bessel_i0(x) modified_bessel(x, 0)
#define kl_cyl_bessel_i1(x) modified_bessel(x, 1)

static f64 kl_erfcx(f64 x) {
    if (x < -27) return INFINITY;
    if (x < 25) return exp(x * x) * (1 + fma(x, x, -(x * x))) * erfc(x);
    f64 term = 1, sum = 1;  /* the asymptotic series, since erfc would underflow */
    for (int k = 1; k < 10; k++) sum += term *= (0.5 - k) / x / x;
    return sum / ROOT_OF_PI / x;
}

/* The inverses are by Newton's method: on erf near zero, and on the logarithm of erfc in the tails. */
static f64 central_erfinv(f64 y) {
    f64 x = y * ROOT_OF_PI / 2;
    for (int step = 0; step < 5; step++) x -= (erf(x) - y) * exp(x * x) * ROOT_OF_PI / 2;
    return x;
}

static f64 kl_erfcinv(f64 y) {
    if (y > 1.5) return -kl_erfcinv(2 - y);
    if (y > 0.5) return central_erfinv(1 - y);
    f64 wanted = log(y), x = sqrt(-wanted);
    for (int step = 0; step < 7 && y; step++) x += (log(kl_erfcx(x)) - x * x - wanted) * kl_erfcx(x) * ROOT_OF_PI / 2;
    return x;
}

static f64 kl_erfinv(f64 y) { return fabs(y) < 0.5 ? central_erfinv(y) : copysign(kl_erfcinv(1 - fabs(y)), y); }
