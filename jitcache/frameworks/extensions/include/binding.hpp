/* The stand-ins for the plain forms of PYBIND11_MODULE and TORCH_LIBRARY. functions.hpp and operators.cpp run them.
 *
 * A type that has no conversion here does not compile, and its program then gets the real headers.
 */
struct _object;
namespace pybind11 { class object; struct none; }

namespace jitcache_torch {

template <int I, class T> struct Slot { T value{}; };
template <class... S> struct Slots : S... {};

/* Converts values from Python and to it, as pybind11 does. It keeps what the arguments refer to until the call ends. */
struct Python {
    _object* const* arguments;
    _object* kept = nullptr;
    _object* result = nullptr;
    ~Python();

    /* The items of a sequence and their number, or null if it is none. */
    _object* const* items(_object*, size_t& count, bool may_iterate);
    /* Makes a list or a tuple, and returns the places of its items. */
    _object** new_items(_object*& list, size_t count, bool is_tuple);
    static _object* none();
    static bool is_none(_object*);

    template <class T> bool take(_object*, T&) = delete;
    template <class T> _object* give(const T&) = delete;
#define JITCACHE_CONVERT(T) bool take(_object*, T&); _object* give(T const&);
    JITCACHE_INTEGERS(JITCACHE_CONVERT) JITCACHE_CONVERT(float) JITCACHE_CONVERT(double) JITCACHE_CONVERT(bool)
    JITCACHE_CONVERT(std::string) JITCACHE_CONVERT(at::Tensor) JITCACHE_CONVERT(at::Scalar)
    JITCACHE_CONVERT(at::IntArrayRef) JITCACHE_CONVERT(at::ScalarType) JITCACHE_CONVERT(pybind11::object)
    _object* give(const char*);
    _object* give(std::nullopt_t) { return none(); }
    _object* give(const pybind11::none&) { return none(); }

    template <class T> bool take(_object* object, std::optional<T>& value)
    {
        return is_none(object) || take(object, value.emplace());
    }
    template <class T> _object* give(const std::optional<T>& value) { return value ? give(*value) : none(); }
#ifdef JITCACHE_HAS_vector
    template <class T> bool take(_object* object, std::vector<T>& values)
    {
        size_t count;
        _object* const* item = items(object, count, true);
        for (T value{}; item && values.size() < count; value = T{}) {
            if (!take(*item++, value))
                return false;
            values.push_back(static_cast<T&&>(value));
        }
        return item;
    }
    template <class T> _object* give(const std::vector<T>& values)
    {
        _object *list, **item = new_items(list, values.size(), false);
        for (const T& value : values)
            *item++ = give(value);
        return list;
    }
#endif
#ifdef JITCACHE_HAS_tuple
    template <class... T> bool take(_object* object, std::tuple<T...>& values)
    {
        size_t count;
        _object* const* item = items(object, count, false);
        return item && count == sizeof...(T) && std::apply([&](T&... each) { return (take(*item++, each) && ...); }, values);
    }
    template <class... T> _object* give(const std::tuple<T...>& values)
    {
        _object *tuple, **item = new_items(tuple, sizeof...(T), true);
        std::apply([&](const T&... each) { ((*item++ = give(each)), ...); }, values);
        return tuple;
    }
    template <class A, class B> _object* give(const std::pair<A, B>& pair) { return give(std::tuple<A, B>(pair)); }
#endif

    template <class T> bool take_argument(int position, T& value) { return take(arguments[position], value); }
    template <class T> void give_result(const T& value) { result = give(value); }
    void give_result() { result = none(); }
};

/* Converts values from the stack of a boxed operator and to it, as torch's stable C interface lays them out. */
struct Stack {
    uint64_t* values;
    void* kept = nullptr;

    static size_t size_of(uint64_t list);
    static uint64_t item_of(uint64_t list, size_t position);
    static void delete_list(uint64_t list);
    static uint64_t new_list(size_t count);
    static void append(uint64_t list, uint64_t item);

    template <class T> void take(uint64_t, T&) = delete;
    template <class T> uint64_t give(const T&) = delete;
#define JITCACHE_BOX(T) void take(uint64_t, T&); uint64_t give(T const&);
    JITCACHE_BOX(int64_t) JITCACHE_BOX(double) JITCACHE_BOX(bool) JITCACHE_BOX(std::string) JITCACHE_BOX(at::Tensor)
    void take(uint64_t, at::IntArrayRef&);

