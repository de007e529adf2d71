#include "backend/gpu/matmul/sm90_choice.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"

enum {
    /* Each schedule takes time to compile, so the GEMMs with a dynamic M share PROGRAM_SCHEDULES of them. */
    PROGRAM_SCHEDULES = 25,
    LEAST_SCHEDULES = 5,
    MAX_SCHEDULES = 10,

    /* The samples of M double up to SAMPLE_GRAIN. From there they are multiples of SAMPLE_GRAIN that lie at
     * least M / SAMPLE_GROWTH apart. */
    FIRST_SAMPLE = 16,
    SAMPLE_GRAIN = 128,
    SAMPLE_GROWTH = 16,
    LAST_SAMPLE = 32768,
    MAX_SAMPLES = 96
};

/* No further schedule is compiled once every sample is within this factor of its best candidate. */
static const double TOLERATED_SLOWDOWN = 1.06;

typedef struct {
    const Lowering *lowering;
    MatmulProblem samples[MAX_SAMPLES]; /* by rising M; each stands for every M above the previous sample's */
    double weights[MAX_SAMPLES];        /* larger where the samples lie further apart relative to M */
    int sample_count;
    MatmulShapeList candidates;
    /* The cost of a candidate at a sample is log(its time / the best time) squared. Squaring makes one large
     * slowdown cost more than several small ones. */
    double (*costs)[MAX_SAMPLES];
    int taken[MAX_SCHEDULES], taken_count; /* the candidates that will be compiled */
    int chosen[MAX_SAMPLES];               /* the best taken candidate for each sample */
} Chooser;

static void take_samples(Chooser *c, MatmulProblem problem, Expr rows)
{
    for (int64_t size = FIRST_SAMPLE;;) {
        bool is_last = size >= rows->max || size >= LAST_SAMPLE;
        problem.rows = size > rows->max ? rows->max : size < rows->min ? rows->min : size;
        int64_t step = size < SAMPLE_GRAIN ? size : (size / SAMPLE_GROWTH / SAMPLE_GRAIN + 1) * SAMPLE_GRAIN;
        if (size >= rows->min || is_last) {
            ASSERT(c->sample_count < MAX_SAMPLES);
            c->weights[c->sample_count] = sqrt((double)step / (double)size);
            c->samples[c->sample_count++] = problem;
        }
        if (is_last)
            return;
        size += step;
    }
}

static void price_sample(Chooser *c, int sample)
{
    double launch = c->lowering->target.gemm_rates->launch_clocks, least = INFINITY;
    for (int i = 0; i < c->candidates.count; i++) {
        c->costs[i][sample] = launch + matmul_clocks(&c->samples[sample], c->candidates.items[i]);
        least = fmin(least, c->costs[i][sample]);
    }
    for (int i = 0; i < c->candidates.count; i++)
        c->costs[i][sample] = pow(log(c->costs[i][sample] / least), 2);
}

static int best_taken(const Chooser *c, int sample)
{
    int best = c->taken[0];
    for (int i = 1; i < c->taken_count; i++)
        best = c->costs[c->taken[i]][sample] < c->costs[best][sample] ? c->taken[i] : best;
    return best;
}

static double total_cost(const Chooser *c)
{
    double total = 0;
    for (int i = 0; i < c->sample_count; i++)
        total += c->weights[i] * c->costs[best_taken(c, i)][i];
    return total;
}

/* Fills taken[slot] with the candidate that gives the least total cost beside the other slots. Returns
 * whether that changed the slot. */
static bool improve(Chooser *c, int slot)
{
    int before = c->taken[slot], best = before;
    double least = total_cost(c);
    for (c->taken[slot] = 0; c->taken[slot] < c->candidates.count; c->taken[slot]++) {
        double cost = total_cost(c);
        best = cost < least ? c->taken[slot] : best;
        least = fmin(least, cost);
    }
    c->taken[slot] = best;
    return best != before;
}

static int allowed_schedules(const Plan *plan)
{
    int dynamic_gemms = 0;
    VEC_EACH (kernel, plan->kernels)
        dynamic_gemms += (*kernel)->kind == KERNEL_MATMUL && !expr_is_constant((*kernel)->extents[ROLE_ROW]);
    int share = PROGRAM_SCHEDULES / (dynamic_gemms ? dynamic_gemms : 1);
    return share < LEAST_SCHEDULES ? LEAST_SCHEDULES : share > MAX_SCHEDULES ? MAX_SCHEDULES : share;
}

/* Adds one schedule at a time, and after each swaps single schedules until no swap lowers the total cost. */
static void choose(Chooser *c)
{
    int allowed = allowed_schedules(c->lowering->plan);
    for (bool is_enough = false; !is_enough && c->taken_count < allowed;) {
        improve(c, c->taken_count++);
        for (int slot = 0, settled = 1; settled < c->taken_count; slot = (slot + 1) % c->taken_count)
            settled = improve(c, slot) ? 1 : settled + 1;
        is_enough = true;
        for (int i = 0; i < c->sample_count; i++) {
            c->chosen[i] = best_taken(c, i);
            is_enough &= c->costs[c->chosen[i]][i] <= pow(log(TOLERATED_SLOWDOWN), 2);
        }
    }
}

