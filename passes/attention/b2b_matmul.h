/* A softmax that repeats that of an attention, and the back-to-back matmuls that take the place of the
 * matmuls that it feeds. */
#ifndef TG_PASSES_ATTENTION_B2B_MATMUL_H
#define TG_PASSES_ATTENTION_B2B_MATMUL_H

#include "passes/attention/statistics.h"

/* The tensors that follow from a start by elementwise steps and transpositions, up to the matmuls that are
 * their sinks. An exit is one of them that has some other use, as the gradient of a learned bias does. */
typedef struct {
    const Target *target;
    Map inside; /* from a tensor to its Sides */
    VEC(const Tensor *) tensors;
    VEC(const Node *) sinks;
    VEC(const Tensor *) exits;
} Flow;

typedef struct {
    Expr rows, columns;
    bool is_transposed;
} Sides;

typedef struct {
    const Node *attend; /* whose softmax it repeats, or NULL if its statistics are `given` */
    Tensor *given[STATISTIC_COUNT];
    Tensor *scores;
    const Tensor *matmul; /* that the scores follow from */
    const Tensor *weights;
    const Tensor *repeated; /* that matmul, as the weights' own scores have it */
    const Tensor *other;    /* a second matmul that the sinks' operands are made of, or NULL */
    Flow flow;              /* from `weights` and `other` */
    Map scored;             /* what follows from the matmul, or from its repetition */
} Softmax;

/* Whether the flow reaches the sink as its right operand. */
static inline bool is_on_right(const Flow *flow, const Node *sink)
{
    return !map_get(&flow->inside, sink->operands[0]);
}

/* Builds the prim.b2b_matmul that replaces a sink. Any attention must have been rewritten to keep its
 * statistics. */
Tensor *b2b_matmul_for(Rewriter *r, const Softmax *softmax, const Node *sink);

/* Builds an exit from the statistics and from matmuls of its own, which leaves the b2b_matmuls theirs. */
Tensor *scores_for_exit(Rewriter *r, const Softmax *softmax, const Tensor *exit);

#endif
