#include "backend/gpu/attention/flash.h"

#include <math.h>

bool is_function_of(Context *ctx, Scalar s, Role role)
{
    return (s->roles & ~ROLE_BIT(ROLE_BATCH)) == ROLE_BIT(role) && !scalar_uses_root(ctx, s);
}

static bool is_same_matrix(Context *ctx, const Kernel *kernel, Scalar values, Scalar right)
{
    return values->kind == SCALAR_LOAD && right->kind == SCALAR_LOAD && values->number == right->number &&
           kernel->extents[ROLE_COLUMN] == kernel->extents[ROLE_K] &&
           index_replace(ctx, values->index, ROLE_COLUMN, kernel_var(ctx, kernel, ROLE_K)) == right->index;
}

void flash_place_values(const Flash *flash, const Lowering *lowering, TileSource *values,
                        const TileSource *rights, const int *sizes, int *stage_bytes)
{
    values->tile = shared_tile_sized(values->tile, sizes);
    for (const TileSource *right = rights; right < rights + flash->matmuls.count && !flash->has_softmax;
         right++) {
        values->offset = right->offset;
        values->is_alias = is_same_matrix(lowering->ctx, lowering->kernel, values->scalar, right->scalar) &&
                           (values->tile.along == ROLE_KEY) == (right->tile.along == ROLE_KEY) &&
                           values->tile.length == right->tile.length &&
                           values->tile.lines == right->tile.lines;
        if (values->is_alias)
            return;
    }
    source_place(values, sizes, stage_bytes);
}

static bool is_linear_mask(Context *ctx, const Kernel *kernel, Expr mask)
{
    if (mask->kind == EXPR_PRODUCT)
        return is_linear_mask(ctx, kernel, mask->a) && is_linear_mask(ctx, kernel, mask->b);
    return mask->kind == EXPR_NONNEGATIVE && !mask->has_value &&
           expr_stride(ctx, mask->a, kernel_var(ctx, kernel, ROLE_ROW)) &&
           expr_stride(ctx, mask->a, kernel_var(ctx, kernel, ROLE_KEY));
}

/* Takes a condition under which scores show, or hide, into the masks if it suits one. */
static bool adopt_mask(Context *ctx, const Kernel *kernel, Flash *flash, int result, Scalar condition,
                       bool shows, bool takes_key_mask)
{
    if (condition->kind == SCALAR_INDEX) {
        Expr mask = shows ? condition->index : expr_not(ctx, condition->index);
        if (is_linear_mask(ctx, kernel, mask)) {
            flash->masks[result] = expr_mul(ctx, flash->masks[result], mask);
            return true;
        }
    }
    if (!takes_key_mask || flash->key_mask || !is_function_of(ctx, condition, ROLE_KEY))
        return false;
    flash->key_mask = shows ? condition : scalar_apply(ctx, PRIM_BITWISE_NOT, DTYPE_BOOL, &condition, 1);
    return true;
}

static bool peel_mask(Context *ctx, const Kernel *kernel, Flash *flash, int result, bool takes_key_mask)
{
    Scalar mod = flash->mods[result];
    bool widens =
        mod->prim == PRIM_CONVERT && mod->dtype == DTYPE_F32 && dtype_is_half(mod->operands[0]->dtype);
    Scalar choice = widens ? mod->operands[0] : mod;
    const Scalar *x = choice->operands;
    for (int kept = 1; kept <= 2 && choice->kind == SCALAR_APPLY && choice->prim == PRIM_WHERE; kept++) {
        if (x[3 - kept]->kind == SCALAR_CONSTANT &&
            x[3 - kept]->value.f == (flash->has_softmax ? -INFINITY : 0) &&
            adopt_mask(ctx, kernel, flash, result, x[0], kept == 1, takes_key_mask)) {
            flash->mods[result] = widens ? scalar_apply(ctx, PRIM_CONVERT, DTYPE_F32, &x[kept], 1) : x[kept];
            return true;
        }
    }
    return false;
}

