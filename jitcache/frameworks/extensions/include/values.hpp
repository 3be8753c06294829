/* The stand-ins for torch's small types. headers.py puts torch's own enums before this.
 *
 * The code calls torch's libraries directly. So each type that is passed to them has torch's name, layout and calling
 * convention, which LAYOUTS in installation.py checks. What is declared and not defined is in torch or in tensors.hpp.
 * A function has all of torch's overloads or none, so that a call cannot quietly reach another one.
 */
namespace at { class Tensor; }
namespace jitcache_torch {

enum class Raise { Runtime, Index, Value, Type, NotImplemented };

#define JITCACHE_INTEGERS(_) _(signed char) _(unsigned char) _(short) _(unsigned short) _(int) _(unsigned) _(long) \
    _(unsigned long) _(long long) _(unsigned long long)
#define JITCACHE_PUT(T) void put(std::ostream&, T);
JITCACHE_INTEGERS(JITCACHE_PUT) JITCACHE_PUT(float) JITCACHE_PUT(double) JITCACHE_PUT(bool) JITCACHE_PUT(char)
JITCACHE_PUT(const char*) JITCACHE_PUT(const std::string&)
template <class T> void put(std::ostream& stream, const T& value) { stream << value; }

/* These two spare the user's code <sstream>. `raise` deletes the stream. */
std::ostream* new_message();
[[noreturn]] void raise(Raise kind, const char* function, const char* file, uint32_t line, std::ostream* message);

template <class... A>
[[noreturn]] void fail(Raise kind, const char* function, const char* file, uint32_t line, const char* otherwise,
                       const A&... parts)
{
    std::ostream* message = new_message();
    if (!sizeof...(A))
        put(*message, otherwise);
    (put(*message, parts), ...);
    raise(kind, function, file, line, message);
}

}

