/* The sizes that Hopper's skinny GEMM takes, for the passes that prepare for it. */
#ifndef TG_IR_PLAN_SKINNY_MATMUL_H
#define TG_IR_PLAN_SKINNY_MATMUL_H

#include "ir/expr/expr.h"
#include "ir/target/target.h"

enum { SKINNY_ROWS = 64, LEAST_SKINNY_WEIGHTS = 1 << 18 };

/* Whether it takes a single matmul of 16-bit floats, at least when that has its fewest rows. */
static inline bool matmul_is_skinny(const Target *target, Expr rows, Expr columns, Expr k)
{
    return target->wgmma && rows->min <= SKINNY_ROWS &&
           (double)columns->min * (double)k->min >= LEAST_SKINNY_WEIGHTS;
}

#endif
