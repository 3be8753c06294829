/* Searching a launch for a witness: one thread, in one iteration, that accesses memory outside an array.
 *
 * Trying every thread would take too long. For each group of accesses, the search finds a point at which they happen,
 * and moves it up and then down for as long as they still do. Each point that it tries is evaluated exactly, so a poor
 * choice of points can miss an overrun, but cannot report one that does not happen.
 */
#pragma once

#include "accesses.h"

/* The search ends once it has computed this many nodes. */
enum { MAX_STEPS = 5000 };
/* A stray read is a load outside an array whose value is not known to reach a store. */
#define VERDICTS(X) X(FITS) X(STRAY_READ) X(OVERRUN)
enum { VERDICTS(ENUMERATE) };

/* The bytes that may be accessed before and from a pointer. */
typedef struct {
    int64_t before, after;
} Room;
static const Room UNLIMITED = {INT64_MAX, INT64_MAX};

typedef struct {
    int verdict;
    const Access *access;
    int64_t offset;
    uint32_t point[LOOP];
} Witness;

typedef struct {
    Evaluation values;
    const Room *rooms; /* For each input. */
    Room shared;
    Witness *witness;
    const Group *group;
    const Access *accesses; /* The group's. */
    const Access *stray;    /* The group's first stray read. */
    int needs_use;          /* Whether only those points count at which that read reaches a store. */
    int is_up;
    int64_t sum, best;       /* Of the offsets at the last point that was tried, and at the current one. */
    uint32_t highest[LOOP];  /* The block and the thread at which the last search upwards ended. */
} Search;

/* Where a search starts: for the block, for the thread, and for the loops. */
enum { FIRST, SECOND, MIDDLE, LAST, HIGHEST };
static const uint8_t STARTS[][3] = {
    {HIGHEST, HIGHEST, FIRST}, {HIGHEST, HIGHEST, LAST}, {HIGHEST, HIGHEST, SECOND},
    {FIRST, FIRST, FIRST},     {FIRST, FIRST, LAST},     {FIRST, FIRST, SECOND},
    {MIDDLE, MIDDLE, FIRST},   {MIDDLE, MIDDLE, SECOND}, {FIRST, SECOND, FIRST},
    {FIRST, MIDDLE, FIRST},    {LAST, FIRST, LAST},      {LAST, LAST, LAST},        {FIRST, LAST, FIRST},
};
/* A search downwards begins with this one. */
enum { LOWEST_START = 3 };
/* In a loop that strides over a block or over the grid, these may have one more iteration than later threads. */
static const uint8_t LONGEST_LOOPS[][3] = {{HIGHEST, FIRST, LAST}, {FIRST, FIRST, LAST}};

static void note_outside(Search *self, const Access *access, int64_t offset, Room room)
{
    /* If a part of a value is inside, the kernel may use only that part. */
    int is_whole = offset >= room.after || offset + access->size <= -room.before;
    int verdict = access->is_store || (is_whole && holds(&self->values, access->is_used)) ? OVERRUN : STRAY_READ;
    if (verdict == STRAY_READ && !self->stray)
        self->stray = access;
    if (verdict > self->witness->verdict) {
        *self->witness = (Witness){verdict, access, offset, {0}};
        memcpy(self->witness->point, self->values.point, sizeof self->witness->point);
    }
}

static inline int is_over(const Search *self)
{
    return self->witness->verdict == OVERRUN || self->values.steps > MAX_STEPS;
}

/* Returns whether the group's accesses happen at the current point, and checks them if they do. */
static int probe(Search *self)
{
    Evaluation *values = &self->values;
    if (is_over(self) || !holds(values, self->group->condition) ||
        (self->needs_use && !holds(values, self->stray->is_used)))
        return 0;
    uint64_t sum = 0, base;
    values->steps += 1 + self->group->count / 2;
    for (const Access *access = self->accesses; access < self->accesses + self->group->count; access++) {
        if (!evaluate(values, access->offset, &base))
            continue;
        int64_t offset = (int64_t)(base + (uint64_t)(int64_t)access->added);
        Room room = access->base == SHARED ? self->shared : self->rooms[access->base];
        offset = access->base == SHARED ? (int32_t)offset : offset;
        if ((offset < -room.before || offset > room.after - access->size) && room.after != UNLIMITED.after)
            note_outside(self, access, offset, room);
        sum += (uint64_t)offset;
    }
    self->sum = (int64_t)sum;
    return 1;
}

/* Moves to the current point if the accesses happen there. In a loop they must also be no less far out, since a later
 * thread can have fewer iterations. */
static int is_accepted(Search *self)
{
    if (!probe(self))
        return 0;
    if (self->group->variables >> LOOP && (self->is_up ? self->sum < self->best : self->sum > self->best))
        return 0;
    self->best = self->sum;
    return 1;
}

static int try_value(Search *self, int variable, uint32_t value)
{
    uint32_t old = self->values.point[variable];
    set_variable(&self->values, variable, value);
    return is_accepted(self) || (set_variable(&self->values, variable, old), 0);
}

/* For a loop, this stands for its last iteration. */
static inline uint32_t last_of(const Search *self, int variable)
{
    return variable < LOOP ? self->values.sizes[variable] - 1 : UINT32_MAX;
}

