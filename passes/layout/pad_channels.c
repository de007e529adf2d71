/* Adds channels of zeros to the image and the filters of a convolution whose pixels are no whole number of
 * vectors, as in a network's first layer. Otherwise its patches, many times the image, would go to memory. */
#include "ir/plan/access.h"
#include "ir/plan/tall_matmul.h"
#include "passes/layout/tall.h"
#include "passes/layout/tf32.h"
#include "passes/passes.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/indexing.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

/* How many times the work may grow. */
enum { MAX_GROWTH = 3 };

/* The tall GEMM's lanes each take this many elements of K at a time. */
enum { TALL_VECTOR = 4 };
enum { LEAST_PADDED_ROWS = 1 << 15 };

/* Whether the last axis of the gather's result is that of its source, and no other position depends on it. */
static bool keeps_channels(Context *ctx, const Node *gather)
{
    const Shape *shape = &gather->results[0]->type->shape;
    Shape positions;
    if (!gather_positions(ctx, gather, &positions) || !positions.rank || !shape->rank)
        return false;
    Expr channel = index_of_axes(ctx, shape).at[shape->rank - 1];
    for (int axis = 0; axis + 1 < positions.rank; axis++)
        if (positions.at[axis]->vars & channel->vars)
            return false;
    return positions.at[positions.rank - 1] == channel &&
           size_from_end(gather->operands[0], 1) == size_from_end(gather->results[0], 1);
}

static bool would_store_patches(Rewriter *r, const Node *matmul, const Node *gather)
{
    if (!r->state)
        r->state = NEW_ARRAY(&r->ctx->arena, const Type *, r->from->tensor_count);
    Operand operand = {.tensor = matmul->operands[0], .need = NEED_MATRIX_OR_PATCHES};
    return operand_storage(r->ctx, &operand, r->state, NULL).stored->node->id >= gather->id;
}

/* The tall GEMM needs no padding, but is faster with a little where K is long, if the rows are
 * enough to pay for the launch. */
static int64_t channels_for_tall(Rewriter *r, const Node *matmul, int64_t channels, Expr k)
{
    int64_t padded = (channels + TALL_VECTOR - 1) / TALL_VECTOR * TALL_VECTOR;
    Expr longer = expr_int(r->ctx, k->constant / channels * padded);
    bool pays = padded == channels + 1 && k->constant > TALL_MOST_UNALIGNED_K &&
                size_from_end(matmul->operands[0], 2)->max >= LEAST_PADDED_ROWS &&
                node_is_tall_matmul(r->ctx, r->data, matmul, longer);
    return pays ? padded : 0;
}

/* The channels that the patches should have, or 0 to leave them. */
static int64_t padded_channels(Rewriter *r, const Node *matmul, const Node *gather)
{
    const Tensor *a = matmul->operands[0];
    bool needs_vectors = dtype_is_half(a->type->dtype) || matmul_takes_tf32_wgmma(r->data, matmul) ||
                         matmul_takes_bf16x6(r->ctx, r->data, matmul);
    if (!needs_vectors || a->type->shape.rank != 2 || matmul_is_gemv(r->data, matmul) ||
        matmul_is_scores(matmul) || !keeps_channels(r->ctx, gather))
        return 0;
    Expr channels = size_from_end(gather->results[0], 1), k = size_from_end(a, 1);
    if (!expr_is_constant(channels) || k == channels || !expr_is_multiple(k, channels->constant))
        return 0;
    if (matmul_runs_tall(r->ctx, r->data, matmul))
        return would_store_patches(r, matmul, gather) ? channels_for_tall(r, matmul, channels->constant, k)
                                                      : 0;
    int64_t vector = MATRIX_ALIGNMENT_BYTES / dtype_bytes(a->type->dtype);
    int64_t padded = (channels->constant + vector - 1) / vector * vector;
    bool is_cheap = padded > channels->constant && padded <= MAX_GROWTH * channels->constant;
    return is_cheap && would_store_patches(r, matmul, gather) ? padded : 0;
}

/* A border around the pixels stays outside the buffer, where it is a mask. */
static Tensor *stored_with_channels(Graph *graph, Tensor *image, Expr channels)
{
    const Node *border = image->node;
    if (border->prim == PRIM_PAD && !arg_as_number(border->args[3], image->type->dtype).i &&
        size_from_end(border->operands[0], 1) == size_from_end(image, 1))
        return BUILD(graph, PRIM_PAD, arg_tensor(stored_with_channels(graph, border->operands[0], channels)),
                     border->args[1], border->args[2], border->args[3]);
    Tensor *padded = pad_last(graph, image, channels, (Number){0});
    return laid_out(graph, padded, type_contiguous(graph->ctx, padded->type->dtype, &padded->type->shape));
}

static Tensor *padded_patches(Rewriter *r, const Node *gather, Expr channels)
{
    Context *ctx = r->ctx;
    Shape shape = gather->results[0]->type->shape;
    int last = shape.rank - 1, count = gather->args[1].count;
    shape.at[last] = channels;
    Tensor *indices[MAX_RANK];
    for (int i = 0; i < count; i++) {
        Tensor *old = rewrite_get(r, gather->operands[1 + i]);
        Tensor *index = i + 1 < count ? slice_of(r->to, old, last, expr_int(ctx, 0), expr_int(ctx, 1))
                                      : BUILD(r->to, PRIM_IOTA, arg_size(channels));
        indices[i] = broadcast_to(r->to, index, &shape);
    }
    Tensor *image = stored_with_channels(r->to, rewrite_get(r, gather->operands[0]), channels);
    return BUILD(r->to, PRIM_GATHER, arg_tensor(image), arg_tensors(ctx, indices, count), gather->args[2]);
}

static Tensor *padded_matmul(Rewriter *r, const Node *matmul, const Node *gather, Expr channels)
{
    Context *ctx = r->ctx;
    Graph *graph = r->to;
    Tensor *filters = rewrite_get(r, matmul->operands[1]);
    Expr old_channels = size_from_end(gather->results[0], 1), outputs = size_from_end(filters, 1);
    Expr taps = expr_div(ctx, size_from_end(filters, 2), old_channels), k = expr_mul(ctx, taps, channels);
    filters = reshape_to(graph, transposed(graph, filters), &(Shape){3, {outputs, taps, old_channels}});
    filters = transposed(
        graph, reshape_to(graph, pad_last(graph, filters, channels, (Number){0}), &(Shape){2, {outputs, k}}));
    Shape shape = {2, {size_from_end(matmul->operands[0], 2), k}};
    Tensor *patches = reshape_to(graph, padded_patches(r, gather, channels), &shape);
    return BUILD(graph, PRIM_MATMUL, arg_tensor(patches), arg_tensor(filters));
}

static void copy_or_pad(Rewriter *r, const Node *node)
{
    const Node *gather = node->prim == PRIM_MATMUL ? before_reshapes(r->ctx, node->operands[0])->node : NULL;
    int64_t channels = gather && gather->prim == PRIM_GATHER ? padded_channels(r, node, gather) : 0;
    if (channels)
        rewrite_set(r, node->results[0], padded_matmul(r, node, gather, expr_int(r->ctx, channels)));
    else
        rewrite_copy(r, node);
}

void pass_pad_channels(Unit *unit)
{
    if (unit->target.is_gpu)
        rewrite_module(unit->module, copy_or_pad, &unit->target);
}
