#include "ir/plan/scalar.h"

#include <string.h>

/* Indices this small can be added and, when the result is as small, multiplied without wrapping. */
static const int64_t INDEX_LIMIT = (int64_t)1 << 48;

static bool same_scalar(Scalar a, Scalar b)
{
    return a->kind == b->kind && a->dtype == b->dtype && a->prim == b->prim && a->number == b->number &&
           a->flag == b->flag && a->value.i == b->value.i && a->index == b->index && a->mask == b->mask &&
           a->combine == b->combine && a->roles == b->roles && a->count == b->count &&
           (!a->count ||
            !memcmp((const void *)a->operands, (const void *)b->operands, a->count * sizeof(Scalar)));
}

Scalar scalar_intern(Context *ctx, struct ScalarNode node)
{
    int64_t fields[] = {node.kind, node.dtype, node.prim, node.number, node.flag, node.value.i};
    node.hash = hash_bytes(fields, sizeof fields);
    uint64_t roles = 0;
    for (int i = 0; i < 2; i++) {
        Expr part = i ? node.mask : node.index;
        roles |= part ? part->vars : 0;
        node.hash = hash_combine(node.hash, part ? part->hash : 0);
    }
    for (int i = 0; i < node.count; i++) {
        roles |= node.operands[i]->roles;
        node.hash = hash_combine(node.hash, node.operands[i]->hash);
    }
    if (!scalar_is_root(&node))
        node.roles = node.kind == SCALAR_ROW_TOTAL ? roles & ~ROLE_BIT(ROLE_KEY) : roles;
    for (uint64_t key = node.hash;; key++) {
        Scalar known = map_get_bytes(&ctx->scalars, &key, sizeof key);
        if (known && same_scalar(known, &node))
            return known;
        if (known)
            continue;
        node.operands =
            (const Scalar *)arena_copy(&ctx->arena, (const void *)node.operands, node.count * sizeof(Scalar));
        Scalar made = arena_copy(&ctx->arena, &node, sizeof node);
        map_put_bytes(&ctx->arena, &ctx->scalars, &key, sizeof key, made);
        return made;
    }
}

Scalar scalar_constant(Context *ctx, DType dtype, Number value)
{
    return scalar_intern(ctx, (struct ScalarNode){.kind = SCALAR_CONSTANT, .dtype = dtype, .value = value});
}

Scalar scalar_index(Context *ctx, DType dtype, Expr index)
{
    if (expr_is_constant(index))
        return scalar_constant(ctx, dtype, (Number){.i = index->constant});
    return scalar_intern(ctx, (struct ScalarNode){.kind = SCALAR_INDEX, .dtype = dtype, .index = index});
}

Expr scalar_as_index(Context *ctx, Scalar s)
{
    Expr index = s->kind == SCALAR_INDEX ? s->index : NULL;
    if (s->kind == SCALAR_CONSTANT && (s->dtype == DTYPE_I64 || s->dtype == DTYPE_BOOL))
        index = expr_int(ctx, s->value.i);
    return index && index->min > -INDEX_LIMIT && index->max < INDEX_LIMIT ? index : NULL;
}

Expr scalar_value(Context *ctx, Scalar s, Expr extent)
{
    return expr_value(ctx, s, s->hash, s->roles, extent);
}

static double reach(Expr e)
{
    return (double)(e->max > -e->min ? e->max : -e->min) + 1;
}

static Expr index_product(Context *ctx, Expr a, Expr b)
{
    enum { MAX_PRODUCT_TERMS = 16 };
    bool is_small = (a->term_count + 1) * (b->term_count + 1) <= MAX_PRODUCT_TERMS;
    return is_small && reach(a) * reach(b) < (double)INDEX_LIMIT ? expr_mul(ctx, a, b) : NULL;
}

static Expr index_choice(Context *ctx, Expr condition, Expr a, Expr b)
{
    Expr step = index_product(ctx, condition, expr_sub(ctx, a, b));
    return step ? expr_add(ctx, b, step) : NULL;
}

static Expr fold_logic(Context *ctx, Prim prim, const Expr *x)
{
    if (prim == PRIM_BITWISE_NOT)
        return expr_not(ctx, x[0]);
    if (prim == PRIM_BITWISE_AND)
        return index_product(ctx, x[0], x[1]);
    if (prim != PRIM_BITWISE_OR)
        return NULL;
    Expr not_first = expr_not(ctx, x[0]);
    Expr neither = index_product(ctx, not_first, expr_not(ctx, x[1]));
    return neither ? expr_not(ctx, neither) : NULL;
}

