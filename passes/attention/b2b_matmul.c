#include "passes/attention/b2b_matmul.h"

#include <math.h>

#include "passes/layout/biases.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"

/* Builds tensors again in the shape of one sink's left operand. */
typedef struct {
    Rewriter *r;
    const Softmax *softmax;
    Shape shape;
    bool is_transposed; /* that operand, against the scores */
    bool is_apart;      /* its matmuls must not be merged with those of the sinks */
    Map done;
} Lifter;

static Shape shape_as(const Lifter *l, bool swaps_sides)
{
    Shape shape = l->shape;
    if (swaps_sides) {
        shape.at[shape.rank - 1] = l->shape.at[shape.rank - 2];
        shape.at[shape.rank - 2] = l->shape.at[shape.rank - 1];
    }
    return shape;
}

static Tensor *lift_leaf(const Lifter *l, Tensor *tensor, bool swaps_sides)
{
    Shape shape = shape_as(l, swaps_sides);
    tensor = reshape_to(l->r->to, tensor, &shape);
    return swaps_sides ? transposed(l->r->to, tensor) : tensor;
}

static Tensor *lift_matmul(const Lifter *l, const Node *matmul, bool swaps_sides)
{
    Tensor *operands[2];
    for (int i = 0; i < 2; i++) {
        Shape shape = shape_as(l, swaps_sides);
        shape.at[shape.rank - 1 - i] = size_from_end(matmul->operands[0], 1);
        Tensor *operand = reshape_to(l->r->to, rewrite_get(l->r, matmul->operands[i]), &shape);
        operands[i ^ swaps_sides] = swaps_sides ? transposed(l->r->to, operand) : operand;
    }
    if (l->is_apart)
        operands[1] = BUILD(l->r->to, PRIM_BARRIER, arg_tensor(operands[1]));
    return BUILD(l->r->to, PRIM_MATMUL, arg_tensor(operands[0]), arg_tensor(operands[1]));
}

static Tensor *lift_weights(Lifter *l);

static Tensor *lift(Lifter *l, const Tensor *tensor, bool swaps_sides)
{
    Context *ctx = l->r->ctx;
    if (tensor == l->softmax->repeated)
        tensor = l->softmax->matmul;
    const Node *node = tensor->node;
    const Sides *sides = map_get(&l->softmax->flow.inside, tensor);
    if (!sides && !map_get(&l->softmax->scored, tensor))
        return lift_leaf(l, rewrite_get(l->r, tensor), swaps_sides);
    swaps_sides = (sides && sides->is_transposed) != l->is_transposed;
    Tensor *lifted = map_get(&l->done, tensor);
    if (lifted)
        return lifted;
    if (tensor == l->softmax->weights) {
        lifted = lift_weights(l);
    } else if (node->prim == PRIM_MATMUL) {
        lifted = lift_matmul(l, node, swaps_sides);
    } else if (node_is(node, FAMILY_VIEW) || node->prim == PRIM_COPY) {
        lifted = lift(l, node->operands[0], swaps_sides);
    } else {
        Arg *args = arena_copy(&ctx->arena, node->args, node->arg_count * sizeof(Arg));
        for (int i = 0; i < node->operand_count; i++)
            args[i] = arg_tensor(lift(l, node->operands[i], swaps_sides));
        lifted = build_primitive(l->r->to, node->prim, args, node->arg_count)->results[0];
    }
    map_put(&ctx->arena, &l->done, tensor, lifted);
    return lifted;
}

static bool is_positional(const Tensor *tensor)
{
    const Node *node = tensor->node;
    bool holds =
        node_is(node, FAMILY_SOURCE) || node_is(node, FAMILY_VIEW) || node_is(node, FAMILY_POINTWISE);
    for (int i = 0; i < node->operand_count && holds; i++)
        holds = !dtype_is_float(node->operands[i]->type->dtype) && is_positional(node->operands[i]);
    return holds;
}

/* Scores that are where(mask, x, -inf) or where(mask, -inf, x), perhaps widened. */
typedef struct {
    Tensor *mask, *x;
    bool hides; /* where it holds */
} Masking;

/* The mask is NULL for other scores. One of data stays where it makes NaN of a row that sees nothing. */
static Masking masking_of(const Lifter *l, Tensor *scores)
{
    const Node *node = before_reshapes(l->r->ctx, scores)->node;
    if (node->prim == PRIM_CONVERT && dtype_is_half(node->operands[0]->type->dtype) &&
        scores->type->dtype == DTYPE_F32)
        return masking_of(l, node->operands[0]);
    for (int hidden = 1; hidden <= 2 && node->prim == PRIM_WHERE; hidden++) {
        Tensor *mask = node->operands[0];
        if (is_float_constant(node->operands[hidden], -INFINITY) && !map_get(&l->softmax->scored, mask) &&
            (!l->softmax->attend || l->softmax->attend->args[3].boolean || is_positional(mask)))
            return (Masking){mask, node->operands[3 - hidden], hidden == 1};
    }
    return (Masking){0};
}

