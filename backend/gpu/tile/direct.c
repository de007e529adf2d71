#include "backend/gpu/tile/direct.h"

/* A load gives 0 outside its mask, so a border of zeros needs no choice. One would make each load wait for
 * the predicates of those before it. Gives NULL for any other scalar. */
static Scalar as_masked_load(Context *ctx, Scalar s)
{
    Expr mask = expr_int(ctx, 1);
    while (s->kind == SCALAR_APPLY && s->prim == PRIM_WHERE && s->operands[0]->kind == SCALAR_INDEX &&
           s->operands[2]->kind == SCALAR_CONSTANT && !s->operands[2]->value.i) {
        mask = expr_mul(ctx, mask, s->operands[0]->index);
        s = s->operands[1];
    }
    return s->kind == SCALAR_LOAD && s->mask == mask && s->roles & ROLE_BIT(ROLE_K) ? s : NULL;
}

Value direct_run(Emitter *e, Scalar operand, Point point, Expr first, int count, int width)
{
    Gen *g = e->g;
    Value parts[VECTOR_BYTES];
    Scalar load = as_masked_load(e->ctx, operand);
    width = width < count ? width : count;
    for (int i = 0; i < count; i += width) {
        Point own = tile_point(e, point, ROLE_K, expr_offset(e->ctx, first, i), width);
        Value part = gen_splat(g, emit_scalar(e, &own, load ? load : operand), width);
        parts[i / width] =
            gen_select(g, load ? ALWAYS : own.inside[ROLE_K], part, gen_zero(g, type_of(part)));
    }
    return gen_bitcast(g, gen_join(g, parts, count / width), ELEMENT_I32);
}

Value direct_fragment(Gen *g, Value upper, Value lower, int number)
{
    int words = type_of(upper).width, first = 2 * number;
    int picks[] = {first, words + first, first + 1, words + first + 1};
    return gen_shuffle(g, upper, lower, picks, COUNT_OF(picks));
}

bool reads_only_constants(Context *ctx, const Kernel *kernel, Scalar s)
{
    ScalarList parts = scalar_parts(ctx, s, true);
    VEC_EACH (part, parts)
        if ((*part)->kind == SCALAR_LOAD ? !kernel->arguments.items[(*part)->number].is_constant
                                         : (*part)->kind > SCALAR_APPLY)
            return false;
    return true;
}
