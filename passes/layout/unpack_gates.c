/* Makes two matmuls of one whose halves are then combined element by element, as a packed gate and up
 * projection are. One kernel computes both for the same tile, so the gating joins its epilogue and the halves
 * never go to memory. The halves of the weights are read where they lie. */
#include "passes/passes.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"

enum { COLUMN_MULTIPLE = 8 /* keeps the second half aligned */, MAX_STEPS = 16 };

static bool keeps_columns(const Node *node)
{
    if (node->prim == PRIM_RESHAPE)
        return node->operands[0]->type->shape.rank &&
               size_from_end(node->operands[0], 1) == size_from_end(node->results[0], 1);
    return node_is(node, FAMILY_POINTWISE) && node->prim != PRIM_COPY && node->prim != PRIM_LAYOUT &&
           node->prim != PRIM_CHECK;
}

/* Whether the tensor follows column by column from a matmul on the tensor cores, which nothing else uses. */
static bool follows_matmul(const Target *target, const Tensor *tensor, int steps)
{
    const Node *node = tensor->node;
    if (node_is_matmul(node))
        return (dtype_is_half(node->operands[0]->type->dtype) || node->prim == PRIM_FP8_MATMUL) &&
               !matmul_is_gemv(target, node) && !matmul_is_scores(node) &&
               (target_has_mma_sync(target) || !tensor_is_dequantized(node->operands[1]));
    for (int i = 0; i < node->operand_count && steps && keeps_columns(node); i++)
        if (only_user(node->operands[i]) && follows_matmul(target, node->operands[i], steps - 1))
            return true;
    return false;
}

static bool is_half(Context *ctx, const Node *slice, int number)
{
    const Tensor *whole = slice->operands[0];
    if (slice->prim != PRIM_SLICE || arg_as_axis(slice->args[1]) != whole->type->shape.rank - 1)
        return false;
    Expr length = slice->args[3].size;
    return expr_scale(ctx, length, 2) == size_from_end(whole, 1) &&
           expr_is_multiple(length, COLUMN_MULTIPLE) &&
           slice->args[2].size == expr_scale(ctx, length, number) && expr_is(slice->args[4].size, 1);
}

/* Follows the tensor's first users for as long as they are pointwise. */
static const Tensor *end_of_pointwise(const Tensor *tensor)
{
    for (int i = 0; i < MAX_STEPS && tensor->users.count && node_is(tensor->users.items[0], FAMILY_POINTWISE);
         i++)
        tensor = tensor->users.items[0]->results[0];
    return tensor;
}

static bool is_gated(Context *ctx, const Target *target, const Tensor *whole)
{
    if (whole->users.count != 2)
        return false;
    const Node *a = whole->users.items[0], *b = whole->users.items[1];
    return ((is_half(ctx, a, 0) && is_half(ctx, b, 1)) || (is_half(ctx, a, 1) && is_half(ctx, b, 0))) &&
           end_of_pointwise(a->results[0]) == end_of_pointwise(b->results[0]) &&
           follows_matmul(target, whole, MAX_STEPS);
}

static Tensor *sliced(Rewriter *r, const Tensor *old, const Node *slice)
{
    Tensor *whole = rewrite_get(r, old);
    return slice_of(r->to, whole, whole->type->shape.rank - 1, slice->args[2].size, slice->args[3].size);
}

/* Computes the columns of `old` that the slice takes, and no others. */
static Tensor *half_of(Rewriter *r, const Tensor *old, const Node *slice)
{
    const Node *node = old->node;
    if (!follows_matmul(r->data, old, MAX_STEPS))
        return sliced(r, old, slice);
    Arg *args = arena_copy(&r->ctx->arena, rewrite_args(r, node), node->arg_count * sizeof(Arg));
    if (node_is_matmul(node))
        args[1].tensor = sliced(r, node->operands[1], slice);
    if (node->prim == PRIM_FP8_MATMUL && args[2].count)
        args[2] = arg_tensors(r->ctx,
                              (Tensor *[]){args[2].items[0].tensor, sliced(r, node->operands[3], slice)}, 2);
    for (int i = 0; i < node->operand_count && !node_is_matmul(node); i++)
        args[i].tensor = (only_user(node->operands[i]) ? half_of : sliced)(r, node->operands[i], slice);
    if (node->prim == PRIM_RESHAPE) {
        Shape shape = old->type->shape;
        shape.at[shape.rank - 1] = slice->args[3].size;
        args[1] = arg_shape(r->ctx, &shape);
    }
    const Frame *outer = r->ctx->frame;
    r->ctx->frame = &(Frame){.loc = node->loc};
    Tensor *half = build_primitive(r->to, node->prim, args, node->arg_count)->results[0];
    r->ctx->frame = outer;
    return half;
}

static void copy_or_unpack(Rewriter *r, const Node *node)
{
    if (node->prim == PRIM_SLICE && is_gated(r->ctx, r->data, node->operands[0]))
        rewrite_set(r, node->results[0], half_of(r, node->operands[0], node));
    else
        rewrite_copy(r, node);
}

void pass_unpack_gates(Unit *unit)
{
    if (unit->target.is_gpu)
        rewrite_module(unit->module, copy_or_unpack, &unit->target);
}