    template <class T> void take(uint64_t box, std::optional<T>& value)
    {
        if (box)
            take(*reinterpret_cast<uint64_t*>(box), value.emplace());
        delete reinterpret_cast<uint64_t*>(box);
    }
    template <class T> uint64_t give(const std::optional<T>& value)
    {
        return value ? reinterpret_cast<uint64_t>(new uint64_t(give(*value))) : 0;
    }
#ifdef JITCACHE_HAS_vector
    template <class T> void take(uint64_t list, std::vector<T>& items)
    {
        items.resize(size_of(list));
        for (size_t position = 0; position < items.size(); ++position)
            take(item_of(list, position), items[position]);
        delete_list(list);
    }
    template <class T> uint64_t give(const std::vector<T>& items)
    {
        uint64_t list = new_list(items.size());
        for (const T& item : items)
            append(list, give(item));
        return list;
    }
#endif

    template <class T> bool take_argument(int position, T& value) { return take(values[position], value), true; }
    template <class T> void give_result(const T& value) { *values++ = give(value); }
    void give_result() {}
#ifdef JITCACHE_HAS_tuple
    template <class... T> void give_result(const std::tuple<T...>& results)
    {
        std::apply([&](const T&... each) { (give_result(each), ...); }, results);
    }
#endif
};

/* Writes a type as an operator's schema spells it. */
struct Speller {
    std::ostream& stream;

    template <class T> void spell(T*) { put(stream, std::is_integral_v<T> ? "int" : "float"); }
#define JITCACHE_SPELL(T, text) void spell(T*) { put(stream, text); }
    JITCACHE_SPELL(void, "()") JITCACHE_SPELL(bool, "bool") JITCACHE_SPELL(std::string, "str")
    JITCACHE_SPELL(const char*, "str") JITCACHE_SPELL(at::Tensor, "Tensor") JITCACHE_SPELL(at::Scalar, "Scalar")
    JITCACHE_SPELL(at::IntArrayRef, "int[]") JITCACHE_SPELL(at::ScalarType, "ScalarType")
    JITCACHE_SPELL(pybind11::object, "object")
    template <class T> void spell(std::optional<T>*) { then<T>("?"); }
#ifdef JITCACHE_HAS_vector
    template <class T> void spell(std::vector<T>*) { then<T>("[]"); }
#endif
#ifdef JITCACHE_HAS_tuple
    template <class... T> void spell(std::tuple<T...>*)
    {
        size_t left = sizeof...(T);
        put(stream, "(");
        (then<T>(--left ? ", " : ")"), ...);
    }
    template <class A, class B> void spell(std::pair<A, B>*) { then<std::tuple<A, B>>(""); }
#endif
    template <class T> void then(const char* after)
    {
        spell(static_cast<std::decay_t<T>*>(nullptr));
        put(stream, after);
    }
};

/* A function, with what calls it through a `Converter`. That returns false if an argument has the wrong type. */
template <class Converter> struct Bound {
    bool (*call)(Converter&, void* function);
    void* function;
    /* Writes a line for the type of each parameter, and one for that of the result. */
    void (*spell)(Speller);
};

template <class R, class... A> struct Signature {
    template <class Converter, class F, int... I> static bool call(Converter& converter, void* function)
    {
        [[maybe_unused]] Slots<Slot<I, std::decay_t<A>>...> all;
        if (!(converter.take_argument(I, static_cast<Slot<I, std::decay_t<A>>&>(all).value) && ...))
            return false;
        F& called = *static_cast<F*>(function);
        if constexpr (std::is_void_v<R>) {
            called(static_cast<A&&>(static_cast<Slot<I, std::decay_t<A>>&>(all).value)...);
            converter.give_result();
        } else {
            converter.give_result(called(static_cast<A&&>(static_cast<Slot<I, std::decay_t<A>>&>(all).value)...));
        }
        return true;
    }
    template <class Converter, class F, int... I> static Bound<Converter> bind(F function, std::integer_sequence<int, I...>)
    {
        return {call<Converter, F, I...>, new F(function), spell};
    }
    static void spell(Speller speller) { (speller.then<A>("\n"), ..., speller.then<R>("\n")); }
    typedef std::make_integer_sequence<int, sizeof...(A)> Positions;
};
template <class R, class... A> Signature<R, A...> signature_of(R (*)(A...), int);
template <class R, class C, class... A> Signature<R, A...> signature_of(R (C::*)(A...) const, int);
template <class F> auto signature_of(F, long) -> decltype(signature_of(&F::operator(), 0));

template <class Converter, class F> Bound<Converter> bind(F function)
{
    typedef decltype(signature_of(function, 0)) Found;
    return Found::template bind<Converter>(function, typename Found::Positions());
}

/* A function whose exceptions and warnings torch translates. */
template <class F> struct Wrapped { F function; };
struct Exported;

}

