/* Rewrites a kernel over other variables. */
#ifndef TG_BACKEND_EMIT_REINDEX_H
#define TG_BACKEND_EMIT_REINDEX_H

#include "ir/plan/plan.h"

/* Gives the kernel with these extents, and with `position`, an expression over the new variables, in place of
 * the variable of `role`. */
const Kernel *kernel_reindex(Context *ctx, const Kernel *kernel, const Expr *extents, Role role,
                             Expr position);

/* Swaps a matmul kernel's rows and columns, so that it computes B^T A^T in place of A B. */
const Kernel *kernel_transposed(Context *ctx, const Kernel *kernel);

/* Makes matmuls of 8-bit floats multiply wider ones, which hold any scales. */
const Kernel *kernel_without_fp8(Context *ctx, const Kernel *kernel);

#endif
