#include "backend/gpu/hopper/softmax.h"

#include <math.h>

enum { QUAD = 4, CHAINS = 2 };

bool is_linear_mask(Context *ctx, const Kernel *kernel, Expr mask)
{
    if (mask->kind == EXPR_PRODUCT)
        return is_linear_mask(ctx, kernel, mask->a) && is_linear_mask(ctx, kernel, mask->b);
    return mask->kind == EXPR_NONNEGATIVE && !mask->has_value &&
           expr_stride(ctx, mask->a, kernel_var(ctx, kernel, ROLE_ROW)) &&
           expr_stride(ctx, mask->a, kernel_var(ctx, kernel, ROLE_KEY));
}

static bool peel_mask(Context *ctx, const Kernel *kernel, ScoreForm *form)
{
    const Scalar *x = form->core->operands;
    for (int kept = 1; kept <= 2 && form->core->prim == PRIM_WHERE && x[0]->kind == SCALAR_INDEX; kept++) {
        Expr mask = kept == 1 ? x[0]->index : expr_not(ctx, x[0]->index);
        if (x[3 - kept]->kind == SCALAR_CONSTANT && x[3 - kept]->value.f == -INFINITY &&
            is_linear_mask(ctx, kernel, mask)) {
            form->mask = expr_mul(ctx, form->mask, mask);
            form->core = x[kept];
            return true;
        }
    }
    return false;
}

/* Only a scale that can't overflow moves. */
static bool peel_scale(ScoreForm *form)
{
    const Scalar *x = form->core->operands;
    for (int kept = 0; kept < 2 && form->core->prim == PRIM_MUL; kept++) {
        Scalar scale = x[1 - kept];
        if (x[kept] == form->attention.product && scale->kind == SCALAR_CONSTANT && scale->value.f > 0 &&
            scale->value.f <= 1) {
            form->scale = scale->value.f;
            form->core = x[kept];
            return true;
        }
    }
    return false;
}

ScoreForm score_form(Context *ctx, const Kernel *kernel)
{
    ScoreForm form = {attention_of(ctx, kernel), .scale = 1, .mask = expr_int(ctx, 1)};
    form.core = form.attention.score;
    while (form.core->kind == SCALAR_APPLY && (peel_mask(ctx, kernel, &form) || peel_scale(&form)))
        continue;
    return form;
}

Softmax softmax_begin(Emitter *e, const ScoreForm *form)
{
    Softmax softmax = {.e = e, .form = form};
    for (int row = 0; row < THREAD_ROWS; row++) {
        softmax.top[row] = gen_variable(e->g, "top", gen_f32(e->g, -INFINITY));
        softmax.total[row] = gen_variable(e->g, "total", gen_f32(e->g, 0));
    }
    return softmax;
}

static int pair_count(Fragment fragment)
{
    return fragment.columns / QUAD;
}

/* A linear mask holds over the whole patch if it holds at its corners. */
Value hides_nothing(Emitter *e, const Patch *patch, Expr mask)
{
    Context *ctx = e->ctx;
    Expr last_key = expr_offset(ctx, patch->column, patch->columns - 1);
    Value is_whole = emit_condition(e, expr_less(ctx, last_key, e->kernel->extents[ROLE_KEY]));
    for (int corner = 0; corner < 4; corner++) {
        Point point = point_at(patch->batch, ROLE_ROW,
                               expr_offset(ctx, patch->row, corner / 2 * (WARP_ROWS - 1)), NULL);
        point = point_at(point, ROLE_KEY, corner % 2 ? last_key : patch->column, NULL);
        is_whole = gen_both(e->g, is_whole, emit_is_on(e, &point, mask, 0));
    }
    return is_whole;
}

static void compute_scores(const Softmax *softmax, const Patch *patch, Fragment scores)
{
    Emitter *e = softmax->e;
    Gen *g = e->g;
    const ScoreForm *form = softmax->form;
    for (int pair = 0; pair < pair_count(scores) && form->core != form->attention.product; pair++) {
        Point point = patch_pair(e, patch, ROLE_KEY, pair);
        emit_define(e, &point, form->attention.product, fragment_pair(g, scores, pair));
        fragment_set_pair(g, scores, pair, emit_scalar(e, &point, form->core));
    }
    Value is_whole = hides_nothing(e, patch, form->mask);
    if (!is_whole)
        return;
    GEN_IF (g, gen_not(g, is_whole)) {
        for (int pair = 0; pair < pair_count(scores); pair++) {
            Point point = patch_pair(e, patch, ROLE_KEY, pair);
            Value is_seen = emit_is_on(e, &point, form->mask, ROLE_BIT(ROLE_KEY));
            fragment_set_pair(g, scores, pair,
                              gen_select(g, is_seen, fragment_pair(g, scores, pair), gen_f32(g, -INFINITY)));
        }
        fragment_pin(g, scores);
    }
}

