// Tensor cores. Which lane holds which element is unspecified in CUDA, and here it is not what a GPU does.
#pragma once

#include "narrow_floats.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int m, int n, int k, class Type, class Layout = void> struct fragment {
    using element_type = Type;
    using storage_element_type = std::conditional_t<std::is_same_v<Type, precision::tf32>, float, Type>;
    static constexpr int rows = std::is_same_v<Use, matrix_b> ? k : m, columns = std::is_same_v<Use, matrix_a> ? k : n;
    static constexpr int num_elements = rows * columns / 32, num_storage_elements = num_elements;
    static_assert(m * k <= 512 && k * n <= 512 && num_elements > 0, "wmma has no fragments of this shape");

    storage_element_type x[num_elements];

    static kernellab::Tile tile(unsigned leading_dimension, bool is_row_major) {
        return {rows, columns, sizeof(storage_element_type), leading_dimension, is_row_major};
    }
    KERNELLAB_INLINE void widen(double* values) const {
        for (int at = 0; at < num_elements; at++) {
            if constexpr (std::is_same_v<Type, precision::tf32>) values[at] = __uint_as_float(__float_as_uint(x[at]) & ~0x1fffu);
            else values[at] = x[at];
        }
    }
};

KERNELLAB_INLINE float __float_to_tf32(float x) { return x != x ? x : __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }

template <class Fragment> KERNELLAB_INLINE void fill_fragment(Fragment& fragment, typename Fragment::storage_element_type value) {
    for (auto& element : fragment.x) element = value;
}

template <class Use, int m, int n, int k, class Type, class Layout> requires(!std::is_void_v<Layout>)
KERNELLAB_INLINE void load_matrix_sync(fragment<Use, m, n, k, Type, Layout>& to,
                                       const typename fragment<Use, m, n, k, Type, Layout>::storage_element_type* from, unsigned leading_dimension) {
    kernellab::load_tile(to.x, from, to.tile(leading_dimension, std::is_same_v<Layout, row_major>));
}

template <int m, int n, int k, class Type>
KERNELLAB_INLINE void load_matrix_sync(fragment<accumulator, m, n, k, Type>& to, const Type* from, unsigned leading_dimension, layout_t layout) {
    kernellab::load_tile(to.x, from, to.tile(leading_dimension, layout == mem_row_major));
}

template <int m, int n, int k, class Type>
KERNELLAB_INLINE void store_matrix_sync(Type* to, const fragment<accumulator, m, n, k, Type>& from, unsigned leading_dimension, layout_t layout) {
    kernellab::store_tile(to, from.x, from.tile(leading_dimension, layout == mem_row_major));
}

template <int m, int n, int k, class Result, class Operand, class LayoutA, class LayoutB, class Addend>
KERNELLAB_INLINE void mma_sync(fragment<accumulator, m, n, k, Result>& result, const fragment<matrix_a, m, n, k, Operand, LayoutA>& a,
                               const fragment<matrix_b, m, n, k, Operand, LayoutB>& b, const fragment<accumulator, m, n, k, Addend>& c,
                               bool saturate = false) {
    double wide_a[m * k / 32], wide_b[k * n / 32], sums[m * n / 32];
    a.widen(wide_a), b.widen(wide_b), c.widen(sums);
    kernellab::multiply_tiles(sums, wide_a, wide_b, m, n, k);
    for (int at = 0; at < m * n / 32; at++) {
        if constexpr (std::is_integral_v<Result>) result.x[at] = saturate ? kernellab::clamped<Result>(sums[at]) : Result(int64_t(sums[at]));
        else result.x[at] = Result(sums[at]);
    }
}

}  // namespace nvcuda::wmma
