/* Which concatenations of live weights are never made, since the matmul reads them as a stack
 * (ir/plan/stack.h). */
#ifndef TG_PASSES_WEIGHTS_STACK_H
#define TG_PASSES_WEIGHTS_STACK_H

#include "ir/graph/graph.h"
#include "ir/target/target.h"

/* Whether the right operand of the matmul could be one matrix of a stack. */
bool matmul_can_be_stacked(Context *ctx, const Target *target, const Node *matmul);

bool matmul_reads_stack(Context *ctx, const Target *target, const Node *matmul);

/* Whether the node is a concatenation that only such a matmul uses. */
bool node_is_stack(Context *ctx, const Target *target, const Node *node);

#endif
