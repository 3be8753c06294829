/* The stand-in for at::Tensor. As torch's does, it holds one counted pointer. See values.hpp. */
namespace c10 { struct TensorImpl; }

namespace at {

namespace indexing { struct TensorIndex; }
typedef ArrayRef<Tensor> TensorList;
typedef c10::IListRef<Tensor> ITensorListRef;
typedef OptionalArrayRef<SymInt> OptionalSymIntArrayRef;

/* Only its absence can be passed. */
struct Generator {
    Generator() = delete;
    ~Generator() {}

private:
    void* impl_;
};

class DeprecatedTypeProperties {
public:
    ScalarType scalarType() const { return type_; }
    DeviceType device_type() const { return device_; }
    bool is_cuda() const { return device_ == DeviceType::CUDA; }
    bool is_sparse() const { return layout_ == Layout::Sparse; }

private:
    friend class Tensor;
    ScalarType type_;
    DeviceType device_;
    Layout layout_;
};

struct AutoDispatchBelowADInplaceOrView {
    AutoDispatchBelowADInplaceOrView();
    AutoDispatchBelowADInplaceOrView(const AutoDispatchBelowADInplaceOrView&) = delete;
    ~AutoDispatchBelowADInplaceOrView();

private:
    void* guard_[8];
};

class TensorBase {
public:
    TensorBase();
    TensorBase(const TensorBase&);
    TensorBase(TensorBase&&) noexcept;
    ~TensorBase();
    TensorBase& operator=(TensorBase) & noexcept;

    bool defined() const;
    void reset();
    bool is_same(const TensorBase& other) const { return impl_ == other.impl_; }
    int64_t dim() const;
    int64_t ndimension() const { return dim(); }
    int64_t numel() const;
    int64_t size(int64_t dim) const;
    int64_t stride(int64_t dim) const;
    IntArrayRef sizes() const;
    IntArrayRef strides() const;
    int64_t storage_offset() const;
    int64_t element_size() const;
    size_t itemsize() const { return element_size(); }
    size_t nbytes() const;
    ScalarType scalar_type() const;
    caffe2::TypeMeta dtype() const;
    Device device() const;
    DeviceIndex get_device() const;
    Layout layout() const;
    TensorOptions options() const;
    bool is_cuda() const;
    bool is_cpu() const;
    bool is_sparse() const;
    bool is_floating_point() const;
    bool is_contiguous() const;
    bool is_contiguous(MemoryFormat) const = delete;
    bool requires_grad() const;
    const TensorBase& set_requires_grad(bool) const;
    std::string toString() const;

    void* data_ptr() const;
    void* mutable_data_ptr() const { return data_ptr(); }
    const void* const_data_ptr() const { return data_ptr(); }
    template <class T> T* data_ptr() const;
    template <class T> T* mutable_data_ptr() const;
    JITCACHE_CONST_DATA_PTR

#ifdef JITCACHE_HAS_accessors
    template <class T, size_t N> TensorAccessor<T, N> accessor() const& { return access<TensorAccessor<T, N>, T>(N); }
    template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
    PackedTensorAccessor64<T, N, Traits> packed_accessor64() const&
    {
        return access<PackedTensorAccessor64<T, N, Traits>, T>(N);
    }
    template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
    PackedTensorAccessor32<T, N, Traits> packed_accessor32() const&
    {
        TORCH_CHECK(numel() <= INT32_MAX, "the tensor has too many elements for packed_accessor32. Use packed_accessor64.");
        return access<PackedTensorAccessor32<T, N, Traits>, T>(N);
    }

private:
    template <class Accessor, class T> Accessor access(int64_t dims) const
    {
        TORCH_CHECK(dim() == dims, "TensorAccessor expected ", dims, " dims but tensor has ", dim());
        if constexpr (std::is_const_v<T>)
            return Accessor(const_data_ptr<T>(), sizes().data(), strides().data());
        else
            return Accessor(data_ptr<T>(), sizes().data(), strides().data());
    }
#endif

protected:
    c10::TensorImpl* impl_;
};

class Tensor : public TensorBase {
public:
    Tensor() = default;
    Tensor(const Tensor&) = default;
    Tensor(Tensor&&) = default;
    Tensor& operator=(const Tensor&) & noexcept;
    Tensor& operator=(Tensor&&) & noexcept;
    /* Assigning to a view, as in `x[0] = y`, writes its elements. */
    Tensor& operator=(const Tensor&) &&;
    Tensor& operator=(Tensor&&) &&;
    Tensor& operator=(const Scalar&) &&;

    Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
    DeprecatedTypeProperties type() const;
    const Tensor& set_requires_grad(bool wanted) const { TensorBase::set_requires_grad(wanted); return *this; }
    template <class T> T* data() const { return data_ptr<T>(); }
    Tensor data() const = delete;
    template <class T> T item() const;
#define JITCACHE_INDEX(List)                         \
    Tensor index(List) const;                        \
    Tensor& index_put_(List, const Tensor&);         \
    Tensor& index_put_(List, const Scalar&);
    JITCACHE_INDEX(ArrayRef<indexing::TensorIndex>) JITCACHE_INDEX(std::initializer_list<indexing::TensorIndex>)

    Tensor operator-() const;
    Tensor operator~() const;
    Tensor operator[](int64_t) const;
    Tensor operator[](const Scalar&) const = delete;
    Tensor operator[](const Tensor&) const = delete;

#define JITCACHE_IN_PLACE(op) Tensor& operator op(const Tensor&); Tensor& operator op(const Scalar&);
    JITCACHE_IN_PLACE(+=) JITCACHE_IN_PLACE(-=) JITCACHE_IN_PLACE(*=) JITCACHE_IN_PLACE(/=)

    JITCACHE_TENSOR_METHODS
};

#define JITCACHE_BINARY(op)                                                                  \
    Tensor operator op(const Tensor&, const Tensor&);                                        \
    Tensor operator op(const Tensor&, const Scalar&);                                        \
    Tensor operator op(const Scalar&, const Tensor&);
JITCACHE_BINARY(+) JITCACHE_BINARY(-) JITCACHE_BINARY(*) JITCACHE_BINARY(/) JITCACHE_BINARY(&) JITCACHE_BINARY(|)
JITCACHE_BINARY(<) JITCACHE_BINARY(<=) JITCACHE_BINARY(>) JITCACHE_BINARY(>=) JITCACHE_BINARY(==) JITCACHE_BINARY(!=)

std::ostream& print(std::ostream&, const Tensor&, int64_t width);
inline std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) { return print(stream, tensor, 80); }
std::optional<Device> device_of(const Tensor&);

}

namespace torch {
using namespace at;
typedef at::ScalarType Dtype;
namespace cuda {}
namespace autograd { at::Tensor make_variable(at::Tensor, bool requires_grad); }
}

#define AT_DISPATCH_CASE(type, ...)                                                \
    case type: {                                                                   \
        using scalar_t [[maybe_unused]] = ::c10::impl::ScalarTypeToCPPTypeT<type>; \
        return __VA_ARGS__();                                                      \
    }
#define AT_DISPATCH_SWITCH(type, name, ...)                                                                \
    [&] {                                                                                                  \
        const ::at::ScalarType jitcache_type = type;                                                       \
        switch (jitcache_type) {                                                                           \
            __VA_ARGS__                                                                                    \
        default:                                                                                           \
            ::jitcache_torch::fail(::jitcache_torch::Raise::NotImplemented, __func__, __FILE__, __LINE__,  \
                                   "", '"', name, "\" not implemented for '", jitcache_type, "'");         \
        }                                                                                                  \
    }()
