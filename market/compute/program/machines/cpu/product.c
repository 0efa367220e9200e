// Multiply matrices of digits exactly, and round each sum once.
//
// The processor multiplies pairs of 16-bit digits and adds them into 32-bit lanes. Before a lane
// could overflow, its upper bits are carried into a second total. The columns' own sizes say when
// that is due, so that ordinary numbers need few carries and the worst ones are still exact.
#include "kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum {
    ROWS = 8,
    PANEL = 16,
    GROUP = 3 * PANEL,
    QUAD = 4,
    STRETCH = 16,  // So many pairs of each line are packed at a time.
    LOW_BITS = 16,
    LOW = (1 << LOW_BITS) - 1
};
// Between carries, the sizes of a column's digits may add up to this. A quad of pairs always fits.
enum { ROOM = (INT32_MAX - LOW) / 16383 };

#if defined(__AVX512VNNI__)
enum { WIDTH = 16, HELD_ROWS = 8, HELD_VECTORS = 3 };
#elif defined(__AVX2__)
enum { WIDTH = 8, HELD_ROWS = 4, HELD_VECTORS = 2 };
#elif defined(__aarch64__)
enum { WIDTH = 4, HELD_ROWS = 4, HELD_VECTORS = 4 };
#else
enum { WIDTH = 4, HELD_ROWS = 2, HELD_VECTORS = 4 };
#endif

#define UNROLLED _Pragma("GCC unroll 8")

typedef int32_t Pair __attribute__((may_alias, aligned(2)));
typedef int32_t Integers __attribute__((vector_size(4 * WIDTH), may_alias, aligned(4)));
typedef float Floats __attribute__((vector_size(4 * WIDTH), may_alias, aligned(4)));

INLINE Integers add_products(Integers total, Integers a, Integers b) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
#elif defined(__AVX2__)
    return total + (Integers)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return total +
           (Integers)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#elif defined(__SSE2__)
    return total + (Integers)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// A factor's digit lies at the sum of three offsets, from the tables of its batch, line and term.
typedef struct {
    Address at;
    word batches, lines, terms;
} Factor;

typedef struct {
    word batches, lines, terms;
    word pairs;  // Zeros fill the terms up to a whole number of quads of pairs.
} Sizes;

// Packed lines come in groups. A group has each pair of terms in turn, for all of its lines. The
// groups of a batch entry are followed by those of the next, and all of them by their carries.
typedef struct {
    Factor source;
    Sizes sizes;
    Address result;
    word group, most_threads;
} Pack;

// The table of terms of `rows` has an offset for each pair. `columns` is packed here, a block at a
// time, unless it is packed already. A sum in several blocks goes through 64-bit `partial` sums.
typedef struct {
    Factor rows, columns;
    Sizes sizes;
    Address result, block, partial;
    word row_count, is_packed, block_rows, block_columns, block_pairs, parts, most_threads;
} Product;

INLINE word rounded_up(word size, word multiple) {
    return (size + multiple - 1) / multiple * multiple;
}
INLINE word blocks_of(word size, word block) { return (size + block - 1) / block; }

// Return how many of a panel's lines lie side by side before the rest do, as where a row of an
// image ends, or 0 if they lie otherwise.
static word first_run(const word *lines, word count) {
    word split = 1;
    if (count < PANEL || lines[PANEL - 1] - lines[0] < PANEL - 1) return 0;
    while (split < PANEL && lines[split] == lines[0] + split) split++;
    for (word line = split; line < PANEL; line++)
        if (lines[line] != lines[split] + line - split) return 0;
    return split;
}

INLINE void pack_runs(Pair *to, word width, const uint16_t *head, const uint16_t *tail, int split,
                      const word *terms, word given) {
    for (word term = 0; term < given; term += 2, to += width) {
        word even = terms[term], odd = terms[MIN(term + 1, given - 1)];
        uint32_t mask = term + 1 < given ? UINT32_MAX : UINT16_MAX;
#pragma omp simd
        for (int line = 0; line < PANEL; line++) {
            uint32_t first = head[even + line] | (uint32_t)head[odd + line] << 16;
            uint32_t second = tail[even + line] | (uint32_t)tail[odd + line] << 16;
            to[line] = (line < split ? first : second) & mask;
        }
    }
}

