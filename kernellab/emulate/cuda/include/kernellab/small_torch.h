// What the wrappers around kernels use of torch's C++. Tensors live in Python, where extension.py does the operations.
//
// headers.py cuts this file at each line that names a header of torch's. Every small header has the first section. It
// also writes kernellab_wanted.h, with the operators and the heavier headers that a program mentions.

// <c10/util/Exception.h>
#include <bits/stl_algobase.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <exception>
#include <initializer_list>
#include <limits>
#include <type_traits>
#include <utility>

#include <kernellab_wanted.h>

#ifdef __CUDACC__
#include <cuda.h>
#define C10_HOST_DEVICE __host__ __device__
#else
#define C10_HOST_DEVICE
#endif
#define C10_WARP_SIZE 32
#define CUDA_KERNEL_ASSERT(condition) assert(condition)

extern "C" long kernellab_ask(const char* name, const long* arguments);
extern "C" void kernellab_append(char** text, const char* format, ...);
extern "C" void kernellab_register(const char* kind, const void* address, const char* name, long unit);

namespace at {
class Tensor;
namespace cuda {}
}  // namespace at
namespace c10::cuda {}

namespace kernellab {

template <class T> concept Sequence = requires(const T& items) { items.begin() != items.end(); } && !requires(const T& text) { text.c_str(); };
template <class T> concept Optional = requires(const T& maybe) { maybe.has_value(); *maybe; };
template <class T> concept Tuple = requires { std::tuple_size<T>::value; } && !Sequence<T>;
template <class T> concept Known = requires(const T& value, char** json) { value.kernellab_write(json); };

// An argument of a request, as JSON.
struct Value {
    char* json = nullptr;

    Value() {}
    Value(const Value& other) { add(other); }
    Value& operator=(const Value&) = delete;
    ~Value() { free(json); }

    Value(const char* text) {
        kernellab_append(&json, "{\"text\":\"");
        for (; *text; text++) kernellab_append(&json, "%02x", *text & 255);
        kernellab_append(&json, "\"}");
    }
    template <class T> requires requires(const T& text) { text.c_str(); } Value(const T& text) : Value(text.c_str()) {}
    template <class T> requires std::is_arithmetic_v<T> Value(T number) {
        if constexpr (std::is_same_v<T, bool>) kernellab_append(&json, number ? "true" : "false");
        else if constexpr (std::is_integral_v<T>) kernellab_append(&json, "%ld", long(number));
        else kernellab_append(&json, "{\"float\":\"%a\"}", double(number));
    }
    template <class T> requires std::is_enum_v<T> Value(T value) { kernellab_append(&json, "{\"%s\":%d}", kernellab_name(value), int(value)); }
    template <Known T> Value(const T& value) { value.kernellab_write(&json); }
    template <Optional T> Value(const T& maybe) { if (maybe.has_value()) add(*maybe); }
    template <Sequence T> Value(const T& items) { list(items); }
    template <Tuple T> Value(const T& items) {
        using std::get;
        kernellab_append(&json, "{\"tuple\":");
        [&]<size_t... at>(std::index_sequence<at...>) { list(std::initializer_list<Value>{Value(get<at>(items))...}); }(std::make_index_sequence<std::tuple_size<T>::value>());
        kernellab_append(&json, "}");
    }
    Value(std::initializer_list<Value> items) { list(items); }
#ifdef KERNELLAB_HAS_optional
    Value(std::nullopt_t) {}
#endif

    void add(const Value& other) { kernellab_append(&json, "%s", other.json ? other.json : "null"); }
    template <class Items> void list(const Items& items) {
        int count = 0;
        kernellab_append(&json, "[");
        for (const auto& item : items) kernellab_append(&json, count++ ? "," : ""), add(item);
        kernellab_append(&json, "]");
    }
};

template <class T> Value printed(const T& part) {
    if constexpr (std::is_same_v<T, char>) { char text[] = {part, 0}; return Value(text); }
    else if constexpr (std::is_constructible_v<Value, const T&>) return Value(part);
    else return Value("…");
}

}  // namespace kernellab

namespace c10 {
class Error : public std::exception {
public:
    explicit Error(const char* message) { snprintf(message_, sizeof message_, "%s", message); }
    const char* what() const noexcept override { return message_; }

private:
    char message_[2000];
};
}  // namespace c10

namespace kernellab {

// The answer to a request: whole numbers, which stay valid until the next one.
class Reply {
public:
    Reply(const char* kind, std::initializer_list<Value> parts) {
        Value request;
        kernellab_append(&request.json, "[\"%s\",", kind), request.list(parts), kernellab_append(&request.json, "]");
        long json = long(request.json);
        static const int64_t after_a_fault[8] = {};
        words_ = (const int64_t*)kernellab_ask("torch", &json);
        if (uintptr_t(words_) < 4096) words_ = after_a_fault;
        if (int64_t message = next()) throw c10::Error((const char*)message);
    }
    int64_t next() { return *words_++; }

