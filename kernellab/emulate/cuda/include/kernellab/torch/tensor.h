// at::Tensor, and the operations that are passed on to Python.
#pragma once

namespace at {
class Tensor;
template <class Type, size_t dimensions, template <class> class Traits, class Index> class GenericPackedTensorAccessor;
template <class Type> struct DefaultPtrTraits;
}  // namespace at

namespace kernellab {

// An argument of a request, as JSON. Empty if it was left out.
struct Value {
    std::string json;

    Value() = default;
    Value(const at::Tensor& tensor);
    Value(const char* text) : json('"' + std::string(text) + '"') {}
    Value(bool truth) : json(truth ? "true" : "false") {}
    Value(std::nullopt_t) : json("null") {}
    Value(c10::ScalarType dtype) : Value(c10::TensorOptions(dtype)) {}
    Value(c10::Device device) : Value(c10::TensorOptions(device)) {}
    Value(c10::DeviceType device) : Value(c10::TensorOptions(device)) {}
    Value(c10::TensorOptions options)
        : json("{\"dtype\":" + (options.stated_dtype ? Value(int(*options.stated_dtype)) : Value(std::nullopt)).json +
               ",\"on_gpu\":" + (options.stated_device ? Value(options.stated_device->is_cuda()) : Value(std::nullopt)).json + "}") {}
    template <class Integer> requires std::is_integral_v<Integer> Value(Integer number) : json(std::to_string(int64_t(number))) {}
    template <class Real> requires std::is_floating_point_v<Real> Value(Real number) : json("{\"float\":" + std::to_string(bits_of(double(number))) + "}") {}
    Value(std::initializer_list<int64_t> numbers) : Value(std::vector(numbers)) {}
    Value(std::initializer_list<at::Tensor> tensors);
    template <class Item> Value(const std::vector<Item>& items) : json("[") {
        for (const Item& item : items) json += (json.size() > 1 ? "," : "") + Value(item).json;
        json += "]";
    }
    template <class... Items> Value(const std::tuple<Items...>& items)
        : Value(std::apply([](auto&... each) { return std::vector<Value>{Value(each)...}; }, items)) {}
    template <class First, class Second> Value(const std::pair<First, Second>& items) : Value(std::tuple(items.first, items.second)) {}
};

// The answer to a request: whole numbers, which stay valid until the next one.
class Reply {
public:
    Reply(const char* request, Value a = {}, Value b = {}, Value c = {}, Value d = {}, Value e = {}, Value f = {}) {
        std::string json = "[" + Value(request).json;
        for (const Value* each : {&a, &b, &c, &d, &e, &f}) json += each->json.empty() ? "" : "," + each->json;
        words_ = ask_python((json + "]").c_str());
        if (int64_t message = next()) throw c10::Error((const char*)message);
    }
    int64_t next() { return *words_++; }
    template <class Number> Number number() {
        if (next()) return Number(from_bits<double>(next()));
        return Number(next());
    }

private:
    const int64_t* words_;
};

}  // namespace kernellab

namespace at {

// Each list gives the operations that take so many arguments besides the tensor. Whatever is not here does not
// compile, and the build goes on to torch's own headers.
#define KERNELLAB_FUNCTIONS_0(each) \
    each(abs) each(neg) each(exp) each(log) each(sqrt) each(rsqrt) each(sin) each(cos) each(tanh) each(sigmoid) each(relu) each(clone) each(t) \
    each(square) each(reciprocal)
#define KERNELLAB_FUNCTIONS_1(each) \
    each(add) each(sub) each(mul) each(div) each(pow) each(matmul) each(mm) each(bmm) each(reshape) each(permute) each(unsqueeze) \
    each(softmax) each(log_softmax) each(cumsum) each(maximum) each(minimum) each(clamp_min) each(clamp_max)
#define KERNELLAB_FUNCTIONS_UP_TO_3(each) \
    each(sum) each(mean) each(amax) each(amin) each(argmax) each(argmin) each(squeeze) each(flatten) each(transpose) each(select) \
    each(narrow) each(clamp) each(index_select)
#define KERNELLAB_METHODS_1(each) \
    each(view) each(view_as) each(reshape_as) each(expand) each(expand_as) each(repeat) each(fill_) each(copy_) \
    each(add_) each(sub_) each(mul_) each(div_)

class Tensor {
public:
    using Value = kernellab::Value;

    Tensor() = default;
    explicit Tensor(kernellab::Reply reply) : fields_(std::make_shared<Fields>(reply)) {}

    Tensor(const Tensor&) = default;
    Tensor& operator=(const Tensor&) & = default;
    // As in torch, assigning to a view writes through it.
    void operator=(const Tensor& source) && { copy_(source); }
    template <class Number> requires std::is_arithmetic_v<Number> void operator=(Number value) && { fill_(value); }

