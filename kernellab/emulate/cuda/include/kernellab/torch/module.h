// PYBIND11_MODULE, as far as `m.def(name, function, …)`.
#pragma once

namespace kernellab {

template <class Type> struct Argument {
    static Type read(int position) { return Reply("number", position).number<Type>(); }
    static_assert(std::is_arithmetic_v<Type>);
};
template <> struct Argument<at::Tensor> {
    static at::Tensor read(int position) { return at::Tensor({"tensor", position}); }
};
template <class Type> struct Argument<std::optional<Type>> {
    static std::optional<Type> read(int position) {
        return Reply("is_given", position).next() ? std::optional(Argument<Type>::read(position)) : std::nullopt;
    }
};

template <class Result, class... Parameters, size_t... positions>
void call_from_python(const std::function<Result(Parameters...)>& function, std::index_sequence<positions...>) {
    std::tuple<std::decay_t<Parameters>...> arguments{Argument<std::decay_t<Parameters>>::read(positions)...};
    if constexpr (std::is_void_v<Result>) function(std::forward<Parameters>(std::get<positions>(arguments))...);
    else Reply("return", function(std::forward<Parameters>(std::get<positions>(arguments))...));
}

}  // namespace kernellab

namespace pybind11 {

struct arg {
    explicit arg(const char*) {}
};

// The module is defined anew for each call. Python says which function is the one, and `def` calls it there and then.
class module_ {
public:
    template <class Function, class... Notes> module_& def(const char* name, Function function, const Notes&...) {
        return offer(name, std::function(function));
    }
    const char*& doc() { return doc_; }

private:
    template <class Result, class... Parameters> module_& offer(const char* name, std::function<Result(Parameters...)> function) {
        if (kernellab::Reply("offer", name, sizeof...(Parameters)).next()) kernellab::call_from_python(function, std::index_sequence_for<Parameters...>());
        return *this;
    }
    const char* doc_;
};
using module = module_;

}  // namespace pybind11

namespace py = pybind11;

#define PYBIND11_MODULE(name, variable, ...) \
    static void kernellab_define(::pybind11::module_&); \
    extern "C" __attribute__((visibility("default"))) void kernellab_call_module(const void*) { \
        ::pybind11::module_ module; \
        kernellab_define(module); \
    } \
    static void kernellab_define(::pybind11::module_& variable)