/* Returns an expression that is 1 where M belongs to a sample that chose the candidate, and else 0. */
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

#define PRINT_FIELD(stream, record, field) fprintf(stream, " " #field "=%" PRId64, (int64_t)(record)->field)

/* The tuner's texts leave out some of what the model reads. So where TGC_PRINT_GEMMS is set, each question to
 * the tuner is also printed with every field, for bench/fit_matmul.py. */
static void print_problem(FILE *stream, const char *launch, const char *key, const MatmulProblem *p)
{
    fprintf(stream, "gemm %s | %s |", launch, key);
    PRINT_FIELD(stream, p, batches);
    PRINT_FIELD(stream, p, rows);
    PRINT_FIELD(stream, p, columns);
    PRINT_FIELD(stream, p, k);
    PRINT_FIELD(stream, p, element_bytes);
    PRINT_FIELD(stream, p, matmuls);
    PRINT_FIELD(stream, p, lefts);
    PRINT_FIELD(stream, p, rights);
    PRINT_FIELD(stream, p, may_split);
    PRINT_FIELD(stream, p, is_static);
    PRINT_FIELD(stream, p, partial_columns);
    PRINT_FIELD(stream, p, gathers);
    PRINT_FIELD(stream, p, is_bf16x6);
    PRINT_FIELD(stream, p, promotes);
    PRINT_FIELD(stream, p, has_n_major_b);
    PRINT_FIELD(stream, p, staging_bytes);
    PRINT_FIELD(stream, p, epilogue_operations);
    PRINT_FIELD(stream, p, epilogue_bytes);
    PRINT_FIELD(stream, p, epilogue_loads);
    PRINT_FIELD(stream, p, sm_count);
    fputc('\n', stream);
}

static void print_candidate(FILE *stream, const char *text, const MatmulShape *shape)
{
    fprintf(stream, "candidate %s |", text);
    PRINT_FIELD(stream, shape, consumers);
    PRINT_FIELD(stream, shape, m_tiles);
    PRINT_FIELD(stream, shape, columns);
    PRINT_FIELD(stream, shape, pingpong);
    PRINT_FIELD(stream, shape, multicast);
    PRINT_FIELD(stream, shape, split_k);
    PRINT_FIELD(stream, shape, stream_k);
    fputc('\n', stream);
}

/* Offers the tuner every candidate, the model's choice first and the rest by rising cost, and returns the one
 * that it picks. Tuning files store the texts of the problem and the candidates, so those must not change. In
 * them `alternates` is ping-pong, `pair` is multicast, `splits` is split-K and `relays` is stream-K. */
static int ask_tuner(const Chooser *c, int sample)
{
    const Lowering *lowering = c->lowering;
    Arena *arena = &lowering->ctx->arena;
    const MatmulProblem *p = &c->samples[sample];
    const char *key = arena_printf(arena,
                                   "matmul %" PRId64 "x%" PRId64 "x%" PRId64 "x%" PRId64
                                   " products=%d gathers=%d panels=%d operations=%d bytes=%d%s%s",
                                   p->batches, p->rows, p->columns, p->k, p->matmuls, p->gathers,
                                   p->has_n_major_b, p->epilogue_operations, p->epilogue_bytes,
                                   p->is_bf16x6                        ? " bf16x6"
                                   : p->element_bytes == sizeof(float) ? " tf32"
                                   : p->element_bytes == 1             ? " fp8"
                                                                       : "",
                                   p->promotes ? " promotes" : "");
    int count = c->candidates.count;
    Rank *ranks = NEW_ARRAY(arena, Rank, count);
    for (int i = 0; i < count; i++)
        ranks[i] = (Rank){i == c->chosen[sample] ? -INFINITY : c->costs[i][sample], i};
    qsort(ranks, count, sizeof *ranks, by_cost);
    const char **texts = NEW_ARRAY(arena, const char *, count);
    for (int i = 0; i < count; i++) {
        const MatmulShape *shape = &c->candidates.items[ranks[i].candidate];
        texts[i] = arena_printf(arena, "tile=%dx%d consumers=%d alternates=%d pair=%d splits=%d%s",
                                matmul_tile_rows(shape), shape->columns, shape->consumers, shape->pingpong,
                                shape->multicast, shape->split_k, shape->stream_k ? " relays=1" : "");
    }
    const char *launch = launch_next_name(lowering);
    if (getenv("TGC_PRINT_GEMMS")) {
        print_problem(lowering->ctx->errors, launch, key, p);
        for (int i = 0; i < count; i++)
            print_candidate(lowering->ctx->errors, texts[i], &c->candidates.items[ranks[i].candidate]);
    }
    return ranks[lowering->tuner.choose(lowering->tuner.data, launch, key, texts, count)].candidate;
}