static Expr fold_indices(Context *ctx, Prim prim, DType dtype, const Expr *x)
{
    switch (prim) {
    case PRIM_CONVERT:
        return dtype == DTYPE_I64 ? x[0] : NULL;
    case PRIM_NEG:
        return expr_scale(ctx, x[0], -1);
    case PRIM_ABS:
        return expr_max(ctx, x[0], expr_scale(ctx, x[0], -1));
    case PRIM_ADD:
        return expr_add(ctx, x[0], x[1]);
    case PRIM_SUB:
        return expr_sub(ctx, x[0], x[1]);
    case PRIM_MUL:
        return index_product(ctx, x[0], x[1]);
    case PRIM_DIV:
    case PRIM_FLOOR_DIV:
        return x[1]->min > 0 && (prim == PRIM_FLOOR_DIV || x[0]->min >= 0) ? expr_div(ctx, x[0], x[1]) : NULL;
    case PRIM_FMOD:
    case PRIM_FLOOR_MOD:
        return x[1]->min > 0 && (prim == PRIM_FLOOR_MOD || x[0]->min >= 0) ? expr_mod(ctx, x[0], x[1]) : NULL;
    case PRIM_MINIMUM:
        return expr_min(ctx, x[0], x[1]);
    case PRIM_MAXIMUM:
        return expr_max(ctx, x[0], x[1]);
    case PRIM_EQ:
        return expr_equal(ctx, x[0], x[1]);
    case PRIM_NE:
        return expr_not(ctx, expr_equal(ctx, x[0], x[1]));
    case PRIM_LT:
        return expr_less(ctx, x[0], x[1]);
    case PRIM_LE:
        return expr_less_equal(ctx, x[0], x[1]);
    case PRIM_WHERE:
        return index_choice(ctx, x[0], x[1], x[2]);
    default:
        return dtype == DTYPE_BOOL ? fold_logic(ctx, prim, x) : NULL;
    }
}

Scalar scalar_apply(Context *ctx, Prim prim, DType dtype, const Scalar *operands, int count)
{
    if (prim == PRIM_COPY || prim == PRIM_LAYOUT || (prim == PRIM_CONVERT && operands[0]->dtype == dtype))
        return operands[0];
    if (prim == PRIM_WHERE && operands[0]->kind == SCALAR_CONSTANT)
        return operands[operands[0]->value.i ? 1 : 2];
    /* Long chains of arithmetic stay scalars, whose parts are shared. */
    enum { MAX_INDEX_NODES = 256 };
    Expr indices[MAX_POINTWISE_OPERANDS] = {0};
    int budget = MAX_INDEX_NODES;
    bool all_indices = dtype == DTYPE_I64 || dtype == DTYPE_BOOL;
    for (int i = 0; i < count && all_indices; i++) {
        indices[i] = scalar_as_index(ctx, operands[i]);
        all_indices = indices[i] && expr_is_short(indices[i], &budget);
    }
    Expr folded = all_indices ? fold_indices(ctx, prim, dtype, indices) : NULL;
    if (folded)
        return scalar_index(ctx, dtype, folded);
    return scalar_intern(
        ctx, (struct ScalarNode){
                 .kind = SCALAR_APPLY, .dtype = dtype, .prim = prim, .operands = operands, .count = count});
}

static void walk_value(void *walk, Expr part)
{
    if (part->kind == EXPR_VALUE)
        walk_scalar(walk, part->payload);
}

void walk_index(ScalarWalk *walk, Expr index)
{
    if (index && index->has_value)
        expr_visit(index, walk_value, walk);
}

void walk_scalar(ScalarWalk *walk, Scalar s)
{
    if (map_get(&walk->seen, s))
        return;
    map_put(&walk->ctx->arena, &walk->seen, s, s);
    walk_index(walk, s->index);
    walk_index(walk, s->mask);
    bool stops = walk->stops_at_roots && (scalar_is_root(s) || s->kind == SCALAR_ROW_TOTAL);
    for (int i = 0; i < s->count && !stops; i++)
        walk_scalar(walk, s->operands[i]);
    VEC_PUSH(&walk->ctx->arena, walk->found, s);
}

ScalarList scalar_parts(Context *ctx, Scalar s, bool stops_at_roots)
{
    ScalarWalk walk = {.ctx = ctx, .stops_at_roots = stops_at_roots};
    walk_scalar(&walk, s);
    return walk.found;
}
