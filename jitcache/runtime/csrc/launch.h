/* Reading a call's keywords, converting its arguments and calling the driver. */
#pragma once

#include <strings.h>

#include "bounds.h"
#include "shapes.h"
#include "values.h"

/* Reads a Python or NumPy int from `least` to `most`. */
static inline int size_of(PyObject *value, int64_t least, int64_t most, uint64_t *out)
{
    int ok = unsigned_of(value, out);
    if (!PyLong_CheckExact(value)) {
        const Reader *reader = reader_for(value);
        ok = reader && (reader->kind == READ_SIGNED || reader->kind == READ_UNSIGNED) &&
             numpy_integer_of(reader, value, (int64_t *)out);
    }
    return ok && least <= (int64_t)*out && (int64_t)*out <= most;
}

static int count_of(PyObject *value, unsigned least, unsigned *out)
{
    uint64_t count;
    return size_of(value, least, INT32_MAX, &count) && (*out = (unsigned)count, 1);
}

/* Reads an int, or a tuple or list of one to three, and returns how many. A size of 0 is left to Python. */
static inline int sizes_of(PyObject *value, int64_t most, uint64_t out[3])
{
    out[1] = out[2] = 1;
    if (!is_sequence(value))
        return size_of(value, 1, most, out);
    int count = Py_SIZE(value) <= 3 ? (int)Py_SIZE(value) : 0;
    for (int axis = 0; axis < count; axis++) {
        PyObject *item = item_of(value, axis);
        if (!item || !size_of(item, 1, most, out + axis))
            count = 0;
        Py_XDECREF(item);
    }
    return count;
}

static inline int dims_of(PyObject *value, unsigned out[3])
{
    uint64_t sizes[3];
    if (!sizes_of(value, INT32_MAX, sizes))
        return 0;
    for (int axis = 0; axis < 3; axis++)
        out[axis] = (unsigned)sizes[axis];
    return 1;
}

/* Sets the grid, and the block if none was given, from threads=, as cuda/kernel.py does. */
static int cover_threads(Call *call, const Binding *binding)
{
    const unsigned *block = binding->default_blocks[call->thread_axes - 1];
    if (!call->block[0])
        memcpy(call->block, block, sizeof call->block);
    if (!block[0] || (binding->requires_block && memcmp(call->block, block, sizeof call->block)))
        return 0;
    for (int axis = 0; axis < 3; axis++) {
        uint64_t step = call->cluster[0] ? call->cluster[axis] : binding->required_cluster[axis];
        step += !step;
        uint64_t clusters = (call->threads[axis] - 1) / (call->block[axis] * step) + 1;
        uint64_t size = binding->grid_counts_clusters ? clusters : clusters * step;
        if (size > INT32_MAX)
            return 0;
        call->grid[axis] = (unsigned)size;
    }
    return 1;
}

/* Brings a module's copies of variables up to date: all of them, or those whose address the program has. Returns the
 * driver's CUresult. */
static int copy_variables(const Copies *copies, int all, void *stream)
{
    int status = CUDA_SUCCESS;
    for (uint64_t i = 0; i < copies->count && status == CUDA_SUCCESS; i++)
        if (all || copies->items[i].is_exposed)
            status = driver.copy(copies->items[i].target, copies->items[i].source, copies->items[i].size, stream);
    return status;
}

/* Calls the driver, and returns its CUresult. */
static int enqueue(const Call *call, void *function, void **params)
{
    const unsigned *grid = call->grid, *block = call->block, *cluster = call->cluster;
    if (!cluster[0] && !call->cooperative && !call->pdl)
        return driver.launch(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], call->shared,
                             call->stream, params, NULL);
    _Alignas(8) LaunchAttribute attributes[3];
    LaunchConfig config = {
        {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, call->shared, call->stream, attributes, 0,
    };
    if (cluster[0])
        attributes[config.count++] =
            (LaunchAttribute){CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 0, {cluster[0], cluster[1], cluster[2]}};
    if (call->cooperative)
        attributes[config.count++] = (LaunchAttribute){CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 0, {1}};
    if (call->pdl)
        attributes[config.count++] = (LaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}};
    return driver.launch_ex(&config, function, params, NULL);
}

