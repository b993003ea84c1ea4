/* Conversions between floats and their bits. All are free of branches, so that loops over them vectorise.
   For a narrow type, `_round` gives the nearest value it has (ties to even), and `_bits` needs such a value. */

INLINE f32 f32_value(u32 bits) { union { u32 bits; f32 value; } both = {bits}; return both.value; }
INLINE u32 f32_bits(f32 value) { union { f32 value; u32 bits; } both = {value}; return both.bits; }
INLINE f64 f64_value(u64 bits) { union { u64 bits; f64 value; } both = {bits}; return both.value; }
INLINE u64 f64_bits(f64 value) { union { f64 value; u64 bits; } both = {value}; return both.bits; }

#define SIGN 0x80000000u
#define EXPONENT 0x7f800000u

INLINE f32 power_of_two(int exponent) { return f32_value((u32)(exponent + 127) << 23); }
INLINE f32 with_sign_of(f32 magnitude, f32 x) { return f32_value(f32_bits(magnitude) | (f32_bits(x) & SIGN)); }

INLINE f32 bf16_value(u16 bits) { return f32_value((u32)bits << 16); }
INLINE u16 bf16_bits(f32 x) { return f32_bits(x) >> 16; }
INLINE f32 bf16_toward_zero(f32 x) { return f32_value((x != x ? 0x7fc00000u : f32_bits(x)) & 0xffff0000u); }
INLINE f32 bf16_round(f32 x) {
    u32 bits = f32_bits(x), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return f32_value((x != x ? 0x7fc00000u : rounded) & 0xffff0000u);
}

/* The rest serves formats with `digits` bits after the point whose least normal number is 2^`least`. */

/* The distance between the format's numbers around `magnitude`. */
INLINE f32 spacing(f32 magnitude, int digits, int least) {
    i32 exponent = f32_bits(magnitude) & EXPONENT;
    return f32_value(MIN(MAX(exponent, (least + 127) << 23), (32 + 127) << 23) - (digits << 23));
}

/* Adding a number whose last place is that distance makes the hardware do the rounding. */
INLINE f32 round_magnitude(f32 magnitude, int digits, int least) {
    f32 large = spacing(magnitude, digits, least) * 0x1p23f;
    return magnitude + large - large;
}

INLINE f32 narrow_toward_zero(f32 x, int digits, int least, f32 largest) {
    f32 magnitude = __builtin_fabsf(x), nearest = round_magnitude(magnitude, digits, least);
    f32 below = nearest > magnitude ? nearest - spacing(magnitude, digits, least) : nearest;
    return with_sign_of(below > largest ? largest : below, x);
}

/* From the bits of a finite number without its sign, and back. */
INLINE f32 narrow_magnitude(u32 bits, int digits, int least) {
    u32 shifted = bits << (23 - digits);
    f32 subnormal = f32_value(shifted + ((least + 127) << 23)) - power_of_two(least);
    return bits < 1u << digits ? subnormal : f32_value(shifted + ((least + 126) << 23));
}

INLINE u32 narrow_magnitude_bits(f32 magnitude, int digits, int least) {
    u32 subnormal = f32_bits(magnitude + power_of_two(least)) - ((least + 127) << 23);
    return (magnitude < power_of_two(least) ? subnormal : f32_bits(magnitude) - ((least + 126) << 23)) >> (23 - digits);
}

INLINE f32 f16_value(u16 bits) {
    u32 magnitude = bits & 0x7fff;
    u32 wide = magnitude >= 0x7c00 ? magnitude << 13 | EXPONENT : f32_bits(narrow_magnitude(magnitude, 10, -14));
    return f32_value(wide | (u32)(bits & 0x8000) << 16);
}
INLINE u16 f16_bits(f32 x) {
    u32 wide = f32_bits(x) & ~SIGN;
    u32 magnitude = wide >= EXPONENT ? wide >> 13 & 0x7fff : narrow_magnitude_bits(f32_value(wide), 10, -14);
    return magnitude | (f32_bits(x) & SIGN) >> 16;
}
INLINE f32 f16_round(f32 x) {
    f32 magnitude = round_magnitude(__builtin_fabsf(x), 10, -14);
    return with_sign_of(magnitude > 65504 ? __builtin_inff() : magnitude, x);
}
INLINE f32 f16_toward_zero(f32 x) { return __builtin_fabsf(x) == __builtin_inff() ? x : narrow_toward_zero(x, 10, -14, 65504); }

/* A GPU saturates when it converts to 8 bits. */
INLINE f32 saturating_round(f32 x, int digits, int least, f32 largest) {
    f32 magnitude = round_magnitude(__builtin_fabsf(x), digits, least);
    return with_sign_of(magnitude > largest ? largest : magnitude, x);
}

INLINE f32 f8E5M2_value(u8 bits) { return f16_value(bits << 8); }
INLINE u8 f8E5M2_bits(f32 x) { return f16_bits(x) >> 8; }
INLINE f32 f8E5M2_round(f32 x) { return saturating_round(x, 2, -14, 57344); }
INLINE f32 f8E5M2_toward_zero(f32 x) { return narrow_toward_zero(x, 2, -14, 57344); }

INLINE f32 f8E4M3FN_value(u8 bits) {
    f32 magnitude = (bits & 0x7f) == 0x7f ? __builtin_nanf("") : narrow_magnitude(bits & 0x7f, 3, -6);
    return f32_value(f32_bits(magnitude) | (u32)(bits & 0x80) << 24);
}
INLINE u8 f8E4M3FN_bits(f32 x) {
    return (x != x ? 0x7f : narrow_magnitude_bits(__builtin_fabsf(x), 3, -6)) | (f32_bits(x) & SIGN) >> 24;
}
INLINE f32 f8E4M3FN_round(f32 x) { return saturating_round(x, 3, -6, 448); }
INLINE f32 f8E4M3FN_toward_zero(f32 x) { return narrow_toward_zero(x, 3, -6, 448); }