static Tensor *lift_row_values(const Lifter *l, Tensor *values)
{
    Shape scores = shape_as(l, l->is_transposed), column = scores;
    column.at[column.rank - 1] = expr_int(l->r->ctx, 1);
    return lift_leaf(l, broadcast_to(l->r->to, reshape_to(l->r->to, values, &column), &scores),
                     l->is_transposed);
}

/* The second may be NULL. */
static Tensor *statistic_of(const Lifter *l, int number)
{
    const Softmax *softmax = l->softmax;
    if (softmax->attend)
        return rewrite_get(l->r, softmax->attend->results[0])->node->results[1 + number];
    return softmax->given[number] ? rewrite_get(l->r, softmax->given[number]) : NULL;
}

/* Builds the softmax's weights without the masks. A scaled matmul is small enough to take both statistics in
 * one step; other scores may be so large that they would swallow the second. */
static Tensor *lift_weights(Lifter *l)
{
    Graph *graph = l->r->to;
    Tensor *kept[] = {statistic_of(l, 0), statistic_of(l, 1)}, *power;
    Tensor *core = before_reshapes(l->r->ctx, l->softmax->scores);
    for (Masking masking = masking_of(l, core); masking.mask; masking = masking_of(l, core))
        core = before_reshapes(l->r->ctx, masking.x);
    Tensor *const *factors = core->node->operands;
    Number scale;
    if (core->node->prim == PRIM_MUL && before_reshapes(l->r->ctx, factors[0]) == l->softmax->matmul &&
        constant_value(factors[1], &scale)) {
        Tensor *shift = BUILD(graph, PRIM_NEG,
                              arg_tensor(kept[1] ? apply_to(graph, PRIM_ADD, kept[0],
                                                            reshape_to(graph, kept[1], &kept[0]->type->shape))
                                                 : kept[0]));
        Tensor *matmul = lift(l, factors[0], false),
               *factor = build_constant(graph, scale, DTYPE_F32, &l->shape);
        power = BUILD(graph, PRIM_FMA, arg_tensor(matmul), arg_tensor(factor),
                      arg_tensor(lift_row_values(l, shift)));
    } else {
        power = convert_to(graph, lift(l, core, l->is_transposed), DTYPE_F32);
        for (int i = 0; i < STATISTIC_COUNT && kept[i]; i++)
            power = apply_to(graph, PRIM_SUB, power, lift_row_values(l, kept[i]));
    }
    return BUILD(graph, PRIM_FAST_EXP, arg_tensor(power));
}

/* The masks come last, where a kernel can see what they hide. */
static Tensor *masked(Lifter *l, Tensor *weights, Tensor *scores)
{
    Graph *graph = l->r->to;
    Masking masking = masking_of(l, scores);
    if (!masking.mask)
        return weights;
    Tensor *mask = lift(l, masking.mask, l->is_transposed);
    if (masking.hides)
        mask = BUILD(graph, PRIM_BITWISE_NOT, arg_tensor(mask));
    Tensor *zeros = build_constant(graph, (Number){.f = 0}, weights->type->dtype, &l->shape);
    return masked(l, BUILD(graph, PRIM_WHERE, arg_tensor(mask), arg_tensor(weights), arg_tensor(zeros)),
                  masking.x);
}

Tensor *scores_for_exit(Rewriter *r, const Softmax *softmax, const Tensor *exit)
{
    Lifter l = {r, softmax, softmax->matmul->type->shape, .is_apart = true};
    Tensor *scores = masked(&l, lift(&l, exit, false), softmax->scores);
    return reshape_to(r->to, in_aligned_rows(r->to, scores), &exit->type->shape);
}

/* Weights on the right make the transposed matmul, in which they are on the left. */
Tensor *b2b_matmul_for(Rewriter *r, const Softmax *softmax, const Node *sink)
{
    bool is_right = is_on_right(&softmax->flow, sink);
    const Tensor *old = sink->operands[is_right];
    const Sides *sides = map_get(&softmax->flow.inside, old);
    Lifter l = {r, softmax, old->type->shape, .is_transposed = sides->is_transposed != is_right};
    l.shape = shape_as(&l, is_right);
    Tensor *weights = masked(&l, lift(&l, old, false), softmax->scores);
    Tensor *matmul = map_get(&l.done, softmax->matmul);
    Tensor *other = softmax->other ? map_get(&l.done, softmax->other) : NULL;
    Tensor *values = rewrite_get(r, sink->operands[!is_right]);
    values = is_right ? transposed(r->to, values) : values;
    Tensor *b2b_matmul = BUILD(r->to, PRIM_B2B_MATMUL, arg_tensor(weights), arg_tensor(matmul),
                               arg_tensor(values), arg_tensor(other ? other : matmul));
    return is_right ? transposed(r->to, b2b_matmul) : b2b_matmul;
}
