/* The gradient of the filters of a convolution with few channels, as a network's first layer is.
 *
 * A GEMM gathers patches in aligned vectors, and a pixel of three channels is none. But neighbouring taps are
 * neighbours in memory. So the image is copied with its border, and with channels enough for every window to
 * start on a vector, and each row of a window grows to whole vectors. The added taps and channels only add
 * results, which are dropped. */
#include "ir/plan/access.h"
#include "passes/convolution/convolution.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

/* The work may grow this many times, if the patches are some times larger than the copy. */
enum { MAX_GROWTH = 3, LEAST_OVERLAP = 2 };

/* The patches are [batch, *windows, *kernel, channels], of an image [batch, *pixels, channels]. */
typedef struct {
    const Tensor *patches, *image;
    int rank;
    int64_t strides[MAX_SPATIAL_AXES], dilations[MAX_SPATIAL_AXES];
} Windows;

static int64_t step_along(Context *ctx, Expr position, Expr var)
{
    Expr stride = var->vars ? expr_stride(ctx, position, var) : expr_int(ctx, 1);
    return stride && expr_is_constant(stride) ? stride->constant : 0;
}

static Index positions_in(Context *ctx, const Windows *w, const Shape *patches)
{
    Index index = index_of_axes(ctx, patches), positions = {w->rank + 2, {index.at[0]}};
    for (int axis = 0; axis < w->rank; axis++)
        positions.at[1 + axis] = expr_add(ctx, expr_scale(ctx, index.at[1 + axis], w->strides[axis]),
                                          expr_scale(ctx, index.at[1 + w->rank + axis], w->dilations[axis]));
    positions.at[1 + w->rank] = index.at[index.rank - 1];
    return positions;
}

static bool match_windows(Context *ctx, Tensor *matrix, Windows *w)
{
    const Tensor *patches = before_reshapes(ctx, matrix);
    const Shape *shape = &patches->type->shape;
    Index positions, index = index_of_axes(ctx, shape);
    if (!gather_positions(ctx, patches->node, &positions))
        return false;
    *w = (Windows){patches, patches->node->operands[0], .rank = positions.rank - 2};
    if (w->rank < 1 || w->rank > MAX_SPATIAL_AXES || shape->rank != 2 * w->rank + 2)
        return false;
    Expr columns = size_from_end(patches, 1);
    for (int axis = 0; axis < w->rank; axis++) {
        w->strides[axis] = step_along(ctx, positions.at[1 + axis], index.at[1 + axis]);
        w->dilations[axis] = step_along(ctx, positions.at[1 + axis], index.at[1 + w->rank + axis]);
        columns = expr_mul(ctx, columns, shape->at[1 + w->rank + axis]);
    }
    Index expected = positions_in(ctx, w, shape);
    return shape_equal(&positions, &expected) && w->strides[w->rank - 1] > 0 &&
           w->dilations[w->rank - 1] == 1 && expr_is_constant(columns) &&
           columns == size_from_end(matrix, 1) && size_from_end(w->image, 1) == size_from_end(patches, 1);
}

/* Gives the least size from `size` on whose product with `factor` is a multiple of `vector`. */
static int64_t aligning(int64_t size, int64_t factor, int64_t vector)
{
    while (size * factor % vector)
        size++;
    return size;
}

static Tensor *stored_image(Graph *graph, Tensor *image, const Shape *shape)
{
    Context *ctx = graph->ctx;
    Shape before = *shape, after = *shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        before.at[axis] = expr_int(ctx, 0);
        after.at[axis] = expr_sub(ctx, shape->at[axis], image->type->shape.at[axis]);
    }
    DType dtype = image->type->dtype;
    image = SIMPLE(graph, PRIM_PAD, arg_tensor(image), arg_shape(ctx, &before), arg_shape(ctx, &after),
                   arg_number(ctx, (Number){0}, dtype));
    return laid_out(graph, image, type_contiguous(ctx, dtype, shape));
}

/* Multiplies by patches of the larger shape, and keeps the results for the taps and channels that were. */
static Tensor *correlate(Rewriter *r, const Node *node, const Windows *w, const Shape *image,
                         const Shape *patches)
{
    Context *ctx = r->ctx;
    Graph *graph = r->to;
    Index positions = positions_in(ctx, w, patches);
    Tensor *right =
        gather_at(graph, stored_image(graph, rewrite_get(r, w->image), image), patches, &positions);
    Shape filters = {1, {size_from_end(node->results[0], 2)}};
    Expr columns = expr_int(ctx, 1);
    for (int axis = 1 + w->rank; axis < patches->rank; axis++) {
        filters.at[filters.rank++] = patches->at[axis];
        columns = expr_mul(ctx, columns, patches->at[axis]);
    }
    right = reshape_to(graph, right, &(Shape){2, {size_from_end(node->operands[1], 2), columns}});
    Tensor *result =
        BUILD(graph, PRIM_MATMUL, arg_tensor(rewrite_get(r, node->operands[0])), arg_tensor(right));
    result = reshape_to(graph, result, &filters);
    for (int from_end = 1; from_end <= 2; from_end++)
        result = slice_of(graph, result, filters.rank - from_end, expr_int(ctx, 0),
                          size_from_end(w->patches, from_end));
    return reshape_to(graph, result, &node->results[0]->type->shape);
}

Tensor *correlate_few_channels(Rewriter *r, const Target *target, const Node *node)
{
    Context *ctx = r->ctx;
    Windows w;
    if (!target->is_gpu || node->prim != PRIM_MATMUL || node->results[0]->type->shape.rank != 2 ||
        !dtype_is_half(node->operands[1]->type->dtype) || shape_is_empty(&node->operands[1]->type->shape) ||
        matmul_is_scores(node) || matmul_is_gemv(target, node) || !match_windows(ctx, node->operands[1], &w))
        return NULL;
    int64_t vector = MATRIX_ALIGNMENT_BYTES / dtype_bytes(w.image->type->dtype);
    int64_t old_channels = size_from_end(w.patches, 1)->constant,
            old_taps = size_from_end(w.patches, 2)->constant;
    int64_t channels = aligning(old_channels, w.strides[w.rank - 1], vector);
    int64_t taps = aligning(old_taps, channels, vector);
    Shape patches = w.patches->type->shape, image = w.image->type->shape;
    patches.at[patches.rank - 2] = expr_int(ctx, taps);
    patches.at[patches.rank - 1] = image.at[w.rank + 1] = expr_int(ctx, channels);
    Expr width = expr_offset(ctx, image.at[w.rank], taps - old_taps);
    image.at[w.rank] = expr_scale(ctx, expr_ceil_div(ctx, width, expr_int(ctx, vector)), vector);
    bool pays =
        old_channels % vector && taps * channels <= MAX_GROWTH * old_taps * old_channels &&
        shape_elements(ctx, &w.patches->type->shape)->max / LEAST_OVERLAP > shape_elements(ctx, &image)->max;
    return pays && expr_proves_less_equal(ctx, width, image.at[w.rank])
               ? correlate(r, node, &w, &image, &patches)
               : NULL;
}
