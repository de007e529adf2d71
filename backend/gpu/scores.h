/* What every attention kernel needs to know of the scores. */
#ifndef TG_BACKEND_GPU_SCORES_H
#define TG_BACKEND_GPU_SCORES_H

#include "backend/emit/emit.h"

typedef struct {
    Scalar result, score, product;
    Scalar query, key, value;
} Attention;

Attention attention_of(Context *ctx, const Kernel *kernel);

typedef struct {
    Value first, end; /* i32s; the range may be empty or reversed */
} KeyRange;

/* Outside this range, each of `rows` rows from `first_row` has only scores that a mask makes -inf, or weights
 * 0, as a causal one or a window does. A whole warp calls it, with a point that gives the batch. */
KeyRange visible_keys(Emitter *e, Point batch, Value first_row, int rows);

/* e^(score - top), which is 0 for a score of -inf even if that is the top. */
Value softmax_weight(Gen *g, Value score, Value top);

/* What a row's weighted sum is multiplied by, given the sum of its weights. */
Value softmax_scale(Gen *g, const Attention *attention, Value total);

/* Makes the stores by row, if the kernel keeps statistics. The four lanes that share the row call it. */
void store_statistics(Emitter *e, Point row, Value top, Value total);

#endif
