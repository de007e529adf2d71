/* Scalars as values. */
#include "backend/emit/branches.h"
#include "backend/emit/emit.h"
#include "backend/emit/known.h"

static Known *known_scalar(Emitter *e, const Point *point, Scalar s)
{
    const void *key[ROLE_COUNT + 2] = {s, scalar_is_root(s) ? NULL : point->guard};
    for (int role = 0; role < ROLE_COUNT; role++)
        key[role + 2] = s->roles & ROLE_BIT(role) ? point->at[role] : NULL;
    return known_entry(e, (const void *)key, sizeof key);
}

static Value emit_load(Emitter *e, const Point *point, Scalar s)
{
    Place place = emit_place(e, point, s->index, s->mask, s->roles);
    Value value = memory_load(e->g, launch_argument(e, s->number), place);
    return s->dtype == DTYPE_BOOL ? gen_opi(e->g, OP_NE, value, 0) : value;
}

/* Gives the roles of extent 1, which no index shows. A thread that is outside such a role still loads, and
 * may read an element that the kernel has already overwritten. */
static uint64_t single_roles(const Kernel *kernel)
{
    uint64_t roles = 0;
    for (int role = 0; role < ROLE_COUNT; role++)
        roles |= expr_is(kernel->extents[role], 1) ? ROLE_BIT(role) : 0;
    return roles;
}

static void raise_unless(Emitter *e, const Point *point, Scalar check, Value is_valid, Value value)
{
    Gen *g = e->g;
    Value is_on = emit_is_on(e, point, check->mask, check->roles | single_roles(e->kernel));
    Value fails = gen_both(g, is_on, gen_not(g, is_valid));
    Value culprit = gen_element(g, value, 0);
    for (int i = 1; i < type_of(fails).width; i++) {
        Value candidate = gen_element(g, value, i);
        culprit = gen_select(g, gen_element(g, fails, i), candidate, culprit);
    }
    GEN_IF (g, emit_fold_vector(g, PRIM_BITWISE_OR, DTYPE_BOOL, fails))
        launch_raise(e, check->number, culprit);
}

static Value emit_check(Emitter *e, const Point *point, Scalar s)
{
    Gen *g = e->g;
    Value given = emit_scalar(e, point, s->operands[0]), value = given, is_valid;
    if (s->kind == SCALAR_CHECK_DIVISOR) {
        is_valid = gen_opi(g, OP_NE, value, 0);
    } else if (s->kind == SCALAR_CHECK_TRUE) {
        is_valid = value;
    } else {
        Value size = emit_index(e, s->index);
        if (s->flag) {
            Value from_end = gen_add(g, value, size);
            value = gen_select(g, gen_opi(g, OP_LT, value, 0), from_end, value);
        }
        is_valid = gen_op(g, OP_ULT, value, size);
    }
    raise_unless(e, point, s, is_valid, given);
    return gen_select(g, is_valid, value,
                      gen_integer(g, element_for(s->dtype), s->kind != SCALAR_CHECK_INDEX));
}

static bool is_applied(Scalar s, Prim prim)
{
    return s->kind == SCALAR_APPLY && s->prim == prim;
}

static bool is_exponential(Scalar s)
{
    return is_applied(s, PRIM_EXP) || is_applied(s, PRIM_EXP2) || is_applied(s, PRIM_FAST_EXP);
}

/* Tells whether `s` is an exponential plus at least 1, as in a sigmoid, so that its reciprocal can't
 * overflow. */
static bool is_at_least_one(Scalar s)
{
    for (int i = 0; i < 2 && is_applied(s, PRIM_ADD); i++)
        if (s->operands[i]->kind == SCALAR_CONSTANT && s->operands[i]->value.f >= 1 &&
            is_exponential(s->operands[1 - i]))
            return true;
    return false;
}

static Value emit_applied(Emitter *e, const Point *point, Scalar s)
{
    Value x[MAX_POINTWISE_OPERANDS] = {0};
    for (int i = 0; i < s->count; i++)
        x[i] = s->prim == PRIM_WHERE && i ? emit_side(e, point, s, i) : emit_scalar(e, point, s->operands[i]);
    if (s->prim == PRIM_FAST_DIV && s->dtype == DTYPE_F32 && is_at_least_one(s->operands[1]))
        return gen_mul(e->g, x[0], emit_fast_reciprocal(e->g, x[1]));
    return emit_apply(e->g, s->prim, s->operands[s->count - 1]->dtype, s->dtype, x);
}

