/* The limits of the GEMM for tall, thin problems, which computes its left operand in registers. */
#ifndef TG_IR_PLAN_TALL_MATMUL_H
#define TG_IR_PLAN_TALL_MATMUL_H

#include "ir/plan/scalar.h"
#include "ir/target/target.h"

enum { TALL_MOST_K = 288 };

/* Whether that kernel can run a matmul of these extents, which are by role. */
bool matmul_is_tall(const Target *target, DType dtype, const Expr *extents);

/* Asks the same of a node, were its K as given. NULL stands for the node's own K. */
bool node_is_tall_matmul(Context *ctx, const Target *target, const Node *node, Expr k);

#endif
