/* The primitives that combine many elements: reductions, scans, sorts, matmuls and collectives. */
#include "ir/graph/control.h"
#include "ir/infer/internal.h"

const Type *infer_reduce(Context *ctx, const Node *node)
{
    const Type *x = infer_accepted(ctx, node, 0);
    if (dtype_is_half(x->dtype))
        REJECT(ctx, node, "does not take %s: convert it to f32 first", type_text(ctx, x));
    Arg axes = node->args[1];
    bool dropped[MAX_RANK] = {false};
    for (int i = 0; i < axes.count; i++) {
        int axis = infer_axis(ctx, node, axes.items[i], x);
        if (i && axis <= arg_as_axis(axes.items[i - 1]))
            REJECT(ctx, node, "needs ascending axes, not %s", infer_sizes_text(ctx, axes));
        dropped[axis] = true;
    }
    Shape shape = {0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (!dropped[axis])
            shape.at[shape.rank++] = x->shape.at[axis];
    return type_contiguous(ctx, x->dtype, &shape);
}

/* Views of rank 0 are allowed, since operators make them and simplification removes them. */
static void check_pointwise_body(Context *ctx, const Node *scan, const Graph *graph)
{
    VEC_EACH (each, graph->nodes) {
        const Node *node = *each;
        if (node_assertions(node))
            REJECT(ctx, scan, "needs a function %s", "that asserts nothing");
        else if (node->kind == NODE_OPERATOR)
            check_pointwise_body(ctx, scan, node->body);
        else if (node->kind == NODE_GLOBAL)
            REJECT(ctx, scan, "needs a function of its arguments alone, but it reads '%s'",
                   node->global->key);
        else if (node->kind == NODE_PRIMITIVE &&
                 (node->results[0]->type->shape.rank ||
                  !(node->prim == PRIM_SCALAR || node_is(node, FAMILY_POINTWISE) ||
                    node_is(node, FAMILY_VIEW))))
            REJECT(ctx, scan, "needs a pointwise function of scalars, but it makes %s with prim.%s",
                   type_text(ctx, node->results[0]->type), node_name(node));
    }
}

const Type *infer_scan(Context *ctx, const Node *node, int result)
{
    const Type *first = infer_first_of_list(ctx, node);
    infer_axis(ctx, node, node->args[2], first);
    const Type *x = infer_accepted(ctx, node, result);
    infer_check_same_shape(ctx, node, first, x);
    const Graph *combine = node->args[0].graph;
    int count = node->operand_count;
    if (combine->inputs.count != 2 * count || combine->outputs.count != count)
        REJECT(ctx, node, "needs a function from %d values to %d, not from %d to %d", 2 * count, count,
               combine->inputs.count, combine->outputs.count);
    const Type *element = type_contiguous(ctx, x->dtype, &(Shape){0});
    const Tensor *ends[] = {combine->inputs.items[result]->results[0],
                            combine->inputs.items[count + result]->results[0],
                            combine->outputs.items[result]->operands[0]};
    for (int i = 0; i < COUNT_OF(ends); i++)
        if (ends[i]->type != element)
            infer_mismatch(ctx, node, "a function that keeps the type of an element", element, ends[i]->type);
    if (result == 0)
        check_pointwise_body(ctx, node, combine);
    return type_contiguous(ctx, x->dtype, &x->shape);
}

const Type *infer_recur(Context *ctx, const Node *node, int result)
{
    const Graph *cell = node->args[0].graph;
    int stacks = node->args[1].count, states = node->args[2].count;
    const Type *stack = node->operands[0]->type, *weights = node->operands[stacks + states]->type;
    if (!stacks || !states || stack->shape.rank != 3 || weights->shape.rank != 3 ||
        !dtype_is_float(weights->dtype) || dtype_compute(weights->dtype) != DTYPE_F32 ||
        weights->shape.at[1] != stack->shape.at[2] || weights->shape.at[2] != stack->shape.at[2] ||
        !expr_is(weights->shape.at[0], cell->inputs.count - stacks - states) || cell->outputs.count != states)
        infer_mismatch(ctx, node, "stacks, states, and weights for each gate of its cell", stack, weights);
    infer_check_same_dtype(ctx, node, node->operands[stacks]->type, weights);
    Shape row = {2, {stack->shape.at[1], stack->shape.at[2]}};
    for (int i = 0; i < cell->inputs.count; i++) {
        const Type *given = i < stacks + states ? node->operands[i]->type : NULL;
        if (given && !shape_equal(&given->shape, i < stacks ? &stack->shape : &row))
            infer_mismatch(ctx, node, "stacks of one shape, and states like their rows", stack, given);
        const Type *element = type_contiguous(ctx, given ? given->dtype : DTYPE_F32, &(Shape){0});
        const Type *taken = cell->inputs.items[i]->results[0]->type;
        const Type *made = given && i >= stacks ? cell->outputs.items[i - stacks]->operands[0]->type : taken;
        if (taken != element || made != element)
            infer_mismatch(ctx, node, "a cell of single elements", element, taken != element ? taken : made);
    }
    check_pointwise_body(ctx, node, cell);
    return type_contiguous(ctx, node->operands[stacks + result]->type->dtype, &stack->shape);
}

const Type *infer_argsort(Context *ctx, const Node *node)
{
    const Type *x = infer_accepted(ctx, node, 0);
    infer_axis(ctx, node, node->args[1], x);
    return infer_laid_out_like(ctx, DTYPE_I64, x);
}

static const Type *matmul_type(Context *ctx, const Node *node, const Type *a, const Type *b)
{
    int rank = a->shape.rank;
    if (rank != b->shape.rank || rank < 2 || rank > 3 || a->shape.at[rank - 1] != b->shape.at[rank - 2] ||
        (rank == 3 && a->shape.at[0] != b->shape.at[0]))
        infer_mismatch(ctx, node, "[M, K] and [K, N], or [B, M, K] and [B, K, N]", a, b);
    Shape shape = a->shape;
    shape.at[rank - 1] = b->shape.at[rank - 1];
    return type_contiguous(ctx, dtype_compute(a->dtype), &shape);
}

/* Checks that the operand is a vector of i64, and gives its length. */
static Expr count_limits(Context *ctx, const Node *node, int operand)
{
    const Type *type = node->operands[operand]->type;
    if (type->dtype != DTYPE_I64 || type->shape.rank != 1)
        REJECT(ctx, node, "needs a vector of i64, but got %s", type_text(ctx, type));
    return type->shape.at[0];
}

static const Type *grouped_type(Context *ctx, const Node *node, const Type *a, const Type *b)
{
    Expr groups = count_limits(ctx, node, 2);
    int rank = b->shape.rank;
    if (a->shape.rank != 2 || rank < 2 || rank > 3 || a->shape.at[1] != b->shape.at[rank - 2] ||
        (rank == 3 && b->shape.at[0] != groups) || groups->min < 1)
        infer_mismatch(ctx, node, "[M, K], and [K, N] or a matrix of that shape for each group", a, b);
    Shape by_rows = {2, {a->shape.at[0], b->shape.at[rank - 1]}},
          by_k = {3, {groups, by_rows.at[0], by_rows.at[1]}};
    return type_contiguous(ctx, dtype_compute(a->dtype), rank == 3 ? &by_rows : &by_k);
}

static const Type *fp8_type(Context *ctx, const Node *node, const Type *a, const Type *b)
{
    const Type *type = matmul_type(ctx, node, a, b);
    if (a->shape.rank != 2 || !dtype_is_storage(b->dtype))
        infer_mismatch(ctx, node, "two matrices of 8-bit floats", a, b);
    if (!node->args[2].count)
        return type;
    if (node->args[2].count != 2 || !node->args[3].boolean)
        REJECT(ctx, node, "needs %s", "two scales or none, and promotes if it has any");
    Expr blocks = expr_ceil_div(ctx, a->shape.at[1], expr_int(ctx, FP8_BLOCK));
    const Type *left = node->operands[2]->type, *right = node->operands[3]->type;
    if (left->dtype != DTYPE_F32 || !shape_equal(&left->shape, &(Shape){2, {a->shape.at[0], blocks}}) ||
        right->dtype != DTYPE_F32 || !shape_equal(&right->shape, &(Shape){2, {blocks, b->shape.at[1]}}))
        infer_mismatch(ctx, node, "f32 scales of [M, blocks] and [blocks, N]", left, right);
    return type;
}

const Type *infer_matmul(Context *ctx, const Node *node)
{
    const Type *a = infer_accepted(ctx, node, 0);
    const Type *b = node->operands[1]->type;
    if (node->prim == PRIM_FP8_MATMUL)
        return fp8_type(ctx, node, a, b);
    infer_check_same_dtype(ctx, node, a, b);
    if (node->prim == PRIM_GROUPED_MATMUL)
        return grouped_type(ctx, node, a, b);
    for (int i = 2; i < node->operand_count; i++)
        if (a->shape.rank != 3 || count_limits(ctx, node, i) != a->shape.at[0])
            infer_mismatch(ctx, node, "a limit for each matrix of a batch", a, node->operands[i]->type);
    return matmul_type(ctx, node, a, b);
}

const Type *infer_weighing(Context *ctx, const Node *node, int result)
{
    const Type *scores = node->operands[0]->type;
    const Type *v = node->operands[2]->type;
    bool attends = node->prim == PRIM_ATTEND;
    if (scores->dtype != (attends ? DTYPE_F32 : v->dtype) ||
        !(dtype_is_half(v->dtype) || v->dtype == DTYPE_F32))
        infer_mismatch(ctx, node,
                       attends ? "f32 scores, and values of 16 or 32 bits"
                               : "weights and values of one type, of 16 or 32 bits",
                       scores, v);
    for (int i = 1; i < node->operand_count; i += 2) {
        if (attends && i > 1 && (node->operands[i]->type->dtype != DTYPE_BOOL || node->operand_count > i + 1))
            REJECT(ctx, node, "needs %s in its list", "at most one bool");
        if ((!attends || i == 1) && node->operands[i]->node->prim != PRIM_MATMUL)
            REJECT(ctx, node, "needs the result of prim.matmul as its %s argument",
                   i == 1 ? "second" : "fourth");
        infer_check_same_shape(ctx, node, scores, node->operands[i]->type);
    }
    const Type *type = matmul_type(ctx, node, scores, v);
    Shape rows = type->shape;
    rows.rank--;
    return result ? type_contiguous(ctx, DTYPE_F32, &rows) : type;
}

const Type *infer_collective(Context *ctx, const Node *node)
{
    const Type *x = infer_accepted(ctx, node, 0);
    bool reduces = prim_info(node->prim)->accepts == ON_NUMBER;
    if (reduces && prim_collective_op(node->args[1].string) < 0)
        fail(ctx, "op must be \"sum\", \"prod\", \"max\", \"min\" or \"avg\", not \"%s\"",
             node->args[1].string);
    if (reduces && x->dtype == DTYPE_I16)
        REJECT(ctx, node, "does not take %s: convert it to i32 first", type_text(ctx, x));
    if ((node->prim == PRIM_REDUCE_SCATTER || node->prim == PRIM_ALL_TO_ALL) && !x->shape.rank)
        REJECT(ctx, node, "needs a part for each rank, but got %s", type_text(ctx, x));
    if (node->prim == PRIM_ALL_GATHER)
        return type_of_stack(ctx, x, node->args[1].size);
    return node->prim == PRIM_REDUCE_SCATTER ? type_of_row(ctx, x)
                                             : type_contiguous(ctx, x->dtype, &x->shape);
}