    bool requires_grad() const { return false; }
    bool is_same_size(const Tensor& other) const { return sizes() == other.sizes(); }
    bool defined() const { return bool(fields_); }
    int64_t handle() const { return fields().handle; }
    int64_t dim() const { return sizes().size(); }
    int64_t ndimension() const { return dim(); }
    int64_t numel() const { return fields().elements; }
    const IntArrayRef& sizes() const { return fields().sizes; }
    const IntArrayRef& strides() const { return fields().strides; }
    int64_t size(int64_t dimension) const { return sizes()[wrapped(dimension)]; }
    int64_t stride(int64_t dimension) const { return strides()[wrapped(dimension)]; }
    ScalarType scalar_type() const { return fields().dtype; }
    ScalarType dtype() const { return scalar_type(); }
    int64_t element_size() const { return elementSize(dtype()); }
    int64_t itemsize() const { return element_size(); }
    size_t nbytes() const { return numel() * element_size(); }
    bool is_floating_point() const { return dtype() >= kHalf && dtype() != kBool; }
    bool is_contiguous(MemoryFormat = {}) const { return fields().is_contiguous; }
    bool is_cuda() const { return fields().on_gpu; }
    bool is_cpu() const { return !is_cuda(); }
    Device device() const { return is_cuda() ? kCUDA : kCPU; }
    int64_t get_device() const { return device().index(); }
    Layout layout() const { return kStrided; }
    TensorOptions options() const { return TensorOptions(dtype()).device(device()); }

    // What older code passes to the AT_DISPATCH macros, or asks `is_cuda` of.
    struct Type {
        ScalarType dtype;
        bool on_gpu;
        bool is_cuda() const { return on_gpu; }
        ScalarType scalarType() const { return dtype; }
        operator ScalarType() const { return dtype; }
    };
    Type type() const { return {dtype(), is_cuda()}; }

    void* data_ptr() const { return fields().data; }
    void* mutable_data_ptr() const { return data_ptr(); }
    const void* const_data_ptr() const { return data_ptr(); }
    template <class Element> Element* data_ptr() const {
        constexpr ScalarType wanted = CppTypeToScalarType<std::remove_const_t<Element>>::value;
        if (wanted != dtype()) throw Error(str("expected scalar type ", wanted, " but found ", dtype()));
        return (Element*)data_ptr();
    }
    template <class Element> Element* data() const { return data_ptr<Element>(); }
    template <class Element> Element* mutable_data_ptr() const { return data_ptr<Element>(); }
    template <class Element> const Element* const_data_ptr() const { return data_ptr<Element>(); }
    template <class Number> Number item() const { return kernellab::Reply("item", *this).number<Number>(); }

    template <class Element, size_t dimensions, template <class> class Traits = DefaultPtrTraits>
    GenericPackedTensorAccessor<Element, dimensions, Traits, int32_t> packed_accessor32() const { return {*this}; }
    template <class Element, size_t dimensions, template <class> class Traits = DefaultPtrTraits>
    GenericPackedTensorAccessor<Element, dimensions, Traits, int64_t> packed_accessor64() const { return {*this}; }
    template <class Element, size_t dimensions>
    GenericPackedTensorAccessor<Element, dimensions, DefaultPtrTraits, int64_t> accessor() const { return {*this}; }

    Tensor contiguous(MemoryFormat = {}) const { return is_contiguous() ? *this : method("contiguous"); }
    Tensor detach() const { return *this; }
    Tensor zero_() const { return method("zero_"); }
    Tensor to(TensorOptions options) const { return Tensor({"to", *this, options}); }
    Tensor to(TensorOptions options, bool, bool copy = false) const { return copy ? to(options).clone() : to(options); }
    Tensor to(Device device, ScalarType dtype) const { return to(TensorOptions(dtype).device(device)); }
    Tensor toType(ScalarType dtype) const { return to(dtype); }
    Tensor type_as(const Tensor& other) const { return to(other.options()); }
    Tensor cpu() const { return to(kCPU); }
    Tensor cuda() const { return to(kCUDA); }
    Tensor max() const { return method("max"); }
    Tensor min() const { return method("min"); }
    Tensor operator[](int64_t index) const { return select(0, index); }
    Tensor slice(int64_t dimension = 0, optional<int64_t> start = {}, optional<int64_t> end = {}, int64_t step = 1) const {
        return Tensor({"slice", *this, dimension, start.value_or(0), end.value_or(INT64_MAX), step});
    }
    Tensor new_empty(IntArrayRef sizes, TensorOptions stated = {}) const { return method("new_empty", sizes, stated); }
    Tensor new_zeros(IntArrayRef sizes, TensorOptions stated = {}) const { return method("new_zeros", sizes, stated); }
    Tensor new_ones(IntArrayRef sizes, TensorOptions stated = {}) const { return method("new_ones", sizes, stated); }
    Tensor new_full(IntArrayRef sizes, Value value, TensorOptions stated = {}) const { return method("new_full", sizes, value, stated); }

#define KERNELLAB_METHOD_0(name) Tensor name() const { return method(#name); }
#define KERNELLAB_METHOD_1(name) Tensor name(Value a) const { return method(#name, a); }
#define KERNELLAB_METHOD_3(name) Tensor name(Value a = {}, Value b = {}, Value c = {}) const { return method(#name, a, b, c); }
    KERNELLAB_FUNCTIONS_0(KERNELLAB_METHOD_0)
    KERNELLAB_FUNCTIONS_1(KERNELLAB_METHOD_1)
    KERNELLAB_METHODS_1(KERNELLAB_METHOD_1)
    KERNELLAB_FUNCTIONS_UP_TO_3(KERNELLAB_METHOD_3)

