#include "backend/gpu/tile/softmax.h"

#include <float.h>
#include <math.h>

#include "backend/emit/attention.h"

/* What a lane's probs of one block may add up to: less than f16 holds, and far less than f32 does. */
enum { F16_PROB_LIMIT = 1 << 15, BF16_PROB_LIMIT = 1 << 30 };

static int row_count(const Softmax *s)
{
    return reg_tile_row_count(s->scores);
}

/* A finite row_max gives a score of -inf the prob 0. */
void softmax_begin(Softmax *s)
{
    Gen *g = s->e->g;
    ASSERT(row_count(s) <= MAX_THREAD_ROWS && row_count(s) == reg_tile_row_count(s->acc));
    for (int row = 0; row < row_count(s); row++) {
        s->row_max[row] = gen_variable(g, "row_max", gen_f32(g, -FLT_MAX));
        s->row_sum[row] = gen_variable(g, "row_sum", gen_f32(g, 0));
    }
}

static Value across_row(const Softmax *s, Op op, Value value)
{
    return gpu_reduce_lanes(s->e->g, op, value, layout_row_lanes(s->e->g, &s->scores->layout));
}

/* The factor that makes an exponent of 2 out of a score. */
static Value to_base_2(const Softmax *s)
{
    return gen_f32(s->e->g, (s->scale ? s->scale : 1) * M_LOG2E);
}

/* Two chains of maxima take turns, so that neither waits for its last result. */
static Value raised_max(const Softmax *s, int row)
{
    Gen *g = s->e->g;
    Value chains[2] = {0};
    for (int vector = 0, count = 0; vector < s->scores->count; vector++) {
        if (reg_tile_row(s->scores, vector) != row)
            continue;
        Value *chain = &chains[count++ % 2], value = reg_tile_get(g, s->scores, vector);
        *chain = *chain ? gen_op(g, OP_MAX, *chain, value) : value;
    }
    Value own = chains[1] ? gen_op(g, OP_MAX, chains[0], chains[1]) : chains[0];
    Value highest = across_row(s, OP_MAX, emit_fold_vector(g, PRIM_MAXIMUM, DTYPE_F32, own));
    if (s->scales_first)
        highest = gen_mul(g, highest, to_base_2(s));
    return gen_op(g, OP_MAX, gen_get(g, s->row_max[row]), highest);
}

/* Sets the probs, and `added` to what the lane has of each row. */
static void exponentiate(const Softmax *s, const Variable *added)
{
    Gen *g = s->e->g;
    Value factor = to_base_2(s), shifts[MAX_THREAD_ROWS], sums[MAX_THREAD_ROWS] = {0};
    for (int row = 0; row < row_count(s); row++)
        shifts[row] = gen_negate(g, gen_get(g, s->row_max[row]));
    for (int vector = 0; vector < s->scores->count; vector++) {
        int row = reg_tile_row(s->scores, vector);
        Value score = reg_tile_get(g, s->scores, vector);
        Value probs = emit_fast_exp2(g, s->scales_first ? gen_fma(g, score, factor, shifts[row])
                                                        : gen_mul(g, gen_add(g, score, shifts[row]), factor));
        sums[row] = sums[row] ? gen_add(g, sums[row], probs) : probs;
        probs = emit_convert(g, probs, DTYPE_F32, s->probs->dtype);
        /* The pin keeps the rounding between the exponentials, and out of the branch that follows. */
        if (dtype_is_half(s->probs->dtype))
            probs = gen_bitcast(g, gpu_pin(g, gen_bitcast(g, probs, ELEMENT_I32)), ELEMENT_I16);
        reg_tile_set(g, s->probs, vector, probs);
    }
    for (int row = 0; row < row_count(s); row++)
        gen_set(g, added[row], emit_fold_vector(g, PRIM_ADD, DTYPE_F32, sums[row]));
}

