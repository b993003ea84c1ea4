/* tl.dot on row-major tiles: out = a * b + c. A block of the result stays in registers for the whole depth. */

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define WIDEST 4
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#define WIDEST 2
#else
#define VECTOR_BYTES 16
#define WIDEST 2
#endif
#define UNROLLED _Pragma("GCC unroll 8")
#define EACH_SUM UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < width; v++)

/* Defines multiply_NAME for results of type T, from operands of type In, which is as wide. It needs at least a
   vector's worth of columns. ADD(sums, x, row) adds the products of one element of a with a vector of b. */
#define DEFINE_MULTIPLY(NAME, T, In, ADD) \
    typedef T NAME##_sums __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)))); \
    typedef In NAME##_row __attribute__((vector_size(VECTOR_BYTES), aligned(2))); \
    \
    INLINE void blocks_##NAME(const In *a, const In *b, const T *c, T *out, i64 rows, i64 columns, i64 depth, \
                              const int height, const int width) { \
        for (i64 j = 0; j < columns; j += width * VECTOR_BYTES / sizeof(T)) \
            for (i64 i = 0; i < rows; i += height) { \
                NAME##_sums sums[8][WIDEST]; \
                EACH_SUM sums[r][v] = ((const NAME##_sums *)(c + (i + r) * columns + j))[v]; \
                for (i64 k = 0; k < depth; k++) \
                    EACH_SUM sums[r][v] = \
                        ADD(sums[r][v], a[(i + r) * depth + k], ((const NAME##_row *)(b + k * columns + j))[v]); \
                EACH_SUM ((NAME##_sums *)(out + (i + r) * columns + j))[v] = sums[r][v]; \
            } \
    } \
    \
    static void multiply_##NAME(const In *a, const In *b, const T *c, T *out, int rows, int columns, int depth) { \
        const int vectors = columns * sizeof(T) / VECTOR_BYTES; \
        if (rows >= 4 && vectors >= WIDEST) { /* six rows fill the registers, and leave four or twice four over */ \
            const i64 tall = rows - (rows % 6 == 4 ? 4 : 8), done = tall * columns; \
            blocks_##NAME(a, b, c, out, tall, columns, depth, 6, WIDEST); \
            blocks_##NAME(a + tall * depth, b, c + done, out + done, rows - tall, columns, depth, 4, WIDEST); \
        } \
        else if (rows >= 8 && vectors >= 2) blocks_##NAME(a, b, c, out, rows, columns, depth, 8, 2); \
        else if (rows >= 8) blocks_##NAME(a, b, c, out, rows, columns, depth, 8, 1); \
        else blocks_##NAME(a, b, c, out, rows, columns, depth, 1, 1); \
    }

#define ADD_PRODUCTS(sums, x, row) sums + x * row
#define EACH_MATRIX for (; batch--; a += rows * depth, b += depth * columns, c += rows * columns, out += rows * columns)

#define DEFINE_DOT(T) \
    DEFINE_MULTIPLY(T, T, T, ADD_PRODUCTS) \
    void kl_dot_##T(const T *a, const T *b, const T *c, T *out, int batch, int rows, int columns, int depth) { \
        EACH_MATRIX \
            if (columns * sizeof(T) >= VECTOR_BYTES) multiply_##T(a, b, c, out, rows, columns, depth); \
            else for (int i = 0; i < rows * columns; i++) { \
                T sum = c[i]; \
                for (int k = 0; k < depth; k++) sum += a[i / columns * depth + k] * b[k * columns + i % columns]; \
                out[i] = sum; \
            } \
    }

DEFINE_DOT(f32)
DEFINE_DOT(f64)
DEFINE_DOT(i32)

#ifdef __AVX512BF16__
/* One instruction takes two steps along the depth, from pairs of bfloat16 in 32 bits. */
#include <immintrin.h>
#define ADD_PAIRS(sums, x, row) _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(x), (__m512bh)row)
DEFINE_MULTIPLY(pairs, f32, u32, ADD_PAIRS)
#endif

void kl_dot_bf16(const u16 *a, const u16 *b, const f32 *c, f32 *out, int batch, int rows, int columns, int depth,
                 f32 *spare) {
    u32 *wide_b = (u32 *)spare, *wide_a = wide_b + depth * columns;
    EACH_MATRIX {
#ifdef __AVX512BF16__
        if (depth >= 2 && columns >= 16) {
            for (i64 k = 0; k < depth; k += 2)
                for (i64 j = 0; j < columns; j += 16)
                    INDEPENDENT for (i64 lane = j; lane < j + 16; lane++)
                        wide_b[k / 2 * columns + lane] = b[k * columns + lane] | (u32)b[(k + 1) * columns + lane] << 16;
            multiply_pairs((const u32 *)a, wide_b, c, out, rows, columns, depth / 2);
            continue;
        }
#endif
        INDEPENDENT for (i64 i = 0; i < rows * depth; i++) wide_a[i] = (u32)a[i] << 16;
        INDEPENDENT for (i64 i = 0; i < depth * columns; i++) wide_b[i] = (u32)b[i] << 16;
        kl_dot_f32((f32 *)wide_a, (f32 *)wide_b, c, out, 1, rows, columns, depth);
    }
}