/* Clears the current exception if it only says that an argument is unfit, which the Python path will then explain.
 * Returns whether there is now no exception.
 *
 * Such an error is jitcache's own, or comes straight from C and so has no traceback. Any other was raised by Python
 * code that ran meanwhile, such as a signal handler, and must reach the caller.
 */
static int clear_argument_error(void)
{
    if (!PyErr_Occurred())
        return 1;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int unfit = PyErr_GivenExceptionMatches(type, traceback ? jitcache_error : PyExc_Exception);
    PyErr_Restore(type, value, traceback);
    if (unfit)
        PyErr_Clear();
    return unfit;
}

/* Converts the arguments into `storage`, and points `params` at each. */
static inline int convert_all(Call *call, const Plan *plan, PyObject *const *args, uint64_t *storage, void **params)
{
    for (Py_ssize_t i = 0; i < plan->count; i++) {
        const ParamRule *rule = &plan->rules[i];
        int32_t source = (int32_t)i;
        if (call->sources)
            memcpy(&source, call->sources + i * sizeof source, sizeof source);
        if (source < 0) {
            params[i] = source == COMPUTED_DEFAULT ? NULL : (void *)(call->sources + ~source);
            continue;
        }
        PyObject *value = args[source];
        const Reader *reader = rule->conversion == CONVERT_POINTER ? known_reader_for(value) : NULL;
        int ok = reader && reader->kind == READ_TENSOR /* The commonest argument is spared two calls. */
                     ? read_tensor(call, rule, reader, value, 0, NULL, storage, storage) &&
                           is_usable(call, rule, *storage)
                     : convert(call, rule, value, storage);
        if (!ok)
            return 0;
        params[i] = storage;
        storage += (rule->size + 15) / 16 * 2;
    }
    return 1;
}

/* Whether JITCACHE_CHECK is off. It can change at any time, so it is read when a check has failed. */
static int checks_are_off(void)
{
    const char *mode = getenv(PyBytes_AS_STRING(check_variable));
    return mode && !strcasecmp(mode, "off");
}

/* Finds the current context's id. With none, asking for it would fail, which compute-sanitizer counts as an error. */
static inline int current_context_id(unsigned long long *id)
{
    void *handle;
    return driver.current_context(&handle) == CUDA_SUCCESS && handle && driver.context_id(NULL, id) == CUDA_SUCCESS;
}

/* Moves a kernel's name to the front of `recent`, as note_launch in cuda/api.py does. */
static inline void note_launch(PyObject *name)
{
    PyObject **names = PySequence_Fast_ITEMS(recent), *displaced = Py_NewRef(name);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(recent); i++) {
        PyObject *moved = displaced;
        displaced = names[i];
        names[i] = moved;
        if (displaced == name)
            break;
    }
    Py_DECREF(displaced);
}

