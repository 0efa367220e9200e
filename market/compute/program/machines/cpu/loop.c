// Run many elementwise primitives and reductions in one pass over memory.
//
// A loop walks its elements in tiles. For each tile it runs a list of instructions, whose
// registers are arrays as long as a tile, and stay in the first-level cache.
#include "elements.h"

enum { LANES = 16, STRETCH = 4 * LANES, TILE = 1024, REGISTERS = 48, MOST_AXES = 33 };
enum { CACHE_LINE = 64, MOST_STREAMS = 8, LONG_LOOP = 8 };

typedef struct {
    word tiles, tiles_a_task, most_threads;
    word tile, last_tile;  // The last tile along the innermost of the axes may be shorter.
    word axes, counts;     // These axes count tiles.
    word instructions, first_instruction, totals, first_total;
} Loop;

// An instruction that reads or writes memory finds its tile by `strides`. The tile's elements lie
// in runs, each at an offset in `starts`. Within a run they are `step` apart, which is 0 or 1.
typedef struct {
    word code, result, a, b, c;
    Address at;
    word step, run, starts, strides;
} Instruction;

// Each thread keeps its own running totals of a reduction.
typedef struct {
    word code, size;
    Address running, result;
} Total;

// A register's elements may lie in an array itself. With a step of 0, its first stretch repeats.
typedef struct {
    const void *elements;
    word step;
} Register;

// Each instruction has a code. Python reads the names, so the two cannot disagree.
#define FORMULA_NAME(name, ...) NAME(name)
#define TYPE_NAMES(name, ...) NAME(load_##name) NAME(store_##name) NAME(take_##name)
#define REDUCTION_NAMES(name, ...) NAME(name) NAME(scatter_##name)
#define NAMES FORMULAS(FORMULA_NAME) TYPES(TYPE_NAMES) REDUCTIONS(REDUCTION_NAMES)
#define NAME(name) CODE_##name,
enum { NAMES };
#undef NAME
#define NAME(name) #name " "
EXPORTED const char *instruction_names(void) { return NAMES; }

#define SIMD _Pragma("omp simd")
#define EACH_LANE SIMD for (word lane = 0; lane < LANES; lane++)

// A formula may run past a tile's end, up to a whole number of lanes.
#define DEFINE_FORMULA(name, Result, First, Other, formula)                                        \
    INLINE void name(Result *to, Register first, Register second, Register third, word count) {    \
        const First *as = first.elements;                                                          \
        const Other *bs = second.elements, *cs = third.elements;                                   \
        const Result *end = to + count;                                                            \
        for (; to + STRETCH <= end; to += STRETCH) APPLY(STRETCH, First, Other, formula)           \
        for (; to < end; to += LANES) APPLY(LANES, First, Other, formula)                          \
    }
#define APPLY(width, First, Other, formula)                                                        \
    {                                                                                              \
        SIMD for (word lane = 0; lane < width; lane++) {                                           \
            First a = as[lane];                                                                    \
            __attribute__((unused)) Other b = bs[lane], c = cs[lane];                              \
            to[lane] = formula;                                                                    \
        }                                                                                          \
        as += first.step * width, bs += second.step * width, cs += third.step * width;             \
    }
FORMULAS(DEFINE_FORMULA)

// Most runs are as long as a number of channels. Those of one or four vectors get code of their
// own.
#define WITH_RUN(in, count, ...)                                                                   \
    if (in->run == LANES && count % LANES == 0) {                                                  \
        const word run = LANES, is_even = 1;                                                       \
        __VA_ARGS__                                                                                \
    } else if (in->run == STRETCH && count % STRETCH == 0) {                                       \
        const word run = STRETCH, is_even = 1;                                                     \
        __VA_ARGS__                                                                                \
    } else {                                                                                       \
        const word run = in->run, is_even = 0;                                                     \
        __VA_ARGS__                                                                                \
    }
#define EACH_RUN(in, count, ...)                                                                   \
    WITH_RUN(                                                                                      \
        in, count, for (word done = 0; done < count; done += run, starts++) {                      \
            const word length = is_even ? run : MIN(run, count - done);                            \
            __VA_ARGS__                                                                            \
        })
#define EACH_IN_RUN(...) SIMD for (word i = 0; i < length; i++) __VA_ARGS__;

