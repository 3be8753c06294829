/* The compiled launch path: a shortcut for the calls that launch/python_path.py would accept without further work.
 *
 * A launch here never raises an error of its own. Whatever it does not recognise, whatever fails a check and whatever
 * the driver refuses goes to the Python path, which launches it or says what is wrong. launch/compiled_path.py
 * supplies the driver's functions and all knowledge of types, so building this needs neither CUDA nor NumPy.
 *
 * This file defines the types and the module. The headers in csrc/ hold the rest, and are compiled as part of this one
 * file, so that the compiler can inline across them. In all of them, a function that returns int returns 1 to go on
 * and 0 to leave the call to Python, perhaps with an exception set, unless its comment says otherwise.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>

#include "csrc/launch.h"
#include "csrc/templates.h"
#include "csrc/xla.h"

/* Passes the call on to the method `name` of the Python path. */
static PyObject *call_python_path(PyObject *self, PyObject *name, PyObject *const *args, Py_ssize_t count,
                                  PyObject *keywords)
{
    if (!clear_argument_error())
        return NULL;
    PyObject *method = PyObject_GetAttr(self, name);
    PyObject *result = method ? PyObject_Vectorcall(method, args, count, keywords) : NULL;
    Py_XDECREF(method);
    return result;
}

/* Python calls an object through vectorcall if its type has the flag for that, and through tp_call otherwise. Only
 * tp_call follows an assignment to __call__, as by mock.patch, and no version of Python keeps the flag in step with
 * it: before 3.12 a subclass neither inherits the flag nor loses it, and later versions clear it for good. So both
 * ways in correct the flag, which is to be set exactly while __call__ is our own. */
static PyObject *shared_tp_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    PyTypeObject *type = Py_TYPE(self);
    if (type->tp_call == shared_tp_call)
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    else /* A replacement for __call__ is calling the original. */
        type->tp_flags &= ~Py_TPFLAGS_HAVE_VECTORCALL;
    return PyVectorcall_Call(self, args, keywords);
}

/* Whether __call__ has been replaced, so that the object must be called again through it. */
static inline int is_call_replaced(PyTypeObject *type)
{
    if (type->tp_call == shared_tp_call || !(type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL))
        return 0;
    type->tp_flags &= ~Py_TPFLAGS_HAVE_VECTORCALL;
    return 1;
}

static PyObject *launcher_vectorcall(PyObject *self, PyObject *const *args, size_t flagged_count, PyObject *keywords)
{
    if (is_call_replaced(Py_TYPE(self)))
        return PyObject_Vectorcall(self, args, flagged_count, keywords);
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    PyObject *result;
    if (launch_plain((Launcher *)self, args, count, keywords, NULL, &result))
        return result;
    return call_python_path(self, name__call, args, count, keywords);
}

static PyObject *dispatcher_vectorcall(PyObject *self, PyObject *const *args, size_t flagged_count, PyObject *keywords)
{
    if (is_call_replaced(Py_TYPE(self)))
        return PyObject_Vectorcall(self, args, flagged_count, keywords);
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    int has_key, is_among_built = 0;
    Described described;
    described.count = 0;
    PyObject *instance = instance_for(self, args, count, keywords, &described, &has_key, &is_among_built);
    PyObject *result = NULL;
    if (!has_key)
        result = call_python_path(self, name__call, args, count, keywords);
    else if (instance && (Py_TYPE(instance)->tp_call != shared_tp_call ||
                          ((Dispatcher *)instance)->vectorcall != launcher_vectorcall)) /* It has its own __call__. */
        result = PyObject_Vectorcall(instance, args, flagged_count, keywords);
    else if (instance && !launch_plain((Launcher *)instance, args, count, keywords, &described, &result))
        result = call_python_path(is_among_built ? self : instance, name__call, args, count, keywords);
    Py_XDECREF(instance);
    return result;
}

