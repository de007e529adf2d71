#include "passes/util/inline.h"

void inline_note_source(Inliner *inliner, const Node *node)
{
    VEC_PUSH(&inliner->ctx->arena, inliner->nodes, node);
}

Scalar inline_load(Context *ctx, int number, const Type *layout, const Index *index, Expr mask)
{
    return scalar_intern(ctx, (struct ScalarNode){.kind = SCALAR_LOAD,
                                                  .dtype = layout->dtype,
                                                  .number = number,
                                                  .index = index_offset(ctx, index, &layout->strides),
                                                  .mask = mask});
}

static Scalar add_check(Inliner *inliner, const Node *node, struct ScalarNode check)
{
    Context *ctx = inliner->ctx;
    Scalar unnumbered = scalar_intern(ctx, check);
    Scalar known = map_get(&inliner->numbered, unnumbered);
    if (known)
        return known;
    check.number = inliner->checks.count;
    Scalar numbered = scalar_intern(ctx, check);
    VEC_PUSH(&ctx->arena, inliner->checks, numbered);
    VEC_PUSH(&ctx->arena, inliner->checkers, node);
    map_put(&ctx->arena, &inliner->numbered, unnumbered, numbered);
    return numbered;
}

static Scalar inline_constant(Context *ctx, Arg value, DType dtype)
{
    if (value.kind != ARG_INT || expr_is_constant(value.size))
        return scalar_constant(ctx, dtype, arg_as_number(value, dtype));
    Scalar size = scalar_index(ctx, DTYPE_I64, value.size);
    return scalar_apply(ctx, PRIM_CONVERT, dtype, &size, 1);
}

static bool is_never_zero(Context *ctx, Scalar s)
{
    Expr index = scalar_as_index(ctx, s);
    return s->kind == SCALAR_CONSTANT ? s->value.i != 0 : index && (index->min > 0 || index->max < 0);
}

static Scalar inline_pointwise(Inliner *inliner, const Node *node, const Index *index, Expr mask)
{
    Scalar operands[MAX_POINTWISE_OPERANDS] = {0};
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = inline_tensor(inliner, node->operands[i], index, mask);
    DType dtype = node->results[0]->type->dtype;
    if (node->prim == PRIM_CHECK)
        return add_check(
            inliner, node,
            (struct ScalarNode){
                .kind = SCALAR_CHECK_TRUE, .dtype = dtype, .mask = mask, .operands = operands, .count = 1});
    Scalar divisor = operands[1];
    if (divisor && prim_divides(node->prim) && !dtype_is_float(dtype) &&
        !is_never_zero(inliner->ctx, divisor))
        operands[1] = add_check(inliner, node,
                                (struct ScalarNode){.kind = SCALAR_CHECK_DIVISOR,
                                                    .dtype = dtype,
                                                    .mask = mask,
                                                    .operands = &divisor,
                                                    .count = 1});
    return scalar_apply(inliner->ctx, node->prim, dtype, operands, node->operand_count);
}

/* The tensor's element where `inside` holds, else `outside`; or the element alone when that is NULL. */
static Scalar inline_part(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask, Expr inside,
                          Scalar outside)
{
    Context *ctx = inliner->ctx;
    if (expr_is(inside, 0) || shape_is_empty(&tensor->type->shape))
        return outside;
    Scalar element = inline_tensor(inliner, tensor, index, expr_mul(ctx, mask, inside));
    if (!outside)
        return element;
    Scalar operands[] = {scalar_index(ctx, DTYPE_BOOL, inside), element, outside};
    return scalar_apply(ctx, PRIM_WHERE, element->dtype, operands, COUNT_OF(operands));
}

static Expr is_between(Context *ctx, Expr position, Expr size, bool checks_start, bool checks_end)
{
    Expr started = checks_start ? expr_nonnegative(ctx, position) : expr_int(ctx, 1);
    return checks_end ? expr_mul(ctx, started, expr_less(ctx, position, size)) : started;
}

static Scalar inline_pad(Inliner *inliner, const Node *node, const Index *index, Expr mask)
{
    Context *ctx = inliner->ctx;
    const Type *source = node->operands[0]->type;
    Index inner = *index;
    Expr inside = expr_int(ctx, 1);
    for (int axis = 0; axis < index->rank; axis++) {
        Expr before = node->args[1].items[axis].size, after = node->args[2].items[axis].size;
        inner.at[axis] = expr_sub(ctx, index->at[axis], before);
        inside = expr_mul(
            ctx, inside,
            is_between(ctx, inner.at[axis], source->shape.at[axis], !expr_is(before, 0), !expr_is(after, 0)));
    }
    return inline_part(inliner, node->operands[0], &inner, mask, inside,
                       inline_constant(ctx, node->args[3], source->dtype));
}

static Scalar inline_cat(Inliner *inliner, const Node *node, const Index *index, Expr mask)
{
    Context *ctx = inliner->ctx;
    int axis = arg_as_axis(node->args[1]);
    Index inner = *index;
    Scalar result = NULL;
    for (int i = 0; i < node->operand_count; i++) {
        Expr size = node->operands[i]->type->shape.at[axis];
        Expr inside = is_between(ctx, inner.at[axis], size, i > 0, i + 1 < node->operand_count);
        result = inline_part(inliner, node->operands[i], &inner, mask, inside, result);
        inner.at[axis] = expr_sub(ctx, inner.at[axis], size);
    }
    return result ? result : scalar_constant(ctx, node->results[0]->type->dtype, (Number){0});
}