#define DEFINE_MOVES(name, Stored, Held, missing)                                                  \
    INLINE Register load_##name(Held *to, const Stored *from, const Instruction *in,               \
                                const word *starts, word count) {                                  \
        if (in->run >= count && !in->step) {                                                       \
            for (word i = 0; i < STRETCH; i++) to[i] = from[0];                                    \
            return (Register){to, 0};                                                              \
        }                                                                                          \
        if (in->run >= count && count % LANES == 0 && sizeof(Held) == sizeof(Stored))              \
            return (Register){from, 1};                                                            \
        if (in->run == 1)                                                                          \
            for (word i = 0; i < count; i++) to[i] = from[starts[i]];                              \
        else if (in->step)                                                                         \
            EACH_RUN(in, count, const Stored *source = from + *starts;                             \
                     EACH_IN_RUN(to[done + i] = source[i]))                                        \
        else                                                                                       \
            EACH_RUN(in, count, Held element = from[*starts];                                      \
                     for (word i = 0; i < length; i += LANES) EACH_LANE to[done + i + lane] =      \
                         element;)                                                                 \
        return (Register){to, 1};                                                                  \
    }                                                                                              \
    INLINE void store_##name(Stored *to, const Held *from, const Instruction *in,                  \
                             const word *starts, word count) {                                     \
        EACH_RUN(in, count, Stored *target = to + *starts;                                         \
                 EACH_IN_RUN(target[i] = from[done + i]))                                          \
    }                                                                                              \
    INLINE void take_##name(Held *to, const Stored *table, const word *indices,                    \
                            const Instruction *in, word count) {                                   \
        word size = in->run, stride = in->step;                                                    \
        for (word i = 0; i < count; i++)                                                           \
            to[i] = (uint64_t)indices[i] < (uint64_t)size ? table[indices[i] * stride] : missing;  \
    }
TYPES(DEFINE_MOVES)

#define DEFINE_REDUCTION(name, Element, Running, nothing, term, combine, formula)                  \
    INLINE Running name##_with(Running total, Element x) {                                         \
        Running addend = term;                                                                     \
        return combine(total, addend);                                                             \
    }                                                                                              \
    INLINE void name(Running *totals, const Element *from, const Instruction *in,                  \
                     const word *starts, word count) {                                             \
        if (!in->step)                                                                             \
            EACH_RUN(in, count, Running total = totals[*starts];                                   \
                     for (word i = 0; i < length; i++) total = name##_with(total, from[done + i]); \
                     totals[*starts] = total;)                                                     \
        else if (in->run % LANES || count % in->run || starts[count / in->run - 1])                \
            EACH_RUN(in, count, Running *own = totals + *starts;                                   \
                     EACH_IN_RUN(own[i] = name##_with(own[i], from[done + i])))                    \
        else /* Every run adds to the same totals, which can then stay in registers. */            \
            for (word i = 0, run = in->run; i < run; i += LANES) {                                 \
                Running own[LANES];                                                                \
                EACH_LANE own[lane] = totals[i + lane];                                            \
                for (word done = i; done < count; done += run)                                     \
                    EACH_LANE own[lane] = name##_with(own[lane], from[done + lane]);               \
                EACH_LANE totals[i + lane] = own[lane];                                            \
            }                                                                                      \
    }                                                                                              \
    INLINE void scatter_##name(Running *totals, const Element *from, const word *indices,          \
                               word size, word count) {                                            \
        for (word i = 0; i < count; i++)                                                           \
            if ((uint64_t)indices[i] < (uint64_t)size)                                             \
                totals[indices[i]] = name##_with(totals[indices[i]], from[i]);                     \
    }                                                                                              \
    static void begin_##name(Running *totals, word size) {                                         \
        for (word i = 0; i < size; i++) totals[i] = nothing;                                       \
    }                                                                                              \
    static void finish_##name(const Run *run, const Total *total, word threads) {                  \
        Running *totals = resolve(run, total->running, 0);                                         \
        Element *result = resolve(run, total->result, 0);                                          \
        word size = total->size;                                                                   \
        for (word thread = 1; thread < threads; thread++) {                                        \
            const Running *others = resolve(run, total->running, thread);                          \
            for (word i = 0; i < size; i++) totals[i] = combine(totals[i], others[i]);             \
        }                                                                                          \
        for (word i = 0; i < size; i++) {                                                          \
            Running t = totals[i];                                                                 \
            result[i] = formula;                                                                   \
        }                                                                                          \
    }
REDUCTIONS(DEFINE_REDUCTION)

typedef struct {
    word axes, position[MOST_AXES];
    word count;
    // A stream is an array of floats that a long loop reads straight through.
    word streams, lines_a_turn;
    const char *ahead[MOST_STREAMS];
    Register registers[REGISTERS];
    // The odd length spreads the registers over the cache's sets.
    _Alignas(64) int64 storage[REGISTERS][TILE + 9 * LANES / 2];
} Tile;

INLINE word offset_of(const Run *run, const Tile *tile, const Instruction *in) {
    word offset = 0;
    for (word axis = 0; axis < tile->axes; axis++)
        offset += tile->position[axis] * run->plan[in->strides + axis];
    return offset;
}

