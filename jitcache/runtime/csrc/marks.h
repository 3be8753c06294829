/* Ordering a launch with non-blocking streams. cuda/stream_state.py keeps the state and adds the waits. This calls
 * its order_work only for the launches that may have to wait, and records the stream's mark after each launch. */
#pragma once

#include "streams.h"

static inline int may_need_order(const Call *call)
{
    return call->stream || PySet_GET_SIZE(busy);
}

/* Notes that the launch, whose stream is known, uses memory with this StreamState. */
static int add_use(Call *call, PyObject *state, int writes)
{
    Uses *uses = call->uses;
    if (!may_need_order(call))
        return 1;
    if (uses->count >= MAX_PARAMS + (state == unknown_state))
        return 0;
    uses->writes[uses->count] = (char)writes;
    uses->states[uses->count++] = Py_NewRef(state);
    return 1;
}

/* Whether work can use memory at once. `mark` is that of its stream, or NULL for the default or an ordinary one. */
static int is_free_to_use(PyObject *state, int writes, PyObject *mark)
{
    if (state == unknown_state)
        return mark && PySet_Contains(busy_with_unknown, mark) == 1;
    PyObject *users = PyObject_GetAttr(state, name_users), *other, *wrote;
    int ok = users && PyDict_CheckExact(users);
    if (ok && mark) {
        wrote = PyDict_GetItemWithError(users, mark);
        ok = wrote && (!writes || (wrote == Py_True && PyDict_GET_SIZE(users) == 1));
    } else {
        for (Py_ssize_t position = 0; ok && PyDict_Next(users, &position, &other, &wrote);)
            ok = !writes && wrote == Py_False;
    }
    Py_XDECREF(users);
    return ok;
}

static int call_order_work(const Call *call)
{
    const Uses *uses = call->uses;
    PyObject *list = PyList_New(uses->count), *result = NULL;
    int ok = list != NULL;
    for (int i = 0; ok && i < uses->count; i++) {
        PyObject *use = PyTuple_Pack(2, uses->states[i], uses->writes[i] ? Py_True : Py_False);
        PyList_SET_ITEM(list, i, use);
        ok = use != NULL;
    }
    ok = ok && (result = PyObject_CallFunction(order_work, "KO", (unsigned long long)(uintptr_t)call->stream, list));
    Py_XDECREF(list);
    Py_XDECREF(result);
    return ok;
}

/* Returns a new reference to the mark of the stream with this id, or NULL. */
static PyObject *mark_of(unsigned long long id)
{
    PyObject *key = PyLong_FromUnsignedLongLong(id), *mark = key ? PyDict_GetItemWithError(marks, key) : NULL;
    Py_XDECREF(key);
    return Py_XNewRef(mark);
}

/* Makes the launch wait for earlier work on its memory. For a non-blocking stream, `mark` gets a reference to the mark
 * to record afterwards. The stream must not be capturing, since asking for its flags would end the capture. */
static int order_launch(const Call *call, PyObject **mark)
{
    const Uses *uses = call->uses;
    unsigned is_non_blocking = 0;
    unsigned long long id = 0;
    if (call->stream && driver.stream_flags(call->stream, &is_non_blocking) != CUDA_SUCCESS)
        return 0;
    if (!is_non_blocking && !PySet_GET_SIZE(busy))
        return 1;
    for (int i = 0; i < uses->count; i++)
        if (!attribute_is(uses->states[i], name_is_shared, Py_False))
            return 0;
    if (is_non_blocking && driver.stream_id(call->stream, &id) != CUDA_SUCCESS)
        return 0;
    *mark = is_non_blocking ? mark_of(id) : NULL;
    int is_free = is_non_blocking ? *mark && PySet_Contains(busy, *mark) == 1 : !PySet_GET_SIZE(busy_with_unknown);
    for (int i = 0; is_free && i < uses->count; i++)
        is_free = is_free_to_use(uses->states[i], uses->writes[i], *mark);
    if (is_free)
        return 1;
    Py_CLEAR(*mark);
    return !PyErr_Occurred() && call_order_work(call) && (!is_non_blocking || (*mark = mark_of(id)));
}

/* Records the mark after a launch. Another thread may have had the default stream wait for it in the meantime. */
static void record_mark(const Call *call, PyObject *mark)
{
    uint64_t event;
    int has_unknown = call->uses->states[call->uses->count - 1] == unknown_state;
    if (take_unsigned(PyObject_GetAttr(mark, name_event), &event))
        driver.record_event((void *)(uintptr_t)event, call->stream);
    if (PyErr_Occurred() || PyObject_SetAttr(mark, name_has_moved, Py_True) < 0 || PySet_Add(busy, mark) < 0 ||
        (has_unknown && PySet_Add(busy_with_unknown, mark) < 0))
        PyErr_WriteUnraisable(mark); /* The kernel has been launched, so the call must not go to Python. */
}