/* Returns c if `s` is the matmul times constants in (0, 1] whose product is c, and else 0. */
static double factor_of(Scalar s, Scalar matmul)
{
    for (int kept = 0; kept < 2 && s->kind == SCALAR_APPLY && s->prim == PRIM_MUL; kept++) {
        Scalar scale = s->operands[1 - kept];
        if (scale->kind == SCALAR_CONSTANT && scale->value.f > 0 && scale->value.f <= 1)
            return (float)(scale->value.f * factor_of(s->operands[kept], matmul));
    }
    return s == matmul;
}

/* The softmax scales a bare matmul for free, and with one rounding less. A scale moves there only if it can't
 * overflow, and still gives no weight to a gap between scores that did. */
static void peel_scale(Flash *flash)
{
    Scalar matmul = flash->matmuls.items[0];
    const double least = 0x1p-64, scale = factor_of(flash->mods[0], matmul);
    flash->softmax.scale = scale >= least ? scale : 0.0;
    if (scale >= least)
        flash->mods[0] = matmul;
    flash->softmax.scales_first = flash->softmax.scale && dtype_is_half(matmul->operands[0]->dtype);
}

static Scalar in_base_2(Context *ctx, Scalar s)
{
    Scalar factor = scalar_constant(ctx, DTYPE_F32, (Number){.f = (float)M_LOG2E});
    if (s->kind == SCALAR_CONSTANT)
        return scalar_constant(ctx, DTYPE_F32, (Number){.f = (float)(s->value.f * M_LOG2E)});
    return scalar_apply(ctx, PRIM_MUL, DTYPE_F32, (Scalar[]){s, factor}, 2);
}

/* In exp(matmul * scale + shift), the change of base moves into the scale and the shift. */
static void find_power(Context *ctx, const Kernel *kernel, Flash *flash)
{
    VEC_EACH (s, kernel->scalars) {
        Scalar sum = (*s)->kind == SCALAR_APPLY && (*s)->prim == PRIM_FAST_EXP ? (*s)->operands[0] : NULL;
        if (!sum || sum->kind != SCALAR_APPLY || sum->prim != PRIM_FMA ||
            sum->operands[0]->kind != SCALAR_MATMUL || sum->operands[1]->kind != SCALAR_CONSTANT ||
            scalar_uses_root(ctx, sum->operands[2]))
            continue;
        Scalar parts[] = {sum->operands[0], in_base_2(ctx, sum->operands[1]),
                          in_base_2(ctx, sum->operands[2])};
        flash->power = *s;
        flash->exponent = scalar_apply(ctx, PRIM_FMA, DTYPE_F32, parts, COUNT_OF(parts));
    }
}

Flash flash_plan(Context *ctx, const Kernel *kernel, bool takes_key_mask)
{
    Flash flash = {kernel_find(ctx, kernel, SCALAR_MATMUL), attention_results(ctx, kernel),
                   .has_softmax = kernel->kind == KERNEL_ATTENTION};
    ASSERT(flash.matmuls.count <= MAX_B2B_MATMULS &&
           flash.results.count <= (flash.has_softmax ? 1 : MAX_B2B_MATMULS));
    for (int i = 0; i < flash.results.count; i++) {
        flash.mods[i] = flash.results.items[i]->operands[0];
        flash.masks[i] = expr_int(ctx, 1);
        while (flash.mods[i]->kind == SCALAR_APPLY &&
               peel_mask(ctx, kernel, &flash, i, takes_key_mask && flash.has_softmax))
            continue;
    }
    if (flash.has_softmax && flash.matmuls.count)
        peel_scale(&flash);
    else if (dtype_is_half(flash.results.items[0]->operands[1]->dtype))
        find_power(ctx, kernel, &flash);
    return flash;
}