    template <class T> T read() {
        if constexpr (std::is_same_v<T, const char*>) return (const char*)next();
        else if constexpr (std::is_arithmetic_v<T>) {
            if (!next()) return T(next());
            double number;
            return memcpy(&number, words_++, sizeof number), T(number);
        } else if constexpr (Tuple<T>) {
            return [&]<size_t... at>(std::index_sequence<at...>) { return T{read<std::tuple_element_t<at, T>>()...}; }(std::make_index_sequence<std::tuple_size<T>::value>());
        } else if constexpr (Sequence<T>) {
            T items;
            for (int64_t left = next(); left; left--) items.push_back(read<typename T::value_type>());
            return items;
        } else return T(*this);
    }

private:
    const int64_t* words_;
};

template <class Result> Result operate(const char* name, std::initializer_list<Value> arguments) { return Reply("operate", {name, Value(arguments)}).read<Result>(); }
template <class... Parts> const char* joined(const Parts&... parts) { return Reply("join", {printed(parts)...}).read<const char*>(); }

}  // namespace kernellab

#define TORCH_CHECK(condition, ...) \
    if (!(condition)) throw ::c10::Error(::kernellab::joined(__VA_OPT__(true ? "" :) "Expected " #condition " to be true, but got false." __VA_OPT__(,) __VA_ARGS__, \
                                                             " (" __FILE__ ", line ", __LINE__, ")"))
#define TORCH_CHECK_VALUE TORCH_CHECK
#define TORCH_CHECK_TYPE TORCH_CHECK
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define AT_ASSERTM TORCH_CHECK
#define AT_ASSERT TORCH_CHECK
#define AT_ERROR(...) throw ::c10::Error(::kernellab::joined(__VA_ARGS__))
#define TORCH_CHECK_EQ(a, b) TORCH_CHECK((a) == (b))
#define TORCH_CHECK_NE(a, b) TORCH_CHECK((a) != (b))
#define TORCH_CHECK_LE(a, b) TORCH_CHECK((a) <= (b))
#define TORCH_CHECK_LT(a, b) TORCH_CHECK((a) < (b))
#define TORCH_CHECK_GE(a, b) TORCH_CHECK((a) >= (b))
#define TORCH_CHECK_GT(a, b) TORCH_CHECK((a) > (b))
#define TORCH_WARN(...) fprintf(stderr, "%s\n", ::kernellab::joined(__VA_ARGS__))

