#include "backend/gpu/hopper/matmul_choice.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    MAX_CHOICES = 5,
    MAX_SAMPLES = 64,
    FIRST_SAMPLE = 16,
    SAMPLE_GRAIN = 128,
    SAMPLE_GROWTH = 8, /* samples lie at least this fraction of their size apart */
    LAST_SAMPLE = 32768
};

/* Another launch must lower the mean cost by this much to be worth compiling. */
static const double LEAST_GAIN = 0.001, LAUNCH_CLOCKS = 1250;

/* The problem at several numbers of rows. Each stands for all those above the one before. */
typedef struct {
    const Lowering *lowering;
    MatmulProblem samples[MAX_SAMPLES];
    int sample_count;
    MatmulShapeList candidates;
    double (
        *costs)[MAX_SAMPLES]; /* the square of what each candidate loses to the best, so no size loses much */
    int chosen[MAX_SAMPLES];  /* the best of the candidates taken so far, or -1 */
} Chooser;

static void take_samples(Chooser *c, MatmulProblem problem, Expr rows)
{
    for (int64_t size = FIRST_SAMPLE;;) {
        bool is_last = size >= rows->max || size >= LAST_SAMPLE;
        problem.rows = size > rows->max ? rows->max : size < rows->min ? rows->min : size;
        if (size >= rows->min || is_last)
            c->samples[c->sample_count++] = problem;
        if (is_last)
            return;
        size += size < SAMPLE_GRAIN ? size : (size / SAMPLE_GROWTH / SAMPLE_GRAIN + 1) * SAMPLE_GRAIN;
    }
}

static void price_sample(Chooser *c, int sample)
{
    double least = INFINITY;
    for (int i = 0; i < c->candidates.count; i++) {
        c->costs[i][sample] = LAUNCH_CLOCKS + matmul_clocks(&c->samples[sample], c->candidates.items[i]);
        least = fmin(least, c->costs[i][sample]);
    }
    for (int i = 0; i < c->candidates.count; i++)
        c->costs[i][sample] = pow(log(c->costs[i][sample] / least), 2);
}

static double cost_with(const Chooser *c, int candidate)
{
    double total = 0;
    for (int i = 0; i < c->sample_count; i++)
        total += fmin(c->costs[candidate][i], c->chosen[i] < 0 ? INFINITY : c->costs[c->chosen[i]][i]);
    return total / c->sample_count;
}

static void choose_greedily(Chooser *c)
{
    double cost = INFINITY;
    for (int round = 0; round < MAX_CHOICES; round++) {
        int best = 0;
        for (int candidate = 1; candidate < c->candidates.count; candidate++)
            best = cost_with(c, candidate) < cost_with(c, best) ? candidate : best;
        if (cost_with(c, best) > cost - LEAST_GAIN)
            return;
        cost = cost_with(c, best);
        for (int i = 0; i < c->sample_count; i++)
            if (c->chosen[i] < 0 || c->costs[best][i] < c->costs[c->chosen[i]][i])
                c->chosen[i] = best;
    }
}

/* Whether the rows lie in the range of a sample that has this candidate. */
static Expr serves(const Chooser *c, int candidate)
{
    Context *ctx = c->lowering->ctx;
    Expr rows = c->lowering->kernel->extents[ROLE_ROW], total = expr_int(ctx, 0), before = total;
    for (int i = 0; i < c->sample_count; i++) {
        Expr within = i + 1 < c->sample_count ? expr_less_equal(ctx, rows, expr_int(ctx, c->samples[i].rows))
                                              : expr_int(ctx, 1);
        if (c->chosen[i] == candidate)
            total = expr_add(ctx, total, expr_sub(ctx, within, before));
        before = within;
    }
    return total;
}

typedef struct {
    double cost;
    int candidate;
} Rank;

static int by_cost(const void *a, const void *b)
{
    const Rank *x = a, *y = b;
    return x->cost < y->cost ? -1 : x->cost > y->cost ? 1 : x->candidate - y->candidate;
}

/* Tuning files hold these texts, so they keep their form. */
static int ask_tuner(const Chooser *c, int sample)
{
    const Lowering *lowering = c->lowering;
    Arena *arena = &lowering->ctx->arena;
    const MatmulProblem *p = &c->samples[sample];
    const char *key = arena_printf(arena,
                                   "matmul %" PRId64 "x%" PRId64 "x%" PRId64 "x%" PRId64
                                   " products=%d gathers=%d panels=%d operations=%d bytes=%d",
                                   p->batches, p->rows, p->columns, p->depth, p->products, p->gathers,
                                   p->has_panel_columns, p->epilogue_operations, p->epilogue_bytes);
    int count = c->candidates.count;
    Rank *ranks = NEW_ARRAY(arena, Rank, count);
    for (int i = 0; i < count; i++)
        ranks[i] = (Rank){i == c->chosen[sample] ? -INFINITY : c->costs[i][sample], i};
    qsort(ranks, count, sizeof *ranks, by_cost);
    const char **texts = NEW_ARRAY(arena, const char *, count);
    for (int i = 0; i < count; i++) {
        const MatmulShape *shape = &c->candidates.items[ranks[i].candidate];
        texts[i] = arena_printf(arena, "tile=%dx%d consumers=%d alternates=%d pair=%d splits=%d",
                                matmul_tile_rows(shape), shape->columns, shape->consumers, shape->alternates,
                                shape->pair, shape->splits);
    }
    return ranks[lowering->tuner.choose(lowering->tuner.data, launch_next_name(lowering), key, texts, count)]
        .candidate;
}

void matmul_choose(Lowering *lowering, MatmulProblem problem, MatmulLowerFn lower, const void *data)
{
    Arena *arena = &lowering->ctx->arena;
    Chooser c = {.lowering = lowering};
    take_samples(&c, problem, lowering->kernel->extents[ROLE_ROW]);
    c.candidates = matmul_candidates(arena, &c.samples[0]);
    ASSERT(c.candidates.count);
    c.costs = arena_alloc(arena, c.candidates.count * sizeof *c.costs);
    for (int i = 0; i < c.sample_count; i++) {
        c.chosen[i] = -1;
        price_sample(&c, i);
    }
    choose_greedily(&c);

    for (int i = 0; i < c.sample_count; i++) {
        bool is_last_use = true;
        for (int later = i + 1; later < c.sample_count; later++)
            is_last_use &= c.chosen[later] != c.chosen[i];
        if (!is_last_use)
            continue;
        MatmulShape shape = c.candidates.items[lowering->tuner.choose ? ask_tuner(&c, i) : c.chosen[i]];
        lower(lowering, data, matmul_with_stages(&c.samples[i], shape), serves(&c, c.chosen[i]));
    }
}
