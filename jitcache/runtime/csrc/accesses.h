/* Evaluating a kernel's access table for one thread and one iteration. core/accesses.py describes the table. */
#pragma once

#include "types.h"

/* These are exported, so that a test can compare them with core/accesses.py. */
#define OPERATIONS(X) X(OP_UNKNOWN) X(OP_CONSTANT) X(OP_INPUT) X(OP_SIZE) X(OP_INDEX) X(OP_ITERATION) X(OP_EXTEND) \
    X(OP_ADD) X(OP_SUB) X(OP_MUL) X(OP_AND) X(OP_OR) X(OP_XOR) X(OP_SHL) X(OP_SHR) X(OP_MULHI) X(OP_DIV) X(OP_REM) \
    X(OP_MIN) X(OP_MAX) X(OP_LESS) X(OP_EQUAL) X(OP_SELECT) X(OP_TRIPS)
#define TABLE_CONSTANTS(X) X(SIGNED) X(ABOVE) X(INCLUSIVE) X(MAX_DEPTH) X(MAX_NODES) X(MAX_INPUTS) X(SHARED)
enum { OPERATIONS(ENUMERATE) };
enum { TABLE_VERSION = 1, SIGNED = 1, ABOVE = 2, INCLUSIVE = 4 };
enum { MAX_DEPTH = 6, MAX_NODES = 1024, MAX_INPUTS = 128, SHARED = 255 };
/* The first variable of each kind, and the number of variables and of levels. */
enum { BLOCK = 0, THREAD = 3, LOOP = 6, VARIABLES = LOOP + MAX_DEPTH, LEVELS = 3 + MAX_DEPTH };

typedef struct {
    uint16_t version, constants, accesses, nodes, groups, inputs, unused[2];
} Header;

typedef struct {
    int32_t added;
    uint16_t offset, is_used;
    uint8_t base, size, is_store;
} Access;

typedef struct {
    uint8_t op, level, bits, flags;
    uint16_t a, b, c;
} Node;

typedef struct {
    uint16_t condition, for_launch, count, variables;
} Group;

typedef struct {
    uint16_t position, offset;
    uint8_t size, is_pointer;
} Input;

typedef struct {
    Header counts;
    const uint64_t *constants;
    const Access *accesses;
    const Node *nodes;
    const Group *groups;
    const Input *inputs;
} Table;

/* The values of a table's nodes for one launch, at one point. A value is current if its stamp is its level's. */
typedef struct {
    const Table *table;
    const uint64_t *inputs;
    const unsigned *sizes; /* The grid and the block. */
    uint32_t point[VARIABLES];
    uint32_t clock, epochs[LEVELS];
    int is_unknown; /* Whether something that was needed is not known. No value is kept while this is set. */
    int steps;      /* How many nodes have been computed. */
    uint32_t stamps[MAX_NODES];
    uint64_t values[MAX_NODES];
} Evaluation;

static int operand_count(int op)
{
    return op >= OP_SELECT ? 3 : op >= OP_ADD ? 2 : op >= OP_ITERATION;
}

static int is_valid_node(const Table *table, unsigned position)
{
    const Node *node = &table->nodes[position];
    const uint16_t operands[] = {node->a, node->b, node->c};
    const unsigned limits[] = {1, table->counts.constants, table->counts.inputs, LOOP, LOOP};
    int ok = node->op <= OP_TRIPS && node->level < LEVELS && node->bits && node->bits <= 64;
    for (int i = 0; i < operand_count(node->op); i++)
        ok &= operands[i] < position;
    return ok && (node->op >= OP_ITERATION || node->a < limits[node->op]) &&
           (node->op != OP_ITERATION || node->b < VARIABLES);
}

/* Finds the parts of a table in `data`, which must be aligned. Returns whether all its references are valid. */
static int read_table(Table *table, const char *data, size_t size)
{
    if (size < sizeof(Header))
        return 0;
    Header counts = table->counts = *(const Header *)data;
    size_t expected = sizeof counts + counts.constants * sizeof(uint64_t) + counts.accesses * sizeof(Access) +
                      counts.nodes * sizeof(Node) + counts.groups * sizeof(Group) + counts.inputs * sizeof(Input);
    if (counts.version != TABLE_VERSION || size != expected || counts.nodes > MAX_NODES || counts.inputs > MAX_INPUTS)
        return 0;
    table->constants = (const uint64_t *)(data + sizeof counts);
    table->accesses = (const Access *)(table->constants + counts.constants);
    table->nodes = (const Node *)(table->accesses + counts.accesses);
    table->groups = (const Group *)(table->nodes + counts.nodes);
    table->inputs = (const Input *)(table->groups + counts.groups);
    int ok = 1;
    size_t grouped = 0;
    for (unsigned i = 0; i < counts.nodes; i++)
        ok &= is_valid_node(table, i);
    for (const Access *each = table->accesses; each < table->accesses + counts.accesses; each++)
        ok &= each->offset < counts.nodes && each->is_used < counts.nodes &&
              (each->base < counts.inputs || each->base == SHARED);
    for (const Group *each = table->groups; each < table->groups + counts.groups; grouped += each++->count)
        ok &= each->condition < counts.nodes && each->for_launch < counts.nodes;
    for (const Input *each = table->inputs; each < table->inputs + counts.inputs; each++)
        ok &= each->size <= 8;
    return ok && grouped == counts.accesses;
}

