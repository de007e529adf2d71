#include "backend/gpu/gpu.h"

#include "backend/emit/reindex.h"
#include "backend/gpu/matmul/side_work.h"
#include "ir/plan/matmul_limits.h"

static void lower_pointwise(Lowering *lowering)
{
    if (scatter_needs_order(lowering))
        gpu_ordered_scatter(lowering);
    else if (!gpu_blocked_scatter(lowering) && !gpu_transpose(lowering))
        gpu_pointwise(lowering);
}

static void lower_reduce(Lowering *lowering)
{
    bool has_runs = false;
    VEC_EACH (store, lowering->kernel->stores)
        has_runs |= store->partial_rows != 0;
    if (has_runs)
        gpu_column_partials(lowering);
    else if (!(target_has_mma_sync(&lowering->target) && gpu_quantized_gemv(lowering)) &&
             !gpu_stencil(lowering))
        gpu_reduce(lowering);
}

static void lower_wgmma_matmul(Lowering *lowering, Expr serves)
{
    Context *ctx = lowering->ctx;
    int skinny_rows = gpu_skinny_matmul(lowering, serves);
    if (skinny_rows)
        serves = expr_mul(ctx, serves,
                          expr_less(ctx, expr_int(ctx, skinny_rows), lowering->kernel->extents[ROLE_ROW]));
    if (!expr_is(serves, 0))
        gpu_sm90_matmul(lowering, serves);
}

static void lower_matmul(Lowering *lowering)
{
    if (kernel_has_side_work(lowering->kernel)) {
        gpu_sm90_matmul(lowering, expr_int(lowering->ctx, 1));
        return;
    }
    if (target_has_mma_sync(&lowering->target) && gpu_quantized_matmul(lowering))
        return;
    if (gpu_tall_matmul(lowering))
        return;
    Expr on_wgmma = kernel_takes_wgmma(lowering->ctx, &lowering->target, lowering->kernel);
    if (!expr_is(on_wgmma, 1)) {
        const Kernel *kernel = lowering->kernel;
        lowering->kernel = kernel_without_fp8(lowering->ctx, kernel);
        if (!expr_is(on_wgmma, 0) || !gpu_sm80_matmul(lowering))
            gpu_portable_matmul(lowering, expr_not(lowering->ctx, on_wgmma));
        lowering->kernel = kernel;
    }
    if (!expr_is(on_wgmma, 0))
        lower_wgmma_matmul(lowering, on_wgmma);
}

/* With dynamic rows, both the kernel for few and the one for many may get a launch. */
static void lower_attention(Lowering *lowering)
{
    Expr is_decode = attention_is_decode(lowering), is_prefill = expr_not(lowering->ctx, is_decode);
    if (!expr_is(is_decode, 0))
        gpu_decode_attention(lowering, is_decode);
    Expr fits = kernel_counts_fit(lowering->ctx, lowering->kernel),
         serves = expr_mul(lowering->ctx, is_prefill, fits);
    if (!expr_is(serves, 0) &&
        (gpu_sm90_attention(lowering, serves) || gpu_sm90_f32_attention(lowering, serves)))
        is_prefill = expr_mul(lowering->ctx, is_prefill, expr_not(lowering->ctx, fits));
    if (!expr_is(is_prefill, 0))
        gpu_sm80_attention(lowering, is_prefill);
}

void gpu_lower(Lowering *lowering)
{
    static void (*const SKELETONS[])(Lowering *) = {[KERNEL_POINTWISE] = lower_pointwise,
                                                    [KERNEL_REDUCE] = lower_reduce,
                                                    [KERNEL_SCAN] = gpu_scan,
                                                    [KERNEL_RECURRENCE] = gpu_recurrence,
                                                    [KERNEL_SORT] = gpu_sort,
                                                    [KERNEL_MATMUL] = lower_matmul,
                                                    [KERNEL_ATTENTION] = lower_attention,
                                                    [KERNEL_B2B_MATMUL] = lower_attention};
    SKELETONS[lowering->kernel->kind](lowering);
}
