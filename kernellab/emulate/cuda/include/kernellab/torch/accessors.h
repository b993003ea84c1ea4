// A tensor that a kernel can index as `a[i][j]`.
#pragma once

namespace at {

template <class Type> struct DefaultPtrTraits {};
template <class Type> struct RestrictPtrTraits {};

template <class Type, size_t dimensions, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
class GenericPackedTensorAccessor {
public:
    GenericPackedTensorAccessor(const Tensor& tensor) : data_(tensor.data_ptr<Type>()) {
        if (tensor.dim() != dimensions) throw Error(str("TensorAccessor expected ", dimensions, " dims but tensor has ", tensor.dim()));
        for (size_t at = 0; at < dimensions; at++) sizes_[at] = tensor.size(at), strides_[at] = tensor.stride(at);
    }
    KERNELLAB_INLINE GenericPackedTensorAccessor(Type* data, const Index* sizes, const Index* strides) : data_(data) {
        for (size_t at = 0; at < dimensions; at++) sizes_[at] = sizes[at], strides_[at] = strides[at];
    }

    KERNELLAB_INLINE Index size(Index dimension) const { return sizes_[dimension]; }
    KERNELLAB_INLINE Index stride(Index dimension) const { return strides_[dimension]; }
    KERNELLAB_INLINE Type* data() const { return data_; }
    KERNELLAB_INLINE decltype(auto) operator[](Index index) const {
        if constexpr (dimensions == 1) return data_[index * strides_[0]];
        else return GenericPackedTensorAccessor<Type, dimensions - 1, Traits, Index>(data_ + index * strides_[0], sizes_ + 1, strides_ + 1);
    }

private:
    Type* data_;
    Index sizes_[dimensions], strides_[dimensions];
};

template <class Type, size_t dimensions, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<Type, dimensions, Traits, int32_t>;
template <class Type, size_t dimensions, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<Type, dimensions, Traits, int64_t>;

}  // namespace at