static void start_evaluation(Evaluation *self, const Table *table, const uint64_t *inputs, const unsigned *sizes)
{
    self->table = table;
    self->inputs = inputs;
    self->sizes = sizes;
    self->clock = 1;
    self->is_unknown = self->steps = 0;
    for (int level = 0; level < LEVELS; level++)
        self->epochs[level] = 1;
    memset(self->point, 0, sizeof self->point);
    memset(self->stamps, 0, table->counts.nodes * sizeof *self->stamps);
}

static inline void set_variable(Evaluation *self, int variable, uint32_t value)
{
    if (self->point[variable] == value)
        return;
    self->point[variable] = value;
    uint32_t now = ++self->clock;
    for (int level = variable < LOOP ? 1 + variable / 3 : 3 + variable - LOOP; level < LEVELS; level++)
        self->epochs[level] = now;
}

static inline uint64_t extended(const Node *node, uint64_t value)
{
    int shift = 64 - node->bits;
    return node->flags & SIGNED ? (uint64_t)((int64_t)(value << shift) >> shift) : value << shift >> shift;
}

static inline uint64_t unknown(Evaluation *self)
{
    self->is_unknown = 1;
    return 0;
}

static inline int is_less(const Node *node, uint64_t a, uint64_t b)
{
    return node->flags & SIGNED ? (int64_t)a < (int64_t)b : a < b;
}

/* PTX leaves the result open for a divisor of 0. A quotient that does not fit is left out too. */
static inline uint64_t divide(Evaluation *self, const Node *node, uint64_t a, uint64_t b)
{
    int is_signed = node->flags & SIGNED;
    if (!b || (is_signed && b == UINT64_MAX && a == UINT64_MAX << (node->bits - 1)))
        return unknown(self);
    uint64_t quotient = !((a | b) >> 32) ? (uint32_t)a / (uint32_t)b
                        : is_signed      ? (uint64_t)((int64_t)a / (int64_t)b)
                                         : a / b;
    return node->op == OP_DIV ? quotient : a - quotient * b;
}

/* A value that never changes gives 0, which is as true as any other number. */
static uint64_t count_trips(const Node *node, uint64_t start, uint64_t step, uint64_t limit)
{
    /* Flipping the sign bit gives signed numbers the order of unsigned ones, and flipping all bits reverses that. */
    uint64_t most = UINT64_MAX >> (64 - node->bits), sign = most ^ most >> 1;
    uint64_t flipped = (node->flags & SIGNED ? sign : 0) ^ (node->flags & ABOVE ? most : 0);
    start = (start ^ flipped) & most;
    limit = (limit ^ flipped) & most;
    step = (node->flags & ABOVE ? -step : step) & most;
    if (!step || start > limit || (!(node->flags & INCLUSIVE) && start == limit--))
        return 0;
    uint64_t steps = step & sign ? start / (-step & most) : (limit - start) / step;
    return steps + (steps < UINT64_MAX);
}

static uint64_t compute(Evaluation *self, unsigned position);

ALWAYS_INLINE uint64_t value_of(Evaluation *self, unsigned position)
{
    int is_current = self->stamps[position] == self->epochs[self->table->nodes[position].level];
    return is_current ? self->values[position] : compute(self, position);
}

ALWAYS_INLINE uint64_t result_of(Evaluation *self, const Node *node)
{
    switch (node->op) {
    case OP_UNKNOWN: return unknown(self);
    case OP_CONSTANT: return self->table->constants[node->a];
    case OP_INPUT: return self->inputs[node->a];
    case OP_SIZE: return self->sizes[node->a];
    case OP_INDEX: return self->point[node->a];
    case OP_ITERATION:
        if (!self->point[node->b])
            return 0;
    }
    uint64_t a = value_of(self, node->a);
    if (self->is_unknown)
        return 0;
    switch (node->op) {
    case OP_ITERATION: return self->point[node->b] < a && self->point[node->b] < UINT32_MAX ? self->point[node->b] : a;
    case OP_EXTEND: return extended(node, a);
    case OP_SELECT: return value_of(self, a ? node->b : node->c);
    }
    uint64_t b = value_of(self, node->b);
    switch (node->op) {
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_SHL: return b < 64 ? a << b : 0;
    case OP_SHR:
        a = extended(node, a);
        return node->flags & SIGNED ? (uint64_t)((int64_t)a >> (b < 64 ? b : 63)) : b < 64 ? a >> b : 0;
    case OP_TRIPS: return count_trips(node, a, b, value_of(self, node->c));
    }
    a = extended(node, a);
    b = extended(node, b);
    switch (node->op) {
    case OP_MULHI:
        return (uint64_t)((__uint128_t)a * b >> 64) - (node->flags & SIGNED ? (a >> 63) * b + (b >> 63) * a : 0);
    case OP_MIN: return is_less(node, a, b) ? a : b;
    case OP_MAX: return is_less(node, a, b) ? b : a;
    case OP_LESS: return (uint64_t)is_less(node, a, b);
    case OP_EQUAL: return a == b;
    default: return divide(self, node, a, b);
    }
}

static uint64_t compute(Evaluation *self, unsigned position)
{
    const Node *node = &self->table->nodes[position];
    uint64_t value = result_of(self, node);
    self->steps++;
    if (!self->is_unknown) {
        self->stamps[position] = self->epochs[node->level];
        self->values[position] = value;
    }
    return value;
}

/* Returns whether a node's value is known. */
ALWAYS_INLINE int evaluate(Evaluation *self, unsigned position, uint64_t *value)
{
    self->is_unknown = 0;
    *value = value_of(self, position);
    return !self->is_unknown;
}

/* Returns whether a condition is known to be true. */
ALWAYS_INLINE int holds(Evaluation *self, unsigned position)
{
    uint64_t value;
    return evaluate(self, position, &value) && value;
}
