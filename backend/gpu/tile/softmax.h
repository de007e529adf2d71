/* The online softmax (Milakov and Gimelshein, 2018), on tiles in registers. For each block of keys:
 *
 *   new_max = max(row_max, max of the scores)
 *   row_sum, acc *= exp(row_max - new_max);  row_max = new_max
 *   probs = exp(scores - row_max);  row_sum += sum of the probs
 *
 * The caller then adds probs * V to acc. */
#ifndef TG_BACKEND_GPU_TILE_SOFTMAX_H
#define TG_BACKEND_GPU_TILE_SOFTMAX_H

#include "backend/gpu/tile/layout.h"

enum { MAX_THREAD_ROWS = 8 };

typedef struct {
    Emitter *e;
    const RegTile *scores, *probs, *acc; /* all with the same rows; the first two with one layout */
    double scale;                        /* unless this is 0, the scores still lack it as a factor */
    /* One FMA scales and shifts the scores, and row_max is kept scaled. Other scores may be as large as a
     * float can be, so they are shifted first. */
    bool scales_first;
    /* After the first block, row_max rises only if the probs would else grow too large, as in
     * FlashAttention-4. Most blocks then cost just the exponentials. */
    bool is_lazy;
    Variable row_max[MAX_THREAD_ROWS], row_sum[MAX_THREAD_ROWS]; /* the sums are each lane's own */
} Softmax;

/* The softmax of some of a row's keys. Both sums are relative to `max`. */
typedef struct {
    Value max, sum, acc;
} SoftmaxPart;

/* Starts a tile of rows. */
void softmax_begin(Softmax *s);

/* Turns a block's scores into probs. Only a lazy softmax needs `is_first`. */
void softmax_step(const Softmax *s, Value is_first);

/* Gives the max and the sum of one of a thread's rows, over the lanes that share it. */
SoftmaxPart softmax_row(const Softmax *s, int row);

/* Multiplies each of a thread's rows of acc by its factor. */
void softmax_scale_acc(const Softmax *s, const Value *factors);

/* Joins parts that have different keys, as flash-decoding does. */
SoftmaxPart softmax_merge(Gen *g, const SoftmaxPart *parts, int count);

#endif