#define JITCACHE_CHECK(kind, condition, text, ...)                                                                    \
    if (!(condition)) {                                                                                               \
        ::jitcache_torch::fail(::jitcache_torch::Raise::kind, __func__, __FILE__, __LINE__,                           \
                               "Expected " text " to be true, but got false.", ##__VA_ARGS__);                        \
    }
#define TORCH_CHECK(condition, ...) JITCACHE_CHECK(Runtime, condition, #condition, ##__VA_ARGS__)
#define TORCH_CHECK_INDEX(condition, ...) JITCACHE_CHECK(Index, condition, #condition, ##__VA_ARGS__)
#define TORCH_CHECK_VALUE(condition, ...) JITCACHE_CHECK(Value, condition, #condition, ##__VA_ARGS__)
#define TORCH_CHECK_TYPE(condition, ...) JITCACHE_CHECK(Type, condition, #condition, ##__VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(condition, ...) JITCACHE_CHECK(NotImplemented, condition, #condition, ##__VA_ARGS__)
#define TORCH_INTERNAL_ASSERT(condition, ...) \
    JITCACHE_CHECK(Runtime, condition, "", #condition " INTERNAL ASSERT FAILED at " __FILE__ ":", __LINE__, ". ", ##__VA_ARGS__)
#define AT_ASSERT(...) do { TORCH_INTERNAL_ASSERT(__VA_ARGS__) } while (false)
#define AT_ASSERTM(...) AT_ASSERT(__VA_ARGS__)
#define AT_ERROR(...) do { TORCH_CHECK(false, "", ##__VA_ARGS__) } while (false)

namespace caffe2 {

class TypeMeta {
public:
    static TypeMeta fromScalarType(c10::ScalarType type) { TypeMeta meta; meta.type_ = type; return meta; }
    c10::ScalarType toScalarType() const { return type_; }
    bool isScalarType(c10::ScalarType type) const { return type_ == type; }
    size_t itemsize() const;

private:
    c10::ScalarType type_ = c10::ScalarType::Undefined;
};
inline bool operator==(const TypeMeta& a, const TypeMeta& b) { return a.toScalarType() == b.toScalarType(); }
inline bool operator!=(const TypeMeta& a, const TypeMeta& b) { return a.toScalarType() != b.toScalarType(); }
std::ostream& operator<<(std::ostream&, TypeMeta);

}

namespace c10 {

using std::make_optional;
using std::nullopt;
using std::nullopt_t;
using std::optional;

const char* toString(ScalarType);
size_t elementSize(ScalarType);
std::ostream& operator<<(std::ostream&, ScalarType);
std::ostream& operator<<(std::ostream&, DeviceType);
inline caffe2::TypeMeta scalarTypeToTypeMeta(ScalarType type) { return caffe2::TypeMeta::fromScalarType(type); }
inline ScalarType typeMetaToScalarType(caffe2::TypeMeta meta) { return meta.toScalarType(); }
inline bool operator==(ScalarType type, caffe2::TypeMeta meta) { return meta.isScalarType(type); }
inline bool operator==(caffe2::TypeMeta meta, ScalarType type) { return meta.isScalarType(type); }
inline bool operator!=(ScalarType type, caffe2::TypeMeta meta) { return !meta.isScalarType(type); }
inline bool operator!=(caffe2::TypeMeta meta, ScalarType type) { return !meta.isScalarType(type); }

typedef int8_t DeviceIndex;

struct Device final {
    typedef DeviceType Type;
    Device(DeviceType type, DeviceIndex index = -1) : type_(type), index_(index) {}
    Device(const std::string& name);
    bool operator==(const Device& other) const { return type_ == other.type_ && index_ == other.index_; }
    bool operator!=(const Device& other) const { return type_ != other.type_ || index_ != other.index_; }
    DeviceType type() const { return type_; }
    DeviceIndex index() const { return index_; }
    bool has_index() const { return index_ != -1; }
    bool is_cuda() const { return type_ == DeviceType::CUDA; }
    bool is_cpu() const { return type_ == DeviceType::CPU; }
    std::string str() const;

private:
    DeviceType type_;
    DeviceIndex index_;
};
std::ostream& operator<<(std::ostream&, const Device&);

template <class T> class ArrayRef final {
public:
    typedef const T *iterator, *const_iterator;
    typedef T value_type;
    typedef size_t size_type;

    constexpr ArrayRef() {}
    constexpr ArrayRef(const T& only) : first_(&only), count_(1) {}
    constexpr ArrayRef(const T* first, size_t count) : first_(first), count_(count) {}
    constexpr ArrayRef(const T* first, const T* last) : first_(first), count_(last - first) {}
    constexpr ArrayRef(const std::initializer_list<T>& list) : first_(list.begin()), count_(list.size()) {}
    template <size_t N> constexpr ArrayRef(const T (&array)[N]) : first_(array), count_(N) {}
    template <class C, class P = decltype(std::declval<const C&>().data()),
              class = std::enable_if_t<std::is_same_v<P, const T*> || std::is_same_v<P, T*>>>
    constexpr ArrayRef(const C& container) : first_(container.data()), count_(container.size()) {}

    constexpr const T* data() const { return first_; }
    constexpr const T* begin() const { return first_; }
    constexpr const T* end() const { return first_ + count_; }
    constexpr size_t size() const { return count_; }
    constexpr bool empty() const { return !count_; }
    constexpr const T& operator[](size_t position) const { return first_[position]; }
    const T& at(size_t position) const
    {
        TORCH_CHECK(position < count_, "ArrayRef: index ", position, " is outside a list of ", count_);
        return first_[position];
    }
    const T& front() const { return at(0); }
    const T& back() const { return at(count_ - 1); }
    ArrayRef slice(size_t start) const { return slice(start, start < count_ ? count_ - start : 0); }
    ArrayRef slice(size_t start, size_t count) const
    {
        TORCH_CHECK(start + count <= count_, "ArrayRef: the slice is outside a list of ", count_);
        return ArrayRef(first_ + start, count);
    }
    bool equals(ArrayRef other) const
    {
        size_t same = 0;
        while (same < count_ && same < other.count_ && first_[same] == other[same])
            ++same;
        return same == count_ && same == other.count_;
    }
#ifdef JITCACHE_HAS_vector
    std::vector<T> vec() const { return std::vector<T>(begin(), end()); }
#endif

private:
    const T* first_ = nullptr;
    size_t count_ = 0;
};
typedef ArrayRef<int64_t> IntArrayRef;
std::ostream& operator<<(std::ostream&, IntArrayRef);

#define JITCACHE_COMPARE(A, B)                                                           \
    template <class T> bool operator==(A a, B b) { return ArrayRef<T>(a).equals(b); }    \
    template <class T> bool operator!=(A a, B b) { return !ArrayRef<T>(a).equals(b); }
JITCACHE_COMPARE(ArrayRef<T>, ArrayRef<T>)
#ifdef JITCACHE_HAS_vector
JITCACHE_COMPARE(const std::vector<T>&, ArrayRef<T>) JITCACHE_COMPARE(ArrayRef<T>, const std::vector<T>&)
#endif
#ifdef JITCACHE_HAS_string_view
using std::string_view;
#endif

template <class T> class OptionalArrayRef final {
public:
    constexpr OptionalArrayRef() {}
    constexpr OptionalArrayRef(std::nullopt_t) {}
    constexpr OptionalArrayRef(const std::optional<ArrayRef<T>>& list) : list_(list) {}
    constexpr OptionalArrayRef(const T& only) : list_(ArrayRef<T>(only)) {}
    constexpr OptionalArrayRef(const std::initializer_list<T>& list) : list_(ArrayRef<T>(list)) {}
    template <class U = ArrayRef<T>,
              class = std::enable_if_t<std::is_convertible_v<U&&, ArrayRef<T>> && !std::is_convertible_v<U&&, T>>>
    constexpr OptionalArrayRef(U&& list) : list_(ArrayRef<T>(list)) {}
    constexpr bool has_value() const { return list_.has_value(); }
    constexpr const ArrayRef<T>& operator*() const { return *list_; }

private:
    std::optional<ArrayRef<T>> list_;
};
typedef OptionalArrayRef<int64_t> OptionalIntArrayRef;

/* A destructor makes a type be passed by address, as torch's is. */
class SymInt {
public:
    SymInt(int64_t value = 0) : data_(value)
    {
        if (value < -(int64_t(1) << 62))
            promote_to_negative();
    }
    ~SymInt() {}

private:
    void promote_to_negative();
    int64_t data_;
};
typedef ArrayRef<SymInt> SymIntArrayRef;
SymIntArrayRef fromIntArrayRefSlow(IntArrayRef);

template <class T> class IListRef {
public:
    IListRef(const std::initializer_list<T>& list) : list_(list) {}
    template <class U, class = std::enable_if_t<std::is_constructible_v<ArrayRef<T>, U&&>>>
    IListRef(U&& list) : list_(list) {}

private:
    ArrayRef<T> list_;
    int tag_ = 0;
};

struct Half;
struct BFloat16;

class Scalar {
public:
    Scalar() {}
#define JITCACHE_SCALAR(T) Scalar(T value) : tag_(value > 0 && int64_t(value) < 0 ? Unsigned : Integer), integer_(value) {}
    JITCACHE_INTEGERS(JITCACHE_SCALAR)
    Scalar(float value) : tag_(Real), real_(value) {}
    Scalar(double value) : tag_(Real), real_(value) {}
    template <class T, std::enable_if_t<std::is_same_v<T, bool>, int> = 0> Scalar(T value) : tag_(Bool), integer_(value) {}
    template <class T, std::enable_if_t<std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>, long> = 0>
    Scalar(T value) : Scalar(float(value)) {}
    ~Scalar() {}

    template <class T> T to() const;
    double toDouble() const;
    float toFloat() const;
    int64_t toLong() const;
    int toInt() const;
    bool toBool() const;
    Scalar operator-() const;

private:
    at::Tensor as_tensor() const;
    enum Tag { Real, Integer, Unsigned, Complex, Bool } tag_ = Integer;
    union {
        int64_t integer_ = 0;
        double real_;
        alignas(16) char complex_[16];
    };
};
std::ostream& operator<<(std::ostream&, const Scalar&);

struct TensorOptions;
namespace impl {
std::optional<MemoryFormat> check_tensor_options_and_extract_memory_format(const TensorOptions&, std::optional<MemoryFormat>);
}

/* torch's libraries are given its fields one by one, so its layout is free. */
struct TensorOptions {
    TensorOptions() {}
    TensorOptions(Layout layout) : layout_(layout) {}
    TensorOptions(ScalarType type) : dtype_(type) {}
    TensorOptions(caffe2::TypeMeta meta) : dtype_(meta.toScalarType()) {}
    TensorOptions(MemoryFormat format) : format_(format) {}
    template <class A, class... B, class = decltype(Device(std::declval<A>(), std::declval<B>()...))>
    TensorOptions(A&& first, B&&... rest) : device_(Device(first, rest...)) {}

    TensorOptions device(std::optional<Device>) const;
    template <class... A> TensorOptions device(A&&... parts) const { return device(std::optional<Device>(Device(parts...))); }
    TensorOptions device_index(DeviceIndex) const;
    TensorOptions dtype(std::optional<ScalarType>) const;
    TensorOptions dtype(caffe2::TypeMeta) const;
    template <class T> TensorOptions& dtype() = delete;
    TensorOptions layout(std::optional<Layout>) const;
    TensorOptions requires_grad(std::optional<bool>) const;
    TensorOptions pinned_memory(std::optional<bool>) const;
    TensorOptions memory_format(std::optional<MemoryFormat>) const;

    Device device() const;
    DeviceIndex device_index() const;
    caffe2::TypeMeta dtype() const;
    Layout layout() const;
    bool requires_grad() const;
    bool pinned_memory() const;

    const std::optional<Device>& device_opt() const { return device_; }
    const std::optional<Layout>& layout_opt() const { return layout_; }
    const std::optional<bool>& pinned_memory_opt() const { return pinned_; }

    std::optional<ScalarType> dtype_;
    std::optional<Device> device_;
    std::optional<Layout> layout_;
    std::optional<MemoryFormat> format_;
    std::optional<bool> requires_grad_, pinned_;
};
std::ostream& operator<<(std::ostream&, const TensorOptions&);
TensorOptions dtype(ScalarType);
TensorOptions dtype(caffe2::TypeMeta);
template <class T> TensorOptions dtype() = delete;
TensorOptions device(Device);
TensorOptions layout(Layout);
TensorOptions requires_grad(bool = true);

struct GradMode {
    static bool is_enabled();
    static void set_enabled(bool);
};
struct NoGradGuard {
    NoGradGuard() { GradMode::set_enabled(false); }
    NoGradGuard(const NoGradGuard&) = delete;
    ~NoGradGuard() { GradMode::set_enabled(was_enabled_); }

private:
    bool was_enabled_ = GradMode::is_enabled();
};

}
