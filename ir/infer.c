#include "ir/infer.h"

#include <string.h>

#include "ir/control.h"

/* Fails with a message that begins with the primitive's name. */
#define REJECT(ctx, node, format, ...) fail((ctx), "prim.%s " format, node_name(node), __VA_ARGS__)

/* The letters of a signature. A capital is a list of what its small letter stands for. */
static const struct {
    char letter;
    ArgKind kind;
    bool is_list;
    const char *description;
} LETTERS[] = {
    {'t', ARG_TENSOR, false, "a tensor"},
    {'T', ARG_TENSOR, true, "a list of tensors"},
    {'n', ARG_INT, false, "an integer"},
    {'N', ARG_INT, true, "a list of integers"},
    {'a', ARG_INT, false, "an axis"},
    {'A', ARG_INT, true, "a list of axes"},
    {'v', ARG_FLOAT, false, "a number or a bool"},
    {'d', ARG_DTYPE, false, "an element type"},
    {'b', ARG_BOOL, false, "a bool"},
    {'s', ARG_STRING, false, "a string"},
    {'g', ARG_GRAPH, false, "a function"},
};

static const char *describe(Context *ctx, Arg arg)
{
    static const char *const KINDS[] = {[ARG_NONE] = "None",       [ARG_BOOL] = "a bool",
                                        [ARG_INT] = "an integer",  [ARG_FLOAT] = "a float",
                                        [ARG_STRING] = "a string", [ARG_DTYPE] = "an element type",
                                        [ARG_LIST] = "a list",     [ARG_GRAPH] = "a function"};
    return arg.kind == ARG_TENSOR ? type_text(ctx, arg.tensor->type) : KINDS[arg.kind];
}

static void check_argument(Context *ctx, const PrimInfo *info, int position, Arg arg)
{
    int rule = 0;
    while (LETTERS[rule].letter != info->signature[position])
        rule++;
    ArgKind kind = LETTERS[rule].kind;
    const char *found = NULL;
    if (LETTERS[rule].is_list && arg.kind == ARG_LIST) {
        for (int i = 0; i < arg.count && !found; i++)
            if (arg.items[i].kind != kind)
                found = arena_printf(&ctx->arena, "a list that holds %s", describe(ctx, arg.items[i]));
        if (kind == ARG_INT && arg.count > MAX_RANK)
            fail(ctx, "a tensor has at most %d axes, not %d", MAX_RANK, arg.count);
    } else if (LETTERS[rule].is_list ||
               (arg.kind != kind && !(kind == ARG_FLOAT && (arg.kind == ARG_INT || arg.kind == ARG_BOOL)))) {
        found = describe(ctx, arg);
    }
    if (found)
        fail(ctx, "argument %d of prim.%s must be %s, not %s", position + 1, info->name,
             LETTERS[rule].description, found);
}

void infer_check_signature(Context *ctx, Prim prim, const Arg *args, int count)
{
    const PrimInfo *info = prim_info(prim);
    int expected = (int)strlen(info->signature);
    if (count != expected)
        fail(ctx, "prim.%s takes %d argument%s, not %d", info->name, expected, expected == 1 ? "" : "s",
             count);
    for (int i = 0; i < count; i++)
        check_argument(ctx, info, i, args[i]);
}

static bool accepts(Prim prim, DType dtype)
{
    static const int KINDS[] = {[KIND_BOOL] = ON_BOOL, [KIND_INTEGER] = ON_INT, [KIND_FLOAT] = ON_FLOAT};
    return prim_info(prim)->accepts & (dtype == DTYPE_F8E4M3 ? ON_STORAGE : KINDS[dtype_kind(dtype)]);
}

static const Type *accepted(Context *ctx, const Node *node, int operand)
{
    const Type *type = node->operands[operand]->type;
    if (!accepts(node->prim, type->dtype))
        REJECT(ctx, node, "does not take %s", type_text(ctx, type));
    return type;
}

static _Noreturn void mismatch(Context *ctx, const Node *node, const char *need, const Type *a, const Type *b)
{
    REJECT(ctx, node, "needs %s, but got %s and %s", need, type_text(ctx, a), type_text(ctx, b));
}

static void check_same_shape(Context *ctx, const Node *node, const Type *a, const Type *b)
{
    if (!shape_equal(&a->shape, &b->shape))
        mismatch(ctx, node, "one shape", a, b);
}