/* Over this thread's part of one of its rows. */
static Value fold_row(Gen *g, Op op, Fragment fragment, int row)
{
    Value chains[CHAINS] = {0};
    for (int pair = row; pair < pair_count(fragment); pair += THREAD_ROWS) {
        Value *chain = &chains[pair / THREAD_ROWS % CHAINS], value = fragment_pair(g, fragment, pair);
        *chain = *chain ? gen_op(g, op, *chain, value) : value;
    }
    Value both = gen_op(g, op, chains[0], chains[1]), first = gen_lane(g, both, 0);
    return gen_op(g, op, first, gen_lane(g, both, 1));
}

static Value over_quad(Gen *g, Op op, Value value)
{
    for (int mask = 1; mask < QUAD; mask *= 2)
        value = gen_op(g, op, value, gpu_shuffle_xor(g, value, mask));
    return value;
}

/* A bare product takes its scale and its shift in one instruction, and `top` is then kept scaled. Other
 * scores may be as large as a float can be, so they are shifted first. */
void softmax_add_block(Softmax *softmax, const Patch *patch, Fragment products)
{
    Gen *g = softmax->e->g;
    bool is_bare = softmax->form->core == softmax->form->attention.product;
    Value scale = gen_f32(g, softmax->form->scale * M_LOG2E), shifts[THREAD_ROWS];
    compute_scores(softmax, patch, products);
    for (int row = 0; row < THREAD_ROWS; row++) {
        Value before = gen_get(g, softmax->top[row]),
              highest = over_quad(g, OP_MAX, fold_row(g, OP_MAX, products, row));
        Value top = gen_op(g, OP_MAX, before, is_bare ? gen_mul(g, highest, scale) : highest);
        gen_set(g, softmax->top[row], top);
        Value negated = gen_negate(g, top);
        shifts[row] = gen_select(g, gen_op(g, OP_EQ, top, gen_f32(g, -INFINITY)), gen_f32(g, 0), negated);
        Value gap = gen_add(g, before, shifts[row]);
        softmax->factor[row] = emit_fast_exp2(g, is_bare ? gap : gen_mul(g, gap, scale));
    }
    for (int pair = 0; pair < pair_count(products); pair++) {
        Value score = fragment_pair(g, products, pair), shift = shifts[pair % THREAD_ROWS];
        Value power = is_bare ? gen_fma(g, score, scale, shift) : gen_mul(g, gen_add(g, score, shift), scale);
        fragment_set_pair(g, products, pair, emit_fast_exp2(g, power));
    }
    for (int row = 0; row < THREAD_ROWS; row++) {
        Value before = gen_get(g, softmax->total[row]);
        gen_set(g, softmax->total[row],
                gen_fma(g, before, softmax->factor[row], fold_row(g, OP_ADD, products, row)));
    }
}

void softmax_rescale(const Softmax *softmax, Fragment sums)
{
    Gen *g = softmax->e->g;
    for (int pair = 0; pair < pair_count(sums); pair++)
        fragment_set_pair(g, sums, pair,
                          gen_mul(g, fragment_pair(g, sums, pair), softmax->factor[pair % THREAD_ROWS]));
}

void softmax_finish(Softmax *softmax, const Patch *patch, Fragment sums)
{
    Emitter *e = softmax->e;
    Gen *g = e->g;
    bool is_bare = softmax->form->core == softmax->form->attention.product;
    for (int row = 0; row < THREAD_ROWS; row++) {
        Value total = over_quad(g, OP_ADD, gen_get(g, softmax->total[row]));
        Value top = gen_mul(g, gen_get(g, softmax->top[row]), gen_f32(g, is_bare ? M_LN2 : 1));
        Point pair = patch_pair(e, patch, ROLE_COLUMN, row);
        store_statistics(e, point_at(patch->batch, ROLE_ROW, pair.at[ROLE_ROW], pair.inside[ROLE_ROW]), top,
                         total);
        softmax->factor[row] = softmax_scale(g, &softmax->form->attention, total);
    }
    softmax_rescale(softmax, sums);
}
