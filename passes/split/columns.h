/* Recognizes the reductions down the columns of a matmul, such as batch norm's statistics after a
 * convolution, and the sums of its gradient. */
#ifndef TG_PASSES_SPLIT_COLUMNS_H
#define TG_PASSES_SPLIT_COLUMNS_H

#include "passes/util/epilogues.h"
#include "passes/util/indexing.h"

/* Whether `x` lies in a matmul's epilogue, with the `reduced` axes running through the matmul's rows and the
 * others through its columns. Its axes may have been permuted, as an image's are. */
bool runs_down_columns(Context *ctx, const Origin *origins, const Tensor *x, const Axes *reduced);

/* This is sum((x - center)^2), where `center` has an element for each sum. */
typedef struct {
    Tensor *x, *center;
    bool is_widened; /* x is a 16-bit float in f32 */
} Deviations;

/* `x` is NULL for any other node. */
Deviations match_deviations(const Node *node);

/* Gives that sum in f32, from the sums of x and of its squares in f64. x must be widened. */
Tensor *deviations_from_sums(Graph *graph, Tensor *sums, Tensor *squares, Tensor *center, Expr count);

#endif
