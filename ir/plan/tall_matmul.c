#include "ir/plan/tall_matmul.h"

/* Each block loads all of B, so it must have many rows to use it on. */
enum { LEAST_ROWS = 4096, MOST_RIGHT_ELEMENTS = 24 << 10, SIDE_MULTIPLE = 32 };

static int64_t rounded_side(Expr side)
{
    return (side->constant + SIDE_MULTIPLE - 1) / SIDE_MULTIPLE * SIDE_MULTIPLE;
}

bool matmul_is_tall(const Target *target, DType dtype, const Expr *extents)
{
    Expr k = extents[ROLE_K], columns = extents[ROLE_COLUMN];
    return target_has_mma_sync(target) && dtype_is_half(dtype) && extents[ROLE_ROW]->max >= LEAST_ROWS &&
           expr_is_constant(k) && expr_is_constant(columns) && k->constant > 0 &&
           k->constant <= TALL_MOST_K && columns->constant > 0 &&
           rounded_side(columns) <= MOST_RIGHT_ELEMENTS / rounded_side(k);
}

bool node_is_tall_matmul(Context *ctx, const Target *target, const Node *node, Expr k)
{
    if (node->prim != PRIM_MATMUL)
        return false;
    const Shape *a = &node->operands[0]->type->shape, *b = &node->operands[1]->type->shape;
    Expr extents[ROLE_COUNT] = {[ROLE_BATCH] = a->rank > 2 ? a->at[0] : expr_int(ctx, 1),
                                [ROLE_ROW] = a->at[a->rank - 2],
                                [ROLE_COLUMN] = b->at[b->rank - 1],
                                [ROLE_K] = k ? k : a->at[a->rank - 1]};
    return matmul_is_tall(target, node->operands[0]->type->dtype, extents);
}