static PyObject *try_call(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *result;
    if (launch_plain((Launcher *)self, args, count, keywords, NULL, &result)) {
        Py_XDECREF(result);
        return result ? Py_NewRef(Py_True) : NULL;
    }
    return clear_argument_error() ? Py_NewRef(Py_False) : NULL;
}

static PyObject *try_prepared_call(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (launch_prepared(self, args, count, keywords, 3))
        Py_RETURN_TRUE;
    return clear_argument_error() ? Py_NewRef(Py_False) : NULL;
}

static PyObject *prepared_call(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (launch_prepared(self, args, count, keywords, 2))
        Py_RETURN_NONE;
    return call_python_path(self, name__prepared_call, args, count, keywords);
}

static PyObject *prepared_async_call(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (launch_prepared(self, args, count, keywords, 3))
        Py_RETURN_NONE;
    return call_python_path(self, name__prepared_async_call, args, count, keywords);
}

/* Setting up. _fast.pyi documents these functions. */

static PyObject *set_plan(PyObject *self, PyObject *args)
{
    int prepared;
    Plan plan = {.owner = NULL};
    PyObject *owner, *rules, *objects;
    if (!PyArg_ParseTuple(args, "pOp", &prepared, &owner, &plan.check))
        return NULL;
    if (owner != Py_None) {
        if (!PyTuple_Check(owner))
            return PyErr_Format(PyExc_TypeError, "a plan is a tuple or None");
        if (!PyArg_ParseTuple(owner, "SnOO!O", &rules, &plan.count, &objects, &PyList_Type, &plan.shapes, &plan.bounds))
            return NULL;
        plan.rules = (const ParamRule *)PyBytes_AS_STRING(rules);
        if (plan.bounds != Py_None &&
            !(Py_IS_TYPE(plan.bounds, &BoundsType) && fits_plan(&((Bounds *)plan.bounds)->table, &plan)))
            return PyErr_Format(PyExc_ValueError, "a plan ends with None, or a Bounds for its parameters");
        plan.owner = Py_NewRef(owner);
    }
    PyObject *previous = ((Launcher *)self)->plans[prepared].owner;
    ((Launcher *)self)->plans[prepared] = plan;
    Py_XDECREF(previous);
    Py_RETURN_NONE;
}

static PyObject *bind(PyObject *object, PyObject *args)
{
    Launcher *self = (Launcher *)object;
    Binding new;
    unsigned long long function, copies;
    PyObject *name;
    unsigned(*blocks)[3] = new.default_blocks, *cluster = new.required_cluster;
    if (!PyArg_ParseTuple(args, "KKipppppp((III)(III)(III))(III)KU", &new.context, &function, &new.device,
                          &new.is_primary, &new.has_pdl, &new.requires_block, &new.grid_counts_clusters,
                          &new.has_variables, &new.is_host, &blocks[0][0], &blocks[0][1], &blocks[0][2], &blocks[1][0],
                          &blocks[1][1], &blocks[1][2], &blocks[2][0], &blocks[2][1], &blocks[2][2], &cluster[0],
                          &cluster[1], &cluster[2], &copies, &name))
        return NULL;
    Py_XSETREF(self->name, Py_NewRef(name));
    self->is_host = new.is_host;
    new.function = (void *)(uintptr_t)function;
    new.copies = (const Copies *)(uintptr_t)copies;
    for (unsigned i = 0; i < MAX_CONTEXTS; i++)
        if (self->bindings[i].function && self->bindings[i].context == new.context)
            Py_RETURN_NONE;
    self->bindings[self->bound++ % MAX_CONTEXTS] = new;
    Py_RETURN_NONE;
}

static PyObject *new_callable(PyTypeObject *type, vectorcallfunc vectorcall)
{
    Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
    if (self)
        self->vectorcall = vectorcall;
    return (PyObject *)self;
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    return new_callable(type, launcher_vectorcall);
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    return new_callable(type, dispatcher_vectorcall);
}

