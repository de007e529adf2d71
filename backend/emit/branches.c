#include "backend/emit/branches.h"
enum { LEAST_LOOKUPS = 2 };

static bool is_check(Scalar s)
{
    return s->kind == SCALAR_CHECK_INDEX || s->kind == SCALAR_CHECK_DIVISOR || s->kind == SCALAR_CHECK_TRUE;
}

static bool is_worth_skipping(ScalarList parts)
{
    int lookups = 0;
    VEC_EACH (each, parts) {
        Scalar part = *each;
        if (scalar_is_root(part) || part->kind == SCALAR_ROW_TOTAL ||
            (is_check(part) && (expr_is(part->mask, 1) || part->mask->has_value)))
            return false;
        lookups += part->kind == SCALAR_LOAD && part->index->has_value && !expr_is(part->mask, 1);
    }
    return lookups >= LEAST_LOOKUPS;
}

/* A side must run where it is chosen, and also wherever one of its checks could fail. */
static Value is_needed(Emitter *e, const Point *point, Scalar choice, int side, ScalarList parts)
{
    Gen *g = e->g;
    Value needed = emit_scalar(e, point, choice->operands[0]);
    needed = side == 1 ? needed : gen_not(g, needed);
    VEC_EACH (part, parts) {
        if (!is_check(*part))
            continue;
        Value is_on = emit_scalar(e, point, scalar_index(e->ctx, DTYPE_BOOL, (*part)->mask));
        needed = gen_op(g, OP_OR, needed, is_on);
    }
    return emit_fold_vector(g, PRIM_BITWISE_OR, DTYPE_BOOL, needed);
}

static int width_at(const Point *point, Scalar s)
{
    for (int role = 0; role < ROLE_COUNT; role++)
        if (s->roles & ROLE_BIT(role) && expr_uses(point->at[role], SLOT_ELEMENT))
            return point->width;
    return 1;
}

Value emit_side(Emitter *e, const Point *point, Scalar choice, int side)
{
    Gen *g = e->g;
    Scalar condition = choice->operands[0], s = choice->operands[side];
    if (condition->kind != SCALAR_INDEX || condition->index->has_value || !dtype_is_float(s->dtype) ||
        s->kind != SCALAR_APPLY)
        return emit_scalar(e, point, s);
    ScalarList parts = scalar_parts(e->ctx, s, true);
    if (!is_worth_skipping(parts))
        return emit_scalar(e, point, s);
    VectorType type = {element_for(s->dtype), width_at(point, s)};
    Variable value = gen_variable(g, "piece", gen_zero(g, type));
    GEN_IF (g, is_needed(e, point, choice, side, parts))
        gen_set(g, value, gen_splat(g, emit_scalar(e, point, s), type.width));
    return gen_get(g, value);
}
