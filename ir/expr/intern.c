/* The leaves of expressions, interning, and the constant range of every node. */
#include <string.h>

#include "ir/expr/internal.h"

typedef struct {
    int64_t min, max;
} Range;

static bool is_unbounded(int64_t bound)
{
    return bound == INT64_MIN || bound == INT64_MAX;
}

static int64_t smaller(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static int64_t larger(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static int64_t bound_product(int64_t a, int64_t b)
{
    int64_t product;
    if (!a || !b)
        return 0;
    if (is_unbounded(a) || is_unbounded(b) || __builtin_mul_overflow(a, b, &product))
        return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
    return product;
}

static int64_t bound_sum(int64_t a, int64_t b, int64_t unbounded)
{
    int64_t sum;
    return is_unbounded(a) || is_unbounded(b) || __builtin_add_overflow(a, b, &sum) ? unbounded : sum;
}

static Range range_product(Range a, Expr b)
{
    int64_t corners[] = {bound_product(a.min, b->min), bound_product(a.min, b->max),
                         bound_product(a.max, b->min), bound_product(a.max, b->max)};
    return (Range){smaller(smaller(corners[0], corners[1]), smaller(corners[2], corners[3])),
                   larger(larger(corners[0], corners[1]), larger(corners[2], corners[3]))};
}

static Range range_of_sum(const struct ExprNode *node)
{
    Range range = {node->constant, node->constant};
    for (int i = 0; i < node->term_count; i++) {
        Term term = node->terms[i];
        Range part = range_product((Range){term.coefficient, term.coefficient}, term.factor);
        range = (Range){bound_sum(range.min, part.min, INT64_MIN), bound_sum(range.max, part.max, INT64_MAX)};
    }
    return range;
}

/* A variable below B * H * W, divided by H * W, is below B, however large the product may be. Gives that
 * bound, or INT64_MAX unless the divisor is made of factors of the extent. */
static int64_t digit_limit(Expr extent, Expr divisor)
{
    Terms whole = expr_terms(extent), part = expr_terms(divisor);
    if (whole.constant || part.constant || whole.count != 1 || part.count != 1)
        return INT64_MAX;
    Term above = term_at(&whole, 0), below = term_at(&part, 0);
    if (below.coefficient < 1 || above.coefficient % below.coefficient)
        return INT64_MAX;
    Range rest = {above.coefficient / below.coefficient, above.coefficient / below.coefficient};
    Expr wanted = below.factor;
    for (Expr atoms = above.factor; atoms; atoms = other_atoms(atoms)) {
        if (wanted && first_atom(wanted) == first_atom(atoms))
            wanted = other_atoms(wanted);
        else
            rest = range_product(rest, first_atom(atoms));
    }
    return wanted ? INT64_MAX : rest.max;
}

/* A divisor that can be 0 gives 0 there, and the range covers that. */
static Range range_of_quotient(Expr a, Expr b)
{
    int64_t least = larger(b->min, 1), most = larger(b->max, 1);
    Range range = {is_unbounded(a->min) ? INT64_MIN : floor_div(a->min, a->min < 0 ? least : most),
                   is_unbounded(a->max) ? INT64_MAX : floor_div(a->max, a->max < 0 ? most : least)};
    int64_t limit = a->kind == EXPR_VAR ? digit_limit(a->a, b) : INT64_MAX;
    if (!is_unbounded(limit))
        range.max = smaller(range.max, larger(limit - 1, 0));
    return b->min > 0 ? range : (Range){smaller(range.min, 0), larger(range.max, 0)};
}

static Range range_of(const struct ExprNode *node)
{
    Expr a = node->a, b = node->b;
    switch (node->kind) {
    case EXPR_CONSTANT:
        return (Range){node->constant, node->constant};
    case EXPR_DIM:
        return (Range){node->min, node->max};
    case EXPR_VAR:
    case EXPR_VALUE:
        return (Range){0, larger(bound_sum(a->max, -1, INT64_MAX), 0)};
    case EXPR_DIV:
        return range_of_quotient(a, b);
    case EXPR_MOD:
        return (Range){0,
                       smaller(larger(bound_sum(b->max, -1, INT64_MAX), 0), a->min < 0 ? INT64_MAX : a->max)};
    case EXPR_MIN:
        return (Range){smaller(a->min, b->min), smaller(a->max, b->max)};
    case EXPR_NONNEGATIVE:
        return (Range){0, 1};
    case EXPR_LITERAL:
        return (Range){0, 0};
    case EXPR_FLOAT: {
        Range range;
        float_range(node, &range.min, &range.max);
        return range;
    }
    case EXPR_PRODUCT:
        return range_product((Range){a->min, a->max}, b);
    case EXPR_SUM:
        return range_of_sum(node);
    }
    UNREACHABLE();
}

static void absorb(struct ExprNode *node, Expr part)
{
    if (!part)
        return;
    node->vars |= part->vars;
    node->has_value |= part->has_value;
    node->hash = hash_combine(node->hash, part->hash);
}

static bool same_node(Expr a, Expr b)
{
    return a->kind == b->kind && a->constant == b->constant && a->a == b->a && a->b == b->b &&
           a->payload == b->payload && a->min == b->min && a->max == b->max && a->name == b->name &&
           a->modulus == b->modulus && a->term_count == b->term_count &&
           (!a->term_count || !memcmp(a->terms, b->terms, (size_t)a->term_count * sizeof(Term)));
}

Expr expr_intern(Context *ctx, struct ExprNode node)
{
    Range range = range_of(&node);
    node.min = range.min;
    node.max = range.max;
    node.hash = hash_combine(hash_combine(1, node.kind), (uint64_t)node.constant);
    absorb(&node, node.a);
    absorb(&node, node.b);
    for (int i = 0; i < node.term_count; i++) {
        node.hash = hash_combine(node.hash, (uint64_t)node.terms[i].coefficient);
        absorb(&node, node.terms[i].factor);
    }
    /* Nodes of one hash take successive keys. */
    for (uint64_t key = hash_combine(node.hash, (uintptr_t)node.payload);; key++) {
        Expr known = map_get_bytes(&ctx->exprs, &key, sizeof key);
        if (known && same_node(known, &node))
            return known;
        if (known)
            continue;
        if (node.term_count)
            node.terms = arena_copy(&ctx->arena, node.terms, (size_t)node.term_count * sizeof(Term));
        Expr made = arena_copy(&ctx->arena, &node, sizeof node);
        map_put_bytes(&ctx->arena, &ctx->exprs, &key, sizeof key, made);
        return made;
    }
}

Expr expr_cached(Context *ctx, ExprKind kind, Expr a, Expr b, Expr (*make)(Context *, Expr, Expr))
{
    uintptr_t key[] = {kind, (uintptr_t)a, (uintptr_t)b, (uintptr_t)ctx->known};
    Expr result = map_get_bytes(&ctx->exprs, key, sizeof key);
    if (!result) {
        result = make(ctx, a, b);
        map_put_bytes(&ctx->arena, &ctx->exprs, key, sizeof key, result);
    }
    return result;
}

int expr_order(Expr a, Expr b)
{
    if (a == b)
        return 0;
    if (a->kind != b->kind)
        return a->kind < b->kind ? -1 : 1;
    if (a->kind == EXPR_PRODUCT)
        return a->a != b->a ? expr_order(a->a, b->a) : expr_order(a->b, b->b);
    if (a->constant != b->constant)
        return a->constant < b->constant ? -1 : 1;
    if (a->hash != b->hash)
        return a->hash < b->hash ? -1 : 1;
    return (uintptr_t)a < (uintptr_t)b ? -1 : 1;
}

Expr expr_int(Context *ctx, int64_t value)
{
    return expr_intern(ctx, (struct ExprNode){.kind = EXPR_CONSTANT, .constant = value});
}

Expr expr_dim(Context *ctx, const char *name, int number, int64_t min, int64_t max)
{
    return expr_intern(
        ctx, (struct ExprNode){.kind = EXPR_DIM, .constant = number, .name = name, .min = min, .max = max});
}

Expr expr_var(Context *ctx, int slot, Expr extent)
{
    ASSERT(slot >= 0 && slot < EXPR_SLOT_COUNT);
    if (expr_is_constant(extent) && extent->constant <= 1)
        return expr_int(ctx, 0);
    return expr_intern(
        ctx, (struct ExprNode){.kind = EXPR_VAR, .constant = slot, .a = extent, .vars = (uint64_t)1 << slot});
}

Expr expr_value(Context *ctx, const void *payload, uint64_t hash, uint64_t vars, Expr extent)
{
    return expr_intern(ctx, (struct ExprNode){.kind = EXPR_VALUE,
                                              .constant = (int64_t)hash,
                                              .a = extent,
                                              .payload = payload,
                                              .vars = vars,
                                              .has_value = true});
}

int64_t floor_div(int64_t a, int64_t b)
{
    if (b == -1)
        return (int64_t)(0 - (uint64_t)a);
    return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
}

int64_t floor_mod(int64_t a, int64_t b)
{
    if (!b || b == -1)
        return 0;
    int64_t rest = a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

int64_t integer_gcd(int64_t a, int64_t b)
{
    while (b) {
        int64_t rest = floor_mod(a, b);
        a = b;
        b = rest;
    }
    return a < 0 && a != INT64_MIN ? -a : a;
}
