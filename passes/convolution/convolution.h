/* Recognizes a convolution among the primitives, where it is a matmul of gathered patches. */
#ifndef TG_PASSES_CONVOLUTION_CONVOLUTION_H
#define TG_PASSES_CONVOLUTION_CONVOLUTION_H

#include "ir/target/target.h"
#include "passes/util/indexing.h"
#include "passes/util/rewrite.h"

enum { MAX_SPATIAL_AXES = 3 };

/* Along one spatial axis, window i reads pixel i * stride + tap * dilation - before, or 0 outside the image.
 */
typedef struct {
    Expr size, count; /* of the pixels, and of the windows */
    int64_t kernel, stride, dilation, before;
} WindowAxis;

/* A convolution of one group. The matmul's rows are [batch, *windows], and its K is [*kernel, inputs]. */
typedef struct {
    const Node *matmul;
    const Tensor *image; /* [batch, *pixels, inputs], without its border */
    Expr batch;
    int64_t inputs, outputs, taps;
    int rank; /* counts the spatial axes */
    WindowAxis axes[MAX_SPATIAL_AXES];
} Convolution;

bool convolution_match(Context *ctx, const Node *node, Convolution *convolution);

/* The filters in the new graph, as [outputs, *kernel, inputs]. */
Tensor *convolution_filters(Rewriter *r, const Convolution *convolution);

/* Gathers a tensor of `shape` from x. The positions are in terms of index_of_axes(shape). Where one lies
 * outside x, by no more than a constant, the element is 0. */
Tensor *gather_or_zero(Graph *graph, Tensor *x, const Shape *shape, const Index *positions);

/* Each of these gives the matmul's result by a cheaper way, or NULL and builds nothing. */
Tensor *convolve_before_upsampling(Rewriter *r, const Target *target, const Convolution *convolution);
Tensor *convolve_by_taps(Rewriter *r, const Target *target, const Convolution *convolution);

/* This is likewise for the gradient of the filters, a matmul whose right operand is the patches. */
Tensor *correlate_few_channels(Rewriter *r, const Target *target, const Node *node);

#endif
