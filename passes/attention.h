/* What the passes that find attention and its gradient both look for. */
#ifndef TG_PASSES_ATTENTION_H
#define TG_PASSES_ATTENTION_H

#include "passes/match.h"

bool is_head_size(Expr size);
bool is_float_constant(const Tensor *tensor, double wanted);
bool is_elementwise(Context *ctx, const Node *node);

/* If `tensor` repeats one value along each row of `keys` elements: those values. */
Tensor *row_values(Context *ctx, Tensor *tensor, Expr keys);

/* Whether `values`, which may be NULL, is that reduction of each row of `rows`. */
bool reduces_rows(Context *ctx, const Tensor *values, Prim prim, Tensor *rows);

/* Whether all that depends on `from` goes through `end`. `seen` gains the tensors before `end`. */
bool ends_in(Context *ctx, const Tensor *from, const Tensor *end, bool must_be_elementwise, Map *seen);

#endif
