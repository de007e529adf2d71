/* Folds a layer norm or an RMS norm into the matmuls on either side of it, so that it needs no kernel.
 *
 *     ((x - mean) * scale * gain + shift) W  =  scale * (x W' - mean * s) + shift W
 *
 * W' is W with each row times its gain, and s has the sums of its columns. Both are made at load. Where W
 * must stay as it is, an RMS norm's gain goes into a second copy of x, from the epilogue that makes x.
 *
 * That epilogue also makes row partials: the mean of each, and its sum of squared deviations. They are joined
 * by Chan's formula, in which nothing cancels. Fusion moves the join into the kernels that need it. */
#include <float.h>

#include "ir/plan/matmul_limits.h"
#include "passes/norms/survey.h"
#include "passes/passes.h"
#include "passes/simplify/simplify.h"
#include "passes/util/match.h"

enum { F16_COLUMN_PEAK = 1 << 14 /* of a column of W', whose small elements then stay normal numbers */ };

/* These are tensors of the new graph, with an element for each row. */
typedef struct {
    Tensor *sum, *mean, *squares;
} Statistics;

typedef struct {
    NormSurvey survey;
    Map statistics; /* from the old sum of squares */
    Map inputs;     /* from an old left operand to x times its gains */
} Folder;

static Tensor *as_matrix(Rewriter *r, const Tensor *old)
{
    Expr columns = size_from_end(old, 1),
         rows = expr_exact_div(r->ctx, shape_elements(r->ctx, &old->type->shape), columns);
    return reshape_to(r->to, rewrite_get(r, old), &(Shape){2, {rows, columns}});
}

static Tensor *as_wide_vector(Rewriter *r, const Tensor *old)
{
    Shape shape = {1, {shape_elements(r->ctx, &old->type->shape)}};
    return convert_to(r->to, reshape_to(r->to, rewrite_early(r, old), &shape), DTYPE_F32);
}

static Tensor *with_last_axis(Graph *graph, Tensor *x)
{
    Shape shape = x->type->shape;
    shape.at[shape.rank++] = expr_int(graph->ctx, 1);
    return reshape_to(graph, x, &shape);
}

static Tensor *reduce_last(Graph *graph, Prim prim, Tensor *x)
{
    return BUILD(graph, prim, arg_tensor(x), arg_axes(graph->ctx, (int[]){x->type->shape.rank - 1}, 1));
}

static Tensor *squared_deviations(Graph *graph, Tensor *x, Tensor *means)
{
    Tensor *deviations = apply_to(graph, PRIM_SUB, x, with_last_axis(graph, means));
    return apply_to(graph, PRIM_MUL, deviations, deviations);
}

static Statistics join_partials(Graph *graph, const Norm *norm, Tensor *x)
{
    double partials = (double)size_from_end(x, 2)->constant, width = (double)size_from_end(x, 1)->constant;
    Statistics joined = {0};
    Tensor *means =
        norm->sum ? apply_number(graph, PRIM_MUL, reduce_last(graph, PRIM_SUM, x), 1 / width) : NULL;
    Tensor *terms =
        norm->squares_deviations ? squared_deviations(graph, x, means) : apply_to(graph, PRIM_MUL, x, x);
    Tensor *squares = reduce_last(graph, PRIM_SUM, terms);
    if (means) {
        Tensor *total = reduce_last(graph, PRIM_SUM, means);
        joined.sum = apply_number(graph, PRIM_MUL, total, width);
        joined.mean = apply_number(graph, PRIM_DIV, total, partials);
    }
    if (norm->squares_deviations) {
        Tensor *between = squared_deviations(graph, means, joined.mean);
        squares = apply_to(graph, PRIM_ADD, squares, apply_number(graph, PRIM_MUL, between, width));
    }
    joined.squares = reduce_last(graph, PRIM_SUM, squares);
    return joined;
}

