/* Split-K as a graph rewrite: cuts the K of a matmul with few tiles into a batch of matmuls and their sum,
 * since one block for each tile would leave most of a GPU idle. */
#include <math.h>

#include "passes/layout/tf32.h"
#include "passes/passes.h"
#include "passes/simplify/legalize.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"
#include "passes/weights/stack.h"

/* Tiles are counted at this nominal size. The back end chooses the real one later. */
enum { TILE_ROWS = 64, TILE_COLUMNS = 128, K_ALIGNMENT = 32 };

typedef struct {
    int few_tiles, long_k, least_k, blocks_per_sm;
} Limits;

/* The limits for 16 bits are stricter. They are those of the wgmma kernel, which does split-K itself across a
 * cluster of up to 8 blocks. */
static const Limits HALF_LIMITS = {.few_tiles = 8, .long_k = 8192, .least_k = 512, .blocks_per_sm = 1};
static const Limits WIDE_LIMITS = {.few_tiles = 64, .long_k = 512, .least_k = 128, .blocks_per_sm = 2};

/* In TF32 only the layout decides between the two kernels, and a very long K mostly comes with mma.sync. */
static const Limits TF32_LIMITS = {.few_tiles = 64, .long_k = 8192, .least_k = 128, .blocks_per_sm = 2};

/* A weight's gradient sums over far more rows than it has. Up to DEEP_TILES tiles of twice the nominal
 * height, the partials are then cheaper to sum here than in the kernel, where one block sums all of a tile's.
 */
enum { DEEP_TILES = 33, DEEP_RATIO = 12 };

static double count_tiles(const Tensor *result, int rows)
{
    double batch = result->type->shape.rank > 2 ? (double)result->type->shape.at[0]->max : 1;
    double down = ceil((double)size_from_end(result, 2)->max / rows);
    return batch * down * ceil((double)size_from_end(result, 1)->max / TILE_COLUMNS);
}

static int64_t aligned_splits(Expr k, int64_t splits, int least_k)
{
    while (splits > 1 && (k->max / splits < least_k || !expr_is_multiple(k, splits * K_ALIGNMENT)))
        splits--;
    return splits;
}

/* Such a matmul is split only if that occupies most of the SMs. */
static int64_t deep_splits(const Target *target, const Node *node)
{
    const Tensor *result = node->results[0];
    Expr k = size_from_end(node->operands[0], 1);
    double tiles = count_tiles(result, 2 * TILE_ROWS);
    if (!target->wgmma || tiles > DEEP_TILES || k->min / DEEP_RATIO < size_from_end(result, 1)->max ||
        k->min / DEEP_RATIO < size_from_end(result, 2)->max)
        return 1;
    int64_t splits = aligned_splits(k, target->sm_count / (int64_t)tiles, HALF_LIMITS.least_k);
    return 2 * (double)splits * tiles > target->sm_count ? splits : 1;
}

/* Returns the most splits that divide K into aligned parts, or 1 to leave the matmul whole. */
static int64_t choose_splits(Context *ctx, const Target *target, const Node *node)
{
    DType dtype = node->operands[0]->type->dtype;
    const Limits *limits = dtype_is_half(dtype) || matmul_takes_bf16x6(ctx, target, node) ? &HALF_LIMITS
                           : matmul_takes_tf32_wgmma(target, node)                        ? &TF32_LIMITS
                                                                                          : &WIDE_LIMITS;
    Expr k = size_from_end(node->operands[0], 1);
    int64_t tiles = (int64_t)fmin(count_tiles(node->results[0], TILE_ROWS), INT32_MAX);
    if (!dtype_is_float(dtype) || !tiles || k->max < limits->long_k || matmul_is_gemv(target, node) ||
        tensor_is_dequantized(node->operands[1]) || matmul_reads_stack(ctx, target, node))
        return 1;
    if (tiles >= limits->few_tiles)
        return limits == &HALF_LIMITS ? deep_splits(target, node) : 1;
    return aligned_splits(k, (int64_t)limits->blocks_per_sm * target->sm_count / tiles, limits->least_k);
}

/* Rearranges [batch, outer, k] as [batch * splits, outer, k / splits]. */
static Tensor *split_operand(Graph *graph, Tensor *x, Expr batch, Expr splits)
{
    Context *ctx = graph->ctx;
    Expr outer = size_from_end(x, 2), part = expr_exact_div(ctx, size_from_end(x, 1), splits);
    x = permute_to(graph, reshape_to(graph, x, &(Shape){4, {batch, outer, splits, part}}),
                   (int[]){0, 2, 1, 3});
    return reshape_to(graph, x, &(Shape){3, {expr_mul(ctx, batch, splits), outer, part}});
}

static Tensor *split_k(Rewriter *r, const Node *node, Expr splits)
{
    Graph *graph = r->to;
    const Tensor *result = node->results[0];
    const Shape *shape = &result->type->shape;
    Expr batch = shape->rank > 2 ? shape->at[0] : expr_int(r->ctx, 1);
    Tensor *a = split_operand(graph, rewrite_get(r, node->operands[0]), batch, splits);
    Tensor *b = transposed(
        graph, split_operand(graph, transposed(graph, rewrite_get(r, node->operands[1])), batch, splits));
    Tensor *partials = BUILD(graph, PRIM_MATMUL, arg_tensor(a), arg_tensor(b));
    partials = reshape_to(graph, partials,
                          &(Shape){4, {batch, splits, size_from_end(result, 2), size_from_end(result, 1)}});
    return reshape_to(graph, BUILD(graph, PRIM_SUM, arg_tensor(partials), arg_axes(r->ctx, (int[]){1}, 1)),
                      shape);
}

static void copy_or_split(Rewriter *r, const Node *node)
{
    int64_t splits = node->prim == PRIM_MATMUL ? choose_splits(r->ctx, r->data, node) : 1;
    if (splits > 1)
        rewrite_set(r, node->results[0], split_k(r, node, expr_int(r->ctx, splits)));
    else
        rewrite_copy(r, node);
}

void pass_split_k(Unit *unit)
{
    if (unit->target.is_gpu)
        rewrite_module(unit->module, copy_or_split, &unit->target);
}
