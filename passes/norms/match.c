#include "passes/norms/match.h"

#include "passes/simplify/fold.h"
#include "passes/util/match.h"
#include "passes/util/statistics.h"

enum { MAX_SCALE_STEPS = 12 /* from a sum of squares to the scale */ };

typedef struct {
    Context *ctx;
    DType half; /* of the matmul's operands */
} Matcher;

bool keeps_rows(Context *ctx, const Node *node)
{
    return keeps_order(ctx, node) && node->operands[0]->type->shape.rank &&
           node->results[0]->type->shape.rank &&
           size_from_end(node->operands[0], 1) == size_from_end(node->results[0], 1);
}

static bool converts_from(const Node *node, DType dtype)
{
    return node->prim == PRIM_CONVERT && node->operands[0]->type->dtype == dtype;
}

/* Steps back to the first tensor that has the same values. */
static const Tensor *before_widening(const Matcher *m, const Tensor *tensor)
{
    while (keeps_rows(m->ctx, tensor->node) ||
           (converts_from(tensor->node, m->half) && tensor->type->dtype == DTYPE_F32))
        tensor = tensor->node->operands[0];
    return tensor;
}

/* Steps back to the first tensor that has the same values but for roundings to 16 bits. */
static const Tensor *before_rounding(const Matcher *m, const Tensor *tensor)
{
    tensor = before_widening(m, tensor);
    return converts_from(tensor->node, DTYPE_F32) && tensor->type->dtype == m->half
               ? before_rounding(m, tensor->node->operands[0])
               : tensor;
}

const Tensor *repeated_row(Context *ctx, const Tensor *tensor)
{
    const Tensor *row = tensor->node->prim == PRIM_BROADCAST ? tensor->node->operands[0] : NULL;
    return row && row->type->shape.rank && size_from_end(row, 1) == size_from_end(tensor, 1) &&
                   shape_elements(ctx, &row->type->shape) == size_from_end(tensor, 1)
               ? row
               : NULL;
}

static const Tensor *repeated_column(Context *ctx, const Tensor *tensor)
{
    const Tensor *column = tensor->node->prim == PRIM_BROADCAST ? tensor->node->operands[0] : NULL;
    return column && column->type->shape.rank && expr_is(size_from_end(column, 1), 1) &&
                   expr_mul(ctx, shape_elements(ctx, &column->type->shape), size_from_end(tensor, 1)) ==
                       shape_elements(ctx, &tensor->type->shape)
               ? column
               : NULL;
}

/* Returns the sum along the rows of `x` if `stretched` has their means, or else NULL. */
static const Node *match_mean(const Matcher *m, const Tensor *stretched, const Tensor *x)
{
    const Tensor *column = repeated_column(m->ctx, stretched);
    const Node *mean = column ? before_reshapes(m->ctx, (Tensor *)before_rounding(m, column))->node : NULL;
    Number number;
    if (!mean || (mean->prim != PRIM_DIV && mean->prim != PRIM_MUL) ||
        !constant_value(mean->operands[1], &number))
        return NULL;
    const Node *sum = before_reshapes(m->ctx, mean->operands[0])->node;
    double columns = (double)size_from_end(x, 1)->max;
    return sum->prim == PRIM_SUM && reduces_just_rows(sum) && before_widening(m, sum->operands[0]) == x &&
                   number.f == (mean->prim == PRIM_DIV ? columns : 1 / columns)
               ? sum
               : NULL;
}

/* Returns x if the tensor is x - mean, and then sets `sum`. Any other tensor is its own x. */
static const Tensor *match_core(const Matcher *m, const Tensor *tensor, const Node **sum)
{
    const Node *sub = before_rounding(m, tensor)->node;
    const Tensor *x = sub->prim == PRIM_SUB ? before_widening(m, sub->operands[0]) : NULL;
    *sum = x ? match_mean(m, sub->operands[1], x) : NULL;
    return *sum ? x : before_widening(m, tensor);
}

static bool match_squares(const Matcher *m, const Node *sum, Norm *norm)
{
    const Node *square = before_rounding(m, sum->operands[0])->node;
    if (!reduces_just_rows(sum) || sum->results[0]->type->dtype != DTYPE_F32 || square->prim != PRIM_MUL ||
        square->operands[0] != square->operands[1])
        return false;
    *norm = (Norm){.squares = sum, .squared = square->operands[0]};
    norm->x = match_core(m, norm->squared, &norm->sum);
    norm->squares_deviations = norm->sum != NULL;
    return true;
}

/* Seeks a sum of squares among what the scale is computed from, row by row. */
static bool find_squares(const Matcher *m, const Tensor *scale, int steps, Norm *norm)
{
    const Node *node = scale->node;
    if (node->prim == PRIM_SUM)
        return match_squares(m, node, norm);
    if (!steps || !(node_is(node, FAMILY_POINTWISE) || keeps_order(m->ctx, node)))
        return false;
    for (int i = 0; i < node->operand_count; i++)
        if (find_squares(m, node->operands[i], steps - 1, norm))
            return true;
    return false;
}

/* Notes a gain or the scale that `product` applies, and returns its other operand, or else NULL. */
static const Tensor *take_factor(const Matcher *m, const Tensor *product, Normalized *found)
{
    const Node *node = product->node;
    int positions = node->prim == PRIM_MUL ? 2 : node->prim == PRIM_DIV;
    for (int i = 0; i < positions; i++) {
        const Tensor *gain = repeated_row(m->ctx, node->operands[1 - i]),
                     *scale = repeated_column(m->ctx, node->operands[1 - i]);
        if (scale && !found->scale && find_squares(m, scale, MAX_SCALE_STEPS, &found->norm)) {
            found->scaled = product;
            found->scale = scale;
            found->divides = node->prim == PRIM_DIV;
            return node->operands[i];
        }
        if (gain && node->prim == PRIM_MUL && found->gain_count < MAX_GAINS) {
            found->gains[found->gain_count++] = gain;
            return node->operands[i];
        }
    }
    return NULL;
}

static const Tensor *take_shift(const Matcher *m, const Tensor *operand, Normalized *found)
{
    const Node *add = before_rounding(m, operand)->node;
    for (int i = 0; i < 2 && add->prim == PRIM_ADD; i++) {
        found->shift = repeated_row(m->ctx, add->operands[1 - i]);
        if (found->shift)
            return add->operands[i];
    }
    return operand;
}

bool match_normalized(Context *ctx, const Tensor *operand, Normalized *found)
{
    const Matcher m = {ctx, operand->type->dtype};
    *found = (Normalized){0};
    Norm *norm = &found->norm;
    for (const Tensor *rest = take_shift(&m, operand, found); rest;
         rest = take_factor(&m, before_rounding(&m, rest), found)) {
        const Node *sum;
        if (!found->scale || match_core(&m, rest, &sum) != norm->x)
            continue;
        if (sum && norm->sum && sum != norm->sum)
            return false;
        found->is_centered = sum != NULL;
        norm->sum = sum ? sum : norm->sum;
        return norm->x->type->dtype == m.half || norm->x->type->dtype == DTYPE_F32;
    }
    return false;
}
