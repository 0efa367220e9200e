// Find the positions that sort each row of a dense matrix.
#include <stdlib.h>

#include "kernels.h"

typedef struct {
    Address source, result, entries;
    word rows, length, is_float;
} Sort;

typedef struct {
    word key, position;
} Entry;

static int compare(const void *first, const void *second) {
    const Entry *a = first, *b = second;
    return a->key != b->key ? (a->key < b->key ? -1 : 1) : (a->position < b->position ? -1 : 1);
}

// Both zeros have one key, and NaN has the largest.
static word float_key(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return x != x ? INT64_MAX : bits < 0 ? -(word)(bits & INT32_MAX) : bits;
}

void run_sort(const Run *run, const void *step) {
    const Sort *sort = step;
    const float *floats = resolve(run, sort->source, 0);
    const word *integers = resolve(run, sort->source, 0);
    word *result = resolve(run, sort->result, 0);
    Entry *entries = resolve(run, sort->entries, 0);
    for (word start = 0; start < sort->rows * sort->length; start += sort->length) {
        for (word i = 0; i < sort->length; i++)
            entries[i] =
                (Entry){sort->is_float ? float_key(floats[start + i]) : integers[start + i], i};
        qsort(entries, sort->length, sizeof(Entry), compare);
        for (word i = 0; i < sort->length; i++) result[start + i] = entries[i].position;
    }
}
