/* The part of quick.cpp that makes a module's functions, and converts their arguments and results. */

/* These are declared as torch's libraries export them. */
namespace pybind11 {
struct handle { PyObject* object; };
enum class return_value_policy : uint8_t;
namespace detail {
template <class T, class = void> struct type_caster;
template <> struct type_caster<at::IntArrayRef> {
    bool load(handle, bool convert);
    static handle cast(at::IntArrayRef, return_value_policy, handle);
    at::IntArrayRef value;
    std::vector<int64_t> storage;
};
#define CASTER(T)                                                    \
    template <> struct type_caster<T> {                              \
        bool load(handle, bool convert);                             \
        static handle cast(const T&, return_value_policy, handle);   \
        T value;                                                     \
    };
CASTER(at::Tensor) CASTER(at::Scalar)
}
}
namespace torch {
struct PyWarningHandler {
    PyWarningHandler() noexcept;
    ~PyWarningHandler() noexcept(false);
    void* fields[32];
};
void translate_exception_to_python(const std::exception_ptr&);
struct Dtype_ {
    PyObject_HEAD at::ScalarType type;
};
PyObject* getTHPDtype(c10::ScalarType);
}
extern PyTypeObject THPDtypeType;

namespace jitcache_torch {

using pybind11::detail::type_caster;

/* Holds Python's error while it is thrown through the user's code, which may handle it. */
struct PythonError : std::exception {
    PythonError() { PyErr_Fetch(&type, &value, &traceback); }
    PythonError(const PythonError&) = delete;
    ~PythonError() { Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback); }
    const char* what() const noexcept override { return type ? reinterpret_cast<PyTypeObject*>(type)->tp_name : "error"; }
    void restore() const { PyErr_Restore(Py_XNewRef(type), Py_XNewRef(value), Py_XNewRef(traceback)); }
    PyObject *type, *value, *traceback;
};

static PyObject* checked(PyObject* object)
{
    if (!object)
        throw PythonError();
    return object;
}

/* Owns a new reference until the call ends. It is null, with no error set, if that could not be made. */
static PyObject* keep(Python& python, PyObject* object)
{
    if (!object)
        return PyErr_Clear(), nullptr;
    python.kept = python.kept ? python.kept : checked(PyList_New(0));
    int status = PyList_Append(python.kept, object);
    Py_DECREF(object);
    return checked(status ? nullptr : object);
}

Python::~Python() { Py_XDECREF(kept); }
PyObject* Python::none() { return Py_NewRef(Py_None); }
bool Python::is_none(PyObject* object) { return object == Py_None; }

PyObject* const* Python::items(PyObject* object, size_t& count, bool may_iterate)
{
    bool fits = PySequence_Check(object) && !(may_iterate && (PyUnicode_Check(object) || PyBytes_Check(object)));
    for (const char* name : {"generator", "dict_keys", "dict_values", "dict_items", "map", "zip"})
        fits = fits || (may_iterate && (PyAnySet_Check(object) || !strcmp(Py_TYPE(object)->tp_name, name)));
    if (!fits)
        return nullptr;
    PyObject* tuple = keep(*this, checked(PySequence_Tuple(object)));
    count = PyTuple_GET_SIZE(tuple);
    return PySequence_Fast_ITEMS(tuple);
}

PyObject** Python::new_items(PyObject*& list, size_t count, bool is_tuple)
{
    list = checked(is_tuple ? PyTuple_New(count) : PyList_New(count));
    return PySequence_Fast_ITEMS(list);
}

/* Takes a number with `read`, and failing that, what `convert` makes of it. */
template <class T, class Wide> bool take_number(Python& python, PyObject* object, T& value, Wide (*read)(PyObject*),
                                                PyObject* (*convert)(PyObject*))
{
    Wide wide = read(object);
    if (wide == Wide(-1) && PyErr_Occurred()) {
        PyErr_Clear();
        PyObject* number = convert && PyNumber_Check(object) ? keep(python, convert(object)) : nullptr;
        return number && take_number(python, number, value, read, nullptr);
    }
    value = T(wide);
    return std::is_floating_point_v<T> || Wide(value) == wide;
}

template <class T> bool take_integer(Python& python, PyObject* object, T& value)
{
    if constexpr (std::is_signed_v<T>)
        return !PyFloat_Check(object) && take_number(python, object, value, PyLong_AsLongLong, PyNumber_Long);
    else
        return !PyFloat_Check(object) && take_number(python, object, value, PyLong_AsUnsignedLongLong, PyNumber_Long);
}

#define CONVERT(T, taken, given)                                       \
    bool Python::take(PyObject* object, T& value) { return taken; }    \
    PyObject* Python::give(T const& value) { return checked(given); }
#define CONVERT_INTEGER(T) CONVERT(T, take_integer(*this, object, value), \
                                   std::is_signed_v<T> ? PyLong_FromLongLong(value) : PyLong_FromUnsignedLongLong(value))