static void check_same_dtype(Context *ctx, const Node *node, const Type *a, const Type *b)
{
    if (a->dtype != b->dtype)
        mismatch(ctx, node, "one element type", a, b);
}

static int checked_axis(Context *ctx, const Node *node, Arg axis, const Type *type)
{
    if (!expr_is_constant(axis.size) || axis.size->constant < 0 || axis.size->constant >= type->shape.rank)
        REJECT(ctx, node, "got the axis %s, which %s does not have", expr_text(ctx, axis.size),
               type_text(ctx, type));
    return arg_as_axis(axis);
}

static const char *sizes_text(Context *ctx, Arg list)
{
    Shape sizes = arg_as_shape(list);
    return shape_text(ctx, &sizes);
}

static Shape one_for_each_axis(Context *ctx, const Node *node, Arg list, const Type *type)
{
    if (list.count != type->shape.rank)
        REJECT(ctx, node, "needs a number for each axis of %s, but got %s", type_text(ctx, type),
               sizes_text(ctx, list));
    return arg_as_shape(list);
}

static void checked_permutation(Context *ctx, const Node *node, const Type *type, int *order)
{
    Arg list = node->args[1];
    one_for_each_axis(ctx, node, list, type);
    bool seen[MAX_RANK] = {false};
    for (int i = 0; i < list.count; i++) {
        order[i] = checked_axis(ctx, node, list.items[i], type);
        if (seen[order[i]])
            REJECT(ctx, node, "got the axis %d twice in %s", order[i], sizes_text(ctx, list));
        seen[order[i]] = true;
    }
}

static const Type *infer_source(Context *ctx, const Node *node)
{
    if (node->prim == PRIM_SCALAR)
        return type_contiguous(ctx, node->args[1].dtype, &(Shape){0});
    return type_contiguous(ctx, DTYPE_I64, &(Shape){1, {node->args[0].size}});
}

/* Dense, and nested like the operand. */
static const Type *laid_out_like(Context *ctx, DType dtype, const Type *type)
{
    int order[MAX_RANK];
    type_order(ctx, &type, 1, order);
    return type_ordered(ctx, dtype, &type->shape, order);
}

static const Type *infer_cast(Context *ctx, const Node *node)
{
    const Type *x = accepted(ctx, node, 0);
    DType to = node->args[1].dtype;
    if (node->prim == PRIM_BITCAST && (!accepts(node->prim, to) || dtype_bytes(to) != dtype_bytes(x->dtype)))
        REJECT(ctx, node, "cannot read %s as %s", type_text(ctx, x), dtype_name(to));
    return laid_out_like(ctx, to, x);
}

static const Type *infer_copy(Context *ctx, const Node *node)
{
    const Type *x = node->operands[0]->type;
    Shape strides = one_for_each_axis(ctx, node, node->args[1], x);
    return type_strided(ctx, x->dtype, &x->shape, &strides);
}

static const Type *infer_pointwise(Context *ctx, const Node *node)
{
    if (node->prim == PRIM_CONVERT || node->prim == PRIM_BITCAST)
        return infer_cast(ctx, node);
    if (node->prim == PRIM_COPY || node->prim == PRIM_LAYOUT)
        return infer_copy(ctx, node);
    const Type *types[MAX_POINTWISE_OPERANDS] = {node->operands[0]->type};
    int first_value = node->prim == PRIM_WHERE;
    if (first_value && types[0]->dtype != DTYPE_BOOL)
        REJECT(ctx, node, "needs a bool condition, not %s", type_text(ctx, types[0]));
    const Type *x = accepted(ctx, node, first_value);
    for (int i = first_value; i < node->operand_count; i++) {
        types[i] = node->operands[i]->type;
        check_same_dtype(ctx, node, x, types[i]);
        check_same_shape(ctx, node, types[0], types[i]);
    }
    int order[MAX_RANK];
    type_order(ctx, types, node->operand_count, order);
    return type_ordered(ctx, prim_is_comparison(node->prim) ? DTYPE_BOOL : x->dtype, &x->shape, order);
}

