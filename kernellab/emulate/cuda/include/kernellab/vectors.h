// CUDA's vector types. Their alignment is the GPU's, which is how the checker finds misaligned accesses.
#pragma once

#define KERNELLAB_INLINE inline __attribute__((always_inline))

#define KERNELLAB_VECTORS(name, Type) \
    struct name##1 { Type x; }; \
    struct alignas(2 * sizeof(Type)) name##2 { Type x, y; }; \
    struct name##3 { Type x, y, z; }; \
    struct alignas(sizeof(Type) < 4 ? 4 * sizeof(Type) : 16) name##4 { Type x, y, z, w; }; \
    KERNELLAB_INLINE name##1 make_##name##1(Type x) { return {x}; } \
    KERNELLAB_INLINE name##2 make_##name##2(Type x, Type y) { return {x, y}; } \
    KERNELLAB_INLINE name##3 make_##name##3(Type x, Type y, Type z) { return {x, y, z}; } \
    KERNELLAB_INLINE name##4 make_##name##4(Type x, Type y, Type z, Type w) { return {x, y, z, w}; }

KERNELLAB_VECTORS(char, signed char)
KERNELLAB_VECTORS(uchar, unsigned char)
KERNELLAB_VECTORS(short, short)
KERNELLAB_VECTORS(ushort, unsigned short)
KERNELLAB_VECTORS(int, int)
KERNELLAB_VECTORS(uint, unsigned)
KERNELLAB_VECTORS(long, long)
KERNELLAB_VECTORS(ulong, unsigned long)
KERNELLAB_VECTORS(longlong, long long)
KERNELLAB_VECTORS(ulonglong, unsigned long long)
KERNELLAB_VECTORS(float, float)
KERNELLAB_VECTORS(double, double)

struct dim3 {
    unsigned x, y, z;
    KERNELLAB_INLINE constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    KERNELLAB_INLINE constexpr dim3(uint3 sizes) : x(sizes.x), y(sizes.y), z(sizes.z) {}
    KERNELLAB_INLINE constexpr operator uint3() const { return {x, y, z}; }
};