/* A dynamic size is taken to be no larger than LARGEST_TYPICAL. */
static int64_t typical(Expr size)
{
    enum { LARGEST_TYPICAL = 16384 };
    int64_t capped = size->max < LARGEST_TYPICAL ? size->max : LARGEST_TYPICAL;
    return size->min > capped ? size->min : capped > 0 ? capped : 1;
}

/* Counts the epilogue's operations and bytes for each element of the result. */
static void weigh_epilogue(const Kernel *kernel, const WarpEpilogue *epilogue, MatmulProblem *problem)
{
    enum { COLUMN_PARTIAL_OPERATIONS = 3, ROW_PARTIAL_OPERATIONS = 8, FUNCTION_OPERATIONS = 10 };
    problem->epilogue_operations = COLUMN_PARTIAL_OPERATIONS * epilogue->column_partials.count;
    VEC_EACH (item, kernel->scalars) {
        Scalar s = *item;
        if (!(s->roles & ROLE_BIT(ROLE_ROW)) || !(s->roles & ROLE_BIT(ROLE_COLUMN)))
            continue;
        if (s->kind == SCALAR_REDUCE)
            problem->epilogue_operations += ROW_PARTIAL_OPERATIONS;
        else if (s->kind == SCALAR_APPLY)
            problem->epilogue_operations += prim_is_library_function(s->prim) ? FUNCTION_OPERATIONS : 1;
        else if (s->kind == SCALAR_LOAD)
            problem->epilogue_bytes += dtype_bytes(s->dtype);
    }
    problem->epilogue_loads = problem->epilogue_bytes > 0;
    /* The stores of slices take turns along the columns, so only those of one count. */
    Expr slice = NULL;
    VEC_EACH (store, kernel->stores) {
        bool is_sliced = expr_uses(store->mask, ROLE_COLUMN);
        slice = is_sliced && !slice ? store->mask : slice;
        if (!store->is_by_row && (!is_sliced || store->mask == slice))
            problem->epilogue_bytes += dtype_bytes(store->value->dtype) * (epilogue->width == 1 ? 2 : 1);
    }
}

MatmulProblem matmul_problem(const Lowering *lowering, const TileSource *sources, int count,
                             const WarpEpilogue *epilogue)
{
    const Kernel *kernel = lowering->kernel;
    MatmulProblem problem = {.target = &lowering->target,
                             .batches = typical(kernel->extents[ROLE_BATCH]),
                             .columns = typical(kernel->extents[ROLE_COLUMN]),
                             .k = typical(kernel->extents[ROLE_K]),
                             .element_bytes = dtype_bytes(sources->tile.dtype),
                             .may_split = expr_is_constant(kernel->extents[ROLE_K]),
                             .is_static = expr_is_constant(kernel_flops(lowering->ctx, kernel)),
                             .is_bf16x6 = kernel_is_bf16x6(&lowering->target, kernel),
                             .matmuls = epilogue->results.count,
                             .promotes = epilogue->results.items[0]->flag,
                             .partial_columns = warp_epilogue_partial_columns(epilogue),
                             .staging_bytes = warp_epilogue_bytes(epilogue, 1),
                             .sm_count = lowering->target.sm_count};
    for (const TileSource *source = sources; source < sources + count; source++) {
        problem.rights += source->tile.along == ROLE_COLUMN || source->tile.across == ROLE_COLUMN;
        problem.has_n_major_b |= source->tile.along == ROLE_COLUMN;
        problem.gathers |= !source->uses_tma;
    }
    Scalar ranged = kernel_ranged_matmul(kernel);
    if (ranged) {
        problem.may_split = problem.is_static = false;
        problem.k = matmul_batches_divide_k(ranged) ? ceil_div(problem.k, problem.batches) : problem.k;
    }
    problem.lefts = count - problem.rights;
    weigh_epilogue(kernel, epilogue, &problem);
    return problem;
}

void matmul_choose(Lowering *lowering, MatmulProblem problem, MatmulLowerFn lower, const void *data)
{
    Arena *arena = &lowering->ctx->arena;
    Chooser c = {.lowering = lowering};
    take_samples(&c, problem, lowering->kernel->extents[ROLE_ROW]);
    c.candidates = matmul_candidates(arena, &c.samples[0]);
    ASSERT(c.candidates.count);
    c.costs = arena_alloc(arena, c.candidates.count * sizeof *c.costs);
    for (int i = 0; i < c.sample_count; i++)
        price_sample(&c, i);
    choose(&c);

    /* Each schedule is lowered once, for the largest sample that chose it. */
    for (int i = 0; i < c.sample_count; i++) {
        bool is_last_use = true;
        for (int later = i + 1; later < c.sample_count; later++)
            is_last_use &= c.chosen[later] != c.chosen[i];
        if (!is_last_use)
            continue;
        MatmulShape shape = c.candidates.items[lowering->tuner.choose ? ask_tuner(&c, i) : c.chosen[i]];
        lower(lowering, data, &c.samples[i], matmul_with_stages(&c.samples[i], shape),
              serves(&c, c.chosen[i]));
    }
}
