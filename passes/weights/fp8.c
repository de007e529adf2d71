/* Puts a matmul of two dequantized tensors of 8-bit floats on the fp8 tensor cores. A scale that serves all
 * of K moves into the epilogue, and the others are applied as the sums are promoted.
 *
 * Weights are stored once for all entries, row by row as TMA reads them. The quantized GEMV reads the same
 * bytes, and takes its input in another order to suit them. */
#include <string.h>

#include "ir/plan/access.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/weights/codes.h"
#include "passes/weights/repack.h"

/* An operand with K as its last axis. The tensors belong to the new graph, and have its shape. */
typedef struct {
    const Node *node; /* one of its dequantizes */
    bool is_weight, is_by_row;
    int64_t height; /* of a weight's blocks; it divides the rows */
    Tensor *codes, *scales;
} Factor;

static bool has_sums(const Node *node, const char *sums)
{
    return strcmp(node->args[SUMS].string, sums) == 0;
}

/* Gives a number of neighbours along the axis that share their scales. A rank's share of a weight starts at a
 * multiple of its size, so the number divides that. */
static int64_t block_height(const Tensor *weight, int axis)
{
    const Node *node = weight->node;
    int64_t height = weight->type->shape.at[axis]->constant;
    if (node->prim == PRIM_DEQUANTIZE)
        return axis == weight->type->shape.rank - 2 ? integer_gcd(height, node->args[HEIGHT].size->constant)
                                                    : 1;
    if (node->prim == PRIM_PERMUTE)
        return block_height(node->operands[0], arg_as_axis(node->args[1].items[axis]));
    if (node->prim == PRIM_RESHAPE || (node->prim == PRIM_SLICE && !expr_is(node->args[4].size, 1)))
        return 1;
    if (node->prim == PRIM_SLICE)
        height = integer_gcd(height, node->args[2].size->constant);
    for (int i = 0; i < node->operand_count; i++)
        height = integer_gcd(height, block_height(node->operands[i], axis));
    return height;
}

/* `axis` is that of K. */
static bool match_factor(Rewriter *r, const Tensor *old, int axis, Factor *factor)
{
    const Node *node = find_dequantize(old, axis);
    Expr k = old->type->shape.at[axis];
    if (!node || !dtype_is_storage(dequantize_byte_type(node)) || has_sums(node, "exact"))
        return false;
    Expr group = node->args[GROUP].size;
    *factor =
        (Factor){node, rewrite_fixed(r)[old->id], .is_by_row = expr_proves_less_equal(r->ctx, k, group)};
    factor->height = factor->is_weight ? block_height(old, !axis) : 1;
    return k->min > 0 && expr_is_multiple(k, MATRIX_ALIGNMENT_BYTES) &&
           (factor->is_by_row || (expr_is_multiple(group, FP8_BLOCK) && expr_is_multiple(k, FP8_BLOCK)));
}

static void take_parts(Rewriter *r, const Tensor *old, int axis, Factor *factor)
{
    factor->codes = dequantize_part(r, old, CODES, dequantize_byte_type(factor->node));
    factor->scales = dequantize_part(r, old, SCALES, DTYPE_F32);
    if (!axis) {
        factor->codes = transposed(r->to, factor->codes);
        factor->scales = transposed(r->to, factor->scales);
    }
}

/* Gives every `step`th element along the axis, whose size it divides. */
static Tensor *strided(Graph *graph, Tensor *x, int axis, int64_t step)
{
    Context *ctx = graph->ctx;
    Expr count = expr_div(ctx, x->type->shape.at[axis], expr_int(ctx, step));
    return SIMPLE(graph, PRIM_SLICE, arg_tensor(x), arg_int(ctx, axis), arg_int(ctx, 0), arg_size(count),
                  arg_int(ctx, step));
}

