/* What the GPU's kernels for attention and for chains share. */
#ifndef TG_BACKEND_GPU_SCORES_H
#define TG_BACKEND_GPU_SCORES_H

#include "backend/emit/attention.h"

/* As i32s, the keys that any of `rows` rows from `first_row` may see. A whole warp calls it, with a point
 * that gives the batch. */
KeyRange visible_keys(Emitter *e, Point batch, Value first_row, int rows);

/* Combines the lanes whose numbers differ in the bits from `first_mask` up to `lanes`. */
Value across_lanes(Gen *g, Op op, Value value, int first_mask, int lanes);

/* Whether a chain's values are also the right operand of one of its products. */
bool is_same_matrix(Context *ctx, const Kernel *kernel, Scalar values, Scalar right);

#endif