const Kernel *flash_epilogue_kernel(Context *ctx, const Kernel *kernel)
{
    Kernel *copy = arena_copy(&ctx->arena, kernel, sizeof *kernel);
    copy->stores.count = copy->stores.capacity = 0;
    VEC_EACH (store, kernel->stores)
        if (!store->is_by_row)
            VEC_PUSH(&ctx->arena, copy->stores, *store);
    return copy;
}

static bool is_row_max(Scalar s)
{
    return s->kind == SCALAR_STATISTIC && s->number == 1;
}

bool flash_shows_row_max(const Kernel *kernel)
{
    VEC_EACH (store, kernel->stores)
        if (is_row_max(store->value))
            return true;
    VEC_EACH (item, kernel->scalars) {
        Scalar s = *item;
        for (int i = 0; i < s->count; i++) {
            Scalar other = s->operands[s->count - 1 - i];
            bool is_blind = s->kind == SCALAR_APPLY &&
                            ((s->prim == PRIM_ADD && other->kind == SCALAR_STATISTIC && !is_row_max(other)) ||
                             (s->prim == PRIM_EQ && other->kind == SCALAR_CONSTANT && isinf(other->value.f)));
            if (is_row_max(s->operands[i]) && !is_blind)
                return true;
        }
    }
    return false;
}

KeyRange visible_keys(Emitter *e, Point origin, int rows)
{
    Gen *g = e->g;
    int lanes = rows < warp_size(g) ? rows : warp_size(g);
    Value zero = gen_int(g, 0), keys = gen_cast(g, launch_size(e, e->kernel->extents[ROLE_KEY]), ELEMENT_I32);
    Expr lane = emit_leaf(e, gen_opi(g, OP_UREM, gpu_thread(g), lanes), expr_int(e->ctx, lanes));
    Value first = keys, end = zero;
    KeyRange own = {0};
    for (int offset = 0; offset < rows; offset += lanes) {
        Point point = tile_point(e, origin, ROLE_ROW, expr_offset(e->ctx, lane, offset), 1);
        Value inside = point.inside[ROLE_ROW];
        own = row_keys(e, &point);
        if (own.first)
            first =
                gen_select(g, inside, gen_op(g, OP_MIN, first, gen_cast(g, own.first, ELEMENT_I32)), first);
        if (own.end)
            end = gen_select(g, inside, gen_op(g, OP_MAX, end, gen_cast(g, own.end, ELEMENT_I32)), end);
    }
    first = own.first ? gpu_reduce_lanes(g, OP_MIN, first, lanes - 1) : zero;
    return (KeyRange){first, own.end ? gpu_reduce_lanes(g, OP_MAX, end, lanes - 1) : keys};
}

void flash_allocate(Emitter *e, Flash *flash, RegLayout scores, RegLayout acc, Expr thread)
{
    flash->e = e;
    for (int i = 0; i < flash->matmuls.count || i < 1; i++)
        flash->scores[i] = reg_tile_new(e->g, scores, thread, ROLE_ROW, ROLE_KEY, DTYPE_F32);
    for (int i = 0; i < flash->results.count; i++) {
        flash->acc[i] = reg_tile_new(e->g, acc, thread, ROLE_ROW, ROLE_COLUMN, DTYPE_F32);
        DType dtype =
            target_has_mma_sync(&e->g->target) ? flash->results.items[i]->operands[1]->dtype : DTYPE_F32;
        flash->probs[i] = reg_tile_new(e->g, scores, thread, ROLE_ROW, ROLE_KEY, dtype);
    }
    flash->softmax = (Softmax){e,
                               flash->scores,
                               flash->probs,
                               flash->acc,
                               flash->softmax.scale,
                               flash->softmax.scales_first,
                               .is_lazy = flash->softmax.is_lazy};
}

static Point row_point(const Flash *flash, Point origin, int row)
{
    Position position = reg_tile_position(flash->e->ctx, flash->acc, reg_tile_row_start(flash->acc, row));
    return tile_point(flash->e, origin, ROLE_ROW, position.row, 1);
}

