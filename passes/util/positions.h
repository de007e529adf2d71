/* Finds the tensors that are mere arithmetic on positions, and so cost nothing. */
#ifndef TG_PASSES_UTIL_POSITIONS_H
#define TG_PASSES_UTIL_POSITIONS_H

#include "passes/util/indexing.h"

/* Whether computing the element reads any tensor from memory. */
bool tensor_reads_data(Context *ctx, const Tensor *tensor, const Index *index, Expr mask);

/* Gives the element as an index expression, or NULL if it is none or can fail. */
Expr tensor_as_index(Context *ctx, const Tensor *tensor, const Index *index);

/* Whether the node is a gather at positions that are known at compile time. If so, `positions` gives them in
 * terms of the variables of index_of_axes. */
bool gather_positions(Context *ctx, const Node *node, Shape *positions);

/* Whether the node pads, or is such a gather, as on the way from an image to its patches. */
bool node_makes_patches(Context *ctx, const Node *node);

/* The opposite of gather_positions: gathers a tensor of `shape` from x. */
Tensor *gather_at(Graph *graph, Tensor *x, const Shape *shape, const Index *positions);

#endif
