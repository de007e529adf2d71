/* Recognizes a layer norm or an RMS norm in the left operand of a matmul, however it is written out. */
#ifndef TG_PASSES_NORMS_MATCH_H
#define TG_PASSES_NORMS_MATCH_H

#include "ir/graph/graph.h"

enum { MAX_GAINS = 2 };

/* The statistics of the rows of `x`. */
typedef struct {
    const Tensor *x;
    const Node *sum;     /* of x; NULL if nothing is centered */
    const Node *squares; /* the sum of the squares of `squared` */
    const Tensor *squared;
    bool squares_deviations; /* `squared` is x - mean, and otherwise x */
} Norm;

/* The operand is core * scale * gains + shift, but for roundings. The core is x, or x - mean. */
typedef struct {
    Norm norm;
    bool is_centered;
    const Tensor *scaled;           /* the first tensor on the way that depends on the scale */
    const Tensor *scale;            /* has an element for each row, and depends on Norm.squares */
    bool divides;                   /* by the scale */
    const Tensor *gains[MAX_GAINS]; /* each has an element for each column, as has the shift */
    int gain_count;
    const Tensor *shift; /* or NULL */
} Normalized;

bool match_normalized(Context *ctx, const Tensor *operand, Normalized *found);

/* If the tensor repeats one row in all its rows, returns that row. Otherwise it returns NULL. */
const Tensor *repeated_row(Context *ctx, const Tensor *tensor);

/* Whether the node is a view that leaves the rows as they are. */
bool keeps_rows(Context *ctx, const Node *node);

#endif