// A long loop would read memory in bursts, and leave it idle while it computes. So each instruction
// asks for its share of the next tile of every stream.
INLINE void fetch_ahead(Tile *tile) {
    for (word stream = 0; stream < tile->streams; stream++) {
        const char *next = tile->ahead[stream];
        for (word line = 0; line < tile->lines_a_turn; line++, next += CACHE_LINE)
            __builtin_prefetch(next);
        tile->ahead[stream] = next;
    }
}

static void run_tile(const Run *run, const Loop *loop, Tile *tile, word thread) {
    const Instruction *in = (const Instruction *)(run->plan + loop->first_instruction);
    Register *registers = tile->registers;
    word count = tile->count, stream = 0;
    for (const Instruction *end = in + loop->instructions; in < end; in++) {
        void *own = tile->storage[in->result];
        fetch_ahead(tile);
#define MEMORY(Type) ((Type *)resolve(run, in->at, thread) + offset_of(run, tile, in))
#define STARTS (run->plan + in->starts)
#define ELEMENTS(operand) registers[in->operand].elements
// A formula whose result is kept writes it straight to memory, if that ends on a whole vector.
#define RUN_FORMULA(name, Result, ...)                                                             \
    case CODE_##name: {                                                                            \
        Result *kept = in->at.base == NOWHERE ? NULL : MEMORY(Result);                             \
        Result *to = kept && count % LANES == 0 ? kept : own;                                      \
        name(to, registers[in->a], registers[in->b], registers[in->c], count);                     \
        if (kept && to != kept) memcpy(kept, to, count * sizeof(Result));                          \
        registers[in->result] = (Register){to, 1};                                                 \
        break;                                                                                     \
    }
#define RUN_MOVES(name, Stored, ...)                                                               \
    case CODE_load_##name:                                                                         \
        registers[in->result] = load_##name(own, MEMORY(Stored), in, STARTS, count);               \
        break;                                                                                     \
    case CODE_store_##name: store_##name(MEMORY(Stored), ELEMENTS(a), in, STARTS, count); break;   \
    case CODE_take_##name:                                                                         \
        take_##name(own, resolve(run, in->at, thread), ELEMENTS(a), in, count);                    \
        registers[in->result] = (Register){own, 1};                                                \
        break;
#define RUN_REDUCTION(name, Element, Running, ...)                                                 \
    case CODE_##name: name(MEMORY(Running), ELEMENTS(a), in, STARTS, count); break;                \
    case CODE_scatter_##name:                                                                      \
        scatter_##name(resolve(run, in->at, thread), ELEMENTS(a), ELEMENTS(b), in->run, count);    \
        break;
        switch (in->code) {
            FORMULAS(RUN_FORMULA)
            TYPES(RUN_MOVES)
            REDUCTIONS(RUN_REDUCTION)
        }
        int is_stream = in->code == CODE_load_float32 && in->step && in->run >= count;
        if (is_stream && loop->instructions >= LONG_LOOP && stream < MOST_STREAMS)
            tile->ahead[stream++] = (const char *)(MEMORY(float) + count);
        tile->streams = MAX(tile->streams, stream);
    }
}

static void run_tiles(const Run *run, const void *step, word task, word thread) {
    const Loop *loop = step;
    const word *counts = run->plan + loop->counts;
    word first = task * loop->tiles_a_task, inner = loop->axes - 1;
    Tile tile;
    tile.axes = loop->axes, tile.streams = 0;
    tile.lines_a_turn = (loop->tile * sizeof(float) - 1) / CACHE_LINE / loop->instructions + 1;
    for (word axis = inner, rest = first; axis >= 0; rest /= counts[axis--])
        tile.position[axis] = rest % counts[axis];
    for (word left = MIN(loop->tiles_a_task, loop->tiles - first); left > 0; left--) {
        tile.count = tile.position[inner] == counts[inner] - 1 ? loop->last_tile : loop->tile;
        run_tile(run, loop, &tile, thread);
        for (word axis = inner; axis >= 0 && ++tile.position[axis] == counts[axis]; axis--)
            tile.position[axis] = 0;
    }
}

void run_loop(const Run *run, const void *step) {
    const Loop *loop = step;
    const Total *first = (const Total *)(run->plan + loop->first_total);
    word threads = MIN(run->threads, loop->most_threads);
#define BEGIN(name, ...)                                                                           \
    case CODE_##name: begin_##name(resolve(run, total->running, thread), total->size); break;
#define FINISH(name, ...)                                                                          \
    case CODE_##name: finish_##name(run, total, threads); break;
    for (const Total *total = first; total < first + loop->totals; total++)
        for (word thread = 0; thread < threads; thread++) switch (total->code) {
                REDUCTIONS(BEGIN)
            }
    share_tasks(run, loop, run_tiles, (loop->tiles - 1) / loop->tiles_a_task + 1, threads);
    for (const Total *total = first; total < first + loop->totals; total++) switch (total->code) {
            REDUCTIONS(FINISH)
        }
}