static Value emit_position(Emitter *e, const Point *point, Scalar s)
{
    Expr index = emit_substitute(e, point, s->index);
    if (s->dtype != DTYPE_BOOL)
        return gen_cast(e->g, emit_index(e, index), ELEMENT_I64);
    Value holds = emit_condition(e, index);
    return holds ? holds : gen_integer(e->g, ELEMENT_I1, 1);
}

static Value emit_row_total(Emitter *e, const Point *point, Scalar s)
{
    Gen *g = e->g;
    Expr partials = e->kernel->extents[ROLE_KEY];
    emit_invariants(e, point, s->operands[0], s->roles);
    Variable total = gen_variable(g, "total", emit_number(g, s->dtype, number_identity(s->prim, s->dtype)));
    GEN_FOR (g, key, gen_int(g, 0), gen_int(g, (int)partials->constant), gen_int(g, 1)) {
        Point partial = point_at(*point, ROLE_KEY, emit_leaf(e, key, partials), NULL);
        Value term = emit_scalar(e, &partial, s->operands[0]);
        gen_set(g, total, emit_combine(g, s->prim, s->dtype, gen_get(g, total), term));
    }
    return gen_get(g, total);
}

static Value compute_scalar(Emitter *e, const Point *point, Scalar s)
{
    switch (s->kind) {
    case SCALAR_CONSTANT:
        return emit_number(e->g, s->dtype, s->value);
    case SCALAR_INDEX:
        return emit_position(e, point, s);
    case SCALAR_LOAD:
        return emit_load(e, point, s);
    case SCALAR_APPLY:
        return emit_applied(e, point, s);
    case SCALAR_CHECK_INDEX:
    case SCALAR_CHECK_DIVISOR:
    case SCALAR_CHECK_TRUE:
        return emit_check(e, point, s);
    case SCALAR_ROW_TOTAL:
        ASSERT(!expr_uses(point->at[ROLE_ROW], SLOT_ELEMENT));
        return emit_row_total(e, point, s);
    default:
        internal_error(__FILE__, __LINE__, "the skeleton has not defined a root at this point");
    }
}

Value emit_scalar(Emitter *e, const Point *point, Scalar s)
{
    Known *known = known_scalar(e, point, s);
    if (known->value)
        return known->value;
    const Loc *outer = gen_locate(e->g, map_get(&e->kernel->origins, s));
    Value value = compute_scalar(e, point, s);
    gen_locate(e->g, outer);
    return known_set(e, known, value);
}

void emit_define(Emitter *e, const Point *point, Scalar s, Value value)
{
    known_set(e, known_scalar(e, point, s), value);
}

bool emit_is_known(Emitter *e, const Point *point, Scalar s)
{
    return known_scalar(e, point, s)->value != NULL;
}

bool scalar_uses_root(Context *ctx, Scalar s)
{
    ScalarList parts = scalar_parts(ctx, s, true);
    VEC_EACH (part, parts)
        if (scalar_is_root(*part))
            return true;
    return false;
}

void emit_invariants(Emitter *e, const Point *point, Scalar s, uint64_t roles)
{
    ScalarList parts = scalar_parts(e->ctx, s, true);
    VEC_EACH (part, parts)
        if (!((*part)->roles & ~roles) && !scalar_uses_root(e->ctx, *part))
            emit_scalar(e, point, *part);
}

void emit_loads(Emitter *e, const Point *points, int count, Scalar s, bool only_constants)
{
    ScalarList parts = scalar_parts(e->ctx, s, true);
    VEC_EACH (item, parts) {
        Scalar part = *item;
        if (part->kind != SCALAR_LOAD || part->index->has_value || part->mask->has_value ||
            (only_constants && !e->kernel->arguments.items[part->number].is_constant))
            continue;
        for (int i = 0; i < count; i++)
            emit_scalar(e, &points[i], part);
    }
}

void emit_prefetch(Emitter *e, const Point *point, Scalar s, uint64_t roles)
{
    ScalarList parts = scalar_parts(e->ctx, s, false);
    VEC_EACH (part, parts) {
        Scalar load = *part;
        if (load->kind != SCALAR_LOAD || load->index->has_value || load->mask->has_value ||
            (load->roles & roles) != roles)
            continue;
        Place place = emit_place(e, point, load->index, load->mask, load->roles);
        memory_prefetch(e->g, launch_argument(e, load->number), place);
    }
}
