/* Rounds the images of TF32 convolutions where they are made.
 *
 * wgmma drops the low bits of an f32, which would shrink every result by the same small factor, layer after
 * layer. TMA rounds what it copies, but patches are gathered by cp.async, which cannot. */
#include "passes/layout/tf32.h"

#include <math.h>
#include <string.h>

#include "ir/plan/matmul_limits.h"
#include "passes/layout/operand.h"
#include "passes/passes.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/util/positions.h"

enum { TF32_UNIT = 1 << 13 /* its last place, among the bits of an f32 */ };

static bool is_part_of(const Node *node, const char *prefix)
{
    return node->loc.operation && strncmp(node->loc.operation, prefix, strlen(prefix)) == 0;
}

MatmulUse matmul_use(const Node *matmul)
{
    return is_part_of(matmul, "conv")   ? MATMUL_OF_CONVOLUTION
           : is_part_of(matmul, "_fft") ? MATMUL_OF_FFT
                                        : MATMUL_PLAIN;
}

static bool is_f32_gemm(const Target *target, const Node *matmul)
{
    return node_is_matmul(matmul) && matmul->operands[0]->type->dtype == DTYPE_F32 &&
           !matmul_is_scores(matmul) && !matmul_is_gemv(target, matmul) &&
           !tensor_is_dequantized(matmul->operands[1]);
}

bool matmul_takes_tf32_wgmma(const Target *target, const Node *matmul)
{
    return target->wgmma && is_f32_gemm(target, matmul) && target_allows_tf32(target, matmul_use(matmul));
}

bool matmul_takes_bf16x6(Context *ctx, const Target *target, const Node *matmul)
{
    if (!is_f32_gemm(target, matmul))
        return false;
    const Tensor *result = matmul->results[0];
    Expr sizes[ROLE_COUNT] = {[ROLE_BATCH] =
                                  result->type->shape.rank > 2 ? result->type->shape.at[0] : expr_int(ctx, 1),
                              [ROLE_ROW] = size_from_end(result, 2),
                              [ROLE_COLUMN] = size_from_end(result, 1),
                              [ROLE_K] = size_from_end(matmul->operands[0], 1)};
    return matmul_suits_bf16x6(target, matmul_use(matmul), sizes);
}

/* Rounds to the nearest, with ties away from zero, as mma.sync's operands are. */
static Tensor *rounded(Graph *graph, Tensor *x)
{
    Tensor *bits = BUILD(graph, PRIM_BITCAST, arg_tensor(x), arg_dtype(DTYPE_I32));
    bits = apply_number(graph, PRIM_BITWISE_AND, apply_number(graph, PRIM_ADD, bits, TF32_UNIT / 2.0),
                        -TF32_UNIT);
    Tensor *nearest = BUILD(graph, PRIM_BITCAST, arg_tensor(bits), arg_dtype(DTYPE_F32));
    Tensor *is_number = apply_to(graph, PRIM_EQ, x, x);
    Tensor *nan = build_constant(graph, (Number){.f = NAN}, DTYPE_F32, &x->type->shape);
    return BUILD(graph, PRIM_WHERE, arg_tensor(is_number), arg_tensor(nearest), arg_tensor(nan));
}

/* Finds the smallest tensor on the way from an image to its patches. It gives NULL if the operand is a plain
 * matrix in some layout of the image, as for a 1 x 1 convolution. */
static const Tensor *find_image(Rewriter *r, const Tensor *operand)
{
    Context *ctx = r->ctx;
    if (!r->state)
        r->state = NEW_ARRAY(&ctx->arena, const Type *, r->from->tensor_count);
    if (shape_is_empty(&operand->type->shape))
        return NULL;
    Storage storage =
        operand_storage(ctx, &(Operand){operand, .need = NEED_MATRIX, .is_k_major = true}, r->state, NULL);
    const Tensor *smallest = storage.stored;
    bool is_patches = false;
    for (const Tensor *each = smallest; each != storage.base;) {
        is_patches |= node_makes_patches(ctx, each->node);
        each = each->node->operands[0];
        if (shape_elements(ctx, &each->type->shape)->max <= shape_elements(ctx, &smallest->type->shape)->max)
            smallest = each;
    }
    return is_patches ? smallest : NULL;
}

static Tensor *from_rounded(Rewriter *r, const Tensor *old, const Tensor *image)
{
    if (old == image)
        return rounded(r->to, rewrite_get(r, old));
    return rewrite_on(r, old->node, from_rounded(r, old->node->operands[0], image));
}

static void copy_or_round(Rewriter *r, const Node *node)
{
    const Tensor *image = matmul_takes_tf32_wgmma(r->data, node) ? find_image(r, node->operands[0]) : NULL;
    if (image)
        rewrite_set(r, node->results[0], rewrite_on(r, node, from_rounded(r, node->operands[0], image)));
    else
        rewrite_copy(r, node);
}

void pass_round_tf32(Unit *unit)
{
    if (unit->target.uses_tf32 || unit->target.convolves_in_tf32)
        rewrite_module(unit->module, copy_or_round, &unit->target);
}
