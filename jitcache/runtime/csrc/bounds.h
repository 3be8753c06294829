/* The type Bounds, which checks launches against one access table and remembers its verdicts. */
#pragma once

#include "objects.h"
#include "witness.h"

/* How many verdicts a table remembers. Each is stored as a hash of its launch, with the base of its witness in the
 * lowest byte and the verdict in the next two bits. A collision can only let a launch pass, as a miss of the search can. */
enum { REMEMBERED = 256, HASH_SHIFT = 10 };
/* A pointer's bits above these change from launch to launch, and are hashed only if it is compared with another. */
enum { ALIGNMENT_BITS = 127 };

typedef struct {
    PyObject_HEAD
    PyObject *data, *room_of;
    Table table;
    char allows_stray_reads;
    uint64_t verdicts[REMEMBERED];
} Bounds;

static inline uint64_t mixed(uint64_t one, uint64_t other, uint64_t salt)
{
    __uint128_t product = (__uint128_t)(one ^ salt * 0x9E3779B97F4A7C15u) * (other ^ 0xD6E8FEB86659FD93u);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Gives an array the room in its storage. That of a torch tensor is first read from its memory, which is much quicker
 * than asking Python. `array` becomes NULL once Python has had the last word. */
static int widen(const Bounds *self, PyObject **array, uint64_t address, Room *room)
{
    const Reader *reader = known_reader_for(*array);
    if (reader && reader->storage[0]) {
        const uint64_t *storage = ((const uint64_t ***)*array)[reader->storage[0]][reader->storage[1]];
        uint64_t start = storage ? storage[reader->storage[2]] : 0, size = storage ? storage[reader->storage[3]] : 0;
        Room found = {(int64_t)(address - start), (int64_t)(start + size - address)};
        if (found.before >= 0 && found.after >= 0 && (found.before != room->before || found.after != room->after)) {
            *room = found;
            return 1;
        }
    }
    long long before = INT64_MAX, after = INT64_MAX;
    PyObject *answer = PyObject_CallFunction(self->room_of, "OK", *array, (unsigned long long)address);
    int ok = answer && (answer == Py_None || PyArg_ParseTuple(answer, "LL", &before, &after));
    Py_XDECREF(answer);
    *room = (Room){before, after};
    *array = NULL;
    return ok;
}

/* Gives the verdict on a launch, or -1 with an exception set. With a `witness`, a verdict other than FITS fills that and
 * `room`, which is that of its array.
 *
 * Asking for an array's storage is slow, so that is done only for an array that the kernel goes outside of.
 */
ALWAYS_INLINE int judge(Bounds *self, void *const *params, const unsigned *sizes, const Extent *extents, int count,
                        Witness *witness, Room *room)
{
    uint64_t inputs[MAX_INPUTS];
    Room rooms[MAX_INPUTS];
    PyObject *arrays[MAX_INPUTS];
    uint64_t hash = mixed((uint64_t)sizes[0] << 32 | sizes[1], (uint64_t)sizes[2] << 32 | sizes[6], 1) +
                    mixed((uint64_t)sizes[3] << 32 | sizes[4], sizes[5], 2);
    for (unsigned i = 0; i < self->table.counts.inputs; i++) {
        const Input *input = &self->table.inputs[i];
        const char *place = (const char *)params[input->position] + input->offset;
        uint64_t value = 0;
        if (input->size == 8)
            memcpy(&value, place, 8);
        else if (input->size == 4)
            memcpy(&value, place, 4);
        else
            for (int at = input->size; at--;)
                value = value << 8 | (uint8_t)place[at];
        inputs[i] = value;
        rooms[i] = UNLIMITED;
        for (int at = 0; input->is_pointer && at < count; at++)
            if (extents[at].place == place) {
                rooms[i] = (Room){0, extents[at].bytes};
                arrays[i] = extents[at].array;
                break;
            }
        value = input->is_pointer == 1 && value ? (value & ALIGNMENT_BITS) + 1 : value;
        hash += mixed(value, (uint64_t)rooms[i].after, 3 + i);
    }
    for (;;) {
        uint64_t *slot = &self->verdicts[(hash >> HASH_SHIFT) % REMEMBERED];
        Witness found;
        if ((*slot ^ hash) >> HASH_SHIFT || (witness && *slot % (1 << HASH_SHIFT))) {
            find_witness(&self->table, inputs, rooms, sizes, &found);
            *slot = hash >> HASH_SHIFT << HASH_SHIFT | (found.verdict ? found.verdict << 8 | found.access->base : 0);
        }
        int verdict = *slot >> 8 & 3, base = *slot & 255;
        if (verdict == FITS)
            return FITS;
        if (base == SHARED || rooms[base].after == UNLIMITED.after || !arrays[base]) {
            if (witness) {
                *witness = found;
                *room = base == SHARED ? (Room){0, sizes[LOOP]} : rooms[base];
            }
            return verdict == STRAY_READ && self->allows_stray_reads ? FITS : verdict;
        }
        if (!widen(self, &arrays[base], inputs[base], &rooms[base]))
            return -1;
        hash += mixed((uint64_t)rooms[base].before, (uint64_t)rooms[base].after, 3 + MAX_INPUTS + (unsigned)base);
    }
}

/* Whether all that a table reads is inside a plan's parameters. */
static int fits_plan(const Table *table, const Plan *plan)
{
    for (const Input *each = table->inputs; each < table->inputs + table->counts.inputs; each++)
        if (each->position >= plan->count || (unsigned)each->offset + each->size > plan->rules[each->position].size)
            return 0;
    return 1;
}

/* Whether a launch of the compiled path may go on. */
static int is_in_bounds(Bounds *self, const Call *call, void *const *params)
{
    const unsigned *grid = call->grid, *block = call->block;
    unsigned sizes[] = {grid[0], grid[1], grid[2], block[0], block[1], block[2], call->shared};
    return judge(self, params, sizes, call->uses->extents, call->uses->extent_count, NULL, NULL) == FITS;
}

/* _fast.pyi documents the functions that follow. */

static PyObject *bounds_find(PyObject *object, PyObject *args)
{
    Bounds *self = (Bounds *)object;
    PyObject *data, *arrays, *result = NULL;
    unsigned sizes[7];
    if (!PyArg_ParseTuple(args, "O!(III)(III)IO!", &PyTuple_Type, &data, sizes, sizes + 1, sizes + 2, sizes + 3,
                          sizes + 4, sizes + 5, sizes + 6, &PyTuple_Type, &arrays))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(data), array_count = PyTuple_GET_SIZE(arrays);
    void **params = PyMem_New(void *, count + 1);
    Extent *extents = PyMem_New(Extent, array_count + 1);
    int ok = params && extents ? 1 : (PyErr_NoMemory(), 0);
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = (params[i] = PyBytes_AsString(PyTuple_GET_ITEM(data, i))) != NULL;
    for (const Input *each = self->table.inputs; ok && each < self->table.inputs + self->table.counts.inputs; each++)
        ok = each->position < count && each->offset + each->size <= Py_SIZE(PyTuple_GET_ITEM(data, each->position));
    for (Py_ssize_t i = 0; ok && i < array_count; i++) {
        Py_ssize_t position, offset;
        long long bytes;
        PyObject *array;
        ok = PyArg_ParseTuple(PyTuple_GET_ITEM(arrays, i), "nnLO", &position, &offset, &bytes, &array) &&
             0 <= position && position < count && 0 <= bytes;
        if (ok)
            extents[i] = (Extent){(char *)params[position] + offset, bytes, array == Py_None ? NULL : array};
    }
    if (!ok && !PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "the arguments do not fit the table");
    Witness witness;
    Room room;
    int verdict = ok ? judge(self, params, sizes, extents, (int)array_count, &witness, &room) : -1;
    if (verdict == FITS) {
        result = Py_NewRef(Py_None);
    } else if (verdict > 0) {
        const Access *access = witness.access;
        const Input *input = access->base == SHARED ? NULL : &self->table.inputs[access->base];
        const uint32_t *at = witness.point;
        result = Py_BuildValue("OO(ii)Li(LL)(III)(III)", verdict == OVERRUN ? Py_True : Py_False,
                               access->is_store ? Py_True : Py_False, input ? input->position : -1,
                               input ? input->offset : 0, (long long)witness.offset, access->size,
                               (long long)room.before, (long long)room.after, at[0], at[1], at[2], at[3], at[4], at[5]);
    }
    PyMem_Free(params);
    PyMem_Free(extents);
    return result;
}

static PyObject *bounds_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *data, *room_of;
    Table table;
    if (!PyArg_ParseTuple(args, "SO", &data, &room_of))
        return NULL;
    if (!read_table(&table, PyBytes_AS_STRING(data), (size_t)PyBytes_GET_SIZE(data)))
        return PyErr_Format(PyExc_ValueError, "this is not a table of a known version");
    Bounds *self = (Bounds *)type->tp_alloc(type, 0);
    if (self) {
        self->table = table;
        self->data = Py_NewRef(data);
        self->room_of = Py_NewRef(room_of);
    }
    return (PyObject *)self;
}

static void bounds_dealloc(PyObject *self)
{
    Py_DECREF(((Bounds *)self)->data);
    Py_DECREF(((Bounds *)self)->room_of);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *bounds_allow_stray_reads(PyObject *self, PyObject *Py_UNUSED(args))
{
    ((Bounds *)self)->allows_stray_reads = 1;
    Py_RETURN_NONE;
}

static PyMethodDef bounds_methods[] = {
    {"find", bounds_find, METH_VARARGS, NULL},
    {"allow_stray_reads", bounds_allow_stray_reads, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject BoundsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "jitcache.runtime._fast.Bounds",
    .tp_basicsize = sizeof(Bounds),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = bounds_new,
    .tp_dealloc = bounds_dealloc,
    .tp_methods = bounds_methods,
};