/* Converts the arguments and launches the kernel. `call` already holds the sizes, and any stream that was passed. */
static inline int convert_and_launch(Launcher *self, int prepared, Call *call, PyObject *const *args, Py_ssize_t count)
{
    const Binding *binding = NULL;
    Plan plan = self->plans[prepared];
    if (!plan.owner || plan.count != count || PyDict_GET_SIZE(captures) || !current_context_id(&call->context))
        return 0;
    for (unsigned i = 0; i < MAX_CONTEXTS && !binding; i++)
        if (self->bindings[i].context == call->context && self->bindings[i].function)
            binding = &self->bindings[i];
    if (!binding || (call->thread_axes && !cover_threads(call, binding)))
        return 0;
    void *function = binding->function;
    const Copies *copies = binding->copies;
    int is_primary = binding->is_primary, has_variables = binding->has_variables, is_host = binding->is_host;
    call->device = binding->device;
    call->pdl &= binding->has_pdl;
    call->check = plan.check;
    call->checks_bounds = plan.check && plan.bounds != Py_None;

    uint64_t storage[(MAX_BYTES + 16 * MAX_PARAMS) / 8];
    void *params[MAX_PARAMS];
    Py_INCREF(plan.owner); /* Reading an argument can run Python, and another thread can then call prepare(). */
    int ok = convert_all(call, &plan, args, storage, params) &&
             (!call->checks_bounds || is_in_bounds((Bounds *)plan.bounds, call, params));
    if (!ok && call->check && checks_are_off() && clear_argument_error()) {
        call->check = call->checks_bounds = 0;
        call->last_asked = NULL;
        while (call->uses->tensor_count)
            Py_DECREF(call->uses->tensors[--call->uses->tensor_count]);
        ok = convert_all(call, &plan, args, storage, params);
    }
    Py_DECREF(plan.owner);
    if (!ok)
        return 0;
    if (call->has_raw_address && is_primary && !call->stream_given && !call->stream_chosen &&
        !use_library_streams(call))
        return 0;

    if (call->stream) {
        /* A GPUArray's stream never becomes the launch's stream, so Python must order the two. */
        if (!call->stream_given && !call->stream_chosen)
            return 0;
        /* Python must keep the module loaded for as long as a captured graph could run. */
        int capturing;
        if (driver.is_capturing(call->stream, &capturing) != CUDA_SUCCESS || capturing)
            return 0;
    }
    int needs_mark = call->stream && !call->uses->count && has_variables; /* As in Launch.before. */
    int uses_unknown = needs_mark || (call->has_raw_address && may_need_order(call) && owns_memory());
    if (uses_unknown && !add_use(call, unknown_state, 1))
        return 0;
    PyObject *mark = NULL;
    if (call->uses->count && !order_launch(call, &mark))
        return 0;
    int status;
    Py_BEGIN_ALLOW_THREADS /* When the driver's queue is full, a launch waits for the device. */
    status = copies ? copy_variables(copies, 0, call->stream) : CUDA_SUCCESS;
    call->host.stream = call->stream;
    if (status == CUDA_SUCCESS && is_host)
        call->host_status = ((HostEntry *)(uintptr_t)function)(&call->host, params);
    else if (status == CUDA_SUCCESS)
        status = enqueue(call, function, count ? params : NULL);
    Py_END_ALLOW_THREADS
    if (status == CUDA_SUCCESS)
        note_launch(self->name);
    if (status == CUDA_SUCCESS && mark)
        record_mark(call, mark);
    Py_XDECREF(mark);
    return status == CUDA_SUCCESS;
}

/* Tells autograd of the tensors that a kernel, which has been launched, may write. */
static void note_writes(const Uses *uses)
{
    PyObject *tensors = PyTuple_New(uses->tensor_count);
    for (int i = 0; tensors && i < uses->tensor_count; i++)
        PyTuple_SET_ITEM(tensors, i, Py_NewRef(uses->tensors[i]));
    PyObject *result = tensors ? PyObject_CallOneArg(version_bumper, tensors) : NULL;
    if (!result)
        PyErr_WriteUnraisable(version_bumper); /* The call must not go to Python, which would launch again. */
    Py_XDECREF(result);
    Py_XDECREF(tensors);
}

/* Calls convert_and_launch with room for the call's `uses`, and releases them afterwards. */
static int launch(Launcher *self, int prepared, Call *call, PyObject *const *args, Py_ssize_t count)
{
    Uses uses;
    uses.count = uses.tensor_count = uses.extent_count = 0;
    call->uses = &uses;
    int ok = convert_and_launch(self, prepared, call, args, count);
    call->uses = NULL;
    if (ok && uses.tensor_count)
        note_writes(&uses);
    while (uses.count--)
        Py_DECREF(uses.states[uses.count]);
    while (uses.tensor_count--)
        Py_DECREF(uses.tensors[uses.tensor_count]);
    while (uses.extent_count--)
        Py_DECREF(uses.extents[uses.extent_count].array);
    return ok;
}

static inline int flag_of(PyObject *value, int *out)
{
    return (*out = value == Py_True) || value == Py_False;
}

/* Returns the interned name that equals a keyword. A keyword is not interned if it came from JSON, say. */
static inline PyObject *interned(PyObject *name)
{
    if (!PyUnicode_CheckExact(name) || PyUnicode_CHECK_INTERNED(name))
        return name;
    PyObject *known[] = {name_block,       name_grid, name_threads,     name_stream,  name_shared,     name_cluster,
                         name_cooperative, name_pdl,  name_time_kernel, name_texrefs, name_shared_size};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(known); i++)
        if (PyUnicode_GET_LENGTH(name) == PyUnicode_GET_LENGTH(known[i]) && !PyUnicode_Compare(name, known[i]))
            return known[i];
    return name;
}

