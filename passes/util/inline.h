/* Turns an element of a tensor into a scalar, by inlining the nodes that compute it. */
#ifndef TG_PASSES_UTIL_INLINE_H
#define TG_PASSES_UTIL_INLINE_H

#include "ir/plan/plan.h"
#include "passes/util/indexing.h"

typedef struct Inliner Inliner;
typedef VEC(const Node *) SourceList;

struct Inliner {
    Context *ctx;
    /* Gives the element of a tensor that is not to be inlined, and NULL for the others. */
    Scalar (*fetch)(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask);
    ScalarList checks;
    SourceList checkers; /* the node that asks for each check */
    SourceList nodes;    /* that compute something, perhaps more than once each */
    Map origins;         /* becomes Kernel.origins */
    Map numbered;        /* from a check without a number to the one in `checks` */
    Map done;            /* the elements that it has inlined */
};

/* The index need be in range only where `mask` is 1. */
Scalar inline_tensor(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask);

/* The element of the first operand that a gather or a scatter names at `index`. Multiplies `*valid` by the
 * condition under which it exists. */
Index inline_indices(Inliner *inliner, const Node *node, const Index *index, Expr mask, Expr *valid);

void inline_note_source(Inliner *inliner, const Node *node);

/* An element of argument `number`. */
Scalar inline_load(Context *ctx, int number, const Type *layout, const Index *index, Expr mask);

#endif