void flash_begin_tile(Flash *flash, Point origin)
{
    if (flash->has_softmax)
        softmax_begin(&flash->softmax);
    Scalar spared = flash->has_softmax ? attention_of(flash->e->ctx, flash->e->kernel).spared : NULL;
    uint64_t roles = ROLE_BIT(ROLE_BATCH) | ROLE_BIT(ROLE_ROW);
    for (int row = 0; row < reg_tile_row_count(flash->acc); row++) {
        Point point = row_point(flash, origin, row);
        for (int i = 0; i < flash->results.count; i++)
            emit_invariants(flash->e, &point, flash->mods[i], roles);
        if (spared)
            emit_invariants(flash->e, &point, spared, roles);
    }
}

void flash_end_tile(const Flash *flash, Point origin)
{
    Emitter *e = flash->e;
    Gen *g = e->g;
    if (!flash->has_softmax)
        return;
    Attention attention = attention_of(e->ctx, e->kernel);
    Value factors[MAX_THREAD_ROWS];
    for (int row = 0; row < reg_tile_row_count(flash->acc); row++) {
        SoftmaxPart whole = softmax_row(&flash->softmax, row);
        Point point = row_point(flash, origin, row);
        Value is_first_lane =
            gen_is_zero(g, gen_opi(g, OP_AND, gpu_thread(g), layout_row_lanes(g, &flash->acc->layout)));
        store_statistics(e, point, whole.max, whole.sum, is_first_lane);
        factors[row] = softmax_scale(g, &attention, whole.sum);
    }
    softmax_scale_acc(&flash->softmax, factors);
}

bool flash_has_score_mod(const Flash *flash)
{
    return !flash->has_softmax || flash->mods[0]->kind != SCALAR_MATMUL;
}

void flash_apply_score_mods(const Flash *flash, int vector, const Point *point)
{
    Emitter *e = flash->e;
    Gen *g = e->g;
    for (int i = 0; i < flash->matmuls.count; i++)
        emit_define(e, point, flash->matmuls.items[i], reg_tile_get(g, &flash->scores[i], vector));
    if (flash->power)
        emit_define(e, point, flash->power, emit_fast_exp2(g, emit_scalar(e, point, flash->exponent)));
    for (int i = 0; i < flash->results.count; i++) {
        const RegTile *tile = flash->has_softmax ? flash->scores : &flash->probs[i];
        Value modded = emit_scalar(e, point, flash->mods[i]);
        reg_tile_set(g, tile, vector, emit_convert(g, modded, flash->mods[i]->dtype, tile->dtype));
    }
}

static void hide_scores(const Flash *flash, int vector, Value is_visible)
{
    Gen *g = flash->e->g;
    Value scores = reg_tile_get(g, flash->scores, vector);
    reg_tile_set(g, flash->scores, vector, gen_select(g, is_visible, scores, gen_f32(g, -INFINITY)));
}

void flash_apply_key_bits(const Flash *flash, Value words)
{
    Context *ctx = flash->e->ctx;
    Gen *g = flash->e->g;
    const RegTile *scores = flash->scores;
    int lanes = warp_size(g);
    Value all = gen_element(g, words, 0);
    for (int i = 1; i * lanes < layout_columns(&scores->layout); i++)
        all = gen_op(g, OP_AND, all, gen_element(g, words, i));
    GEN_IF (g, gen_opi(g, OP_NE, gpu_uniform(g, all), -1)) {
        Value first_key = emit_index(flash->e, reg_tile_position(ctx, scores, 0).column);
        for (int vector = 0; vector < scores->count; vector++) {
            int key = (int)modes_at(ctx, scores->layout.vectors, expr_int(ctx, vector)).column->constant;
            Value own = gen_op(g, OP_USHR, gen_element(g, words, key / lanes), first_key);
            Value bits[] = {gen_int(g, 1 << key % lanes), gen_int(g, 2 << key % lanes)};
            hide_scores(flash, vector, gen_opi(g, OP_NE, gen_op(g, OP_AND, own, gen_join(g, bits, 2)), 0));
        }
        reg_tile_pin(g, scores);
    }
}

