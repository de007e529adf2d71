/* The tall GEMM reads its left operand at any alignment, and can compute it. */
#ifndef TG_PASSES_LAYOUT_TALL_H
#define TG_PASSES_LAYOUT_TALL_H

#include "ir/target/target.h"
#include "passes/layout/operand.h"

/* Up to this K, reading an operand element by element is faster than a copy that aligns it. */
enum { TALL_MOST_UNALIGNED_K = 64 };

/* Whether the node is a matmul for that kernel, and nothing that another must take. */
bool matmul_runs_tall(Context *ctx, const Target *target, const Node *node);

/* Whether the matmul is faster without `storage`, which its left operand would need for another GEMM. */
bool matmul_computes_left(Context *ctx, const Target *target, const Node *node, const Storage *storage);

#endif
