/* What the passes that find attention and its gradient both look for. */
#ifndef TG_PASSES_ATTENTION_MATCH_H
#define TG_PASSES_ATTENTION_MATCH_H

#include "ir/target/target.h"
#include "passes/util/match.h"

enum { HEAD_MULTIPLE = 8 };

bool is_head_size(const Target *target, Expr size);
bool has_keys(Expr rows, Expr keys); /* whenever it has rows */
bool is_attention_type(DType dtype);
bool is_float_constant(const Tensor *tensor, double wanted);
bool is_elementwise(Context *ctx, const Node *node);

/* If `tensor` repeats one value along each row of `keys` elements: those values. */
Tensor *row_values(Context *ctx, Tensor *tensor, Expr keys);

/* Whether `values`, which may be NULL, is that reduction of each row of `rows`. */
bool reduces_rows(Context *ctx, const Tensor *values, Prim prim, Tensor *rows);

/* The sum along each row of weights * matmul, where the matmul is matmul(gradient, values^T). `last` is
 * matmul(weights, values). Each is NULL if the graph lacks it. */
typedef struct {
    const Node *sum, *matmul, *last;
} RowDot;

RowDot find_row_dot(Context *ctx, const Tensor *weights);

/* A hook that adds the `last` of a RowDot that has none, as in a backward pass on its own. Nothing uses it.
 */
void supply_last_matmul(Rewriter *r, const Node *node);

Tensor *row_dot_of_results(Rewriter *r, const RowDot *dot);

/* Builds the scores again, from a new `*matmul` that nothing else uses. NULL unless they are an elementwise
 * function of the old one. */
Tensor *repeat_scores(Rewriter *r, const Tensor *scores, const Tensor *old, Tensor **matmul);

/* Gives the first matmul of the attention that would end in `last` once fit_attention had run, or NULL. */
const Tensor *match_unfitted_attention(Context *ctx, const Target *target, const bool *is_fixed,
                                       const Node *last);

/* A hook that pads heads and narrows queries and keys. Its data is the target. */
void fit_attention(Rewriter *r, const Node *node);
Expr padded_head_size(Context *ctx, Expr size);
bool is_widened_from(const Tensor *tensor, DType dtype); /* past any views */

/* For these two, the module must have no dead nodes. */
void bound_padding_masks(Module *module);
void move_scales_to_scores(Module *module);

#endif
