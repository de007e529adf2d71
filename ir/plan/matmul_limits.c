#include "ir/plan/matmul_limits.h"

#include "ir/plan/stack.h"

enum { LEAST_TILE_SIDE = 64, MAX_COUNT = 1 << 30 /* of tiles, and along each axis */ };

/* In a shorter sum than BF16X6_LEAST_K, FMAs round less than the tensor cores do. */
enum { BF16X6_LEAST_K = 64, BF16X6_LEAST_SIDE = 32, BF16X6_LEAST_PRODUCTS = 1 << 24 };

bool matmul_suits_bf16x6(const Target *target, MatmulUse use, const Expr *sizes)
{
    double products = 1;
    for (Role role = ROLE_BATCH; role <= ROLE_K; role++)
        products *= (double)sizes[role]->max;
    return target->wgmma && use != MATMUL_OF_FFT && !target_allows_tf32(target, use) &&
           sizes[ROLE_K]->max >= BF16X6_LEAST_K && sizes[ROLE_ROW]->max >= BF16X6_LEAST_SIDE &&
           sizes[ROLE_COLUMN]->max >= BF16X6_LEAST_SIDE && products >= BF16X6_LEAST_PRODUCTS;
}

bool attention_suits_bf16x6(const Target *target, const Expr *sizes)
{
    double products = (double)(sizes[ROLE_K]->max + sizes[ROLE_COLUMN]->max) * (double)sizes[ROLE_KEY]->max *
                      (double)sizes[ROLE_ROW]->max * (double)sizes[ROLE_BATCH]->max;
    return target->wgmma && !target->uses_tf32 && 2 * sizes[ROLE_K]->max >= BF16X6_LEAST_SIDE &&
           sizes[ROLE_ROW]->max >= BF16X6_LEAST_SIDE && sizes[ROLE_KEY]->max >= BF16X6_LEAST_SIDE &&
           products >= BF16X6_LEAST_PRODUCTS;
}

bool kernel_is_bf16x6(const Target *target, const Kernel *kernel)
{
    int count = 0;
    bool suits = kernel->kind == KERNEL_MATMUL;
    VEC_EACH (s, kernel->scalars) {
        if ((*s)->kind != SCALAR_MATMUL)
            continue;
        count++;
        suits &= (*s)->operands[0]->dtype == DTYPE_F32 &&
                 matmul_suits_bf16x6(target, (MatmulUse)(*s)->number, kernel->extents);
    }
    return suits && count == 1;
}

bool matmul_makes_partials(const Target *target)
{
    return target->wgmma && target->has_tma;
}

/* TMA fetches an operand that is a plain matrix or a stack. Otherwise threads can gather it, but only on the
 * left. wgmma transposes only 16-bit elements. */
static bool can_be_fetched(Context *ctx, const Kernel *kernel, Scalar operand, Role outer, bool is_bf16x6)
{
    Expr k = kernel_var(ctx, kernel, ROLE_K);
    MatrixView view;
    MatrixStack stack;
    if (matrix_stack(ctx, operand, kernel_var(ctx, kernel, outer), k, &stack))
        return true;
    if (matrix_view(ctx, operand, kernel_var(ctx, kernel, outer), k, &view))
        return dtype_is_half(operand->dtype) || is_bf16x6 || !view.is_transposed;
    if (matrix_stack(ctx, operand, kernel_var(ctx, kernel, outer), k, &(MatrixStack){0}))
        return true;
    return outer == ROLE_ROW && !dtype_is_storage(operand->dtype) &&
           (matrix_gather(ctx, operand, k) || ((dtype_is_half(operand->dtype) || is_bf16x6) &&
                                               matrix_gather(ctx, operand, kernel_var(ctx, kernel, outer))));
}

Scalar kernel_ranged_matmul(const Kernel *kernel)
{
    VEC_EACH (s, kernel->scalars)
        if (matmul_is_ranged(*s))
            return *s;
    return NULL;
}

static bool has_wgmma_form(Context *ctx, const Kernel *kernel, bool is_bf16x6)
{
    ScalarList matmuls = kernel_find(ctx, kernel, SCALAR_MATMUL);
    if (!matmuls.count || matmuls.count > MAX_MATMULS)
        return false;
    VEC_EACH (matmul, matmuls)
        if (!can_be_fetched(ctx, kernel, (*matmul)->operands[0], ROLE_ROW, is_bf16x6) ||
            !can_be_fetched(ctx, kernel, (*matmul)->operands[1], ROLE_COLUMN, is_bf16x6))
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
    bool is_bf16x6 = kernel_is_bf16x6(target, kernel);
    VEC_EACH (s, kernel->scalars) {
        if ((*s)->kind != SCALAR_MATMUL)
            continue;
        DType dtype = (*s)->operands[0]->dtype;
        if (!dtype_is_half(dtype) && !is_bf16x6 && !dtype_is_storage(dtype) &&
            !(dtype == DTYPE_F32 && target_allows_tf32(target, (MatmulUse)(*s)->number)))
            return never;
    }
    if (!target->wgmma || !has_wgmma_form(ctx, kernel, is_bf16x6))
        return never;
    return expr_mul(ctx, expr_less(ctx, never, kernel->extents[ROLE_K]), kernel_counts_fit(ctx, kernel));
}