/* `position` as an index expression, if that needs no check. */
static Expr known_position(Context *ctx, Scalar position, Expr size, bool wraps, Expr mask)
{
    Expr index = scalar_as_index(ctx, position);
    if (index && wraps)
        index = expr_add(ctx, index, expr_mul(ctx, size, expr_less(ctx, index, expr_int(ctx, 0))));
    return index && expr_mul(ctx, mask, is_between(ctx, index, size, true, true)) == mask ? index : NULL;
}

/* Whether the check changed nothing but the sign. A failed one gives 0. */
static Expr check_passed(Context *ctx, Scalar check)
{
    Scalar position = check->operands[0];
    Scalar same = scalar_apply(ctx, PRIM_EQ, DTYPE_BOOL, (Scalar[]){position, check}, 2);
    if (check->flag) {
        Scalar size = scalar_index(ctx, DTYPE_I64, check->index);
        Scalar wrapped = scalar_apply(ctx, PRIM_ADD, DTYPE_I64, (Scalar[]){position, size}, 2);
        Scalar same_wrapped = scalar_apply(ctx, PRIM_EQ, DTYPE_BOOL, (Scalar[]){wrapped, check}, 2);
        same = scalar_apply(ctx, PRIM_BITWISE_OR, DTYPE_BOOL, (Scalar[]){same, same_wrapped}, 2);
    }
    return scalar_value(ctx, scalar_apply(ctx, PRIM_CONVERT, DTYPE_I64, &same, 1), expr_int(ctx, 2));
}

Index inline_indices(Inliner *inliner, const Node *node, const Index *index, Expr mask, Expr *valid)
{
    Context *ctx = inliner->ctx;
    const Shape *shape = &node->operands[0]->type->shape;
    bool wraps = node->args[2].boolean;
    Index result = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++) {
        Expr size = shape->at[axis];
        Scalar position = inline_tensor(inliner, node->args[1].items[axis].tensor, index, mask);
        result.at[axis] = known_position(ctx, position, size, wraps, mask);
        if (result.at[axis])
            continue;
        Scalar check = add_check(inliner, node,
                                 (struct ScalarNode){.kind = SCALAR_CHECK_INDEX,
                                                     .dtype = DTYPE_I64,
                                                     .flag = wraps,
                                                     .index = size,
                                                     .mask = mask,
                                                     .operands = &position,
                                                     .count = 1});
        result.at[axis] = scalar_value(ctx, check, expr_max(ctx, size, expr_int(ctx, 1)));
        if (node->prim == PRIM_SCATTER)
            *valid = expr_mul(ctx, *valid, check_passed(ctx, check));
        *valid = expr_mul(ctx, *valid, expr_less(ctx, expr_int(ctx, 0), size));
    }
    return result;
}

static Scalar inline_gather(Inliner *inliner, const Node *node, const Index *index, Expr mask)
{
    Context *ctx = inliner->ctx;
    const Tensor *source = node->operands[0];
    Expr valid = mask;
    Index inner = inline_indices(inliner, node, index, mask, &valid);
    Scalar element = inline_tensor(inliner, source, &inner, valid);
    /* An index is checked even if the element does not depend on it. A copy evaluates all its operands. */
    for (int axis = 0; axis < inner.rank; axis++) {
        if (inner.at[axis]->kind != EXPR_VALUE)
            continue;
        ScalarWalk walk = {.ctx = ctx};
        walk_scalar(&walk, element);
        Scalar operands[] = {element, inner.at[axis]->payload};
        if (!map_get(&walk.seen, operands[1]))
            element = scalar_intern(ctx, (struct ScalarNode){.kind = SCALAR_APPLY,
                                                             .dtype = element->dtype,
                                                             .prim = PRIM_COPY,
                                                             .operands = operands,
                                                             .count = 2});
    }
    return element;
}

/* The node is no reduction or the like. */
static Scalar inline_node(Inliner *inliner, const Node *node, const Index *index, Expr mask)
{
    Context *ctx = inliner->ctx;
    if (node_is(node, FAMILY_VIEW)) {
        Index inner = index_in_operand(ctx, node, index);
        return inline_tensor(inliner, node->operands[0], &inner, mask);
    }
    if (node->prim == PRIM_SCALAR)
        return inline_constant(ctx, node->args[0], node->results[0]->type->dtype);
    if (node->prim == PRIM_IOTA)
        return scalar_index(ctx, DTYPE_I64, index->at[0]);
    inline_note_source(inliner, node);
    if (node->prim == PRIM_PAD)
        return inline_pad(inliner, node, index, mask);
    if (node->prim == PRIM_CAT)
        return inline_cat(inliner, node, index, mask);
    if (node->prim == PRIM_GATHER)
        return inline_gather(inliner, node, index, mask);
    ASSERT(node_is(node, FAMILY_POINTWISE));
    return inline_pointwise(inliner, node, index, mask);
}

Scalar inline_tensor(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask)
{
    if (shape_is_empty(&tensor->type->shape))
        return scalar_constant(inliner->ctx, tensor->type->dtype, (Number){0});
    const void *key[MAX_RANK + 2] = {tensor, mask};
    for (int axis = 0; axis < index->rank; axis++)
        key[axis + 2] = index->at[axis];
    size_t size = (size_t)(index->rank + 2) * sizeof *key;
    Scalar result = map_get_bytes(&inliner->done, (const void *)key, size);
    if (result)
        return result;
    result = inliner->fetch(inliner, tensor, index, mask);
    if (!result)
        result = inline_node(inliner, tensor->node, index, mask);
    if (result->kind != SCALAR_LOAD && !map_get(&inliner->origins, result))
        map_put(&inliner->ctx->arena, &inliner->origins, result, &tensor->node->loc);
    map_put_bytes(&inliner->ctx->arena, &inliner->done, (const void *)key, size, result);
    return result;
}
