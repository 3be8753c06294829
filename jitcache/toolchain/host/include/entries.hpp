/* The templates that turn a host function into an entry, which takes its arguments as `cuLaunchKernel` does.
 *
 * toolchain/host/entries.py appends this to the preprocessed text of each source. So it includes nothing, has no
 * macros and keeps to C++11. What every call runs is inlined even without -O.
 * It knows the standard library's types by their members.
 *
 * Each parameter has a pointer to its bytes, which is null for its default. Values are packed with no alignment:
 *
 *     a number, a pointer or a struct   its own bytes
 *     text                              its length in 8 bytes, its characters, and a NUL
 *     a sequence or an optional         its count in 8 bytes, and its items
 *     a tuple                           its items
 *     a `const char*` parameter         an address, or else all ones and then text
 *     a `const char*` result            an optional that holds text
 */
struct CUstream_st;

namespace jitcache_host {

typedef decltype(sizeof 0) Size;
typedef const char* Input;
typedef void Body(void* call, void** params, CUstream_st* stream);

/* support.cpp defines these. */
extern "C" int jitcache_run(void* call, void** params, Body* body, bool takes_stream);
extern "C" void jitcache_write(void* call, const void* data, Size size);
extern "C" void jitcache_return_status(int status);

template <bool, class T = void> struct only_if {};
template <class T> struct only_if<true, T> { typedef T type; };
template <class T> struct without_const { typedef T type; };
template <class T> struct without_const<const T> { typedef T type; };
template <class T> struct bare : without_const<T> {};
template <class T> struct bare<T&> : without_const<T> {};
template <class T> struct bare<T&&> : without_const<T> {};
template <class T> T&& any();
template <class T> [[gnu::always_inline]] inline T& named(T&& value) { return value; }
template <Size... I> struct indexes {};
template <Size N, Size... I> struct count_to : count_to<N - 1, N - 1, I...> {};
template <Size... I> struct count_to<0, I...> { typedef indexes<I...> type; };
template <Size> void get();
constexpr bool all() { return true; }
template <class... B> constexpr bool all(bool first, B... rest) { return first && all(rest...); }
constexpr Size count_before(Size) { return 0; }
template <class... B> constexpr Size count_before(Size end, bool first, B... rest)
{
    return end ? first + count_before(end - 1, rest...) : 0;
}

/* The forms of value. Each reads and writes one type, and its name describes that type to Python. */

template <class T> struct unsupported { enum { readable = false, writable = false }; };
struct nothing { enum { readable = false, writable = true }; };
struct status : nothing {
    static void write(void*, int value) { jitcache_return_status(value); }
};
struct stream { enum { readable = true, writable = false }; };

template <class T, Size size, class Underlying> struct value {
    enum { readable = true, writable = true };
    [[gnu::always_inline]] static T read(Input& input)
    {
        alignas(T) unsigned char bytes[size];
        __builtin_memcpy(bytes, input, size);
        input += size;
        return static_cast<T&&>(*static_cast<T*>(static_cast<void*>(bytes)));
    }
    static void write(void* call, const T& item) { jitcache_write(call, __builtin_addressof(item), size); }
};
typedef value<Size, sizeof(Size), Size> length;

template <class T> struct text {
    enum { readable = true, writable = true };
    static T read(Input& input)
    {
        Size size = length::read(input);
        input += size + 1;
        return T(input - size - 1, size);
    }
    static void write(void* call, const T& item)
    {
        length::write(call, item.size());
        jitcache_write(call, item.data(), item.size());
        jitcache_write(call, "", 1);
    }
};

struct c_string {
    enum { readable = true, writable = true };
    static const char* read(Input& input)
    {
        Size address = length::read(input);
        if (~address)
            return reinterpret_cast<const char*>(address);
        Size size = length::read(input);
        input += size + 1;
        return input - size - 1;
    }
    static void write(void* call, const char* item)
    {
        length::write(call, item != nullptr);
        if (item) {
            length::write(call, __builtin_strlen(item));
            jitcache_write(call, item, __builtin_strlen(item) + 1);
        }
    }
};

template <class T, class Item> struct items {
    enum { readable = Item::readable, writable = Item::writable };
    static void write(void* call, const T& all)
    {
        length::write(call, all.size());
        for (auto at = all.begin(); at != all.end(); ++at)
            Item::write(call, static_cast<typename T::value_type>(*at));
    }
};

template <class T, class Item> struct vector : items<T, Item> {
    static T read(Input& input)
    {
        T all;
        for (Size left = length::read(input); left; left--)
            all.push_back(Item::read(input));
        return all;
    }
};

template <class T, class Item, Size count> struct array : items<T, Item> {
    static T read(Input& input)
    {
        T all{};
        length::read(input);
        for (auto& item : all)
            item = Item::read(input);
        return all;
    }
};

template <class T, class Item> struct optional {
    enum { readable = Item::readable, writable = Item::writable };
    static T read(Input& input) { return length::read(input) ? T(Item::read(input)) : T(); }
    static void write(void* call, const T& item)
    {
        length::write(call, item.has_value());
        if (item.has_value())
            Item::write(call, *item);
    }
};

template <class T, class... Items> struct tuple {
    enum { readable = all(bool(Items::readable)...), writable = all(bool(Items::writable)...) };
    static T read(Input& input) { return T{Items::read(input)...}; }
    static void write(void* call, const T& all) { write(call, all, typename count_to<sizeof...(Items)>::type()); }
    template <Size... I> static void write(void* call, const T& all, indexes<I...>)
    {
        int in_order[] = {0, (Items::write(call, get<I>(all)), 0)...};
        static_cast<void>(in_order);
    }
};

/* Choosing a type's form. Of the overloads of `choose` that fit, the one with the highest rank wins. */

template <int N> struct rank : rank<N - 1> {};
template <> struct rank<0> {};
template <class T> struct tag {};
template <class T> struct form_of;
template <class T> using form = typename form_of<typename without_const<T>::type>::type;
template <class T, bool = __is_enum(T)> struct underlying { typedef T type; };
template <class T> struct underlying<T, true> { typedef __underlying_type(T) type; };

template <class T> unsupported<T> choose(tag<T>, rank<0>);
template <class T, class = typename only_if<__has_trivial_destructor(T) && !__is_polymorphic(T)>::type,
          class = decltype(T(any<T>()))>
value<T, sizeof(T), typename underlying<T>::type> choose(tag<T>, rank<1>);
template <class T, class = typename T::allocator_type, class = decltype(any<T&>().push_back(any<typename T::value_type>()))>
vector<T, form<typename T::value_type>> choose(tag<T>, rank<2>);
template <template <class, Size> class A, class E, Size N, class = decltype(any<A<E, N>&>().fill(any<E>())),
          class = typename only_if<__is_aggregate(A<E, N>)>::type, class = typename A<E, N>::const_reverse_iterator,
          class = decltype(any<A<E, N>&>().max_size())>
array<A<E, N>, form<E>, N> choose(tag<A<E, N>>, rank<2>);
template <class T, class = decltype(any<T&>().has_value()), class = decltype(any<T&>().reset())>
optional<T, form<typename T::value_type>> choose(tag<T>, rank<2>);
template <template <class...> class C, class... E, class = decltype(get<0>(any<C<E...>&>())),
          class = decltype(any<C<E...>&>().swap(any<C<E...>&>())),
          class = decltype(get<sizeof...(E) - 1>(any<C<E...>&>())), class = decltype(C<E...>{any<E>()...})>
tuple<C<E...>, form<E>...> choose(tag<C<E...>>, rank<3>);
template <class T, class = typename T::traits_type, class = decltype(T(Input(), Size()))>
text<T> choose(tag<T>, rank<4>);

template <class T> struct form_of { typedef decltype(choose(tag<T>(), rank<4>())) type; };
template <class T> struct form_of<T*> { typedef value<T*, sizeof(T*), T*> type; };
template <class T> struct form_of<T&> { typedef unsupported<T&> type; };
template <> struct form_of<const char*> { typedef c_string type; };

/* A function may change what a reference refers to, and Python would not see that. Only a struct is let through. */
template <class T, class Form, bool = __is_class(T)> struct changeable { typedef unsupported<T&> type; };
template <class T, Size size> struct changeable<T, value<T, size, T>, true> { typedef value<T, size, T> type; };
template <class T> struct parameter { typedef form<typename bare<T>::type> type; };
template <class T> struct parameter<T&> : changeable<T, form<T>> {};
template <class T> struct parameter<const T&> : parameter<T> {};
template <> struct parameter<CUstream_st*> { typedef stream type; };

template <class T> struct result { typedef form<typename bare<T>::type> type; };
template <> struct result<void> { typedef nothing type; };

template <class Form> struct is_stream { enum { yes = false }; };
template <> struct is_stream<stream> { enum { yes = true }; };

/* Finds which of the declarations `D` has the default of the parameter at `at`. One of another overload has not. */
template <class D, class Type, Size at, class T>
auto has_default(Type*) -> decltype(D::template jitcache_default<T>((char(*)[at + 1])0), rank<1>());
template <class, class, Size, class> rank<0> has_default(...);
template <class Found, Size position, class Type, Size at, class T, class... D> struct default_in;
template <Size position, class Type, Size at, class T, class... D> struct first_default {
    typedef void declaration;
    enum { number = 0 };
};
template <Size position, class Type, Size at, class T, class First, class... D>
struct first_default<position, Type, at, T, First, D...>
    : default_in<decltype(has_default<First, Type, at, T>((typename First::jitcache_type*)0)), position, Type, at, T,
                 First, D...> {};
template <Size position, class Type, Size at, class T, class First, class... D>
struct default_in<rank<0>, position, Type, at, T, First, D...> : first_default<position + 1, Type, at, T, D...> {};
template <Size position, class Type, Size at, class T, class First, class... D>
struct default_in<rank<1>, position, Type, at, T, First, D...> {
    typedef First declaration;
    enum { number = position };
};

/* The argument at position `at`. Its bytes are `params[slot]`, and `D` is the declaration with its default, or void. */
template <class D, Size at, Size slot, class T, class Form, bool = is_stream<Form>::yes> struct argument {
    [[gnu::always_inline]] static T make(void** params, CUstream_st*)
    {
        return params[slot] ? argument<void, at, slot, T, Form>::make(params, nullptr)
                            : D::template jitcache_default<T>((char(*)[at + 1])0);
    }
};
template <Size at, Size slot, class T, class Form> struct argument<void, at, slot, T, Form, false> {
    [[gnu::always_inline]] static T make(void** params, CUstream_st*)
    {
        Input input = static_cast<Input>(params[slot]);
        return Form::read(input);
    }
};
template <class D, Size at, Size slot, class T, class Form> struct argument<D, at, slot, T, Form, true> {
    [[gnu::always_inline]] static T make(void**, CUstream_st* own) { return own; }
};

template <class Form> struct returning {
    template <class F, class... A> [[gnu::always_inline]] static void call(void* call, A&&... arguments)
    {
        Form::write(call, F::jitcache_call(static_cast<A&&>(arguments)...));
    }
};
template <> struct returning<nothing> {
    template <class F, class... A> [[gnu::always_inline]] static void call(void*, A&&... arguments)
    {
        F::jitcache_call(static_cast<A&&>(arguments)...);
    }
};

/* The symbol of each instance is read: at position 0 it has the function, at 1 its result, and then its parameters.
 * `declaration` counts from 1 to the one that has a parameter's default. */
template <int id, Size at, int declaration, class T> __attribute__((used)) void describe() {}

/* `F` stands for a function's definition, and each of `D` for a declaration that may have some of its defaults. */
template <int id, class Type, class F, class... D> struct entry_of;
template <int id, class F, class... D> using entry = entry_of<id, typename F::jitcache_type, F, D...>;
template <int id, class... A, class F, class... D> struct entry_of<id, void(A...), F, D...> {
    template <Size at, class T> using defaults = first_default<1, void(A...), at, typename bare<T>::type, F, D...>;
    typedef typename result<decltype(F::jitcache_call(any<A>()...))>::type Result;
    typedef typename count_to<sizeof...(A)>::type Positions;
    template <Size at> struct streams {
        enum { before = count_before(at, bool(is_stream<typename parameter<A>::type>::yes)...) };
    };

    template <Size... I>
    [[gnu::always_inline]] static void pass(void* call, void** params, CUstream_st* own, indexes<I...>, rank<1>*)
    {
        returning<Result>::template call<F>(
            call, static_cast<A&&>(named(argument<typename defaults<I, A>::declaration, I, I - streams<I>::before,
                                                  typename bare<A>::type, typename parameter<A>::type>::make(params, own)))...);
    }
    template <Size... I> static void pass(void*, void**, CUstream_st*, indexes<I...>, rank<0>*) {}

    static void body(void* call, void** params, CUstream_st* own)
    {
        typedef rank<all(bool(Result::writable), bool(parameter<A>::type::readable)...)> IsCallable;
        pass(call, params, own, Positions(), static_cast<IsCallable*>(nullptr));
    }

    template <Size... I> static void mention(indexes<I...>)
    {
        void (*descriptions[])() = {
            describe<id, 0, 0, F>, describe<id, 1, 0, Result>,
            describe<id, I + 2, defaults<I, A>::number, typename parameter<A>::type>...,
        };
        static_cast<void>(descriptions);
    }

    static int run(void* call, void** params)
    {
        static_cast<void>(static_cast<void (*)(Positions)>(mention));
        return jitcache_run(call, params, body, streams<sizeof...(A)>::before != 0);
    }
};

}