namespace pybind11 {

class object {
public:
    object() {}
    object(const object&);
    ~object();
    object& operator=(object other) & { return std::swap(pointer_, other.pointer_), *this; }
    bool is_none() const { return jitcache_torch::Python::is_none(pointer_); }
    object attr(const char* name) const;
    template <class T> T cast() const
    {
        static_assert(!std::is_same_v<T, at::IntArrayRef>, "the list would not outlive the cast");
        T value{};
        if (!jitcache_torch::Python().take(pointer_, value))
            refuse_cast();
        return value;
    }

protected:
    friend jitcache_torch::Python;
    [[noreturn]] static void refuse_cast();
    _object* pointer_ = nullptr;
};
struct none : object {
    none() { pointer_ = jitcache_torch::Python::none(); }
};

struct arg {
    explicit arg(const char* name) : name(name) {}
    template <class T> arg operator=(const T& value) const
    {
        arg result(name);
        result.value = jitcache_torch::Python().give(value);
        return result;
    }
    const char* name;
    _object* value = nullptr;
};

class module_ {
public:
    explicit module_(_object* module) : module_object_(module) {}
    template <class F, class... E> module_& def(const char* name, F function, const E&... extras)
    {
        return add(start(name, jitcache_torch::bind<jitcache_torch::Python>(function), false), extras...);
    }
    template <class F, class... E> module_& def(const char* name, jitcache_torch::Wrapped<F> wrapped, const E&... extras)
    {
        return add(start(name, jitcache_torch::bind<jitcache_torch::Python>(wrapped.function), true), extras...);
    }
    struct Docstring {
        void operator=(const char* text);
        _object* module;
    };
    Docstring doc() { return {module_object_}; }

private:
    template <class... E> module_& add(jitcache_torch::Exported* function, const E&... extras)
    {
        (describe(function, extras), ...);
        return finish(function);
    }
    static jitcache_torch::Exported* start(const char* name, jitcache_torch::Bound<jitcache_torch::Python>, bool is_wrapped);
    static void describe(jitcache_torch::Exported*, const char* docstring);
    static void describe(jitcache_torch::Exported*, const arg&);
    module_& finish(jitcache_torch::Exported*);
    _object* module_object_;
};
typedef module_ module;

}
namespace py = pybind11;

namespace jitcache_torch { _object* module_definition(const char* name, void (*body)(pybind11::module_&)); }

#define JITCACHE_MODULE(name, variable)                                           \
    static void jitcache_module_body(::pybind11::module_&);                       \
    extern "C" __attribute__((visibility("default"))) _object* PyInit_##name()    \
    {                                                                             \
        return ::jitcache_torch::module_definition(#name, jitcache_module_body);  \
    }                                                                             \
    void jitcache_module_body(::pybind11::module_& variable)
#define PYBIND11_MODULE(name, variable) JITCACHE_MODULE(name, variable)

namespace torch {

template <class F> jitcache_torch::Wrapped<F> wrap_pybind_function(F function) { return {function}; }

class Library {
public:
    /* Runs a block of registrations. `key` is its dispatch key, or null if it defines operators. */
    Library(const char* scope, const char* key, bool is_fragment, void (*block)(Library&));
    Library(const Library&) = delete;

    Library& def(const char* schema);
    template <class F> Library& def(const char* name_or_schema, F function)
    {
        return define(name_or_schema, jitcache_torch::bind<jitcache_torch::Stack>(function));
    }
    template <class F> Library& impl(const char* name, F function)
    {
        return implement(name, key_, jitcache_torch::bind<jitcache_torch::Stack>(function));
    }
    template <class F> Library& impl(const char* name, at::DeviceType device, F function)
    {
        return implement(name, key_of(device), jitcache_torch::bind<jitcache_torch::Stack>(function));
    }

    /* These two are for operators.cpp. */
    void run();
    Library* next_ = nullptr;

private:
    static const char* key_of(at::DeviceType);
    Library& define(const char* name_or_schema, jitcache_torch::Bound<jitcache_torch::Stack>);
    Library& implement(const char* name, const char* key, jitcache_torch::Bound<jitcache_torch::Stack>);
    const char *scope_, *key_;
    bool is_fragment_;
    void (*block_)(Library&);
    void* handle_ = nullptr;
};

}

#define JITCACHE_BLOCK(scope, key, is_fragment, variable, block)                               \
    static void block(::torch::Library&);                                                      \
    static ::torch::Library C10_CONCATENATE(block, _library)(#scope, key, is_fragment, block); \
    void block(::torch::Library& variable)
#define TORCH_LIBRARY(scope, variable) JITCACHE_BLOCK(scope, nullptr, false, variable, C10_ANONYMOUS_VARIABLE(jitcache_block))
#define TORCH_LIBRARY_FRAGMENT(scope, variable) \
    JITCACHE_BLOCK(scope, nullptr, true, variable, C10_ANONYMOUS_VARIABLE(jitcache_block))
#define TORCH_LIBRARY_IMPL(scope, key, variable) \
    JITCACHE_BLOCK(scope, C10_STRINGIZE(key), false, variable, C10_ANONYMOUS_VARIABLE(jitcache_block))
#define TORCH_FN(function) (+function)
