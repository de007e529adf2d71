/* Slice epilogues: work on some of a GEMM's columns, such as rotating the keys of a packed projection and
 * writing them to a cache, joins the GEMM's kernel. Where it needs two columns, as a rotation does, the
 * kernel becomes two matmuls of half the columns each, so that both results meet in one thread. */
#include "ir/plan/matmul_limits.h"
#include "ir/plan/skinny_matmul.h"
#include "passes/fusion/merge.h"

/* A slice epilogue also runs on the columns beside its own, where no check may see what it makes of them. */
static bool checks_results(Context *ctx, const Kernel *kernel)
{
    ScalarWalk walk = {.ctx = ctx};
    VEC_EACH (check, kernel->checks)
        walk_scalar(&walk, *check);
    VEC_EACH (part, walk.found)
        if (scalar_is_root(*part))
            return true;
    return false;
}

static bool suits_gemm(const Grouper *grouper, const Group *trial, const Kernel *alone, const Kernel *fused)
{
    Context *ctx = grouper->ctx;
    const Target *target = &grouper->unit->target;
    VEC_EACH (store, fused->stores)
        if (store->combiner != PRIM_COPY || (store->index->has_value && target->is_deterministic))
            return false;
    if (fused->extents[ROLE_ROW]->max > SKINNY_ROWS && grouper_overloads_epilogue(grouper, trial, fused))
        return false;
    return kernel_find(ctx, fused, SCALAR_MATMUL).count <= MAX_MATMULS &&
           !kernel_find(ctx, fused, SCALAR_REDUCE).count && !checks_results(ctx, fused) &&
           (expr_is(kernel_takes_wgmma(ctx, target, alone), 0) ||
            !expr_is(kernel_takes_wgmma(ctx, target, fused), 0));
}

bool grouper_fits_slice(const Grouper *grouper, Group *trial, const Group *host, RowEpilogue epilogue,
                        Expr points)
{
    Context *ctx = grouper->ctx;
    Domain domain;
    KernelCandidate alone, fused;
    DType dtype = group_root(host)->operands[0]->type->dtype;
    if (!grouper->unit->target.is_gpu || !(dtype_is_half(dtype) || dtype_is_storage(dtype)) ||
        !group_domain(grouper->materialized, host, NULL, &domain) || !expr_is(domain.extents[ROLE_BATCH], 1))
        return false;
    Expr columns = domain.extents[ROLE_COLUMN], width = expr_exact_div(ctx, points, domain.extents[ROLE_ROW]);
    if (!width || !expr_is_constant(width) || !expr_is_constant(columns) ||
        epilogue.start + width->constant > columns->constant)
        return false;
    /* Merging has already decided on plain work over all the columns. */
    if ((width == columns && !trial->pair_distance && !group_root(epilogue.group)) ||
        grouper_last_old_use(grouper, epilogue.group) > host->position)
        return false;
    epilogue.columns = width->constant;
    VEC_PUSH(&ctx->arena, trial->epilogues, epilogue);
    int64_t period = trial->pair_distance ? 2 * trial->pair_distance : 1;
    VEC_EACH (each, trial->epilogues)
        if (each->start % period || each->columns % period)
            return false;
    return columns->constant % period == 0 && group_to_kernel(grouper->materialized, trial, NULL, &fused) &&
           group_to_kernel(grouper->materialized, host, NULL, &alone) &&
           suits_gemm(grouper, trial, &alone.kernel, &fused.kernel);
}