static void replace_sum(Rewriter *r, const Node *sum, const Norm *norm)
{
    Folder *folder = r->state;
    const Statistics *known = map_get(&folder->statistics, norm->squares);
    if (!known) {
        Tensor *x = convert_to(r->to, as_matrix(r, norm->x), DTYPE_F32);
        Expr width = expr_int(r->ctx, folder->survey.partial_columns[sum->id]);
        Shape shape = {3, {size_from_end(x, 2), expr_div(r->ctx, size_from_end(x, 1), width), width}};
        Statistics joined = join_partials(r->to, norm, reshape_to(r->to, x, &shape));
        known = arena_copy(&r->ctx->arena, &joined, sizeof joined);
        map_put(&r->ctx->arena, &folder->statistics, norm->squares, known);
    }
    rewrite_set(
        r, sum->results[0],
        reshape_to(r->to, sum == norm->sum ? known->sum : known->squares, &sum->results[0]->type->shape));
}

/* Multiplies the rows of a matrix by the gains, in f32. */
static Tensor *times_gains(Rewriter *r, Tensor *matrix, const Normalized *operand)
{
    matrix = convert_to(r->to, matrix, DTYPE_F32);
    for (int i = 0; i < operand->gain_count; i++)
        matrix = apply_to(r->to, PRIM_MUL, matrix, as_wide_vector(r, operand->gains[i]));
    return matrix;
}

static Tensor *left_operand(Rewriter *r, const Node *matmul, const Fold *fold)
{
    Folder *folder = r->state;
    const Tensor *old = matmul->operands[0];
    if (fold->scales_weights)
        return as_matrix(r, fold->operand.norm.x);
    Tensor *input = map_get(&folder->inputs, old);
    if (!input) {
        input = times_gains(r, as_matrix(r, fold->operand.norm.x), &fold->operand);
        input = convert_to(r->to, input, old->type->dtype);
        map_put(&r->ctx->arena, &folder->inputs, old, input);
    }
    return input;
}

/* W' is `rows` transposed, with each column times its element of `units`. */
typedef struct {
    Tensor *rows, *units; /* the units may be NULL */
} ScaledWeights;

static ScaledWeights scale_weights(Rewriter *r, Tensor *rows, const Normalized *operand)
{
    Graph *graph = r->to;
    DType dtype = rows->type->dtype;
    Tensor *wide = times_gains(r, rows, operand), *units = NULL;
    if (dtype == DTYPE_F16) {
        units = reduce_last(graph, PRIM_AMAX, BUILD(graph, PRIM_ABS, arg_tensor(wide)));
        units =
            apply_number(graph, PRIM_MAXIMUM, apply_number(graph, PRIM_DIV, units, F16_COLUMN_PEAK), FLT_MIN);
        wide = apply_to(graph, PRIM_DIV, wide, with_last_axis(graph, units));
    }
    const Type *layout = type_contiguous(r->ctx, dtype, &rows->type->shape);
    return (ScaledWeights){laid_out(graph, convert_to(graph, wide, dtype), layout), units};
}

static Tensor *multiply_add(Graph *graph, Tensor *by_row, Tensor *x, Tensor *y, const Shape *shape)
{
    Tensor *operands[] = {with_last_axis(graph, by_row), x, y};
    for (int i = 0; i < COUNT_OF(operands); i++)
        operands[i] = broadcast_to(graph, operands[i], shape);
    return BUILD(graph, PRIM_FMA, arg_tensor(operands[0]), arg_tensor(operands[1]), arg_tensor(operands[2]));
}

/* In a constant row, x W' - mean * s is nothing but rounding errors, which the scale would magnify. */
static Tensor *scale_of_rows(Rewriter *r, const Normalized *operand, const Statistics *statistics)
{
    Graph *graph = r->to;
    Tensor *scale = as_wide_vector(r, operand->scale);
    if (operand->divides) {
        Tensor *one = BUILD(graph, PRIM_SCALAR, arg_float(1), arg_dtype(DTYPE_F32));
        scale = apply_to(graph, PRIM_DIV, broadcast_to(graph, one, &scale->type->shape), scale);
    }
    if (!operand->is_centered || !operand->norm.squares_deviations)
        return scale;
    Tensor *varies = apply_number(graph, PRIM_NE, statistics->squares, 0);
    return apply_to(graph, PRIM_MUL, scale, convert_to(graph, varies, DTYPE_F32));
}