static void launcher_dealloc(PyObject *self)
{
    Py_XDECREF(((Launcher *)self)->name);
    Py_XDECREF(((Launcher *)self)->plans[0].owner);
    Py_XDECREF(((Launcher *)self)->plans[1].owner);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef launcher_methods[] = {
    {"prepared_call", (PyCFunction)(void (*)(void))prepared_call, METH_FASTCALL | METH_KEYWORDS,
     "prepared_call($self, grid, block, *args, shared_size=0)\n--\n\n"
     "Launch with the types given to `prepare`, and raise what a plain call raises.\n\n"
     "`grid` and `block` are as in a plain call, `args` are the kernel's arguments, and `shared_size` is the bytes\n"
     "of dynamic shared memory. Raises `LogicError` if `prepare` has not been called."},
    {"prepared_async_call", (PyCFunction)(void (*)(void))prepared_async_call, METH_FASTCALL | METH_KEYWORDS,
     "prepared_async_call($self, grid, block, stream, *args, shared_size=0)\n--\n\n"
     "Launch as `prepared_call(grid, block, *args, shared_size=shared_size)` does, but on `stream`."},
    {"_try_call", (PyCFunction)(void (*)(void))try_call, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"_try_prepared_call", (PyCFunction)(void (*)(void))try_prepared_call, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"_set_plan", set_plan, METH_VARARGS, NULL},
    {"_bind", bind, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "jitcache.runtime._fast.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_call = shared_tp_call,
    .tp_new = launcher_new,
    .tp_dealloc = launcher_dealloc,
    .tp_methods = launcher_methods,
};

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "jitcache.runtime._fast.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
    .tp_call = shared_tp_call,
    .tp_new = dispatcher_new,
};

static PyObject *set_driver(PyObject *Py_UNUSED(module), PyObject *functions)
{
    void *addresses[sizeof driver / sizeof(void *)];
    for (size_t i = 0; i < Py_ARRAY_LENGTH(addresses); i++) {
        PyObject *value = PyTuple_GetItem(functions, i);
        if (!value || !(addresses[i] = PyLong_AsVoidPtr(value)))
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    memcpy(&driver, addresses, sizeof driver);
    has_driver = PY_LITTLE_ENDIAN && sizeof(void *) == 8;
    Py_RETURN_NONE;
}

static PyObject *enable(PyObject *Py_UNUSED(module), PyObject *args)
{
    /* The globals that are set, in the order of the arguments. */
    PyObject **globals[] = {&classify, &element_bit_of, &stream_source, &allocations, &recent, &marks, &busy,
                            &busy_with_unknown, &captures, &foreign_state, &unknown_state, &order_work,
                            &jitcache_error, &check_variable};
    PyObject *given[sizeof globals / sizeof *globals], *table, *key, *value;
    if (!PyArg_ParseTuple(args, "OOO!OO!O!(O!O!O!O!OOO)OS", &given[0], &given[1], &PyDict_Type, &table, &given[2],
                          &PySet_Type, &given[3], &PyList_Type, &given[4], &PyDict_Type, &given[5], &PySet_Type,
                          &given[6], &PySet_Type, &given[7], &PyDict_Type, &given[8], &given[9], &given[10],
                          &given[11], &given[12], &given[13]))
        return NULL;
    memset(dlpack_bits, NO_ELEMENT, sizeof dlpack_bits);
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, &key, &value);) {
        unsigned char code, bits;
        if (!PyArg_ParseTuple(key, "bb", &code, &bits))
            return NULL;
        dlpack_bits[code % DL_CODES][bits / 8] = (uint8_t)PyLong_AsLong(value);
    }
    Py_XSETREF(modules, Py_NewRef(PyImport_GetModuleDict()));
    for (size_t i = 0; i < Py_ARRAY_LENGTH(globals); i++)
        Py_XSETREF(*globals[i], Py_NewRef(given[i]));
    enabled = has_driver;
    Py_RETURN_NONE;
}

static PyObject *disable(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    enabled = has_driver = 0;
    Py_RETURN_NONE;
}

