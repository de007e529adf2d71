/* Recognizes the two ways in which a backward pass comes by the row statistics of a softmax: it works them
 * out again, or it is given them. */
#ifndef TG_PASSES_ATTENTION_STATISTICS_H
#define TG_PASSES_ATTENTION_STATISTICS_H

#include "passes/attention/match.h"

/* An attention keeps each row's shift, and the logarithm of the sum of its shifted scores' exponentials. */
enum { STATISTIC_COUNT = 2 };

typedef struct {
    const Tensor *powers; /* exp(scores - shift) */
    const Tensor *shift;
    const Tensor *matmul; /* what stands for the attention's own, or NULL */
} Repetition;

/* Whether `total`, which may be NULL, is the sum that `attend` divides by, down to what a masked row gives.
 */
bool repeats_statistics(Context *ctx, const Node *attend, const Tensor *total, Repetition *repetition);

/* Matches exp(scores - given[0] - given[1]), and returns the scores or NULL. Each of `given` has a value for
 * each row and is never -inf, so a hidden score weighs 0. The second may be NULL. */
Tensor *take_given_statistics(Context *ctx, const Node *exp, Tensor **given);

#endif
