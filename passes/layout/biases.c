/* A bias or a mask that several heads or samples share is read once for each. So unless its rows already lie
 * whole and aligned in memory, it is stored that way first, as is one that is looked up in a table. */
#include "passes/layout/biases.h"

#include "ir/plan/access.h"
#include "passes/attention/match.h"
#include "passes/simplify/simplify.h"
#include "passes/util/inline.h"
#include "passes/util/match.h"

/* `found` leads from each broadcast over the scores to their attention. */
static void find_broadcasts(Context *ctx, const Node *attend, const Tensor *tensor, Map *found)
{
    const Node *node = tensor->node;
    if (map_get(found, node) || !(is_elementwise(ctx, node) || node->prim == PRIM_BROADCAST))
        return;
    map_put(&ctx->arena, found, node, attend);
    for (int i = 0; i < node->operand_count; i++)
        find_broadcasts(ctx, attend, node->operands[i], found);
}

static Scalar fetch_stored(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask)
{
    const Node *node = tensor->node;
    bool is_stored = node->kind != NODE_PRIMITIVE || node->prim == PRIM_LAYOUT || node_is_root(node);
    return is_stored ? inline_load(inliner->ctx, 0, tensor->type, index, mask) : NULL;
}

/* Whether it has an element in memory for each row and key that the kernel could not copy in tiles. */
static bool reads_badly(Context *ctx, const Tensor *bias, bool wants_halves)
{
    const Shape *shape = &bias->type->shape;
    Index index = index_of_axes(ctx, shape);
    for (int axis = 0; axis < shape->rank - 2; axis++)
        index.at[axis] = expr_int(ctx, 0);
    Expr row = index.at[shape->rank - 2] = expr_var(ctx, ROLE_ROW, size_from_end(bias, 2));
    Expr key = index.at[shape->rank - 1] = expr_var(ctx, ROLE_KEY, size_from_end(bias, 1));
    Inliner inliner = {.ctx = ctx, .fetch = fetch_stored};
    ScalarList parts = scalar_parts(ctx, inline_tensor(&inliner, bias, &index, expr_int(ctx, 1)), false);
    uint64_t both = ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_KEY);
    VEC_EACH (s, parts) {
        MatrixView view;
        if ((*s)->kind == SCALAR_LOAD && ((*s)->roles & both) == both &&
            (!matrix_view(ctx, *s, row, key, &view) || view.is_transposed ||
             (wants_halves && !dtype_is_half((*s)->dtype))))
            return true;
    }
    return false;
}

Tensor *in_aligned_rows(Graph *graph, Tensor *bias)
{
    Context *ctx = graph->ctx;
    const Type *type = bias->type;
    int multiple = MATRIX_ALIGNMENT_BYTES / dtype_bytes(type->dtype);
    Shape padded = type->shape;
    Expr *keys = &padded.at[padded.rank - 1];
    *keys = expr_scale(ctx, expr_ceil_div(ctx, *keys, expr_int(ctx, multiple)), multiple);
    const Shape *strides = &type_contiguous(ctx, type->dtype, &padded)->strides;
    return laid_out(graph, bias, type_strided(ctx, type->dtype, &type->shape, strides));
}

/* Hopper's kernel copies only 16-bit tiles, so a mask becomes zeros and ones for it. */
static Tensor *stored_bias(Rewriter *r, const Node *attend, Tensor *bias)
{
    const Target *target = r->data;
    const Tensor *scores = attend->operands[0];
    DType dtype = bias->type->dtype, half = attend->operands[2]->type->dtype;
    bool has_tiles = target->wgmma && dtype_is_half(half);
    if (bias->type->shape.rank < 2 || size_from_end(bias, 2) != size_from_end(scores, 2) ||
        size_from_end(bias, 1) != size_from_end(scores, 1) ||
        !(is_attention_type(dtype) || dtype == DTYPE_BOOL) ||
        !reads_badly(r->ctx, bias, has_tiles && dtype != DTYPE_F32))
        return bias;
    if (dtype == DTYPE_BOOL && has_tiles)
        return apply_number(r->to, PRIM_NE, in_aligned_rows(r->to, convert_to(r->to, bias, half)), 0);
    return in_aligned_rows(r->to, bias);
}

static void copy_or_store(Rewriter *r, const Node *node)
{
    if (!r->state) {
        r->state = NEW(&r->ctx->arena, Map);
        VEC_EACH (attend, r->from->nodes)
            if (node_holds_scores(*attend))
                find_broadcasts(r->ctx, *attend, (*attend)->operands[0], r->state);
    }
    const Node *attend = node->prim == PRIM_BROADCAST ? map_get(r->state, node) : NULL;
    if (!attend || keeps_order(r->ctx, node)) {
        rewrite_copy(r, node);
        return;
    }
    Tensor *bias = stored_bias(r, attend, rewrite_get(r, node->operands[0]));
    rewrite_set(r, node->results[0], rewrite_on(r, node, bias));
}

void lay_out_biases(Unit *unit)
{
    if (unit->target.is_gpu)
        rewrite_module(unit->module, copy_or_store, &unit->target);
}