// Pack a stretch of a panel whose lines each lie in one piece. Dealing the two halves of a square
// into each other four times transposes it, and compilers turn that into shuffles of vectors.
static void pack_square(Pair *to, word width, const uint16_t *digits, const word *lines) {
    _Static_assert(PANEL == 16 && STRETCH == 16, "four deals transpose a square of 16");
    enum { HALF = PANEL * STRETCH / 2 };
    int32_t squares[2][2 * HALF];
    for (word line = 0; line < PANEL; line++) {
        memcpy(squares[0] + line * STRETCH, digits + lines[line], STRETCH * sizeof(Pair));
        __builtin_prefetch(digits + lines[line] + 4 * STRETCH);
    }
    UNROLLED for (word deal = 0; deal < 4; deal++) for (word i = 0; i < HALF; i++) {
        squares[~deal & 1][2 * i] = squares[deal & 1][i];
        squares[~deal & 1][2 * i + 1] = squares[deal & 1][HALF + i];
    }
    for (word pair = 0; pair < STRETCH; pair++)
        memcpy(to + pair * width, squares[0] + pair * PANEL, PANEL * sizeof(Pair));
}

INLINE int is_one_piece(const word *terms) {
    word gaps = 0;
    for (word term = 0; term < 2 * STRETCH; term++) gaps |= terms[term] - terms[0] - term;
    return !gaps;
}

static void pack_panel(Pair *to, word width, const int16_t *from, const word *lines, word count,
                       const word *terms, word left, word pairs) {
    const uint16_t *digits = (const uint16_t *)from;
    word given = MAX(MIN(left, 2 * pairs), 0), split = first_run(lines, count), whole = given / 2;
    for (word pair = count < PANEL ? 0 : whole; pair < pairs; pair++)
        memset(to + pair * width, 0, PANEL * sizeof(Pair));
    const uint16_t *head = digits + lines[0], *tail = digits + lines[count - 1] - (count - 1);
    if (split == PANEL) return pack_runs(to, width, head, head, PANEL, terms, given);
    if (split) return pack_runs(to, width, head, tail, split, terms, given);
    if (count == PANEL && whole == STRETCH && is_one_piece(terms))
        return pack_square(to, width, digits + terms[0], lines);
    for (word pair = 0; pair < whole; pair++)
        if (terms[2 * pair + 1] != terms[2 * pair] + 1) whole = 0;
    for (word line = 0; line < count; line++) {
        const uint16_t *own = digits + lines[line];
        for (word pair = 0; pair < whole; pair++)
            to[pair * width + line] = *(const Pair *)(own + terms[2 * pair]);
        for (word term = 2 * whole; term < given; term += 2) {
            uint32_t odd = term + 1 < given ? own[terms[term + 1]] : 0;
            to[term / 2 * width + line] = own[terms[term]] | odd << 16;
        }
    }
}

// Pack `count` lines from `first` on, for `pairs` pairs from `first_pair` on.
static void pack_lines(const Run *run, const Factor *factor, const Sizes *sizes, Pair *to,
                       word group, word batch, word first, word count, word first_pair,
                       word pairs) {
    const int16_t *from =
        (int16_t *)resolve(run, factor->at, 0) + run->plan[factor->batches + batch];
    const word *lines = run->plan + factor->lines + first;
    for (word pair = 0; pair < pairs; pair += STRETCH) {
        word term = 2 * (first_pair + pair);
        for (word start = 0; start < count; start += group) {
            word width = MIN(group, rounded_up(count - start, PANEL));
            for (word line = start; line < start + width; line += PANEL)
                pack_panel(to + start * pairs + pair * width + line - start, width, from,
                           lines + line, MIN(PANEL, count - line), run->plan + factor->terms + term,
                           sizes->terms - term, MIN(STRETCH, pairs - pair));
        }
    }
}

INLINE void mark_carries_of(uint8_t *carries, const Pair *packed, word pairs, const word width) {
    int32_t used[GROUP] = {0}, added[GROUP];
    for (word quad = 0; quad < pairs / QUAD; quad++, packed += QUAD * width) {
        int32_t excess = 0;
#pragma omp simd reduction(| : excess)
        for (word line = 0; line < width; line++) {
            int32_t size = 0;
            for (word pair = 0; pair < QUAD; pair++) {
                int32_t both = packed[pair * width + line];
                size += __builtin_abs(both << 16 >> 16) + __builtin_abs(both >> 16);
            }
            added[line] = size;
            excess |= ROOM - used[line] - size;
        }
        carries[quad] = excess < 0;
        for (word line = 0; line < width; line++)
            used[line] = (used[line] & ~(excess >> 31)) + added[line];
    }
}

// Mark, for a packed group, each quad before which the lanes must carry.
static void mark_carries(uint8_t *carries, const Pair *packed, word pairs, word width) {
    if (width == GROUP) mark_carries_of(carries, packed, pairs, GROUP);
    else if (width == PANEL) mark_carries_of(carries, packed, pairs, PANEL);
    else mark_carries_of(carries, packed, pairs, 2 * PANEL);
}