/* Gives a column for each `group` of K, or only one if that is 0. A weight keeps one for each block. */
static Tensor *scales_by(Graph *graph, const Factor *factor, int group)
{
    Context *ctx = graph->ctx;
    Tensor *scales = group ? strided(graph, factor->scales, 1, group)
                           : slice_of(graph, factor->scales, 1, expr_int(ctx, 0), expr_int(ctx, 1));
    if (!factor->is_weight || constant_value(scales, &(Number){0}))
        return scales;
    Tensor *kept = sealed(graph, strided(graph, scales, 0, factor->height));
    Shape blocks = {3, {size_from_end(kept, 2), expr_int(ctx, 1), size_from_end(kept, 1)}};
    kept = reshape_to(graph, kept, &blocks);
    blocks.at[1] = expr_int(ctx, factor->height);
    return reshape_to(graph, broadcast_to(graph, kept, &blocks), &scales->type->shape);
}

static Tensor *stored_codes(Graph *graph, const Factor *factor)
{
    return factor->is_weight ? sealed(graph, factor->codes) : factor->codes;
}

static Tensor *block_scales(Graph *graph, const Factor *factor)
{
    if (!factor->is_by_row)
        return scales_by(graph, factor, FP8_BLOCK);
    const Shape *shape = &strided(graph, factor->scales, 1, FP8_BLOCK)->type->shape;
    return build_constant(graph, (Number){.f = 1}, DTYPE_F32, shape);
}

static Tensor *as_gemm(Graph *graph, const Factor *a, const Factor *b)
{
    bool is_scaled = !a->is_by_row || !b->is_by_row;
    Tensor *left = stored_codes(graph, a), *right = transposed(graph, stored_codes(graph, b)),
           *scales[2] = {0};
    if (is_scaled) {
        scales[0] = block_scales(graph, a);
        scales[1] = transposed(graph, block_scales(graph, b));
    }
    bool promotes = is_scaled || !has_sums(a->node, "fast") || !has_sums(b->node, "fast");
    Tensor *product = BUILD(graph, PRIM_FP8_MATMUL, arg_tensor(left), arg_tensor(right),
                            arg_tensors(graph->ctx, scales, is_scaled ? 2 : 0), arg_bool(promotes));
    if (a->is_by_row)
        product = apply_to(graph, PRIM_MUL, product, scales_by(graph, a, 0));
    return b->is_by_row ? apply_to(graph, PRIM_MUL, product, transposed(graph, scales_by(graph, b, 0)))
                        : product;
}

static bool suits_gemv(const Tensor *input, const Factor *weights)
{
    Expr k = size_from_end(input, 1);
    return expr_is(size_from_end(input, 2), 1) && dtype_is_half(input->type->dtype) && weights->is_weight &&
           dequantize_byte_type(weights->node) == DTYPE_F8E4M3 && expr_is_multiple(k, span_inputs(8)) &&
           k->max * dtype_bytes(input->type->dtype) <= MAX_QUANTIZED_GEMV_BYTES;
}

static Tensor *as_gemv(Graph *graph, const Target *target, Tensor *input, const Factor *b)
{
    int64_t k = size_from_end(input, 1)->constant;
    Tensor *scales = strided(graph, b->scales, 1, b->is_by_row ? k : span_inputs(8));
    Shape groups = {3, {size_from_end(scales, 2), size_from_end(scales, 1), expr_int(graph->ctx, 1)}};
    scales = scale_with_nans(graph, b->codes, reshape_to(graph, scales, &groups));
    Tensor *weights = in_span_order(graph, stored_codes(graph, b));
    if (!b->is_by_row)
        weights = times_stored_scales(graph, target, weights, scales);
    Tensor *product = matmul_with_stored(graph, target, in_span_order(graph, input), weights, int4_group(k));
    return b->is_by_row ? apply_to(graph, PRIM_MUL, product, reshape_to(graph, scales, &product->type->shape))
                        : product;
}

Tensor *matmul_of_fp8(Rewriter *r, const Target *target, const Node *matmul)
{
    Factor a, b;
    if (!target->wgmma || matmul->results[0]->type->shape.rank != 2 ||
        !match_factor(r, matmul->operands[0], 1, &a) || !match_factor(r, matmul->operands[1], 0, &b))
        return NULL;
    take_parts(r, matmul->operands[0], 1, &a);
    take_parts(r, matmul->operands[1], 0, &b);
    Tensor *input = rewrite_get(r, matmul->operands[0]);
    return suits_gemv(input, &b) ? as_gemv(r->to, target, input, &b) : as_gemm(r->to, &a, &b);
}