#define CONVERT_FLOAT(T) CONVERT(T, take_number(*this, object, value, PyFloat_AsDouble, PyNumber_Float), PyFloat_FromDouble(value))
JITCACHE_INTEGERS(CONVERT_INTEGER) CONVERT_FLOAT(float) CONVERT_FLOAT(double)

static bool take_bool(PyObject* object, bool& value)
{
    PyNumberMethods* methods = Py_TYPE(object)->tp_as_number;
    int truth = methods && methods->nb_bool ? methods->nb_bool(object) : -1;
    PyErr_Clear();
    value = truth > 0;
    return truth >= 0;
}
CONVERT(bool, take_bool(object, value), PyBool_FromLong(value))

static bool take_string(PyObject* object, std::string& value)
{
    Py_ssize_t size = 0;
    const char* text = nullptr;
    if (PyUnicode_Check(object))
        text = PyUnicode_AsUTF8AndSize(object, &size);
    else if (PyBytes_Check(object) || PyByteArray_Check(object))
        size = Py_SIZE(object), text = PyBytes_Check(object) ? PyBytes_AsString(object) : PyByteArray_AsString(object);
    PyErr_Clear();
    return text && (value.assign(text, size), true);
}
CONVERT(std::string, take_string(object, value), PyUnicode_DecodeUTF8(value.data(), value.size(), nullptr))
PyObject* Python::give(const char* text) { return text ? give(std::string(text)) : none(); }

template <class T> bool take_as_torch(Python&, PyObject* object, T& value)
{
    type_caster<T> caster;
    return caster.load({object}, true) && (value = std::move(caster.value), true);
}
template <> bool take_as_torch(Python& python, PyObject* object, at::IntArrayRef& value)
{
    type_caster<at::IntArrayRef> caster;
    if (!caster.load({object}, true))
        return false;
    size_t count = caster.value.size();
    PyObject* copy = checked(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(caster.value.data()), count * 8));
    value = at::IntArrayRef(reinterpret_cast<const int64_t*>(PyBytes_AS_STRING(keep(python, copy))), count);
    return true;
}
#define CONVERT_AS_TORCH(T) CONVERT(T, take_as_torch(*this, object, value), type_caster<T>::cast(value, {}, {}).object)
CONVERT_AS_TORCH(at::Tensor) CONVERT_AS_TORCH(at::Scalar) CONVERT_AS_TORCH(at::IntArrayRef)
CONVERT(at::ScalarType, Py_TYPE(object) == &THPDtypeType && (value = reinterpret_cast<torch::Dtype_*>(object)->type, true),
        Py_NewRef(torch::getTHPDtype(value)))

CONVERT(pybind11::object, (value.pointer_ = Py_NewRef(object)), Py_NewRef(value.pointer_ ? value.pointer_ : Py_None))

/* The types of a function's parameters, and then that of its result. */
std::vector<std::string> types_of(void (*spell)(Speller))
{
    std::stringstream lines;
    spell({lines});
    std::vector<std::string> types;
    for (std::string line; getline(lines, line);)
        types.push_back(line);
    return types;
}

struct Exported {
    Bound<Python> bound;
    bool is_wrapped;
    std::string name, docstring, signature;
    size_t count = 0;
    /* The names and defaults of the parameters. They are empty if those are positional only. */
    std::vector<PyObject*> names, defaults;
    PyMethodDef definition;

    /* Puts the arguments in the parameters' order. Returns false if they do not fit. */
    bool arrange(PyObject* const* given, size_t positional, PyObject* keywords, std::vector<PyObject*>& all) const
    {
        size_t unused = keywords ? PyTuple_GET_SIZE(keywords) : 0;
        all.assign(given, given + positional);
        for (size_t position = positional; position < names.size(); ++position) {
            all.push_back(defaults[position]);
            for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at)
                if (!PyUnicode_Compare(PyTuple_GET_ITEM(keywords, at), names[position]))
                    all.back() = given[positional + at], --unused;
            if (!all.back())
                return false;
        }
        return all.size() == count && !unused;
    }

    bool call(Python& python) const
    {
        if (!is_wrapped)
            return bound.call(python, bound.function);
        std::exception_ptr error;
        {
            torch::PyWarningHandler warnings;
            try {
                return bound.call(python, bound.function);
            } catch (const PythonError&) {
                throw;
            } catch (const std::exception&) {
                error = std::current_exception();
            }
        }
        torch::translate_exception_to_python(error);
        throw PythonError();
    }

    void refuse(PyObject* const* given, size_t positional, PyObject* keywords) const
    {
        std::string types;
        for (size_t at = 0; at < positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0); ++at) {
            const char* keyword = at < positional ? nullptr : PyUnicode_AsUTF8(PyTuple_GET_ITEM(keywords, at - positional));
            types.append(at ? ", " : "").append(keyword ? keyword : "").append(keyword ? "=" : "").append(Py_TYPE(given[at])->tp_name);
        }
        PyErr_Format(PyExc_TypeError, "%s(): incompatible function arguments. It takes %s, and was given (%s)", name.c_str(),
                     signature.c_str(), types.c_str());
    }
};

