/* Brings attention into the form that the GPU's kernels take, where only its operands are amiss.
 *
 * A head size that is no whole number of vectors, as MobileViT's 36, is padded with zeros. Queries and keys
 * that were only widened to f32, as GPT-J's are, stay narrow: their products are exact in f32 either way. */
#include "passes/attention/match.h"
#include "passes/simplify/simplify.h"

static const Tensor *before_views(const Tensor *tensor)
{
    while (node_is(tensor->node, FAMILY_VIEW))
        tensor = tensor->node->operands[0];
    return tensor;
}

bool is_widened_from(const Tensor *tensor, DType dtype)
{
    const Node *node = before_views(tensor)->node;
    return dtype_is_half(dtype) && tensor->type->dtype == DTYPE_F32 && node->prim == PRIM_CONVERT &&
           node->operands[0]->type->dtype == dtype;
}

Expr padded_head_size(Context *ctx, Expr size)
{
    return expr_scale(ctx, expr_ceil_div(ctx, size, expr_int(ctx, HEAD_MULTIPLE)), HEAD_MULTIPLE);
}

/* Gives the new form of `old` in `dtype`, which is its own or the one that it was widened from. */
static Tensor *narrowed(Rewriter *r, const Tensor *old, DType dtype)
{
    if (old->type->dtype == dtype)
        return rewrite_get(r, old);
    Tensor *source = narrowed(r, old->node->operands[0], dtype);
    return old->node->prim == PRIM_CONVERT ? source : rewrite_on(r, old->node, source);
}

static Tensor *padded(Graph *graph, Tensor *x)
{
    Expr size = padded_head_size(graph->ctx, size_from_end(x, 1));
    return size == size_from_end(x, 1) ? x : pad_last(graph, x, size, (Number){0});
}

static Tensor *fitted_scores(Rewriter *r, const Node *first, DType dtype)
{
    Tensor *query = padded(r->to, narrowed(r, first->operands[0], dtype));
    Tensor *keys = padded(r->to, transposed(r->to, narrowed(r, first->operands[1], dtype)));
    return BUILD(r->to, PRIM_MATMUL, arg_tensor(query), arg_tensor(transposed(r->to, keys)));
}

static Tensor *fitted_result(Rewriter *r, const Node *last)
{
    Tensor *values = padded(r->to, rewrite_get(r, last->operands[1]));
    Tensor *result =
        BUILD(r->to, PRIM_MATMUL, arg_tensor(rewrite_get(r, last->operands[0])), arg_tensor(values));
    return slice_of(r->to, result, result->type->shape.rank - 1, expr_int(r->ctx, 0),
                    size_from_end(last->results[0], 1));
}

/* By node id: for a matmul that is to change, the last matmul of its attention. */
static const Node **find_misfits(const Graph *graph, const Target *target)
{
    const Node **lasts = NEW_ARRAY(&graph->ctx->arena, const Node *, graph->nodes.count);
    const bool *is_fixed = find_fixed(graph);
    VEC_EACH (node, graph->nodes) {
        const Tensor *scores = match_unfitted_attention(graph->ctx, target, is_fixed, *node);
        if (!scores || lasts[scores->node->id])
            continue;
        const Tensor *query = scores->node->operands[0], *values = (*node)->operands[1];
        if (query->type->dtype != values->type->dtype || !is_head_size(target, size_from_end(query, 1)))
            lasts[scores->node->id] = *node;
        if (!is_head_size(target, size_from_end(values, 1)))
            lasts[(*node)->id] = *node;
    }
    return lasts;
}

void fit_attention(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state = (void *)find_misfits(r->from, r->data);
    const Node *last = ((const Node **)r->state)[node->id];
    if (!last)
        rewrite_copy(r, node);
    else
        rewrite_set(r, node->results[0],
                    last == node ? fitted_result(r, node)
                                 : fitted_scores(r, node, last->operands[1]->type->dtype));
}
