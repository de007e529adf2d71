#include "passes/layout/tall.h"

#include "ir/plan/tall_matmul.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

bool matmul_runs_tall(Context *ctx, const Target *target, const Node *node)
{
    return node_is_tall_matmul(ctx, target, node, NULL) && !matmul_is_scores(node) &&
           !tensor_is_dequantized(node->operands[1]);
}

/* Whether `tensor`, which is made from `source` by views and gathers, is its only use and is no larger. */
static bool is_only_viewed(Context *ctx, const Tensor *tensor, const Tensor *source)
{
    if (shape_elements(ctx, &tensor->type->shape) != shape_elements(ctx, &source->type->shape))
        return false;
    while (tensor != source && only_user(tensor))
        tensor = tensor->node->operands[0];
    return tensor == source && only_user(source);
}

/* As in squeeze-and-excitation, one step joins something small to a tensor that is in memory for another
 * user, and that lies as the matmul wants it. */
static bool is_scaled_in_place(const Storage *storage)
{
    const Tensor *tensor = storage->base;
    const Node *node = tensor->node;
    if (storage->is_base_stored || storage->stored != tensor ||
        (node->prim != PRIM_MUL && node->prim != PRIM_ADD))
        return false;
    for (int i = 0; i < node->operand_count; i++) {
        const Tensor *large = node->operands[i];
        if (node->operands[1 - i]->node->prim == PRIM_BROADCAST && large->users.count > 1 &&
            shape_equal(&large->type->strides, &storage->layout->strides))
            return true;
    }
    return false;
}

static bool stores_patches(Context *ctx, const Tensor *operand, const Storage *storage)
{
    for (const Tensor *tensor = storage->stored; tensor != storage->base; tensor = tensor->node->operands[0])
        if (tensor->node->prim == PRIM_GATHER && node_makes_patches(ctx, tensor->node))
            return is_only_viewed(ctx, operand, tensor);
    return false;
}

bool matmul_computes_left(Context *ctx, const Target *target, const Node *node, const Storage *storage)
{
    const Tensor *left = node->operands[0];
    if (!storage->layout || !matmul_runs_tall(ctx, target, node))
        return false;
    return stores_patches(ctx, left, storage) ||
           (storage->is_base_stored && size_from_end(left, 1)->max <= TALL_MOST_UNALIGNED_K) ||
           (is_only_viewed(ctx, left, storage->base) && is_scaled_in_place(storage));
}