static inline uint32_t distance_to_end(const Search *self, int variable)
{
    uint32_t value = self->values.point[variable];
    return !(self->group->variables >> variable & 1) ? 0 : self->is_up ? last_of(self, variable) - value : value;
}

static int try_step(Search *self, int variable, uint32_t step)
{
    uint32_t value = self->values.point[variable];
    return step && step <= distance_to_end(self, variable) &&
           try_value(self, variable, self->is_up ? value + step : value - step);
}

/* Moves one variable as far as it goes. Steps that are powers of two keep a test such as `lane == 0` true. */
static void move(Search *self, int variable)
{
    uint32_t distance = distance_to_end(self, variable), step = 1;
    if (!distance || try_step(self, variable, distance) || distance == 1)
        return;
    if (variable >= LOOP && !self->is_up) { /* The iteration may be a stand-in for the last. */
        while (step < distance && step < 4 && !try_value(self, variable, step))
            step++;
        return;
    }
    if (variable >= LOOP) {
        while (try_step(self, variable, step))
            step *= 2;
        step /= 2;
    } else {
        if ((variable < THREAD || !self->is_up) && try_step(self, variable, distance - 1))
            return;
        if (!try_step(self, variable, 1) && !(variable >= THREAD && try_step(self, variable, 32)))
            return;
        step = 1u << (31 - __builtin_clz(distance));
    }
    for (; step; step /= 2)
        if (step < distance_to_end(self, variable))
            try_step(self, variable, step);
}

/* Tries the nearest thread of the next block, which may be the only one of that block to pass a bounds test. */
static void carry_over(Search *self, int axis)
{
    uint32_t thread = self->values.point[THREAD + axis], nearest = self->is_up ? 0 : last_of(self, THREAD + axis);
    if (thread == nearest || !distance_to_end(self, BLOCK + axis))
        return;
    set_variable(&self->values, THREAD + axis, nearest);
    if (try_step(self, BLOCK + axis, 1))
        move(self, THREAD + axis);
    else
        set_variable(&self->values, THREAD + axis, thread);
}

static void move_all(Search *self)
{
    int end = 32 - __builtin_clz(self->group->variables % (1u << VARIABLES) | 1u);
    self->best = self->sum;
    for (int variable = LOOP; variable < end; variable++)
        move(self, variable);
    uint32_t before[LOOP];
    memcpy(before, self->values.point, sizeof before);
    for (int axis = 2; axis >= 0; axis--)
        move(self, BLOCK + axis);
    for (int axis = 2; axis >= 0; axis--) {
        move(self, THREAD + axis);
        carry_over(self, axis);
    }
    for (int variable = LOOP; variable < end && memcmp(before, self->values.point, sizeof before); variable++)
        move(self, variable);
}

/* Goes to one of STARTS, and returns whether the accesses happen there. */
static int try_start(Search *self, const uint8_t *start, int is_repeated)
{
    uint32_t clock = self->values.clock;
    for (unsigned left = self->group->variables % (1u << VARIABLES); left; left &= left - 1) {
        int variable = __builtin_ctz(left);
        uint32_t last = last_of(self, variable);
        uint32_t choices[] = {0, last > 0, (last + 1) / 2, last, variable < LOOP ? self->highest[variable] : 0};
        set_variable(&self->values, variable, choices[start[variable < LOOP ? variable / 3 : 2]]);
    }
    return !(is_repeated && clock == self->values.clock) && probe(self);
}

static void move_up(Search *self)
{
    move_all(self);
    for (int variable = 0; variable < LOOP; variable++)
        if (self->group->variables >> variable & 1)
            self->highest[variable] = self->values.point[variable];
}

static void search_group(Search *self)
{
    size_t start = 0, count = sizeof STARTS / sizeof *STARTS;
    while (start < count && !try_start(self, STARTS[start], start > 0))
        start++;
    if (start == count)
        return;
    self->is_up = 1;
    move_up(self);
    for (size_t i = 0; i < 2 && self->group->variables >> LOOP; i++)
        if (try_start(self, LONGEST_LOOPS[i], 1) && self->sum > self->best)
            move_up(self);
    self->is_up = 0;
    for (start = 0; start < count; start++)
        if (try_start(self, STARTS[(LOWEST_START + start) % count], start > 0)) {
            move_all(self);
            return;
        }
}

/* Looks for the worst verdict on a launch. `sizes` are its grid, its block and its dynamic shared memory. */
static __attribute__((noinline)) void find_witness(const Table *table, const uint64_t *inputs, const Room *rooms,
                                                   const unsigned *sizes, Witness *witness)
{
    Search self;
    start_evaluation(&self.values, table, inputs, sizes);
    memset(self.highest, 0, sizeof self.highest);
    self.rooms = rooms;
    self.shared = (Room){0, sizes[LOOP]};
    self.witness = witness;
    self.accesses = table->accesses;
    witness->verdict = FITS;
    for (self.group = table->groups; self.group < table->groups + table->counts.groups && !is_over(&self);
         self.accesses += self.group++->count) {
        self.stray = NULL;
        self.needs_use = 0;
        if (holds(&self.values, self.group->for_launch))
            search_group(&self);
        if ((self.needs_use = self.stray != NULL))
            search_group(&self);
    }
}
