/* The part of quick.cpp that defines values.hpp and tensor.hpp. It reads a tensor through torch's stable C interface. */
#line 3 "tensors.hpp" /* With its path in `__FILE__`, a hit would depend on the working directory. */
#define GETTER(name, T) int32_t aoti_torch_##name(const at::TensorBase*, T*);
extern "C" {
GETTER(get_dim, int64_t) GETTER(get_numel, int64_t) GETTER(get_sizes, int64_t*) GETTER(get_strides, int64_t*)
GETTER(get_storage_offset, int64_t) GETTER(get_dtype, int32_t) GETTER(get_device_type, int32_t)
GETTER(get_device_index, int32_t) GETTER(get_layout, int32_t) GETTER(is_contiguous, bool) GETTER(get_data_ptr, void*)
int32_t aoti_torch_assign_tensors(const void* source, void* target);
size_t aoti_torch_dtype_element_size(int32_t);
}

/* These are declared as torch's libraries export them. */
namespace c10 {
struct TensorImpl {
    bool requires_grad() const;
    void set_requires_grad(bool);
};
struct UndefinedTensorImpl { static TensorImpl _singleton; };
struct SourceLocation {
    const char *function, *file;
    uint32_t line;
};
class Error : public std::exception {
public:
    Error(SourceLocation, std::string);
    const char* what() const noexcept override;

private:
    char fields_[1024];
};
struct IndexError : Error {};
struct ValueError : Error {};
struct TypeError : Error {};
struct NotImplementedError : Error {};
enum class DispatchKey : uint16_t;
struct DispatchKeySet { uint64_t bits; };
DispatchKey parseDispatchKey(const std::string&);
DispatchKeySet getRuntimeDispatchKeySet(DispatchKey);
ScalarType get_default_dtype_as_scalartype();
namespace detail { template <class T> T maybe_wrap_dim_slow(T dim, T count, bool wraps_scalar); }
namespace impl {
struct ExcludeDispatchKeyGuard {
    ExcludeDispatchKeyGuard(DispatchKeySet);
    ~ExcludeDispatchKeyGuard();
};
}
}

