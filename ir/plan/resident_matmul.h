/* The sizes for which Hopper's skinny GEMM keeps all its operands resident in shared memory, and its tiles
 * for them. Such a matmul is one wave of blocks, and its time is mostly latency. */
#ifndef TG_IR_PLAN_RESIDENT_MATMUL_H
#define TG_IR_PLAN_RESIDENT_MATMUL_H

#include "ir/expr/expr.h"
#include "ir/target/target.h"

/* A tile has ROW_PARTIAL_COLUMNS columns of each matmul. */
typedef struct {
    int rows; /* 0 if no tiling fits */
    int splits;
    int most_rows; /* of the matmul, that it takes */
} ResidentTiling;

/* The kernel has `matmuls` products of 16-bit floats with these sizes, which share their left operand. */
ResidentTiling matmul_resident_tiling(const Target *target, Expr rows, Expr columns, Expr k, int matmuls);

/* The same where the left operand is gathered, which no other form of the skinny GEMM takes. */
ResidentTiling patches_resident_tiling(const Target *target, Expr rows, Expr columns, Expr k, int matmuls);

#endif