static const Type *infer_broadcast(Context *ctx, const Node *node, const Type *x)
{
    Shape shape = arg_as_shape(node->args[1]);
    Shape strides = {.rank = shape.rank};
    int added = shape.rank - x->shape.rank;
    bool fits = added >= 0;
    for (int axis = shape.rank - 1; axis >= 0 && fits; axis--) {
        strides.at[axis] = expr_int(ctx, 0);
        if (axis >= added && x->shape.at[axis - added] == shape.at[axis])
            strides.at[axis] = x->strides.at[axis - added];
        else if (axis >= added)
            fits = expr_is(x->shape.at[axis - added], 1);
        else if (expr_is(shape.at[axis], 1) && axis + 1 < shape.rank)
            strides.at[axis] = expr_mul(ctx, shape.at[axis + 1], strides.at[axis + 1]);
    }
    if (!fits)
        fail(ctx, "cannot broadcast %s to %s", type_text(ctx, x), shape_text(ctx, &shape));
    return type_strided(ctx, x->dtype, &shape, &strides);
}

static const Type *infer_reshape(Context *ctx, const Node *node, const Type *x)
{
    Shape shape = arg_as_shape(node->args[1]);
    const Type *contiguous = type_contiguous(ctx, x->dtype, &shape);
    Expr before = shape_elements(ctx, &x->shape);
    Expr after = shape_elements(ctx, &shape);
    if (before != after)
        fail(ctx, "cannot reshape %s, of %s elements, to %s, of %s", type_text(ctx, x),
             expr_text(ctx, before), shape_text(ctx, &shape), expr_text(ctx, after));
    Shape strides;
    return type_view_strides(ctx, x, &shape, &strides) ? type_strided(ctx, x->dtype, &shape, &strides)
                                                       : contiguous;
}

static const Type *infer_permute(Context *ctx, const Node *node, const Type *x)
{
    int order[MAX_RANK] = {0};
    checked_permutation(ctx, node, x, order);
    Shape shape = x->shape;
    Shape strides = x->strides;
    for (int axis = 0; axis < shape.rank; axis++) {
        shape.at[axis] = x->shape.at[order[axis]];
        strides.at[axis] = x->strides.at[order[axis]];
    }
    return type_strided(ctx, x->dtype, &shape, &strides);
}

bool infer_slice_fits(Context *ctx, Expr size, Expr start, Expr length, int64_t step)
{
    if (expr_is(length, 0))
        return true;
    Expr end = expr_add(ctx, start, expr_scale(ctx, expr_offset(ctx, length, -1), step));
    return expr_proves_less_equal(ctx, expr_int(ctx, 0), step > 0 ? start : end) &&
           expr_proves_less_equal(ctx, step > 0 ? end : start, expr_offset(ctx, size, -1));
}

static const Type *infer_slice(Context *ctx, const Node *node, const Type *x)
{
    int axis = checked_axis(ctx, node, node->args[1], x);
    Expr start = node->args[2].size;
    Expr length = node->args[3].size;
    Expr step = node->args[4].size;
    if (!expr_is_constant(step) || step->constant == 0)
        REJECT(ctx, node, "needs a constant step other than 0, not %s", expr_text(ctx, step));
    if (!infer_slice_fits(ctx, x->shape.at[axis], start, length, step->constant))
        fail(ctx, "a slice of %s elements from %s in steps of %s may leave axis %d of %s",
             expr_text(ctx, length), expr_text(ctx, start), expr_text(ctx, step), axis, type_text(ctx, x));
    Shape shape = x->shape;
    Shape strides = x->strides;
    shape.at[axis] = length;
    if (length->max > 1 || step->constant <= x->shape.at[axis]->max)
        strides.at[axis] = expr_mul(ctx, strides.at[axis], step);
    return type_strided(ctx, x->dtype, &shape, &strides);
}

static const Type *infer_view(Context *ctx, const Node *node)
{
    const Type *x = node->operands[0]->type;
    switch (node->prim) {
    case PRIM_BROADCAST:
        return infer_broadcast(ctx, node, x);
    case PRIM_RESHAPE:
        return infer_reshape(ctx, node, x);
    case PRIM_PERMUTE:
        return infer_permute(ctx, node, x);
    case PRIM_BARRIER:
        return x;
    default:
        return infer_slice(ctx, node, x);
    }
}

/* Contiguous, unless every operand is an image or a volume with its channels innermost. */
static const Type *joined_type(Context *ctx, const Node *node, const Shape *shape)
{
    enum { IMAGE_RANK = 4, VOLUME_RANK = 5, CHANNELS = 1 };
    int order[MAX_RANK] = {0};
    bool channels_last = shape->rank == IMAGE_RANK || shape->rank == VOLUME_RANK;
    for (int i = 0; i < node->operand_count && channels_last; i++) {
        type_order(ctx, &node->operands[i]->type, 1, order);
        for (int at = 0; at + 1 < shape->rank; at++)
            channels_last = channels_last && order[at] == (at < CHANNELS ? at : at + 1);
    }
    return type_ordered(ctx, node->operands[0]->type->dtype, shape, channels_last ? order : NULL);
}