static inline int set_keyword(Call *call, PyObject *name, PyObject *value)
{
    name = interned(name);
    if (name == name_block)
        return value == Py_None || dims_of(value, call->block);
    if (name == name_grid)
        return dims_of(value, call->grid);
    if (name == name_threads)
        return value == Py_None || (call->thread_axes = sizes_of(value, INT64_MAX, call->threads));
    if (name == name_stream)
        return set_stream(call, value);
    if (name == name_shared)
        return value == Py_None || count_of(value, 0, &call->shared);
    if (name == name_cluster)
        return value == Py_None || dims_of(value, call->cluster);
    if (name == name_cooperative)
        return flag_of(value, &call->cooperative);
    if (name == name_pdl)
        return flag_of(value, &call->pdl);
    if (name == name_texrefs)
        return value == Py_None || (is_sequence(value) && !Py_SIZE(value));
    return name == name_time_kernel && value == Py_False;
}

/* Returns what a host function's call gave, or raises its error. Python's `_finish` reads all but plain success. */
static PyObject *finish_host_call(Launcher *self, Call *call)
{
    if (!call->host_status && !call->host.data)
        Py_RETURN_NONE;
    const char *data = call->host.data ? call->host.data : "";
    PyObject *arguments = Py_BuildValue("iy#", call->host_status, data, (Py_ssize_t)call->host.size);
    PyObject *finish = arguments ? PyObject_GetAttr((PyObject *)self, name__finish) : NULL;
    PyObject *result = finish ? PyObject_CallObject(finish, arguments) : NULL;
    free(call->host.data);
    Py_XDECREF(finish);
    Py_XDECREF(arguments);
    return result;
}

/* Launches a plain call. If it returns 1, `result` is the call's value, or NULL with the call's error set. */
static inline int launch_plain(Launcher *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                               const Described *described, PyObject **result)
{
    Call call = {.described = described};
    const Plan *plan = &self->plans[0];
    PyObject *shape = NULL;
    Py_ssize_t parameters = plan->count, named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
    if (!enabled || !plan->owner)
        return 0;
    if (count != parameters && !(shape = find_shape(plan->shapes, count, keywords)))
        return 0;
    const char *is_launch = shape ? PyBytes_AS_STRING(PyTuple_GET_ITEM(shape, 3)) : NULL;
    call.sources = shape ? PyBytes_AS_STRING(PyTuple_GET_ITEM(shape, 2)) : NULL;
    int ok = 1;
    for (Py_ssize_t i = 0; ok && i < named; i++) {
        PyObject *name = PyTuple_GET_ITEM(keywords, i);
        ok = (is_launch && !is_launch[i]) ||
             ((!self->is_host || interned(name) == name_stream) && set_keyword(&call, name, args[count + i]));
    }
    ok = ok && (self->is_host || (call.thread_axes ? !call.grid[0] : call.block[0]));
    if (!call.grid[0])
        call.grid[0] = call.grid[1] = call.grid[2] = 1;
    ok = ok && launch(self, 0, &call, args, parameters);
    Py_XDECREF(shape);
    if (ok)
        *result = self->is_host ? finish_host_call(self, &call) : Py_NewRef(Py_None);
    return ok;
}

/* Launches a prepared call. Its `leading` arguments are the grid, the block and, if there are three, the stream. */
static int launch_prepared(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords, int leading)
{
    Call call = {.shared = 0};
    if (!enabled || count < leading || !dims_of(args[0], call.grid) || !dims_of(args[1], call.block))
        return 0;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++)
        if (interned(PyTuple_GET_ITEM(keywords, i)) != name_shared_size || !count_of(args[count + i], 0, &call.shared))
            return 0;
    return (leading == 2 || set_stream(&call, args[2])) &&
           launch((Launcher *)self, 1, &call, args + leading, count - leading);
}
