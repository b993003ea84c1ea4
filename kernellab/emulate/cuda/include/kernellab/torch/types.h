// Dtypes, devices, options and sizes.
#pragma once

namespace c10 {

using std::nullopt;
using std::optional;

struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <class... Parts> std::string str(const Parts&... parts) {
    std::ostringstream text;
    (void)(text << ... << parts);
    return text.str();
}

// As in torch, these convert to and from float, and arithmetic between two of a kind keeps the kind.
template <class Native> struct NarrowFloat {
    decltype(Native::__x) x;

    NarrowFloat() = default;
    KERNELLAB_INLINE NarrowFloat(float value) : x(Native(value).__x) {}
    template <class Same> requires std::is_same_v<Same, Native> KERNELLAB_INLINE NarrowFloat(Same value) : x(value.__x) {}
    KERNELLAB_INLINE operator float() const { return float(__builtin_bit_cast(Native, x)); }
    KERNELLAB_INLINE operator Native() const { return __builtin_bit_cast(Native, x); }

#define KERNELLAB_OPERATOR(sign) \
    template <class A, class B> \
        requires((std::is_same_v<A, NarrowFloat> && (std::is_same_v<B, A> || std::is_integral_v<B>)) || (std::is_integral_v<A> && std::is_same_v<B, NarrowFloat>)) \
    KERNELLAB_INLINE friend NarrowFloat operator sign(A a, B b) { return float(a) sign float(b); } \
    KERNELLAB_INLINE NarrowFloat& operator sign##=(NarrowFloat other) { return *this = *this sign other; }
    KERNELLAB_OPERATOR(+) KERNELLAB_OPERATOR(-) KERNELLAB_OPERATOR(*) KERNELLAB_OPERATOR(/)
#undef KERNELLAB_OPERATOR
    KERNELLAB_INLINE NarrowFloat operator-() const { return -float(*this); }
};
using Half = NarrowFloat<__half>;
using BFloat16 = NarrowFloat<__nv_bfloat16>;
using Float8_e4m3fn = NarrowFloat<__nv_fp8_e4m3>;
using Float8_e5m2 = NarrowFloat<__nv_fp8_e5m2>;

// In the order of DTYPES in extension.py.
#define KERNELLAB_DTYPES(each) \
    each(Byte, uint8_t) each(Char, int8_t) each(Short, int16_t) each(Int, int32_t) each(Long, int64_t) each(Half, c10::Half) \
    each(Float, float) each(Double, double) each(Bool, bool) each(BFloat16, c10::BFloat16) \
    each(Float8_e4m3fn, c10::Float8_e4m3fn) each(Float8_e5m2, c10::Float8_e5m2)

#define KERNELLAB_ENUMERATOR(name, Type) name,
enum class ScalarType : int8_t { KERNELLAB_DTYPES(KERNELLAB_ENUMERATOR) Float4_e2m1fn_x2 };

template <class Type> struct CppTypeToScalarType;
template <ScalarType> struct ScalarTypeToCppType;
#define KERNELLAB_DTYPE(name, Type) \
    constexpr ScalarType k##name = ScalarType::name; \
    template <> struct CppTypeToScalarType<Type> { static constexpr ScalarType value = k##name; }; \
    template <> struct ScalarTypeToCppType<k##name> { using type = Type; };
KERNELLAB_DTYPES(KERNELLAB_DTYPE)
constexpr ScalarType kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong, kFloat16 = kHalf, kFloat32 = kFloat,
                     kFloat64 = kDouble, kF16 = kHalf, kF32 = kFloat, kI32 = kInt, kI64 = kLong, kU8 = kByte;
using Dtype = ScalarType;

#define KERNELLAB_NAME(name, Type) #name,
#define KERNELLAB_SIZE(name, Type) sizeof(Type),
inline const char* toString(ScalarType type) { return std::array{KERNELLAB_DTYPES(KERNELLAB_NAME) "Float4_e2m1fn_x2"}[int(type)]; }
inline size_t elementSize(ScalarType type) { return std::array{KERNELLAB_DTYPES(KERNELLAB_SIZE) sizeof(char)}[int(type)]; }
inline std::ostream& operator<<(std::ostream& out, ScalarType type) { return out << toString(type); }

enum class DeviceType : int8_t { CPU, CUDA };
enum class Layout : int8_t { Strided };
enum class MemoryFormat : int8_t { Contiguous };
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA;
constexpr Layout kStrided = Layout::Strided;
using DeviceIndex = int8_t;

class Device {
public:
    Device(DeviceType type, DeviceIndex = -1) : type_(type) {}
    Device(const std::string& name) : type_(name == "cpu" ? kCPU : kCUDA) {}
    DeviceType type() const { return type_; }
    DeviceIndex index() const { return is_cuda() ? 0 : -1; }
    bool is_cuda() const { return type_ == kCUDA; }
    bool is_cpu() const { return type_ == kCPU; }
    bool operator==(const Device&) const = default;
    friend std::ostream& operator<<(std::ostream& out, Device device) { return out << (device.is_cuda() ? "cuda:0" : "cpu"); }

private:
    DeviceType type_;
};

struct TensorOptions {
    optional<ScalarType> stated_dtype;
    optional<Device> stated_device;

    TensorOptions() = default;
    TensorOptions(ScalarType dtype) : stated_dtype(dtype) {}
    TensorOptions(Device device) : stated_device(device) {}
    TensorOptions(DeviceType device) : stated_device(device) {}

    TensorOptions dtype(ScalarType dtype) const { auto changed = *this; return changed.stated_dtype = dtype, changed; }
    TensorOptions device(Device device) const { auto changed = *this; return changed.stated_device = device, changed; }
    TensorOptions device(DeviceType type, DeviceIndex) const { return device(type); }
    TensorOptions layout(Layout) const { return *this; }
    TensorOptions memory_format(MemoryFormat) const { return *this; }
    TensorOptions requires_grad(bool) const { return *this; }
    ScalarType dtype() const { return stated_dtype.value_or(kFloat); }
    Device device() const { return stated_device.value_or(kCPU); }
};
inline TensorOptions dtype(ScalarType dtype) { return dtype; }
template <class Type> TensorOptions dtype() { return CppTypeToScalarType<Type>::value; }
inline TensorOptions device(Device device) { return device; }

// Unlike torch's, it owns its numbers.
struct IntArrayRef : std::vector<int64_t> {
    using std::vector<int64_t>::vector;
    IntArrayRef(const std::vector<int64_t>& sizes) : vector(sizes) {}
    IntArrayRef(int64_t size) : vector{size} {}
    std::vector<int64_t> vec() const { return *this; }
    bool equals(const IntArrayRef& other) const { return *this == other; }
    IntArrayRef slice(size_t start, size_t count) const { return {begin() + start, begin() + start + count}; }
    friend std::ostream& operator<<(std::ostream& out, const IntArrayRef& sizes) {
        out << '[';
        for (size_t at = 0; at < sizes.size(); at++) out << (at ? ", " : "") << sizes[at];
        return out << ']';
    }
};

}  // namespace c10

namespace at {
using namespace c10;

template <class Type> using opmath_type = std::conditional_t<std::is_class_v<Type>, float, Type>;
template <class Type, bool is_cuda> using acc_type = std::conditional_t<std::is_integral_v<Type> && !std::is_same_v<Type, bool>, int64_t, opmath_type<Type>>;
template <class Type> constexpr Type ceil_div(Type a, Type b) { return (a + b - 1) / b; }
struct NoGradGuard {};
struct DeviceGuard {
    explicit DeviceGuard(optional<Device>) {}
};
using OptionalDeviceGuard = DeviceGuard;
}  // namespace at

#define KERNELLAB_LIMITS(Type, largest, least, step) \
    template <> struct std::numeric_limits<Type> { \
        static constexpr bool is_specialized = true, has_infinity = true; \
        static Type max() { return largest; } \
        static Type lowest() { return -largest; } \
        static Type min() { return least; } \
        static Type epsilon() { return step; } \
        static Type infinity() { return INFINITY; } \
        static Type quiet_NaN() { return NAN; } \
    };
KERNELLAB_LIMITS(c10::Half, 65504.f, 0x1p-14f, 0x1p-10f)
KERNELLAB_LIMITS(c10::BFloat16, 0x1.fep127f, 0x1p-126f, 0x1p-7f)