// Find a group in a packed factor, and its carries.
static Pair *find_group(Pair *packed, const Sizes *sizes, word batch, word line,
                        uint8_t **carries) {
    word padded = rounded_up(sizes->lines, PANEL);
    word number = batch * blocks_of(sizes->lines, GROUP) + line / GROUP;
    *carries =
        (uint8_t *)(packed + sizes->batches * padded * sizes->pairs) + number * sizes->pairs / QUAD;
    return packed + (batch * padded + line) * sizes->pairs;
}

static void pack_task(const Run *run, const void *step, word task, word thread) {
    const Pack *pack = step;
    const Sizes *sizes = &pack->sizes;
    word blocks = blocks_of(sizes->lines, 2 * GROUP), batch = task / blocks;
    word first = task % blocks * 2 * GROUP, count = MIN(2 * GROUP, sizes->lines - first);
    uint8_t *carries;
    Pair *to = find_group(resolve(run, pack->result, thread), sizes, batch, first, &carries);
    pack_lines(run, &pack->source, sizes, to, pack->group, batch, first, count, 0, sizes->pairs);
    for (word line = 0; pack->group == GROUP && line < count; line += GROUP)
        mark_carries(carries + line / GROUP * sizes->pairs / QUAD, to + line * sizes->pairs,
                     sizes->pairs, MIN(GROUP, rounded_up(count - line, PANEL)));
}

void run_pack(const Run *run, const void *step) {
    const Pack *pack = step;
    word tasks = pack->sizes.batches * blocks_of(pack->sizes.lines, 2 * GROUP);
    share_tasks(run, pack, pack_task, tasks, MIN(run->threads, pack->most_threads));
}

// A tile is `ROWS` rows of one group of columns.
typedef struct {
    const int16_t *rows[ROWS];
    const word *offsets;
    const Pair *columns;
    const uint8_t *carries;
    word quads;
    float *result;  // If this is null, the sums stay in `high` and `low`.
    word stride;
    _Alignas(64) int32_t high[ROWS][GROUP], low[ROWS][GROUP];
} Tile;

#define EACH_HELD                                                                                  \
    UNROLLED for (word r = 0; r < HELD_ROWS; r++) UNROLLED for (word v = 0; v < vectors; v++)
#define HELD(array) (*(Integers *)&tile->array[row + r][column + v * WIDTH])

INLINE void multiply_held(Tile *tile, word row, word column, const word vectors, const word width) {
    Integers sums[HELD_ROWS][HELD_VECTORS];
    const int16_t *rows[HELD_ROWS];
    const Pair *columns = tile->columns + column;
    const word *offsets = tile->offsets;
    const uint8_t *carry = tile->carries, *end = carry + tile->quads;
    UNROLLED for (word r = 0; r < HELD_ROWS; r++) rows[r] = tile->rows[row + r];
    EACH_HELD HELD(high) = sums[r][v] = (Integers){0};
    for (; carry < end; carry++) {
        if (*carry) EACH_HELD {
                HELD(high) += sums[r][v] >> LOW_BITS;
                sums[r][v] &= LOW;
            }
        UNROLLED for (word pair = 0; pair < QUAD; pair++, columns += width) {
            word offset = *offsets++;
            EACH_HELD {
                Integers repeated = (Integers){0} + *(const Pair *)(rows[r] + offset);
                sums[r][v] = add_products(sums[r][v], repeated, ((const Integers *)columns)[v]);
            }
        }
    }
    float *result = tile->result;
    word stride = tile->stride;
    if (!result) EACH_HELD HELD(low) = sums[r][v];
    else EACH_HELD {
            // Each part has at most 24 bits, so only their sum rounds.
            Integers high = HELD(high) + (sums[r][v] >> LOW_BITS);
            Integers low = (high & 255) << LOW_BITS | (sums[r][v] & LOW);
            *(Floats *)(result + (row + r) * stride + column + v * WIDTH) =
                __builtin_convertvector(high >> 8, Floats) * 0x1p24f +
                __builtin_convertvector(low, Floats);
        }
}

INLINE void multiply_tile_of(Tile *tile, const word width) {
    const word vectors = MIN(HELD_VECTORS, width / WIDTH);
    for (word row = 0; row < ROWS; row += HELD_ROWS)
        for (word column = 0; column < width; column += vectors * WIDTH)
            multiply_held(tile, row, column, vectors, width);
}

__attribute__((noinline)) static void multiply_tile(Tile *tile, word width) {
    if (width == GROUP) multiply_tile_of(tile, GROUP);
    else if (width == PANEL) multiply_tile_of(tile, PANEL);
    else multiply_tile_of(tile, 2 * PANEL);
}

typedef struct {
    word batch, first_row, rows, first_column, columns, first_pair, pairs;
    word *partial;
} Block;

