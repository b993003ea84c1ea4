// Checks, and dispatch by dtype.
#pragma once

#define TORCH_CHECK(condition, ...) \
    if (!(condition)) throw ::c10::Error(::c10::str(__VA_OPT__(true ? "" :) "Expected " #condition " to be true, but got false." __VA_OPT__(,) __VA_ARGS__, \
                                                    " (" __FILE__ ", line ", __LINE__, ")"))
#define TORCH_CHECK_VALUE TORCH_CHECK
#define TORCH_CHECK_TYPE TORCH_CHECK
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define AT_ASSERTM TORCH_CHECK
#define AT_ASSERT TORCH_CHECK
#define AT_ERROR(...) throw ::c10::Error(::c10::str(__VA_ARGS__))
#define TORCH_CHECK_EQ(a, b) TORCH_CHECK((a) == (b))
#define TORCH_CHECK_NE(a, b) TORCH_CHECK((a) != (b))
#define TORCH_CHECK_LE(a, b) TORCH_CHECK((a) <= (b))
#define TORCH_CHECK_LT(a, b) TORCH_CHECK((a) < (b))
#define TORCH_CHECK_GE(a, b) TORCH_CHECK((a) >= (b))
#define TORCH_CHECK_GT(a, b) TORCH_CHECK((a) > (b))
#define TORCH_WARN(...) (std::cerr << ::c10::str(__VA_ARGS__) << std::endl)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)

#define AT_DISPATCH_SWITCH(dtype, name, ...) \
    [&] { \
        switch (::c10::ScalarType kernellab_dtype = dtype) { \
            __VA_ARGS__ \
            default: AT_ERROR('"', name, "\" not implemented for '", kernellab_dtype, "'"); \
        } \
    }()
#define AT_DISPATCH_CASE(dtype, ...) \
    case dtype: { \
        using scalar_t = typename ::c10::ScalarTypeToCppType<dtype>::type; \
        return __VA_ARGS__(); \
    }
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

#define AT_DISPATCH_INDEX_TYPES(dtype, name, ...) \
    AT_DISPATCH_SWITCH(dtype, name, case ::at::kInt: { using index_t = int32_t; return __VA_ARGS__(); } \
                                    case ::at::kLong: { using index_t = int64_t; return __VA_ARGS__(); })
#define AT_DISPATCH_FLOATING_TYPES(...) KERNELLAB_DISPATCH(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(...) KERNELLAB_DISPATCH(REDUCED_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) KERNELLAB_DISPATCH(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) KERNELLAB_DISPATCH(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) KERNELLAB_DISPATCH_AND(FLOATING_TYPES, ::at::kHalf, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) KERNELLAB_DISPATCH_AND(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) KERNELLAB_DISPATCH_AND2(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) KERNELLAB_DISPATCH_AND(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) KERNELLAB_DISPATCH_AND2(ALL_TYPES, __VA_ARGS__)