/* Returns shift W. If a bias is added to the matmul, that is included, and `result` becomes their sum. */
static Tensor *shift_of_columns(Rewriter *r, Tensor *rows, const Tensor *shift, const Tensor **result)
{
    const Folder *folder = r->state;
    Graph *graph = r->to;
    Tensor *wide = convert_to(graph, rows, DTYPE_F32);
    Tensor *total = reduce_last(graph, PRIM_SUM, apply_to(graph, PRIM_MUL, wide, as_wide_vector(r, shift)));
    const Node *add = only_user(*result);
    const Tensor *bias =
        add && add->prim == PRIM_ADD ? repeated_row(r->ctx, other_operand(add, *result)) : NULL;
    if (!bias || !folder->survey.is_fixed[bias->id])
        return total;
    *result = add->results[0];
    return apply_to(graph, PRIM_ADD, total, as_wide_vector(r, bias));
}

static void replace_matmul(Rewriter *r, const Node *matmul, const Fold *fold)
{
    const Folder *folder = r->state;
    Graph *graph = r->to;
    const Normalized *operand = &fold->operand;
    const Statistics *statistics = map_get(&folder->statistics, operand->norm.squares);
    const Tensor *result = matmul->results[0];
    const Shape *shape = &result->type->shape;
    Tensor *rows = transposed(graph, rewrite_get(r, matmul->operands[1]));
    ScaledWeights weights = fold->scales_weights && operand->gain_count ? scale_weights(r, rows, operand)
                                                                        : (ScaledWeights){rows, NULL};
    Tensor *shift = operand->shift ? shift_of_columns(r, rows, operand->shift, &result) : NULL;
    /* The mean cancels only if s is summed from the rounded W'. */
    Tensor *sums = operand->is_centered
                       ? reduce_last(graph, PRIM_SUM, convert_to(graph, weights.rows, DTYPE_F32))
                       : NULL;
    Tensor *scale = scale_of_rows(r, operand, statistics), *left = left_operand(r, matmul, fold);
    Tensor *y = BUILD(graph, PRIM_MATMUL, arg_tensor(left), arg_tensor(transposed(graph, weights.rows)));
    if (sums)
        y = multiply_add(graph, statistics->mean, BUILD(graph, PRIM_NEG, arg_tensor(sums)), y, shape);
    if (weights.units)
        y = apply_to(graph, PRIM_MUL, y, weights.units);
    y = shift ? multiply_add(graph, scale, y, shift, shape)
              : apply_to(graph, PRIM_MUL, y, with_last_axis(graph, scale));
    /* Where the result takes in the bias, the nodes up to it are copied only to be dropped. */
    rewrite_set(r, matmul->results[0], y);
    rewrite_set(r, result, y);
}

static void copy_or_fold(Rewriter *r, const Node *node)
{
    if (!r->state)
        r->state =
            arena_copy(&r->ctx->arena, &(Folder){.survey = survey_norms(r->data, r->from)}, sizeof(Folder));
    const NormSurvey *survey = &((const Folder *)r->state)->survey;
    if (survey->folds[node->id])
        replace_matmul(r, node, survey->folds[node->id]);
    else if (survey->norms[node->id])
        replace_sum(r, node, survey->norms[node->id]);
    else if (!node->result_count || !r->map[node->results[0]->id])
        rewrite_copy(r, node);
}

void pass_fold_norms(Unit *unit)
{
    if (matmul_makes_partials(&unit->target) && !unit->no_fusion)
        rewrite_module(unit->module, copy_or_fold, unit);
}
