/* Moves the join of row partials into the matmuls whose epilogues need its results, as those after a folded
 * norm do. Each tile then joins the partials of its own rows, and the join's own kernel is left out. */
#include "ir/plan/matmul_limits.h"
#include "passes/fusion/merge.h"
#include "passes/fusion/partials.h"

enum { VECTOR_COLUMNS = 4 };

/* A tile of the quantized GEMM has the columns for a partial, unless two matmuls share them. */
bool grouper_can_work_on_rows(const Grouper *grouper, const Group *group, const Kernel *kernel)
{
    Context *ctx = grouper->ctx;
    const Target *target = &grouper->unit->target;
    const Node *matmul = group_root(group);
    if (matmul->prim == PRIM_FP8_MATMUL || !tensor_is_dequantized(matmul->operands[1]))
        return expr_is(kernel_takes_wgmma(ctx, target, kernel), 1);
    ScalarList partials = kernel_find(ctx, kernel, SCALAR_REDUCE);
    return matmul_makes_partials(target) && dtype_is_half(matmul->operands[0]->type->dtype) &&
           expr_is(kernel->extents[ROLE_BATCH], 1) &&
           kernel->extents[ROLE_COLUMN]->min >= ROW_PARTIAL_COLUMNS &&
           expr_is_multiple(kernel->extents[ROLE_COLUMN], VECTOR_COLUMNS) &&
           (!partials.count || (partials.items[0]->number <= ROW_PARTIAL_COLUMNS &&
                                kernel_find(ctx, kernel, SCALAR_MATMUL).count == 1));
}

static bool joins_row_partials(const Grouper *grouper, const Group *group)
{
    const Node *root = group_root(group);
    if (!root || !node_is(root, FAMILY_REDUCE) || group->epilogues.count || group->repeated.count)
        return false;
    Expr partials = size_from_end(root->operands[0], 1);
    bool reads_partials = false;
    VEC_EACH (read, group->reads)
        reads_partials |=
            row_partials_source(grouper->ctx, epilogue_source(*read), ROW_PARTIAL_COLUMNS) != NULL;
    return reads_partials && expr_is_constant(partials) && partials->constant <= MAX_JOINED_PARTIALS;
}

static void repeat_join(const Grouper *grouper, Group *host, const Group *join)
{
    Context *ctx = grouper->ctx;
    Group trial = *host;
    VEC_EACH (member, join->members)
        VEC_PUSH(&ctx->arena, trial.repeated, *member);
    KernelCandidate candidate;
    if (group_to_kernel(grouper->materialized, &trial, NULL, &candidate) &&
        grouper_can_work_on_rows(grouper, &trial, &candidate.kernel))
        *host = trial;
}

void grouper_fuse_row_totals(Grouper *grouper)
{
    VEC_EACH (item, grouper->groups) {
        Group *host = *item;
        if (!host || !group_root(host) || group_root(host)->prim != PRIM_MATMUL)
            continue;
        VEC_EACH (read, host->reads) {
            const Group *source = grouper->group_of[(*read)->id];
            if (source && !tensors_hold(host->repeated, *read) && joins_row_partials(grouper, source))
                repeat_join(grouper, host, source);
        }
    }
}