namespace jitcache_torch {

#define DEFINE_PUT(T) void put(std::ostream& stream, T value) { stream << value; }
JITCACHE_INTEGERS(DEFINE_PUT) DEFINE_PUT(float) DEFINE_PUT(double) DEFINE_PUT(bool) DEFINE_PUT(char)
DEFINE_PUT(const char*) DEFINE_PUT(const std::string&)

std::ostream* new_message() { return new std::ostringstream; }

/* torch makes the error. Its subclasses add nothing, and a handler knows them by the name of the thrown type. */
void raise(Raise kind, const char* function, const char* file, uint32_t line, std::ostream* message)
{
    std::string text = static_cast<std::ostringstream*>(message)->str();
    delete message;
    const std::type_info* types[] = {&typeid(c10::Error), &typeid(c10::IndexError), &typeid(c10::ValueError),
                                     &typeid(c10::TypeError), &typeid(c10::NotImplementedError)};
    void* error = new (abi::__cxa_allocate_exception(sizeof(c10::Error))) c10::Error({function, file, line}, text);
    abi::__cxa_throw(error, const_cast<std::type_info*>(types[int(kind)]),
                     [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

template <class T> T ask(int32_t (*getter)(const at::TensorBase*, T*), const at::TensorBase* tensor, const char* what)
{
    T value;
    TORCH_CHECK(!getter(tensor, &value), "this ", tensor->toString(), " has no ", what);
    return value;
}

static int64_t along(at::IntArrayRef values, int64_t dim)
{
    int64_t count = values.size();
    return values[dim >= 0 && dim < count ? dim : dim < 0 && dim >= -count ? dim + count
                                                  : c10::detail::maybe_wrap_dim_slow(dim, count, false)];
}

static c10::TensorImpl* const undefined = &c10::UndefinedTensorImpl::_singleton;

}

size_t caffe2::TypeMeta::itemsize() const { return c10::elementSize(type_); }

/* torch names the C++ type, as gcc spells it. */
std::ostream& caffe2::operator<<(std::ostream& stream, TypeMeta meta)
{
    static const char* const spelled[] = {JITCACHE_SCALAR_CPP_TYPES};
    switch (meta.toScalarType()) {
#define NAME(type, text) case c10::ScalarType::type: return stream << text;
    NAME(Byte, "unsigned char") NAME(Char, "signed char") NAME(Short, "short int") NAME(Long, "long int")
    NAME(UInt16, "short unsigned int")
    NAME(UInt32, "unsigned int") NAME(UInt64, "long unsigned int")
    default: return stream << (meta.toScalarType() < c10::ScalarType::Undefined ? spelled[int(meta.toScalarType())] : "nullptr");
    }
}

namespace c10 {

const char* toString(ScalarType type)
{
    static const char* const names[] = {JITCACHE_SCALAR_TYPE_NAMES};
    return type < ScalarType::Undefined ? names[int(type)] : "UNKNOWN_SCALAR";
}
size_t elementSize(ScalarType type) { return aoti_torch_dtype_element_size(int32_t(type)); }
std::ostream& operator<<(std::ostream& stream, ScalarType type) { return stream << toString(type); }

std::ostream& operator<<(std::ostream& stream, IntArrayRef values)
{
    stream << '[';
    for (const int64_t& value : values)
        stream << (&value == values.data() ? "" : ", ") << value;
    return stream << ']';
}

SymIntArrayRef fromIntArrayRefSlow(IntArrayRef values)
{
    for (int64_t value : values)
        TORCH_CHECK(value >= -(int64_t(1) << 62), value, " is too far below zero for a size");
    return SymIntArrayRef(reinterpret_cast<const SymInt*>(values.data()), values.size());
}

/* Where a conversion could overflow, torch makes it. */
at::Tensor Scalar::as_tensor() const
{
    const ScalarType types[] = {kDouble, kLong, ScalarType::UInt64, kComplexDouble, kBool};
    return at::scalar_tensor(*this, types[tag_]);
}
double Scalar::toDouble() const { return tag_ == Real ? real_ : tag_ == Integer ? integer_ : as_tensor().item<double>(); }
float Scalar::toFloat() const { return tag_ == Real && real_ * real_ < 1e76 ? float(real_) : as_tensor().item<float>(); }
int64_t Scalar::toLong() const { return tag_ == Integer ? integer_ : as_tensor().item<int64_t>(); }
int Scalar::toInt() const { return tag_ == Integer && integer_ == int(integer_) ? integer_ : as_tensor().item<int>(); }
bool Scalar::toBool() const { return tag_ == Bool ? integer_ : as_tensor().item<bool>(); }
template <> double Scalar::to() const { return toDouble(); }
template <> float Scalar::to() const { return toFloat(); }
template <> int64_t Scalar::to() const { return toLong(); }
template <> int Scalar::to() const { return toInt(); }
template <> bool Scalar::to() const { return toBool(); }

#define SETTER(name, T, field) \
    TensorOptions TensorOptions::name(std::optional<T> value) const { auto copy = *this; copy.field = value; return copy; }
SETTER(device, Device, device_) SETTER(dtype, ScalarType, dtype_) SETTER(layout, Layout, layout_)
SETTER(requires_grad, bool, requires_grad_) SETTER(pinned_memory, bool, pinned_) SETTER(memory_format, MemoryFormat, format_)
TensorOptions TensorOptions::dtype(caffe2::TypeMeta meta) const { return dtype(meta.toScalarType()); }
TensorOptions TensorOptions::device_index(DeviceIndex index) const { return device(kCUDA, index); }
Device TensorOptions::device() const { return device_.value_or(kCPU); }
DeviceIndex TensorOptions::device_index() const { return device().index(); }
caffe2::TypeMeta TensorOptions::dtype() const { return scalarTypeToTypeMeta(dtype_.value_or(get_default_dtype_as_scalartype())); }
Layout TensorOptions::layout() const { return layout_.value_or(kStrided); }
bool TensorOptions::requires_grad() const { return requires_grad_.value_or(false); }
bool TensorOptions::pinned_memory() const { return pinned_.value_or(false); }
TensorOptions dtype(ScalarType type) { return type; }
TensorOptions dtype(caffe2::TypeMeta meta) { return meta; }
TensorOptions device(Device device) { return device; }
TensorOptions layout(Layout layout) { return layout; }
TensorOptions requires_grad(bool wanted) { return TensorOptions().requires_grad(wanted); }

std::ostream& operator<<(std::ostream& stream, const TensorOptions& options)
{
    return stream << "TensorOptions(dtype=" << options.dtype() << ", device=" << options.device() << ')';
}

std::optional<MemoryFormat> impl::check_tensor_options_and_extract_memory_format(const TensorOptions& options,
                                                                                 std::optional<MemoryFormat> format)
{
    TORCH_CHECK(!options.requires_grad(), "this operator cannot take options with requires_grad. Use its form in torch::.");
    TORCH_CHECK(!(format && options.format_), "the memory format is given both in the options and as an argument");
    return format ? format : options.format_;
}

}

namespace at {

using jitcache_torch::ask;
using jitcache_torch::undefined;

AutoDispatchBelowADInplaceOrView::AutoDispatchBelowADInplaceOrView()
{
    static const uint64_t bits = [] {
        auto of = [](const char* name) { return getRuntimeDispatchKeySet(parseDispatchKey(name)).bits; };
        return (of("Autograd") | of("ADInplaceOrView")) & ~of("CompositeExplicitAutograd"); /* That has the backends' bits. */
    }();
    new (guard_) c10::impl::ExcludeDispatchKeyGuard({bits});
}
AutoDispatchBelowADInplaceOrView::~AutoDispatchBelowADInplaceOrView()
{
    reinterpret_cast<c10::impl::ExcludeDispatchKeyGuard*>(guard_)->~ExcludeDispatchKeyGuard();
}

TensorBase::TensorBase() : impl_(undefined) {}
TensorBase::TensorBase(const TensorBase& other) : impl_(undefined) { aoti_torch_assign_tensors(&other, this); }
TensorBase::TensorBase(TensorBase&& other) noexcept : impl_(std::exchange(other.impl_, undefined)) {}
TensorBase::~TensorBase() { reset(); }
TensorBase& TensorBase::operator=(TensorBase other) & noexcept { return std::swap(impl_, other.impl_), *this; }
void TensorBase::reset() { if (defined()) aoti_torch_assign_tensors(&undefined, this); }
bool TensorBase::defined() const { return impl_ != undefined; }
int64_t TensorBase::dim() const { return ask(aoti_torch_get_dim, this, "dimensions"); }
int64_t TensorBase::numel() const { return ask(aoti_torch_get_numel, this, "number of elements"); }
IntArrayRef TensorBase::sizes() const { return IntArrayRef(ask(aoti_torch_get_sizes, this, "sizes"), dim()); }
IntArrayRef TensorBase::strides() const { return IntArrayRef(ask(aoti_torch_get_strides, this, "strides"), dim()); }
int64_t TensorBase::size(int64_t dim) const { return jitcache_torch::along(sizes(), dim); }
int64_t TensorBase::stride(int64_t dim) const { return jitcache_torch::along(strides(), dim); }
int64_t TensorBase::storage_offset() const { return ask(aoti_torch_get_storage_offset, this, "storage offset"); }
int64_t TensorBase::element_size() const { return elementSize(scalar_type()); }
ScalarType TensorBase::scalar_type() const { return ScalarType(ask(aoti_torch_get_dtype, this, "dtype")); }
caffe2::TypeMeta TensorBase::dtype() const { return scalarTypeToTypeMeta(scalar_type()); }
DeviceIndex TensorBase::get_device() const { return ask(aoti_torch_get_device_index, this, "device"); }
Device TensorBase::device() const { return {DeviceType(ask(aoti_torch_get_device_type, this, "device")), get_device()}; }
Layout TensorBase::layout() const { return Layout(ask(aoti_torch_get_layout, this, "layout")); }
bool TensorBase::is_cuda() const { return defined() && device().is_cuda(); }
bool TensorBase::is_cpu() const { return defined() && device().is_cpu(); }
bool TensorBase::is_sparse() const { return layout() == kSparse; }
bool TensorBase::is_contiguous() const { return ask(aoti_torch_is_contiguous, this, "strides"); }
bool TensorBase::requires_grad() const { return impl_->requires_grad(); }
const TensorBase& TensorBase::set_requires_grad(bool wanted) const { return impl_->set_requires_grad(wanted), *this; }

void* TensorBase::data_ptr() const
{
    TORCH_CHECK(layout() != kMkldnn, "an mkldnn tensor has no storage"); /* The C interface would give its opaque buffer. */
    return ask(aoti_torch_get_data_ptr, this, "storage");
}

size_t TensorBase::nbytes() const
{
    TORCH_CHECK(!is_sparse(), "a sparse tensor has no nbytes");
    return numel() * element_size();
}

bool TensorBase::is_floating_point() const
{
    ScalarType type = scalar_type();
    return type == kDouble || type == kHalf || type == kBFloat16 || !strncmp(c10::toString(type), "Float", 5);
}

TensorOptions TensorBase::options() const
{
    TensorOptions options(scalar_type());
    options.device_ = device();
    options.layout_ = layout();
    return options;
}

DeprecatedTypeProperties Tensor::type() const
{
    DeprecatedTypeProperties result;
    result.type_ = scalar_type();
    result.device_ = defined() ? device().type() : kCPU;
    result.layout_ = layout();
    return result;
}

Tensor Tensor::contiguous(MemoryFormat format) const
{
    return format == MemoryFormat::Contiguous && is_contiguous() ? *this : __dispatch_contiguous(format);
}

Tensor& Tensor::operator=(const Tensor& other) & noexcept { return TensorBase::operator=(other), *this; }
Tensor& Tensor::operator=(Tensor&& other) & noexcept { return TensorBase::operator=(std::move(other)), *this; }
Tensor& Tensor::operator=(const Tensor& other) && { return this->copy_(other); }
Tensor& Tensor::operator=(Tensor&& other) && { return this->copy_(other); }
Tensor& Tensor::operator=(const Scalar& value) && { return this->fill_(value); }
Tensor Tensor::operator-() const { return this->neg(); }
Tensor Tensor::operator~() const { return this->bitwise_not(); }
Tensor Tensor::operator[](int64_t position) const { return this->select(0, position); }
std::optional<Device> device_of(const Tensor& tensor) { return tensor.defined() ? std::optional(tensor.device()) : nullopt; }

#define IN_PLACE(op, call)                                             \
    Tensor& Tensor::operator op(const Tensor& b) { return call; }      \
    Tensor& Tensor::operator op(const Scalar& b) { return call; }
IN_PLACE(+=, this->add_(b)) IN_PLACE(-=, this->sub_(b)) IN_PLACE(*=, this->mul_(b)) IN_PLACE(/=, this->div_(b))

/* A number on the left of `-` or `/` takes the tensor's dtype first. */
static Tensor spread(const Scalar& value, const Tensor& like) { return at::empty_like(like, MemoryFormat::Preserve).fill_(value); }
#define BINARY(op, call, with_number_first)                                              \
    Tensor operator op(const Tensor& a, const Tensor& b) { return call; }                \
    Tensor operator op(const Tensor& a, const Scalar& b) { return call; }                \
    Tensor operator op(const Scalar& a, const Tensor& b) { return with_number_first; }
BINARY(+, a.add(b), b + a) BINARY(*, a.mul(b), b * a) BINARY(-, a.sub(b), spread(a, b) -= b) BINARY(/, a.div(b), spread(a, b) /= b)
BINARY(&, a.bitwise_and(b), b & a) BINARY(|, a.bitwise_or(b), b | a) BINARY(==, a.eq(b), b.eq(a)) BINARY(!=, a.ne(b), b.ne(a))
BINARY(<, a.lt(b), b > a) BINARY(>, a.gt(b), b.lt(a)) BINARY(<=, a.le(b), b >= a) BINARY(>=, a.ge(b), b.le(a))

}

at::Tensor torch::autograd::make_variable(at::Tensor tensor, bool requires_grad)
{
    if (requires_grad)
        tensor.set_requires_grad(true);
    return tensor;
}
