/* The limits of the wgmma matmul kernel. It is the only one whose epilogue can reduce, so fusion asks before
 * it puts a reduction there. */
#ifndef TG_IR_PLAN_MATMUL_LIMITS_H
#define TG_IR_PLAN_MATMUL_LIMITS_H

#include "ir/plan/plan.h"
#include "ir/target/target.h"

enum {
    MAX_MATMULS = 2,       /* in one kernel */
    BF16X6_PRODUCTS = 6,   /* of bf16s, that stand for one of f32s */
    K_RANGE_MULTIPLE = 64, /* of both limits of a ranged matmul, unless one is the end of K */
    /* A row partial reduces a power of two of columns in this range. The last of a row may have fewer. */
    LEAST_PARTIAL_COLUMNS = 16,
    ROW_PARTIAL_COLUMNS = 64,
    MAX_JOINED_PARTIALS = 256, /* that an epilogue loads for the totals of one row */
    COLUMN_PARTIAL_ROWS = 16   /* that one column partial reduces: Store.partial_rows in a matmul */
};

/* Whether the target has a matmul kernel whose epilogue makes row and column partials. */
bool matmul_makes_partials(const Target *target);

/* Gives the condition on the dims under which TMA and Hopper's tile schedulers, which count in 32 bits, can
 * cover the domain of a matmul or an attention. */
Expr kernel_counts_fit(Context *ctx, const Kernel *kernel);

/* Whether a matmul of f32s is worth multiplying as BF16x6, on wgmma. `sizes` has the extents of its roles. */
bool matmul_suits_bf16x6(const Target *target, MatmulUse use, const Expr *sizes);

/* Whether an attention or a b2b matmul of f32s with those extents is worth that too. */
bool attention_suits_bf16x6(const Target *target, const Expr *sizes);

/* Whether the kernel's matmul is such a one. */
bool kernel_is_bf16x6(const Target *target, const Kernel *kernel);

/* Gives the condition under which the wgmma GEMM runs the kernel. The portable GEMM takes any other sizes. */
Expr kernel_takes_wgmma(Context *ctx, const Target *target, const Kernel *kernel);

/* Gives one of the kernel's ranged matmuls, which all have the same limits, or NULL. */
Scalar kernel_ranged_matmul(const Kernel *kernel);

#endif