/* Sets Python's error for the exception that is being handled, as pybind11 does once torch has added its translator. */
static void set_error()
{
    try {
        throw;
    } catch (const PythonError& error) {
        error.restore();
#define TRANSLATE(from, to) } catch (const std::from& error) { PyErr_SetString(PyExc_##to, error.what());
    TRANSLATE(bad_alloc, MemoryError) TRANSLATE(domain_error, ValueError) TRANSLATE(invalid_argument, ValueError)
    TRANSLATE(length_error, ValueError) TRANSLATE(out_of_range, IndexError) TRANSLATE(range_error, ValueError)
    TRANSLATE(overflow_error, OverflowError)
    } catch (const std::exception&) {
        torch::translate_exception_to_python(std::current_exception());
    } catch (abi::__forced_unwind&) {
        throw;
    } catch (...) {
        PyErr_SetString(PyExc_RuntimeError, "the function threw something that is not a std::exception");
    }
}

static PyObject* dispatch(PyObject* capsule, PyObject* const* given, Py_ssize_t positional, PyObject* keywords)
{
    const Exported& function = *static_cast<Exported*>(PyCapsule_GetPointer(capsule, nullptr));
    std::vector<PyObject*> arranged;
    Python python{given};
    try {
        bool fits = !keywords && size_t(positional) == function.count;
        if (!fits && (fits = function.arrange(given, positional, keywords, arranged)))
            python.arguments = arranged.data();
        if (!fits || !function.call(python))
            function.refuse(given, positional, keywords);
    } catch (...) {
        Py_CLEAR(python.result);
        set_error();
    }
    return python.result;
}

/* Why the extension needs the real headers after all. Python reads it. */
extern "C" { __attribute__((visibility("default"))) const char* jitcache_unsupported; }

PyObject* module_definition(const char* name, void (*body)(pybind11::module_&))
{
    struct Definition : PyModuleDef { void (*body)(pybind11::module_&); };
    int (*execute)(PyObject*) = [](PyObject* object) {
        try {
            pybind11::module_ module(object);
            return static_cast<Definition*>(PyModule_GetDef(object))->body(module), 0;
        } catch (...) {
            return set_error(), -1;
        }
    };
    auto* slots = new PyModuleDef_Slot[2]{{Py_mod_exec, reinterpret_cast<void*>(execute)}, {}};
    return PyModuleDef_Init(new Definition{{PyModuleDef_HEAD_INIT, name, nullptr, 0, nullptr, slots}, body});
}

}

namespace pybind11 {

using namespace jitcache_torch;

object::object(const object& other) : pointer_(Py_XNewRef(other.pointer_)) {}
object::~object() { Py_XDECREF(pointer_); }
void object::refuse_cast() { throw std::runtime_error("Unable to cast a Python object to the C++ type"); }
object object::attr(const char* name) const
{
    object found;
    found.pointer_ = checked(PyObject_GetAttrString(pointer_, name));
    return found;
}

void module_::Docstring::operator=(const char* text) { PyModule_SetDocString(module, text); }
Exported* module_::start(const char* name, Bound<Python> bound, bool is_wrapped) { return new Exported{bound, is_wrapped, name}; }
void module_::describe(Exported* function, const char* docstring) { function->docstring = docstring; }

void module_::describe(Exported* function, const arg& parameter)
{
    function->names.push_back(checked(PyUnicode_InternFromString(parameter.name)));
    function->defaults.push_back(parameter.value);
}

module_& module_::finish(Exported* function)
{
    const char* name = function->name.c_str();
    std::vector<std::string> types = types_of(function->bound.spell);
    function->count = types.size() - 1;
    if (PyObject_HasAttrString(module_object_, name))
        jitcache_unsupported = "a function has overloads";
    if (!function->names.empty() && function->names.size() != function->count)
        jitcache_unsupported = "a function has too few py::arg, or too many";
    std::string& signature = function->signature = "(";
    for (size_t at = 0; at < function->count; ++at) {
        signature.append(at ? ", " : "").append(types[at]);
        if (at < function->names.size())
            signature.append(" ").append(PyUnicode_AsUTF8(function->names[at])).append(function->defaults[at] ? "=..." : "");
    }
    signature += ")";
    function->docstring = name + signature + " -> " + types.back() + "\n\n" + function->docstring + "\n";
    function->definition = {name, reinterpret_cast<PyCFunction>(dispatch), METH_FASTCALL | METH_KEYWORDS, function->docstring.c_str()};
    Python owner{};
    PyObject* capsule = checked(keep(owner, PyCapsule_New(function, nullptr, nullptr)));
    PyObject* made = PyCFunction_NewEx(&function->definition, capsule, keep(owner, PyModule_GetNameObject(module_object_)));
    PyModule_AddObjectRef(module_object_, name, checked(keep(owner, made)));
    return *this;
}

}
