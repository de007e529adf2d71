#include "ir/plan/matmul_limits.h"

#include "ir/plan/stack.h"

enum { LEAST_TILE_SIDE = 64, MAX_COUNT = 1 << 30 /* of tiles, and along each axis */ };

bool matmul_makes_partials(const Target *target)
{
    return target->wgmma && target->has_tma;
}

/* TMA fetches an operand that is a plain matrix or a stack. Otherwise threads can gather it, but only on the
 * left. wgmma transposes only 16-bit elements. */
static bool can_be_fetched(Context *ctx, const Kernel *kernel, Scalar operand, Role outer)
{
    Expr k = kernel_var(ctx, kernel, ROLE_K);
    MatrixView view;
    MatrixStack stack;
    if (matrix_stack(ctx, operand, kernel_var(ctx, kernel, outer), k, &stack))
        return true;
    if (matrix_view(ctx, operand, kernel_var(ctx, kernel, outer), k, &view))
        return dtype_is_half(operand->dtype) || !view.is_transposed;
    if (matrix_stack(ctx, operand, kernel_var(ctx, kernel, outer), k, &(MatrixStack){0}))
        return true;
    return outer == ROLE_ROW && !dtype_is_storage(operand->dtype) &&
           (matrix_gather(ctx, operand, k) ||
            (dtype_is_half(operand->dtype) && matrix_gather(ctx, operand, kernel_var(ctx, kernel, outer))));
}

Scalar kernel_ranged_matmul(const Kernel *kernel)
{
    VEC_EACH (s, kernel->scalars)
        if (matmul_is_ranged(*s))
            return *s;
    return NULL;
}

static bool has_wgmma_form(Context *ctx, const Kernel *kernel)
{
    ScalarList matmuls = kernel_find(ctx, kernel, SCALAR_MATMUL);
    if (!matmuls.count || matmuls.count > MAX_MATMULS)
        return false;
    VEC_EACH (matmul, matmuls)
        if (!can_be_fetched(ctx, kernel, (*matmul)->operands[0], ROLE_ROW) ||
            !can_be_fetched(ctx, kernel, (*matmul)->operands[1], ROLE_COLUMN))
            return false;
    return true;
}

Expr kernel_counts_fit(Context *ctx, const Kernel *kernel)
{
    const Expr *extents = kernel->extents;
    Expr fits = expr_int(ctx, 1), tiles = extents[ROLE_BATCH], most = expr_int(ctx, MAX_COUNT);
    for (Role role = ROLE_ROW; role < ROLE_COUNT; role++)
        fits = expr_mul(ctx, fits, expr_less(ctx, extents[role], most));
    for (Role role = ROLE_ROW; role <= ROLE_COLUMN; role++)
        tiles = expr_mul(ctx, tiles, expr_ceil_div(ctx, extents[role], expr_int(ctx, LEAST_TILE_SIDE)));
    return expr_mul(ctx, fits, expr_less(ctx, tiles, most));
}

Expr kernel_takes_wgmma(Context *ctx, const Target *target, const Kernel *kernel)
{
    Expr never = expr_int(ctx, 0);
    VEC_EACH (s, kernel->scalars) {
        if ((*s)->kind != SCALAR_MATMUL)
            continue;
        DType dtype = (*s)->operands[0]->dtype;
        if (!dtype_is_half(dtype) && !dtype_is_storage(dtype) &&
            !(dtype == DTYPE_F32 && target_allows_tf32(target, (MatmulUse)(*s)->number)))
            return never;
    }
    if (!target->wgmma || !has_wgmma_form(ctx, kernel))
        return never;
    return expr_mul(ctx, expr_less(ctx, never, kernel->extents[ROLE_K]), kernel_counts_fit(ctx, kernel));
}
