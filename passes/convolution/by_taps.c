/* A convolution with very few outputs, such as the last of an image decoder, by the kn2row algorithm.
 *
 * An implicit GEMM reads each pixel once for every tap, and does next to nothing with it. Here one plain
 * matmul multiplies each pixel by the weights of all taps, and a sum then collects each window's products. */
#include "passes/convolution/convolution.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"

enum {
    MOST_OUTPUTS = 8,
    LEAST_INPUTS_FOR_EACH = 16, /* so that the products are few bytes beside the patches */
    LEAST_TAPS = 4,
    LEAST_PATCH_ELEMENTS = 1 << 22 /* to make up for the second kernel */
};

Tensor *convolve_by_taps(Rewriter *r, const Target *target, const Convolution *c)
{
    Context *ctx = r->ctx;
    Graph *graph = r->to;
    if (!target->is_gpu || c->outputs > MOST_OUTPUTS || c->inputs < LEAST_INPUTS_FOR_EACH * c->outputs ||
        c->taps < LEAST_TAPS ||
        shape_elements(ctx, &c->matmul->operands[0]->type->shape)->max < LEAST_PATCH_ELEMENTS)
        return NULL;
    Expr outputs = expr_int(ctx, c->outputs), taps = expr_int(ctx, c->taps),
         inputs = expr_int(ctx, c->inputs);
    Shape planes = {3, {outputs, taps, c->batch}}, terms = {2, {outputs, c->batch}},
          kernel = {.rank = c->rank};
    Expr pixels = c->batch;
    for (int i = 0; i < c->rank; i++) {
        planes.at[planes.rank++] = c->axes[i].size;
        terms.at[terms.rank++] = c->axes[i].count;
        kernel.at[i] = expr_int(ctx, c->axes[i].kernel);
        pixels = expr_mul(ctx, pixels, c->axes[i].size);
    }
    Tensor *filters =
        reshape_to(graph, convolution_filters(r, c), &(Shape){2, {expr_mul(ctx, outputs, taps), inputs}});
    Tensor *image =
        transposed(graph, reshape_to(graph, rewrite_get(r, c->image), &(Shape){2, {pixels, inputs}}));
    Tensor *products =
        reshape_to(graph, BUILD(graph, PRIM_MATMUL, arg_tensor(filters), arg_tensor(image)), &planes);

    int last = terms.rank++;
    terms.at[last] = taps;
    Index index = index_of_axes(ctx, &terms), positions = {3, {index.at[0], index.at[last], index.at[1]}},
          tap = {0};
    Axes spatial = axes_all(c->rank);
    index_unflatten(ctx, index.at[last], &kernel, &spatial, &tap);
    for (int i = 0; i < c->rank; i++) {
        Expr reach = expr_offset(ctx, expr_scale(ctx, tap.at[i], c->axes[i].dilation), -c->axes[i].before);
        positions.at[positions.rank++] = expr_add(ctx, index.at[2 + i], reach);
    }
    Tensor *sums = BUILD(graph, PRIM_SUM, arg_tensor(gather_or_zero(graph, products, &terms, &positions)),
                         arg_axes(ctx, &last, 1));
    Shape flat = {2, {outputs, size_from_end(c->matmul->results[0], 2)}};
    return transposed(graph, reshape_to(graph, sums, &flat));
}