/* A pair of 16-bit probs is masked as one word. */
static void hide_probs(Gen *g, const RegTile *probs, int vector, Value is_visible)
{
    Value value = reg_tile_get(g, probs, vector);
    if (!is_visible || !dtype_is_half(probs->dtype)) {
        reg_tile_set(g, probs, vector, gen_select(g, is_visible, value, gen_zero(g, type_of(value))));
        return;
    }
    Value low = gen_select(g, gen_element(g, is_visible, 0), gen_int(g, UINT16_MAX), gen_int(g, 0));
    Value bits = gen_select(g, gen_element(g, is_visible, 1), gen_opi(g, OP_OR, low, ~UINT16_MAX), low);
    reg_tile_set(g, probs, vector,
                 gen_bitcast(g, gen_op(g, OP_AND, gen_bitcast(g, value, ELEMENT_I32), bits), ELEMENT_I16));
}

/* Whether all the keys of the tile exist and show, which a linear mask's corners decide. NULL if that is
 * always so. */
static Value hides_nothing(const Flash *flash, Point origin)
{
    Emitter *e = flash->e;
    Context *ctx = e->ctx;
    const RegLayout *layout = &flash->scores->layout;
    Expr mask = flash->results.count > 1 ? expr_mul(ctx, flash->masks[0], flash->masks[1]) : flash->masks[0];
    Expr last_key = expr_offset(ctx, origin.at[ROLE_KEY], layout_columns(layout) - 1);
    Value is_whole = emit_condition(e, expr_less(ctx, last_key, e->kernel->extents[ROLE_KEY]));
    for (int corner = 0; corner < 4; corner++) {
        Point point = origin;
        point.at[ROLE_ROW] = expr_offset(ctx, origin.at[ROLE_ROW], corner / 2 * (layout_rows(layout) - 1));
        point.at[ROLE_KEY] = corner % 2 ? last_key : origin.at[ROLE_KEY];
        is_whole = gen_both(e->g, is_whole, emit_is_on(e, &point, mask, 0));
    }
    return is_whole;
}

/* The opaque condition keeps the branch even where its outcome is known. Without it some probs would be
 * constants, and their scores dead, which ptxas can't do with a wgmma. */
void flash_apply_masks(const Flash *flash, Point origin)
{
    Emitter *e = flash->e;
    Gen *g = e->g;
    Value is_whole = hides_nothing(flash, origin);
    if (!is_whole)
        return;
    Value is_running = opaque_true(e);
    GEN_IF (g, gen_both(g, is_running, gen_not(g, is_whole))) {
        for (int vector = 0; vector < flash->scores->count; vector++) {
            Point point = reg_tile_point(e, flash->scores, origin, vector);
            for (int i = 0; i < flash->results.count; i++) {
                Value is_visible = emit_is_on(e, &point, flash->masks[i], ROLE_BIT(ROLE_KEY));
                if (flash->has_softmax)
                    hide_scores(flash, vector, is_visible);
                else
                    hide_probs(g, &flash->probs[i], vector, is_visible);
            }
        }
        if (flash->has_softmax)
            reg_tile_pin(g, flash->scores);
    }
}

void flash_make_probs(const Flash *flash, Point origin, Value is_first)
{
    Emitter *e = flash->e;
    if (!flash->has_softmax)
        return;
    softmax_step(&flash->softmax, is_first);
    Scalar spared = attention_of(e->ctx, e->kernel).spared;
    for (int vector = 0; spared && vector < flash->probs->count; vector++) {
        Point point = reg_tile_point(e, flash->probs, origin, vector);
        hide_probs(e->g, flash->probs, vector, gen_splat(e->g, emit_scalar(e, &point, spared), point.width));
    }
}
