#include "passes/weights/stack.h"

#include "ir/plan/stack.h"
#include "passes/layout/tf32.h"
#include "passes/simplify/legalize.h"
#include "passes/util/match.h"

/* Gives the matrix whose transpose is the right operand, if the kernel would fetch that by TMA, and else
 * NULL. */
static const Tensor *fetched_matrix(Context *ctx, const Target *target, const Node *matmul)
{
    if (matmul->prim != PRIM_MATMUL || !target->wgmma || !target->has_tma)
        return NULL;
    const Tensor *right = matmul->operands[1];
    bool takes_wgmma = dtype_is_half(right->type->dtype) || matmul_takes_tf32_wgmma(target, matmul) ||
                       matmul_takes_bf16x6(ctx, target, matmul);
    return takes_wgmma && right->type->shape.rank == 2 && right->node->prim == PRIM_PERMUTE &&
                   arg_as_axis(right->node->args[1].items[0]) == 1 && !matmul_is_gemv(target, matmul) &&
                   !matmul_is_scores(matmul)
               ? right->node->operands[0]
               : NULL;
}

static bool is_stackable(Context *ctx, const Tensor *matrix)
{
    const Type *type = matrix->type;
    Expr lines = type->shape.at[0], length = type->shape.at[1];
    return matrix->node->kind == NODE_INPUT && type_is_contiguous(ctx, type) && lines->min > 0 &&
           length->min > 0 && expr_is_constant(lines) && expr_is_multiple(lines, STACK_LINE_MULTIPLE) &&
           expr_is_constant(length) &&
           expr_is_multiple(length, MATRIX_ALIGNMENT_BYTES / dtype_bytes(type->dtype));
}

bool matmul_can_be_stacked(Context *ctx, const Target *target, const Node *matmul)
{
    const Tensor *matrix = fetched_matrix(ctx, target, matmul);
    return matrix && is_stackable(ctx, matrix);
}

bool matmul_reads_stack(Context *ctx, const Target *target, const Node *matmul)
{
    const Tensor *whole = fetched_matrix(ctx, target, matmul);
    if (!whole || whole->node->prim != PRIM_CAT || !only_user(whole) || !only_user(matmul->operands[1]))
        return false;
    const Node *cat = whole->node;
    bool is_stack =
        arg_as_axis(cat->args[1]) == 0 && cat->operand_count > 1 && cat->operand_count <= MAX_STACKED;
    for (int i = 0; is_stack && i < cat->operand_count; i++)
        is_stack = is_stackable(ctx, cat->operands[i]);
    return is_stack;
}

bool node_is_stack(Context *ctx, const Target *target, const Node *node)
{
    const Node *view = node->prim == PRIM_CAT ? only_user(node->results[0]) : NULL;
    const Node *user = view && view->prim == PRIM_PERMUTE ? only_user(view->results[0]) : NULL;
    return user && matmul_reads_stack(ctx, target, user) && user->operands[1] == view->results[0];
}
