/* A stack is several matrices in different buffers that a matmul reads as one operand, as if they had been
 * concatenated. Live weights of queries, keys and values feed one kernel in this way.
 *
 * A matmul whose columns are paired, as a rotation's halves are, has an operand for each side. Each takes
 * every other band of lines of a stack, which may then also be a single matrix. */
#ifndef TG_IR_PLAN_STACK_H
#define TG_IR_PLAN_STACK_H

#include "ir/plan/access.h"

enum {
    MAX_STACKED = 4,
    STACK_LINE_MULTIPLE = 32 /* of the lines of each matrix, so that TMA's boxes are not too small */
};

/* Matrix i is `loads[i]`, and has the operand's lines from `first[i]` up to `first[i + 1]`. */
typedef struct {
    int count;
    Scalar loads[MAX_STACKED];
    int64_t first[MAX_STACKED + 1];
    MatrixView view; /* of each matrix, which is K-major and has no batch axes */
    int64_t band;    /* unless 0, the operand takes this many lines of a matrix, skips as many, and so on */
} MatrixStack;

/* Whether `s` chooses by `outer` among loads of such matrices. `outer` and `k` are variables, or 0. */
bool matrix_stack(Context *ctx, Scalar s, Expr outer, Expr k, MatrixStack *stack);

#endif
