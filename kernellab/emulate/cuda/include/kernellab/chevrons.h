// `kernel<<<shape>>>(arguments)`, which rewrite.py turns into `KERNELLAB_LAUNCH((kernel), shape)(arguments)`.
#pragma once

#include "host_api.h"

#define KERNELLAB_UNWRAP(...) __VA_ARGS__
#define KERNELLAB_LAUNCH(kernel, ...) \
    ::kernellab::launcher( \
        ::kernellab::shape_of(__VA_ARGS__), __FILE__, __LINE__, \
        [&](auto kernellab_later) -> decltype(::kernellab::resolved(KERNELLAB_UNWRAP kernel, kernellab_later)) { \
            return ::kernellab::resolved(KERNELLAB_UNWRAP kernel, kernellab_later); \
        }, \
        [=](const auto&... kernellab_arguments) KERNELLAB_UNCHECKED -> void { KERNELLAB_UNWRAP kernel(kernellab_arguments...); })

namespace kernellab {

inline Shape shape_of(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = nullptr) { return {grid, block, shared}; }

// Its second parameter puts off the question until it can fail quietly, as it does for a template yet to be deduced.
template <class... Parameters, class Later> auto resolved(void (*kernel)(Parameters...), Later) { return kernel; }

template <class Call> struct Launcher {
    Shape shape;
    const char* file;
    int line;
    Call call;
    const void* kernel = nullptr;

    template <class... Arguments> void operator()(Arguments... arguments) const {
        auto thread = [call = call, arguments...] { call(arguments...); };
        launch(shape, kernel, [](const void* it) { (*(decltype(thread)*)it)(); }, &thread, sizeof thread, file, line);
    }
};

// Arguments convert as in any call, so NULL and braces work. With fewer, the rest have defaults.
template <class Call, class... Parameters> struct TypedLauncher : Launcher<Call> {
    void operator()(Parameters... arguments) const { Launcher<Call>::operator()(arguments...); }

    template <class... Arguments> requires(sizeof...(Arguments) < sizeof...(Parameters))
    void operator()(Arguments... arguments) const { Launcher<Call>::operator()(arguments...); }
};

template <class Call, class... Parameters> auto typed(Launcher<Call> launcher, void (*kernel)(Parameters...)) {
    launcher.kernel = (const void*)kernel;
    return TypedLauncher<Call, Parameters...>{launcher};
}

template <class Resolve, class Call> auto launcher(Shape shape, const char* file, int line, Resolve resolve, Call call) {
    if constexpr (std::is_invocable_v<Resolve, int>) return typed(Launcher<Call>{shape, file, line, call}, resolve(0));
    else return Launcher<Call>{shape, file, line, call};
}

}  // namespace kernellab