void softmax_scale_acc(const Softmax *s, const Value *factors)
{
    Gen *g = s->e->g;
    for (int vector = 0; vector < s->acc->count; vector++)
        reg_tile_set(g, s->acc, vector,
                     gen_mul(g, reg_tile_get(g, s->acc, vector), factors[reg_tile_row(s->acc, vector)]));
}

/* Raises row_max in the rows whose condition holds or is NULL, and shrinks what came before to match. */
static void raise_maxima(const Softmax *s, const Value *raises)
{
    Gen *g = s->e->g;
    Value factors[MAX_THREAD_ROWS];
    for (int row = 0; row < row_count(s); row++) {
        Value before = gen_get(g, s->row_max[row]);
        Value raised = gen_select(g, raises[row], raised_max(s, row), before),
              gap = gen_sub(g, before, raised);
        factors[row] = emit_fast_exp2(g, s->scales_first ? gap : gen_mul(g, gap, to_base_2(s)));
        gen_set(g, s->row_max[row], raised);
        gen_set(g, s->row_sum[row], gen_mul(g, gen_get(g, s->row_sum[row]), factors[row]));
    }
    softmax_scale_acc(s, factors);
}

/* Only a row's own probs decide whether its row_max rises, so its bits don't depend on its neighbours. */
static void exponentiate_lazily(const Softmax *s, const Variable *added, Value is_first)
{
    Gen *g = s->e->g;
    int limit = s->probs->dtype == DTYPE_F16 ? F16_PROB_LIMIT : BF16_PROB_LIMIT;
    GEN_IF (g, is_first)
        for (int row = 0; row < row_count(s); row++)
            gen_set(g, s->row_max[row], raised_max(s, row));
    exponentiate(s, added);
    Value most = gen_get(g, added[0]);
    for (int row = 1; row < row_count(s); row++)
        most = gen_op(g, OP_MAX, most, gen_get(g, added[row]));
    GEN_IF (g, gen_opi(g, OP_NE, gpu_ballot(g, gen_not(g, gen_opi(g, OP_LE, most, limit))), 0)) {
        Value raises[MAX_THREAD_ROWS] = {0};
        for (int row = 0; row < row_count(s); row++)
            raises[row] = gen_opi(g, OP_GT, across_row(s, OP_MAX, gen_get(g, added[row])), limit);
        raise_maxima(s, raises);
        exponentiate(s, added);
    }
}

void softmax_step(const Softmax *s, Value is_first)
{
    Gen *g = s->e->g;
    Variable added[MAX_THREAD_ROWS] = {0};
    for (int row = 0; row < row_count(s); row++)
        added[row] = gen_variable(g, "added", gen_f32(g, 0));
    if (s->is_lazy) {
        exponentiate_lazily(s, added, is_first);
    } else {
        raise_maxima(s, (Value[MAX_THREAD_ROWS]){0});
        exponentiate(s, added);
    }
    for (int row = 0; row < row_count(s); row++) {
        Value before = gen_get(g, s->row_sum[row]);
        gen_set(g, s->row_sum[row], gen_add(g, before, gen_get(g, added[row])));
    }
}

SoftmaxPart softmax_row(const Softmax *s, int row)
{
    Gen *g = s->e->g;
    double factor = s->scales_first ? M_LN2 : s->scale ? s->scale : 1;
    Value sum = across_row(s, OP_ADD, gen_get(g, s->row_sum[row]));
    return (SoftmaxPart){gen_mul(g, gen_get(g, s->row_max[row]), gen_f32(g, factor)), sum, NULL};
}

SoftmaxPart softmax_merge(Gen *g, const SoftmaxPart *parts, int count)
{
    SoftmaxPart all = {parts[0].max, gen_f32(g, 0), gen_f32(g, 0)};
    for (int i = 1; i < count; i++)
        all.max = gen_op(g, OP_MAX, all.max, parts[i].max);
    for (int i = 0; i < count; i++) {
        Value factor = softmax_prob(g, parts[i].max, all.max);
        all.sum = gen_fma(g, factor, parts[i].sum, all.sum);
        all.acc = gen_fma(g, factor, parts[i].acc, all.acc);
    }
    return all;
}