static const Type *infer_pad(Context *ctx, const Node *node)
{
    const Type *x = node->operands[0]->type;
    Shape shape = x->shape;
    for (int side = 1; side <= 2; side++) {
        Shape padding = one_for_each_axis(ctx, node, node->args[side], x);
        for (int axis = 0; axis < shape.rank; axis++) {
            if (!expr_proves_less_equal(ctx, expr_int(ctx, 0), padding.at[axis]))
                REJECT(ctx, node, "needs sizes of 0 or more, not %s", shape_text(ctx, &padding));
            shape.at[axis] = expr_add(ctx, shape.at[axis], padding.at[axis]);
        }
    }
    return joined_type(ctx, node, &shape);
}

static const Type *first_of_list(Context *ctx, const Node *node)
{
    if (!node->operand_count)
        REJECT(ctx, node, "needs %s", "at least one tensor");
    return node->operands[0]->type;
}

static const Type *infer_cat(Context *ctx, const Node *node)
{
    const Type *first = first_of_list(ctx, node);
    int axis = checked_axis(ctx, node, node->args[1], first);
    Shape shape = first->shape;
    for (int i = 1; i < node->operand_count; i++) {
        const Type *next = node->operands[i]->type;
        check_same_dtype(ctx, node, first, next);
        Shape others = next->shape;
        others.at[axis] = first->shape.at[axis];
        if (!shape_equal(&others, &first->shape))
            mismatch(ctx, node, arena_printf(&ctx->arena, "shapes that differ only in axis %d", axis), first,
                     next);
        shape.at[axis] = expr_add(ctx, shape.at[axis], next->shape.at[axis]);
    }
    return joined_type(ctx, node, &shape);
}

/* The type of what the indices of a gather or a scatter pick. */
static const Type *infer_picked(Context *ctx, const Node *node)
{
    const Type *x = node->operands[0]->type;
    Arg indices = node->args[1];
    if (indices.count != x->shape.rank)
        REJECT(ctx, node, "needs an index for each axis of %s, but got %d", type_text(ctx, x), indices.count);
    for (int i = 0; i < indices.count; i++) {
        const Type *index = indices.items[i].tensor->type;
        if (index->dtype != DTYPE_I64)
            REJECT(ctx, node, "needs i64 indices, not %s", type_text(ctx, index));
        check_same_shape(ctx, node, node->operands[1]->type, index);
    }
    return type_contiguous(ctx, x->dtype, &node->operands[indices.count ? 1 : 0]->type->shape);
}

static const Type *infer_scatter(Context *ctx, const Node *node)
{
    const Type *x = node->operands[0]->type;
    const Type *picked = infer_picked(ctx, node);
    const Type *updates = node->args[3].tensor->type;
    check_same_dtype(ctx, node, x, updates);
    if (!shape_equal(&picked->shape, &updates->shape))
        mismatch(ctx, node, "updates like the elements that they replace", picked, updates);
    const char *combine = node->args[4].string;
    Prim combiner = prim_scatter_combiner(combine);
    if (combiner == PRIM_COUNT)
        REJECT(ctx, node, "combines by \"replace\", \"add\", \"mul\", \"maximum\" or \"minimum\", not \"%s\"",
               combine);
    if (!accepts(combiner, x->dtype))
        REJECT(ctx, node, "cannot combine %s by \"%s\"", type_text(ctx, x), combine);
    return laid_out_like(ctx, x->dtype, x);
}