    Tensor method(const char* name, Value a = {}, Value b = {}, Value c = {}) const { return Tensor({"method", name, *this, a, b, c}); }

private:
    struct Fields {
        int64_t handle;
        void* data;
        ScalarType dtype;
        bool on_gpu, is_contiguous;
        int64_t elements;
        IntArrayRef sizes, strides;

        explicit Fields(kernellab::Reply reply)
            : handle(reply.next()), data((void*)reply.next()), dtype(ScalarType(reply.next())), on_gpu(reply.next()),
              is_contiguous(reply.next()), elements(reply.next()) {
            for (int64_t left = reply.next(); left; left--) sizes.push_back(reply.next()), strides.push_back(reply.next());
        }
        ~Fields() { kernellab::release_tensor(handle); }
    };

    const Fields& fields() const { return fields_ ? *fields_ : throw Error("the tensor is undefined"); }
    int64_t wrapped(int64_t dimension) const {
        if (dimension < -dim() || dimension >= dim()) throw Error(str("dimension ", dimension, " is out of range for a tensor of shape ", sizes()));
        return dimension < 0 ? dimension + dim() : dimension;
    }
    std::shared_ptr<Fields> fields_;
};

#define KERNELLAB_FUNCTION_0(name) inline Tensor name(const Tensor& tensor) { return tensor.name(); }
#define KERNELLAB_FUNCTION_1(name) inline Tensor name(const Tensor& tensor, Tensor::Value a) { return tensor.name(a); }
#define KERNELLAB_FUNCTION_3(name) \
    inline Tensor name(const Tensor& tensor, Tensor::Value a = {}, Tensor::Value b = {}, Tensor::Value c = {}) { return tensor.name(a, b, c); }
KERNELLAB_FUNCTIONS_0(KERNELLAB_FUNCTION_0)
KERNELLAB_FUNCTIONS_1(KERNELLAB_FUNCTION_1)
KERNELLAB_FUNCTIONS_UP_TO_3(KERNELLAB_FUNCTION_3)

#define KERNELLAB_FACTORY(name) \
    inline Tensor name(IntArrayRef sizes, TensorOptions options = {}) { return Tensor({"function", #name, sizes, options}); } \
    inline Tensor name##_like(const Tensor& tensor, TensorOptions options = {}) { return Tensor({"function", #name "_like", tensor, options}); } \
    inline Tensor name##_like(const Tensor& tensor, TensorOptions options, MemoryFormat) { return name##_like(tensor, options).contiguous(); } \
    inline Tensor name##_like(const Tensor& tensor, MemoryFormat) { return name##_like(tensor).contiguous(); }
KERNELLAB_FACTORY(empty) KERNELLAB_FACTORY(zeros) KERNELLAB_FACTORY(ones)
inline Tensor full(IntArrayRef sizes, Tensor::Value value, TensorOptions options = {}) { return Tensor({"function", "full", sizes, value, options}); }
inline Tensor full_like(const Tensor& tensor, Tensor::Value value, TensorOptions options = {}) { return Tensor({"function", "full_like", tensor, value, options}); }
inline Tensor arange(Tensor::Value end, TensorOptions options = {}) { return Tensor({"function", "arange", end, options}); }
inline Tensor cat(const std::vector<Tensor>& tensors, int64_t dimension = 0) { return Tensor({"function", "cat", tensors, dimension}); }
inline Tensor stack(const std::vector<Tensor>& tensors, int64_t dimension = 0) { return Tensor({"function", "stack", tensors, dimension}); }
inline optional<Device> device_of(const Tensor& tensor) { return tensor.device(); }

#define KERNELLAB_OPERATOR(sign, name) \
    inline Tensor operator sign(const Tensor& a, Tensor::Value b) { return a.name(b); } \
    inline Tensor operator sign##=(const Tensor& a, Tensor::Value b) { return a.name##_(b); } \
    template <class Number> requires std::is_arithmetic_v<Number> \
    Tensor operator sign(Number a, const Tensor& b) { return Tensor({"function", #name, a, b}); }
KERNELLAB_OPERATOR(+, add) KERNELLAB_OPERATOR(-, sub) KERNELLAB_OPERATOR(*, mul) KERNELLAB_OPERATOR(/, div)
#undef KERNELLAB_OPERATOR
inline Tensor operator-(const Tensor& tensor) { return tensor.neg(); }

}  // namespace at

inline kernellab::Value::Value(const at::Tensor& tensor) : json(tensor.defined() ? "{\"tensor\":" + std::to_string(tensor.handle()) + "}" : "null") {}
inline kernellab::Value::Value(std::initializer_list<at::Tensor> tensors) : Value(std::vector(tensors)) {}