static void multiply_block(const Run *run, const Product *product, const Block *block,
                           word thread) {
    const Sizes *sizes = &product->sizes;
    const Factor *rows = &product->rows;
    const int16_t *digits =
        (int16_t *)resolve(run, rows->at, 0) + run->plan[rows->batches + block->batch];
    word pairs = block->pairs, stored_pairs = pairs, skipped = 0;
    uint8_t *carries;
    Pair *packed;
    if (product->is_packed) {
        packed = resolve(run, product->columns.at, 0);
        packed = find_group(packed, sizes, block->batch, block->first_column, &carries);
        stored_pairs = sizes->pairs, skipped = block->first_pair;
    } else {
        packed = resolve(run, product->block, thread);
        carries = (uint8_t *)(packed + rounded_up(block->columns, PANEL) * pairs);
        pack_lines(run, &product->columns, sizes, packed, GROUP, block->batch, block->first_column,
                   block->columns, block->first_pair, pairs);
        for (word line = 0; line < block->columns; line += GROUP)
            mark_carries(carries + line / GROUP * pairs / QUAD, packed + line * pairs, pairs,
                         MIN(GROUP, rounded_up(block->columns - line, PANEL)));
    }
    float *result = resolve(run, product->result, 0), edge[ROWS][GROUP];
    Tile tile;
    tile.offsets = run->plan + rows->terms + block->first_pair, tile.quads = pairs / QUAD;
    for (word row = block->first_row, end = row + block->rows; row < end; row += ROWS) {
        word height = MIN(ROWS, end - row);
        for (word r = 0; r < ROWS; r++)
            tile.rows[r] = digits + run->plan[rows->lines + row + MIN(r, height - 1)];
        for (word line = 0; line < block->columns; line += GROUP) {
            word count = MIN(GROUP, block->columns - line), width = rounded_up(count, PANEL);
            word place = (block->batch * product->row_count + row) * sizes->lines +
                         block->first_column + line;
            int is_full = height == ROWS && count == width;
            tile.columns = packed + line * stored_pairs + skipped * width;
            tile.carries = carries + (line / GROUP * stored_pairs + skipped) / QUAD;
            tile.result = block->partial ? NULL : is_full ? result + place : edge[0];
            tile.stride = is_full ? sizes->lines : GROUP;
            multiply_tile(&tile, width);
            for (word r = 0; r < height && tile.result != result + place;
                 r++, place += sizes->lines) {
                if (!block->partial) memcpy(result + place, edge[r], count * sizeof(float));
                else
                    for (word i = 0; i < count; i++)
                        block->partial[place + i] +=
                            ((word)tile.high[r][i] << LOW_BITS) + tile.low[r][i];
            }
        }
    }
}

static void product_task(const Run *run, const void *step, word task, word thread) {
    const Product *product = step;
    const Sizes *sizes = &product->sizes;
    word across = blocks_of(sizes->lines, product->block_columns);
    word down = blocks_of(product->row_count, product->block_rows), part = task % product->parts;
    Block block = {.batch = task / product->parts / across / down};
    block.first_column = task / product->parts % across * product->block_columns;
    block.first_row = task / product->parts / across % down * product->block_rows;
    block.columns = MIN(product->block_columns, sizes->lines - block.first_column);
    block.rows = MIN(product->block_rows, product->row_count - block.first_row);
    if (product->partial.base != NOWHERE)
        block.partial = (word *)resolve(run, product->partial, 0) +
                        part * sizes->batches * product->row_count * sizes->lines;
    word blocks = blocks_of(sizes->pairs, product->block_pairs);
    for (word number = blocks * part / product->parts;
         number < blocks * (part + 1) / product->parts; number++) {
        block.first_pair = number * product->block_pairs;
        block.pairs = MIN(product->block_pairs, sizes->pairs - block.first_pair);
        multiply_block(run, product, &block, thread);
    }
}

void run_product(const Run *run, const void *step) {
    const Product *product = step;
    const Sizes *sizes = &product->sizes;
    word size = sizes->batches * product->row_count * sizes->lines;
    word *partial = product->partial.base == NOWHERE ? NULL : resolve(run, product->partial, 0);
    word tasks = sizes->batches * blocks_of(sizes->lines, product->block_columns) *
                 blocks_of(product->row_count, product->block_rows) * product->parts;
    if (partial) memset(partial, 0, product->parts * size * sizeof(word));
    share_tasks(run, product, product_task, tasks, MIN(run->threads, product->most_threads));
    if (!partial) return;
    float *result = resolve(run, product->result, 0);
    for (word part = 1; part < product->parts; part++)
        for (word i = 0; i < size; i++) partial[i] += partial[part * size + i];
    for (word i = 0; i < size; i++) result[i] = (float)partial[i];
}