static const Type *infer_reduce(Context *ctx, const Node *node)
{
    const Type *x = accepted(ctx, node, 0);
    if (dtype_is_half(x->dtype))
        REJECT(ctx, node, "does not take %s: convert it to f32 first", type_text(ctx, x));
    Arg axes = node->args[1];
    bool dropped[MAX_RANK] = {false};
    for (int i = 0; i < axes.count; i++) {
        int axis = checked_axis(ctx, node, axes.items[i], x);
        if (i && axis <= arg_as_axis(axes.items[i - 1]))
            REJECT(ctx, node, "needs ascending axes, not %s", sizes_text(ctx, axes));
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
        if (node->kind == NODE_OPERATOR)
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

static const Type *infer_scan(Context *ctx, const Node *node, int result)
{
    const Type *first = first_of_list(ctx, node);
    checked_axis(ctx, node, node->args[2], first);
    const Type *x = accepted(ctx, node, result);
    check_same_shape(ctx, node, first, x);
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
            mismatch(ctx, node, "a function that keeps the type of an element", element, ends[i]->type);
    if (result == 0)
        check_pointwise_body(ctx, node, combine);
    return type_contiguous(ctx, x->dtype, &x->shape);
}

static const Type *infer_argsort(Context *ctx, const Node *node)
{
    const Type *x = accepted(ctx, node, 0);
    checked_axis(ctx, node, node->args[1], x);
    return laid_out_like(ctx, DTYPE_I64, x);
}

static const Type *product_type(Context *ctx, const Node *node, const Type *a, const Type *b)
{
    int rank = a->shape.rank;
    if (rank != b->shape.rank || rank < 2 || rank > 3 || a->shape.at[rank - 1] != b->shape.at[rank - 2] ||
        (rank == 3 && a->shape.at[0] != b->shape.at[0]))
        mismatch(ctx, node, "[M, K] and [K, N], or [B, M, K] and [B, K, N]", a, b);
    Shape shape = a->shape;
    shape.at[rank - 1] = b->shape.at[rank - 1];
    return type_contiguous(ctx, dtype_compute(a->dtype), &shape);
}

static const Type *infer_matmul(Context *ctx, const Node *node)
{
    const Type *a = accepted(ctx, node, 0);
    const Type *b = node->operands[1]->type;
    check_same_dtype(ctx, node, a, b);
    return product_type(ctx, node, a, b);
}

static const Type *infer_weighing(Context *ctx, const Node *node, int result)
{
    const Type *scores = node->operands[0]->type;
    const Type *v = node->operands[2]->type;
    bool attends = node->prim == PRIM_ATTEND;
    if (scores->dtype != (attends ? DTYPE_F32 : v->dtype) ||
        !(dtype_is_half(v->dtype) || v->dtype == DTYPE_F32))
        mismatch(ctx, node,
                 attends ? "f32 scores, and values of 16 or 32 bits"
                         : "weights and values of one type, of 16 or 32 bits",
                 scores, v);
    for (int i = 1; i < node->operand_count; i += 2) {
        if (node->operands[i]->node->prim != PRIM_MATMUL)
            REJECT(ctx, node, "needs the result of prim.matmul as its %s argument",
                   i == 1 ? "second" : "fourth");
        check_same_shape(ctx, node, scores, node->operands[i]->type);
    }
    const Type *type = product_type(ctx, node, scores, v);
    Shape rows = type->shape;
    rows.rank--;
    return result ? type_contiguous(ctx, DTYPE_F32, &rows) : type;
}

static const Type *infer_exchange(Context *ctx, const Node *node)
{
    const Type *x = accepted(ctx, node, 0);
    bool reduces = prim_info(node->prim)->accepts == ON_NUMBER;
    if (reduces && prim_exchange_op(node->args[1].string) < 0)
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

int infer_result_count(Context *ctx, const Node *node)
{
    if (node_is(node, FAMILY_CONTROL))
        return control_check(ctx, node);
    if (node->prim == PRIM_ATTEND && node->args[4].boolean)
        return 3;
    return node->prim == PRIM_SCAN && node->operand_count ? node->operand_count : 1;
}

const Type *infer_type(Context *ctx, const Node *node, int result)
{
    switch (prim_info(node->prim)->family) {
    case FAMILY_SOURCE:
        return infer_source(ctx, node);
    case FAMILY_POINTWISE:
        return infer_pointwise(ctx, node);
    case FAMILY_VIEW:
        return infer_view(ctx, node);
    case FAMILY_JOIN:
        return node->prim == PRIM_PAD ? infer_pad(ctx, node) : infer_cat(ctx, node);
    case FAMILY_GATHER:
        return infer_picked(ctx, node);
    case FAMILY_SCATTER:
        return infer_scatter(ctx, node);
    case FAMILY_REDUCE:
        return infer_reduce(ctx, node);
    case FAMILY_SCAN:
        return infer_scan(ctx, node, result);
    case FAMILY_SORT:
        return infer_argsort(ctx, node);
    case FAMILY_CONTRACT:
        return node_holds_scores(node) ? infer_weighing(ctx, node, result) : infer_matmul(ctx, node);
    case FAMILY_EXCHANGE:
        return infer_exchange(ctx, node);
    case FAMILY_CONTROL:
        return control_type(ctx, node, result);
    }
    UNREACHABLE();
}
