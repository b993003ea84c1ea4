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

#define DEFINE_DOT(T) \
    typedef T T##_vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)))); \
    \
    INLINE void blocks_##T(const T *a, const T *b, const T *c, T *out, i64 rows, i64 columns, i64 depth, \
                           const int height, const int width) { \
        const int lanes = VECTOR_BYTES / sizeof(T); \
        for (i64 j = 0; j < columns; j += width * lanes) \
            for (i64 i = 0; i < rows; i += height) { \
                T##_vector sums[8][WIDEST]; \
                UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < width; v++) \
                    sums[r][v] = ((const T##_vector *)(c + (i + r) * columns + j))[v]; \
                for (i64 k = 0; k < depth; k++) \
                    UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < width; v++) \
                        sums[r][v] += a[(i + r) * depth + k] * ((const T##_vector *)(b + k * columns + j))[v]; \
                UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < width; v++) \
                    ((T##_vector *)(out + (i + r) * columns + j))[v] = sums[r][v]; \
            } \
    } \
    \
    void kl_dot_##T(const T *a, const T *b, const T *c, T *out, int batch, int rows, int columns, int depth) { \
        const int vectors = columns * sizeof(T) / VECTOR_BYTES; \
        for (; batch--; a += rows * depth, b += depth * columns, c += rows * columns, out += rows * columns) { \
            if (rows >= 4 && vectors >= WIDEST) blocks_##T(a, b, c, out, rows, columns, depth, 4, WIDEST); \
            else if (rows >= 8 && vectors >= 2) blocks_##T(a, b, c, out, rows, columns, depth, 8, 2); \
            else if (rows >= 8 && vectors >= 1) blocks_##T(a, b, c, out, rows, columns, depth, 8, 1); \
            else if (vectors >= 1) blocks_##T(a, b, c, out, rows, columns, depth, 1, 1); \
            else for (int i = 0; i < rows * columns; i++) { \
                T sum = c[i]; \
                for (int k = 0; k < depth; k++) sum += a[i / columns * depth + k] * b[k * columns + i % columns]; \
                out[i] = sum; \
            } \
        } \
    }

DEFINE_DOT(f32)
DEFINE_DOT(f64)
DEFINE_DOT(i32)