static PyObject *quick_context_id(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    unsigned long long id;
    return has_driver && current_context_id(&id) ? PyLong_FromUnsignedLongLong(id) : Py_NewRef(Py_None);
}

static PyObject *memory_at(PyObject *Py_UNUSED(module), PyObject *value)
{
    uint64_t address, seen;
    unsigned type;
    int ok = has_driver && unsigned_of(value, &address) && find_memory(address, &seen, &type);
    return ok ? Py_BuildValue("KI", (unsigned long long)seen, type) : Py_NewRef(Py_None);
}

static PyObject *bypass_call(PyObject *Py_UNUSED(module), PyObject *cls)
{
    PyTypeObject *type = (PyTypeObject *)cls;
    if (!PyType_Check(cls) || !(PyType_IsSubtype(type, &LauncherType) || PyType_IsSubtype(type, &DispatcherType)))
        return PyErr_Format(PyExc_TypeError, "%R is not a subclass of Launcher or Dispatcher", cls);
    type->tp_call = shared_tp_call;
    type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    Py_RETURN_NONE;
}

/* Where a torch tensor's version is. `_find_version` in tensors.py explains these. */
static Py_ssize_t implementation_index, counter_index, version_index;

static PyObject *locate_versions(PyObject *Py_UNUSED(module), PyObject *args)
{
    int ok = PyArg_ParseTuple(args, "nnn", &implementation_index, &counter_index, &version_index);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *bump_versions(PyObject *Py_UNUSED(module), PyObject *tensors)
{
    if (!is_sequence(tensors) || !implementation_index)
        return PyErr_Format(PyExc_TypeError, "this needs a tuple or a list of tensors, after locate_versions");
    for (Py_ssize_t i = 0; i < Py_SIZE(tensors); i++) {
        uint32_t **implementation = ((uint32_t ***)PySequence_Fast_GET_ITEM(tensors, i))[implementation_index];
        if (implementation[counter_index])
            __atomic_fetch_add(implementation[counter_index] + version_index, 1, __ATOMIC_RELAXED);
    }
    Py_RETURN_NONE;
}

static PyMethodDef module_methods[] = {
    {"locate_versions", locate_versions, METH_VARARGS, NULL},
    {"bump_versions", bump_versions, METH_O, NULL},
    {"bypass_call", bypass_call, METH_O, NULL},
    {"quick_context_id", quick_context_id, METH_NOARGS, NULL},
    {"memory_at", memory_at, METH_O, NULL},
    {"set_driver", set_driver, METH_O, NULL},
    {"xla_handler", get_xla_handler, METH_O, NULL},
    {"add_xla_kernel", add_xla_kernel, METH_VARARGS, NULL},
    {"enable", enable, METH_VARARGS, NULL},
    {"disable", disable, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "jitcache.runtime._fast", .m_size = -1, .m_methods = module_methods,
};

PyMODINIT_FUNC PyInit__fast(void)
{
    PyObject *module = PyModule_Create(&definition);
    int ok = module && (dtype_bits = PyDict_New()) && PyModule_AddType(module, &LauncherType) == 0 &&
             PyModule_AddType(module, &DispatcherType) == 0 && PyModule_AddType(module, &BoundsType) == 0;
#define INTERN(name) ok = ok && (name_##name = PyUnicode_InternFromString(#name));
#define EXPORT(name) ok = ok && PyModule_AddIntConstant(module, #name, name) == 0;
    NAMES(INTERN) CONVERSIONS(EXPORT) READERS(EXPORT) ORDERS(EXPORT) ASPECTS(EXPORT) CUDA_CONSTANTS(EXPORT)
    OPERATIONS(EXPORT) TABLE_CONSTANTS(EXPORT)
    EXPORT(MAX_PARAMS) EXPORT(MAX_BYTES) EXPORT(OTHER_ELEMENT) EXPORT(RECORD) EXPORT(COMPUTED_DEFAULT)
    if (!ok)
        Py_CLEAR(module);
    return module;
}