namespace c10 {

#ifdef KERNELLAB_HAS_optional
using std::nullopt;
using std::optional;
#endif

// As in torch, these convert to and from float, and arithmetic between two of a kind, or with an integer, keeps the kind.
#define KERNELLAB_ARITHMETIC(Type, sign) \
    C10_HOST_DEVICE friend Type operator sign(const Type& a, const Type& b) { return float(a) sign float(b); } \
    C10_HOST_DEVICE friend Type& operator sign##=(Type& a, const Type& b) { return a = a sign b; } \
    template <class T> requires std::is_arithmetic_v<T> C10_HOST_DEVICE friend Mixed<T, Type> operator sign(Type a, T b) { return Mixed<T, float>(a) sign Mixed<T, Type>(b); } \
    template <class T> requires std::is_arithmetic_v<T> C10_HOST_DEVICE friend Mixed<T, Type> operator sign(T a, Type b) { return Mixed<T, Type>(a) sign Mixed<T, float>(b); }
#define KERNELLAB_NARROW(Type, Native, Bits, narrowed, widened) \
    struct Type { \
        Bits x; \
        Type() = default; \
        C10_HOST_DEVICE Type(float value) : Type(narrowed(value)) {} \
        template <class T> requires std::is_same_v<T, Native> C10_HOST_DEVICE Type(const T& value) : x(*(const Bits*)&value) {} \
        C10_HOST_DEVICE operator float() const { return widened(*(const Native*)&x); } \
        C10_HOST_DEVICE operator Native() const { return *(const Native*)&x; } \
        C10_HOST_DEVICE Type operator-() const { return -float(*this); } \
        KERNELLAB_ARITHMETIC(Type, +) KERNELLAB_ARITHMETIC(Type, -) KERNELLAB_ARITHMETIC(Type, *) KERNELLAB_ARITHMETIC(Type, /) \
    };
template <class Other, class Narrow> using Mixed = std::conditional_t<std::is_integral_v<Other>, Narrow, Other>;

#ifdef KERNELLAB_HAS_cuda_fp16
KERNELLAB_NARROW(Half, __half, uint16_t, __float2half, __half2float)
#else
struct Half { uint16_t x; };
#endif
#ifdef KERNELLAB_HAS_cuda_bf16
KERNELLAB_NARROW(BFloat16, __nv_bfloat16, uint16_t, __float2bfloat16, __bfloat162float)
#else
struct BFloat16 { uint16_t x; };
#endif
#ifdef KERNELLAB_HAS_cuda_fp8
KERNELLAB_NARROW(Float8_e4m3fn, __nv_fp8_e4m3, uint8_t, __nv_fp8_e4m3, float)
KERNELLAB_NARROW(Float8_e5m2, __nv_fp8_e5m2, uint8_t, __nv_fp8_e5m2, float)
#else
struct Float8_e4m3fn { uint8_t x; };
struct Float8_e5m2 { uint8_t x; };
#endif
struct Float4_e2m1fn_x2 { uint8_t x; };
#ifdef __CUDACC__
template <class T> requires(sizeof(T::x) == 2) __device__ T __ldg(const T* pointer) { T value; return value.x = ::__ldg(&pointer->x), value; }
#endif

// In the order of DTYPES in extension.py.
#define KERNELLAB_DTYPES(each) \
    each(Byte, uint8_t) each(Char, int8_t) each(Short, int16_t) each(Int, int32_t) each(Long, int64_t) each(Half, c10::Half) \
    each(Float, float) each(Double, double) each(Bool, bool) each(BFloat16, c10::BFloat16) each(Float8_e4m3fn, c10::Float8_e4m3fn) \
    each(Float8_e5m2, c10::Float8_e5m2) each(Float4_e2m1fn_x2, c10::Float4_e2m1fn_x2) each(UInt16, uint16_t) each(UInt32, uint32_t) each(UInt64, uint64_t)
#define KERNELLAB_ENUMERATOR(name, Type) name,
#define KERNELLAB_NAME(name, Type) #name,
#define KERNELLAB_SIZE(name, Type) sizeof(Type),
#define KERNELLAB_DTYPE(name, Type) \
    constexpr ScalarType k##name = ScalarType::name; \
    template <> struct CppTypeToScalarType<Type> { static constexpr ScalarType value = k##name; }; \
    template <> struct ScalarTypeToCppType<k##name> { using type = Type; };

enum class ScalarType : int8_t { KERNELLAB_DTYPES(KERNELLAB_ENUMERATOR) };
template <class Type> struct CppTypeToScalarType;
template <ScalarType> struct ScalarTypeToCppType;
KERNELLAB_DTYPES(KERNELLAB_DTYPE)
inline const char* toString(ScalarType type) { static const char* names[] = {KERNELLAB_DTYPES(KERNELLAB_NAME)}; return names[int(type)]; }
inline size_t elementSize(ScalarType type) { static const size_t sizes[] = {KERNELLAB_DTYPES(KERNELLAB_SIZE)}; return sizes[int(type)]; }

enum class DeviceType : int8_t { CPU, CUDA };
enum class Layout : int8_t { Strided };
enum class MemoryFormat : int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
inline const char* kernellab_name(ScalarType) { return "dtype"; }
inline const char* kernellab_name(DeviceType) { return "device"; }
inline const char* kernellab_name(Layout) { return "layout"; }
inline const char* kernellab_name(MemoryFormat) { return "memory_format"; }
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA;
constexpr Layout kStrided = Layout::Strided;
using DeviceIndex = int8_t;

class Device {
public:
    Device(DeviceType type, DeviceIndex = -1) : type_(type) {}
    Device(const char* name) : type_(strcmp(name, "cpu") ? kCUDA : kCPU) {}
    DeviceType type() const { return type_; }
    DeviceIndex index() const { return is_cuda() ? 0 : -1; }
    bool is_cuda() const { return type_ == kCUDA; }
    bool is_cpu() const { return type_ == kCPU; }
    bool operator==(const Device&) const = default;
    void kernellab_write(char** json) const { kernellab_append(json, "{\"device\":%d}", int(type_)); }

private:
    DeviceType type_;
};

// -1 is what has not been said.
struct TensorOptions {
    int stated_dtype = -1, stated_device = -1, stated_format = -1;

    TensorOptions() = default;
    TensorOptions(ScalarType dtype) : stated_dtype(int(dtype)) {}
    TensorOptions(Device device) : stated_device(device.is_cuda()) {}
    TensorOptions(DeviceType device) : stated_device(int(device)) {}

    TensorOptions dtype(ScalarType dtype) const { auto changed = *this; return changed.stated_dtype = int(dtype), changed; }
    TensorOptions device(Device device) const { auto changed = *this; return changed.stated_device = device.is_cuda(), changed; }
    TensorOptions device(DeviceType type, DeviceIndex) const { return device(type); }
    TensorOptions memory_format(MemoryFormat format) const { auto changed = *this; return changed.stated_format = int(format), changed; }
    TensorOptions layout(Layout) const { return *this; }
    TensorOptions requires_grad(bool) const { return *this; }
    ScalarType dtype() const { return stated_dtype < 0 ? kFloat : ScalarType(stated_dtype); }
    Device device() const { return stated_device > 0 ? kCUDA : kCPU; }
    void kernellab_write(char** json) const { kernellab_append(json, "{\"dtype\":%d,\"device\":%d,\"memory_format\":%d}", stated_dtype, stated_device, stated_format); }
};
inline TensorOptions dtype(ScalarType dtype) { return dtype; }
template <class Type> TensorOptions dtype() { return CppTypeToScalarType<Type>::value; }
inline TensorOptions device(Device device) { return device; }

// Unlike torch's, it owns its numbers.
class IntArrayRef {
public:
    using value_type = int64_t;
    IntArrayRef() = default;
    IntArrayRef(int64_t size) { push_back(size); }
    IntArrayRef(const int64_t* sizes, size_t count) { while (count--) push_back(*sizes++); }
    IntArrayRef(std::initializer_list<int64_t> sizes) : IntArrayRef(sizes.begin(), sizes.size()) {}
    template <kernellab::Sequence T> IntArrayRef(const T& sizes) : IntArrayRef(sizes.data(), sizes.size()) {}

    void push_back(int64_t size) { TORCH_CHECK(count_ < 32, "too many dimensions"); sizes_[count_++] = size; }
    const int64_t* data() const { return sizes_; }
    const int64_t* begin() const { return sizes_; }
    const int64_t* end() const { return sizes_ + count_; }
    size_t size() const { return count_; }
    bool empty() const { return !count_; }
    const int64_t& operator[](size_t at) const { return sizes_[at]; }
    int64_t front() const { return sizes_[0]; }
    int64_t back() const { return end()[-1]; }
    IntArrayRef slice(size_t start, size_t count = SIZE_MAX) const { return IntArrayRef(sizes_ + start, std::min(count, count_ - start)); }
    bool equals(const IntArrayRef& other) const { return count_ == other.count_ && !memcmp(sizes_, other.sizes_, 8 * count_); }
    friend bool operator==(const IntArrayRef& one, const IntArrayRef& other) { return one.equals(other); }
#ifdef KERNELLAB_HAS_vector
    std::vector<int64_t> vec() const { return {begin(), end()}; }
#endif

private:
    int64_t sizes_[32];
    size_t count_ = 0;
};

struct DeviceGuard {
    DeviceGuard() = default;
    template <class Place> explicit DeviceGuard(const Place&) {}
};
using OptionalDeviceGuard = DeviceGuard;

#ifdef KERNELLAB_HAS_iostream
template <class T> requires(kernellab::Known<T> || std::is_same_v<T, IntArrayRef> || std::is_same_v<T, ScalarType>)
std::ostream& operator<<(std::ostream& out, const T& value) { return out << kernellab::joined(value); }
#endif

}  // namespace c10

namespace at { using namespace c10; }

#define KERNELLAB_LIMITS(Type, largest, least, step) \
    template <> struct std::numeric_limits<Type> { \
        static constexpr bool is_specialized = true, has_infinity = true; \
        C10_HOST_DEVICE static Type max() { return largest; } \
        C10_HOST_DEVICE static Type lowest() { return -largest; } \
        C10_HOST_DEVICE static Type min() { return least; } \
        C10_HOST_DEVICE static Type epsilon() { return step; } \
        C10_HOST_DEVICE static Type infinity() { return INFINITY; } \
        C10_HOST_DEVICE static Type quiet_NaN() { return NAN; } \
    };
#ifdef KERNELLAB_HAS_cuda_fp16
KERNELLAB_LIMITS(c10::Half, 65504.f, 0x1p-14f, 0x1p-10f)
#endif
#ifdef KERNELLAB_HAS_cuda_bf16
KERNELLAB_LIMITS(c10::BFloat16, 0x1.fep127f, 0x1p-126f, 0x1p-7f)
#endif

// <ATen/core/TensorBody.h>
namespace at {

template <class Type> struct DefaultPtrTraits {};
template <class Type> struct RestrictPtrTraits {};

// A tensor that a kernel can index as `a[i][j]`.
template <class Type, size_t dimensions, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
class GenericPackedTensorAccessor {
public:
    template <class Size> C10_HOST_DEVICE GenericPackedTensorAccessor(Type* data, const Size* sizes, const Size* strides) : data_(data) {
        for (size_t at = 0; at < dimensions; at++) sizes_[at] = sizes[at], strides_[at] = strides[at];
    }
    C10_HOST_DEVICE Index size(Index dimension) const { return sizes_[dimension]; }
    C10_HOST_DEVICE Index stride(Index dimension) const { return strides_[dimension]; }
    C10_HOST_DEVICE Type* data() const { return data_; }
    C10_HOST_DEVICE decltype(auto) operator[](Index index) const {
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

struct DeprecatedTypeProperties {
    ScalarType dtype;
    bool is_on_gpu;
    bool is_cuda() const { return is_on_gpu; }
    ScalarType scalarType() const { return dtype; }
};

struct Scalar {
    double value;
    template <class Number> Number to() const { return value; }
    int toInt() const { return value; }
    int64_t toLong() const { return value; }
    float toFloat() const { return value; }
    double toDouble() const { return value; }
};

class Tensor {
public:
    using Value = kernellab::Value;

    Tensor() = default;
    explicit Tensor(kernellab::Reply& reply) {
        if (int64_t handle = reply.next()) fields_ = new Fields{1, handle, (void*)reply.next(), ScalarType(reply.next()), bool(reply.next()), reply.read<IntArrayRef>(), reply.read<IntArrayRef>()};
    }
    Tensor(const Tensor& other) : fields_(other.fields_) { if (fields_) fields_->users++; }
    Tensor& operator=(Tensor other) & { return std::swap(fields_, other.fields_), *this; }
    void operator=(Value source) && { kernellab::operate<Tensor>("assign", {*this, source}); }  // as in torch, it writes through a view
    ~Tensor() {
        if (!fields_ || --fields_->users) return;
        long handle = fields_->handle;
        delete fields_;
        try { kernellab_ask("release", &handle); } catch (...) {}
    }

    bool defined() const { return fields_; }
    bool requires_grad() const { return false; }
    const IntArrayRef& sizes() const { return fields().sizes; }
    const IntArrayRef& strides() const { return fields().strides; }
    int64_t dim() const { return sizes().size(); }
    int64_t ndimension() const { return dim(); }
    int64_t size(int64_t dimension) const { return sizes()[wrapped(dimension)]; }
    int64_t stride(int64_t dimension) const { return strides()[wrapped(dimension)]; }
    int64_t numel() const { int64_t count = 1; for (int64_t size : sizes()) count *= size; return defined() ? count : 0; }
    ScalarType scalar_type() const { return fields().dtype; }
    ScalarType dtype() const { return scalar_type(); }
    DeprecatedTypeProperties type() const { return {dtype(), is_cuda()}; }
    int64_t element_size() const { return elementSize(dtype()); }
    int64_t itemsize() const { return element_size(); }
    size_t nbytes() const { return numel() * element_size(); }
    bool is_floating_point() const { return dtype() >= kHalf && dtype() != kBool && dtype() < kUInt16; }
    bool is_cuda() const { return defined() && fields_->is_on_gpu; }
    bool is_cpu() const { return !is_cuda(); }
    Device device() const { return is_cuda() ? kCUDA : kCPU; }
    int64_t get_device() const { return device().index(); }
    Layout layout() const { return kStrided; }
    TensorOptions options() const { return TensorOptions(dtype()).device(device()); }
    bool is_contiguous(MemoryFormat format = {}) const { return kernellab::operate<bool>("is_contiguous", {*this, format}); }

    void* data_ptr() const { return fields().data; }
    void* mutable_data_ptr() const { return data_ptr(); }
    const void* const_data_ptr() const { return data_ptr(); }
    template <class Element> Element* data_ptr() const {
        constexpr ScalarType wanted = CppTypeToScalarType<std::remove_const_t<Element>>::value;
        if (wanted != dtype()) AT_ERROR("expected scalar type ", wanted, " but found ", dtype());
        return (Element*)data_ptr();
    }
    template <class Element> Element* data() const { return data_ptr<Element>(); }
    template <class Element> Element* mutable_data_ptr() const { return data_ptr<Element>(); }
    template <class Element> const Element* const_data_ptr() const { return data_ptr<Element>(); }
    template <class Number> Number item() const { return kernellab::operate<std::conditional_t<std::is_class_v<Number>, float, Number>>("item", {*this}); }
    Scalar item() const { return {item<double>()}; }

    template <class Element, size_t dimensions, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
    GenericPackedTensorAccessor<Element, dimensions, Traits, Index> accessor() const {
        TORCH_CHECK(dim() == dimensions, "TensorAccessor expected ", dimensions, " dims but tensor has ", dim());
        return {data_ptr<Element>(), sizes().data(), strides().data()};
    }
    template <class Element, size_t dimensions, template <class> class Traits = DefaultPtrTraits>
    auto packed_accessor32() const { return accessor<Element, dimensions, Traits, int32_t>(); }
    template <class Element, size_t dimensions, template <class> class Traits = DefaultPtrTraits>
    auto packed_accessor64() const { return accessor<Element, dimensions, Traits, int64_t>(); }

    Tensor to(Value a, Value b = {}, Value c = {}, Value d = {}) const { return kernellab::operate<Tensor>("to", {*this, a, b, c, d}); }
    Tensor toType(ScalarType dtype) const { return to(dtype); }
    Tensor type_as(const Tensor& other) const { return to(other); }
    Tensor cpu() const { return to(kCPU); }
    Tensor cuda() const { return to(kCUDA); }
    Tensor operator[](int64_t index) const { return kernellab::operate<Tensor>("select", {*this, 0, index}); }
    Tensor operator-() const { return kernellab::operate<Tensor>("neg", {*this}); }
    KERNELLAB_METHODS

    // After an operation in place, which may have changed its shape.
    Tensor& become(const Tensor& result) const { return std::swap(*fields_, *result.fields_), std::swap(fields_->users, result.fields_->users), const_cast<Tensor&>(*this); }
    void kernellab_write(char** json) const { kernellab_append(json, defined() ? "{\"tensor\":%ld}" : "null", defined() ? fields_->handle : 0); }

private:
    struct Fields {
        int64_t users, handle;
        void* data;
        ScalarType dtype;
        bool is_on_gpu;
        IntArrayRef sizes, strides;
    };
    const Fields& fields() const { return fields_ ? *fields_ : throw Error("the tensor is undefined"); }
    int64_t wrapped(int64_t dimension) const {
        if (dimension < -dim() || dimension >= dim()) AT_ERROR("dimension ", dimension, " is out of range for a tensor of shape ", sizes());
        return dimension < 0 ? dimension + dim() : dimension;
    }
    Fields* fields_ = nullptr;
};

KERNELLAB_FUNCTIONS
inline Device device_of(const Tensor& tensor) { return tensor.device(); }
struct NoGradGuard {};

#define KERNELLAB_OPERATOR(sign, name) \
    template <class A, class B> requires(std::is_same_v<A, Tensor> || (std::is_arithmetic_v<A> && std::is_same_v<B, Tensor>)) \
    Tensor operator sign(const A& a, const B& b) { return kernellab::operate<Tensor>("operator", {#name, a, b}); }
#define KERNELLAB_UPDATE(sign, name) \
    KERNELLAB_OPERATOR(sign, name) inline Tensor& operator sign##=(const Tensor& a, Tensor::Value b) { return a.become(kernellab::operate<Tensor>("operator", {"i" #name, a, b})); }
KERNELLAB_UPDATE(+, add) KERNELLAB_UPDATE(-, sub) KERNELLAB_UPDATE(*, mul) KERNELLAB_UPDATE(/, truediv)
KERNELLAB_OPERATOR(<, lt) KERNELLAB_OPERATOR(<=, le) KERNELLAB_OPERATOR(>, gt) KERNELLAB_OPERATOR(>=, ge)
#undef KERNELLAB_OPERATOR

}  // namespace at

// <torch/types.h>
namespace torch {
using namespace at;
using Dtype = ScalarType;
constexpr ScalarType kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong, kFloat16 = kHalf, kFloat32 = kFloat,
                     kFloat64 = kDouble, kF16 = kHalf, kF32 = kFloat, kF64 = kDouble, kI32 = kInt, kI64 = kLong, kU8 = kByte;
}  // namespace torch

// <torch/cuda.h>
namespace torch::cuda {
inline void synchronize(int = -1) {}
inline bool is_available() { return true; }
}  // namespace torch::cuda

// <ATen/Dispatch.h>
#define AT_DISPATCH_SWITCH(dtype, name, ...) \
    [&] { \
        switch (::c10::ScalarType kernellab_dtype = dtype) { \
            __VA_ARGS__ \
            default: AT_ERROR('"', name, "\" not implemented for '", kernellab_dtype, "'"); \
        } \
    }()
#define KERNELLAB_CASE(dtype, alias, ...) case dtype: { using alias = typename ::c10::ScalarTypeToCppType<dtype>::type; return __VA_ARGS__(); }
#define AT_DISPATCH_CASE(dtype, ...) KERNELLAB_CASE(dtype, scalar_t, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES(...) AT_DISPATCH_CASE(::at::kDouble, __VA_ARGS__) AT_DISPATCH_CASE(::at::kFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(...) AT_DISPATCH_CASE(::at::kHalf, __VA_ARGS__) AT_DISPATCH_CASE(::at::kBFloat16, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...) \
    AT_DISPATCH_CASE(::at::kByte, __VA_ARGS__) AT_DISPATCH_CASE(::at::kChar, __VA_ARGS__) AT_DISPATCH_CASE(::at::kShort, __VA_ARGS__) \
    AT_DISPATCH_CASE(::at::kInt, __VA_ARGS__) AT_DISPATCH_CASE(::at::kLong, __VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__)

#define KERNELLAB_DISPATCH(types, dtype, name, ...) AT_DISPATCH_SWITCH(dtype, name, AT_DISPATCH_CASE_##types(__VA_ARGS__))
#define KERNELLAB_DISPATCH_AND(types, a, dtype, name, ...) \
    AT_DISPATCH_SWITCH(dtype, name, AT_DISPATCH_CASE_##types(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__))
#define KERNELLAB_DISPATCH_AND2(types, a, b, dtype, name, ...) \
    AT_DISPATCH_SWITCH(dtype, name, AT_DISPATCH_CASE_##types(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__) AT_DISPATCH_CASE(b, __VA_ARGS__))

#define AT_DISPATCH_INDEX_TYPES(dtype, name, ...) AT_DISPATCH_SWITCH(dtype, name, KERNELLAB_CASE(::at::kInt, index_t, __VA_ARGS__) KERNELLAB_CASE(::at::kLong, index_t, __VA_ARGS__))
#define AT_DISPATCH_FLOATING_TYPES(...) KERNELLAB_DISPATCH(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(...) KERNELLAB_DISPATCH(REDUCED_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) KERNELLAB_DISPATCH(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) KERNELLAB_DISPATCH(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) KERNELLAB_DISPATCH_AND(FLOATING_TYPES, ::at::kHalf, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) KERNELLAB_DISPATCH_AND(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) KERNELLAB_DISPATCH_AND2(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) KERNELLAB_DISPATCH_AND(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) KERNELLAB_DISPATCH_AND2(ALL_TYPES, __VA_ARGS__)

// <ATen/core/function_schema.h> Offering functions to Python.
namespace kernellab {

// Python hands over a call's arguments one by one, and the items of a list after its length.
template <class T> T next_argument() {
    if constexpr (std::is_arithmetic_v<T>) return Reply("next", {std::is_floating_point_v<T> ? "float" : "integer"}).read<T>();
    else if constexpr (std::is_same_v<T, c10::ScalarType>) return T(Reply("next", {"dtype"}).read<int>());
    else if constexpr (std::is_same_v<T, at::Tensor>) return Reply("next", {"tensor"}).read<T>();
    else if constexpr (Optional<T>) return Reply("next", {"optional"}).read<bool>() ? T(next_argument<typename T::value_type>()) : T();
    else if constexpr (Sequence<T>) {
        T items;
        for (int left = Reply("next", {"list"}).read<int>(); left; left--) items.push_back(next_argument<typename T::value_type>());
        return items;
    } else return T(Reply("next", {"string"}).read<const char*>());
}

template <class... Parameters> struct Call {
    template <class Function, class... Read> static void with(Function& function, Read&... read) {
        if constexpr (std::is_void_v<decltype(function(read...))>) function(read...);
        else Reply("return", {Value(function(read...))});
    }
};
template <class First, class... Rest> struct Call<First, Rest...> {
    template <class Function, class... Read> static void with(Function& function, Read&... read) {
        auto value = next_argument<std::decay_t<First>>();
        Call<Rest...>::with(function, read..., value);
    }
};

template <class Function> struct Signature : Signature<decltype(&Function::operator())> {};
template <class Result, class... Parameters> struct Signature<Result (*)(Parameters...)> : Call<Parameters...> { static constexpr int count = sizeof...(Parameters); };
template <class Result, class Owner, class... Parameters> struct Signature<Result (Owner::*)(Parameters...) const> : Signature<Result (*)(Parameters...)> {};

template <class Function, class... Notes> void offer(const char* kind, const char* name, Function function, const Notes&... notes) {
    void (*call)(void*) = [](void* kept) { Signature<Function>::with(*(Function*)kept); };
    Reply(kind, {name, long(call), long(new Function(function)), Signature<Function>::count, printed(notes)...});
}

#define KERNELLAB_JOIN(a, b) a##b
#define KERNELLAB_DEFINER(number, Type, variable, ...) \
    static void KERNELLAB_JOIN(kernellab_define_, number)(Type&); \
    static const bool KERNELLAB_JOIN(kernellab_is_known_, number) = (kernellab_register("definer", (void*)+[](void*) { \
        Type target{__VA_ARGS__}; \
        KERNELLAB_JOIN(kernellab_define_, number)(target); \
    }, "", 0), true); \
    static void KERNELLAB_JOIN(kernellab_define_, number)(Type& variable)

}  // namespace kernellab

// <torch/library.h>
namespace torch {
struct Library {
    const char *space, *key;
    Library& def(const char* schema) { return kernellab::Reply("define_operator", {space, schema}), *this; }
    template <class Function> Library& impl(const char* name, Function function) { return impl(name, key, function); }
    template <class Key, class Function> Library& impl(const char* name, Key key, Function function) { return kernellab::offer("implement", name, function, space, key), *this; }
};
}  // namespace torch
#define TORCH_FN(function) function
#define TORCH_LIBRARY_IMPL(space, key, variable) KERNELLAB_DEFINER(__COUNTER__, ::torch::Library, variable, #space, #key)
#define TORCH_LIBRARY(space, variable) KERNELLAB_DEFINER(__COUNTER__, ::torch::Library, variable, #space, "CompositeImplicitAutograd")
#define TORCH_LIBRARY_FRAGMENT TORCH_LIBRARY

// <pybind11/pybind11.h>
namespace pybind11 {

struct arg {
    const char* name;
    kernellab::Value value;
    explicit arg(const char* name) : name(name) {}
    arg& operator=(kernellab::Value given) { return value.add(given), *this; }
    void kernellab_write(char** json) const { kernellab_append(json, "{\"parameter\":[\"%s\"%s%s]}", name, value.json ? "," : "", value.json ? value.json : ""); }
};
inline kernellab::Value none() { return {}; }
struct gil_scoped_release {};
template <class... Guards> struct call_guard {};

struct module_ {
    const char* text;
    template <class Function, class... Notes> module_& def(const char* name, Function function, const Notes&... notes) { return kernellab::offer("define", name, function, notes...), *this; }
    const char*& doc() { return text; }
};
using module = module_;

}  // namespace pybind11

namespace py = pybind11;
namespace torch { template <class Function> Function wrap_pybind_function(Function function) { return function; } }
#define PYBIND11_MODULE(name, variable, ...) extern "C" void KERNELLAB_JOIN(PyInit_, name)() {} KERNELLAB_DEFINER(__COUNTER__, ::pybind11::module_, variable)

// <ATen/OpMathType.h>
namespace at { template <class Type> using opmath_type = std::conditional_t<std::is_class_v<Type>, float, Type>; }

// <ATen/AccumulateType.h>
namespace at {
template <class Type, bool is_cuda> using acc_type = std::conditional_t<std::is_class_v<Type>, float, std::conditional_t<std::is_integral_v<Type> && !std::is_same_v<Type, bool>, int64_t, Type>>;
}

// <ATen/ceil_div.h>
namespace at { template <class Type> C10_HOST_DEVICE constexpr Type ceil_div(Type a, Type b) { return (a + b - 1) / b; } }

// <ATen/cuda/Atomic.cuh>
template <class Type> __device__ Type gpuAtomicAdd(Type* pointer, std::type_identity_t<Type> value) {
    if constexpr (std::is_same_v<Type, int64_t>) return atomicAdd((unsigned long long*)pointer, value);
#ifdef KERNELLAB_HAS_cuda_fp16
    else if constexpr (std::is_same_v<Type, c10::Half>) return atomicAdd((__half*)pointer, value.operator __half());
#endif
#ifdef KERNELLAB_HAS_cuda_bf16
    else if constexpr (std::is_same_v<Type, c10::BFloat16>) return atomicAdd((__nv_bfloat16*)pointer, value.operator __nv_bfloat16());
#endif
    else return atomicAdd(pointer, value);
}
#define gpuAtomicAddNoReturn gpuAtomicAdd
template <class Type> requires std::is_class_v<Type> && (sizeof(Type::x) == 2) __device__ Type atomicAdd(Type* pointer, std::type_identity_t<Type> value) { return gpuAtomicAdd(pointer, value); }

// <c10/cuda/CUDAException.h> From here on, the sections also serve beside torch's own headers.
#include <cuda_runtime.h>
#define C10_CUDA_CHECK(call) do { cudaError_t kernellab_error = (call); TORCH_CHECK(!kernellab_error, "CUDA error: ", cudaGetErrorString(kernellab_error)); } while (0)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

// <c10/cuda/CUDAStream.h>
extern "C" long kernellab_ask(const char* name, const long* arguments);
namespace c10::cuda {
struct CUDAStream {
    cudaStream_t handle;
    cudaStream_t stream() const { return handle; }
    operator cudaStream_t() const { return handle; }
    void synchronize() const { cudaStreamSynchronize(handle); }
};
inline CUDAStream getCurrentCUDAStream(int = -1) { long none = 0, handle = kernellab_ask("current_stream", &none); return {cudaStream_t(handle == cudaErrorInitializationError ? 0 : handle)}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool = false, int = -1) { CUDAStream made = {}; return cudaStreamCreateWithFlags(&made.handle, cudaStreamNonBlocking), made; }
inline CUDAStream getStreamFromExternal(cudaStream_t handle, int) { return {handle}; }
inline void setCurrentCUDAStream(CUDAStream stream) { kernellab_ask("set_stream", (const long*)&stream.handle); }
inline int current_device() { return 0; }
inline int device_count() { return 1; }
inline void set_device(int) {}
inline void device_synchronize() { cudaDeviceSynchronize(); }
}  // namespace c10::cuda
namespace at::cuda { using namespace c10::cuda; }

// <c10/cuda/CUDAGuard.h>
namespace c10::cuda {
struct CUDAGuard {
    CUDAGuard() = default;
    template <class Place> CUDAGuard(const Place&) {}
    template <class Place> void set_device(const Place&) {}
};
using OptionalCUDAGuard = CUDAGuard;
struct CUDAStreamGuard {
    CUDAStream before = getCurrentCUDAStream();
    explicit CUDAStreamGuard(CUDAStream stream) { setCurrentCUDAStream(stream); }
    ~CUDAStreamGuard() noexcept(false) { setCurrentCUDAStream(before); }
};
}  // namespace c10::cuda

// <ATen/cuda/Exceptions.h>
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define TORCH_CUDABLAS_CHECK(call) TORCH_CHECK(!(call))

// <ATen/cuda/CUDAContextLight.h>
struct cublasContext;
namespace at::cuda {
inline cudaDeviceProp* getDeviceProperties(int) {
    static cudaDeviceProp properties;
    return cudaGetDeviceProperties(&properties, 0), &properties;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return 32; }
inline cublasContext* getCurrentCUDABlasHandle() { return nullptr; }
}  // namespace at::cuda
