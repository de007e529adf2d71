#include "backend/gpu/matmul/sm90_cost.h"

#include <math.h>

#include "backend/gpu/tile/bf16x6.h"
#include "backend/gpu/vectors.h"
#include "ir/plan/matmul_limits.h"

enum {
    MAX_STAGES = 12,
    LEAST_STAGES = 3,
    /* Each stage has a full and an empty barrier, or two of each in BF16x6, and split-K has one more. */
    BARRIER_BYTES = (4 * MAX_STAGES + 1) * MBARRIER_BYTES,

    /* These count the accumulator registers of a consumer's thread. The first leaves enough registers for a
     * producer that gathers, or for an epilogue that prefetches its loads. */
    ROOMY_ACCUMULATORS = 128,
    USUAL_ACCUMULATORS = 160,
    MAX_ACCUMULATORS = 192,

    LONG_K_BYTES = 32 * K_TILE_BYTES, /* from this K on, the epilogue is a small part of a tile's time */
    EPILOGUE_ATOMS = 2,               /* the epilogue takes this many MMA atoms along N at a time */
    MAX_MULTICAST = 2,
    DRAIN_CLOCKS = 130,          /* that it takes to start and to wait for a group of MMAs */
    SPLITTING_CLOCKS = 375,      /* that a k-tile of BF16x6 takes beyond its MMAs */
    HANDOVER_K_TILES = 3,        /* the time in which a stream-K peer hands over a partial tile */
    MAX_STREAM_K_TILES = 1 << 20 /* keeps the counts of a StreamKPlan within an int */
};

int matmul_tile_rows(const MatmulShape *shape)
{
    return (shape->pingpong ? 1 : shape->consumers) * shape->m_tiles * WGMMA.m;
}

int matmul_acc_bytes(const MatmulShape *shape, int matmuls)
{
    return matmuls * matmul_tile_rows(shape) * shape->columns * (int)sizeof(float);
}

int matmul_split_k_bytes(const MatmulShape *shape, int matmuls)
{
    return shape->split_k > 1 ? matmul_acc_bytes(shape, matmuls) : 0;
}

/* Counts the clusters along M. Multicast rounds M up to whole clusters. */
static int64_t clusters_along_m(const MatmulProblem *p, const MatmulShape *shape)
{
    return ceil_div(p->rows, (int64_t)matmul_tile_rows(shape) * shape->multicast);
}

static int64_t count_tiles(const MatmulProblem *p, const MatmulShape *shape)
{
    return p->batches * clusters_along_m(p, shape) * shape->multicast * ceil_div(p->columns, shape->columns);
}

static int64_t k_tiles(const MatmulProblem *p)
{
    return ceil_div(p->k * p->element_bytes, K_TILE_BYTES);
}

static int64_t k_tiles_per_split(const MatmulProblem *p, const MatmulShape *shape)
{
    return ceil_div(k_tiles(p), shape->split_k);
}

static int accumulators_per_thread(const MatmulProblem *p, const MatmulShape *shape)
{
    return (p->matmuls + p->is_bf16x6) * shape->m_tiles * WGMMA.m * shape->columns / WGMMA.threads;
}

static int scratch_registers(int columns)
{
    return WGMMA.m * columns / WGMMA.threads;
}

int matmul_scratch_columns(const MatmulProblem *problem, const MatmulShape *shape)
{
    bool fits =
        accumulators_per_thread(problem, shape) + scratch_registers(shape->columns) <= MAX_ACCUMULATORS;
    return !problem->promotes ? 0 : fits ? shape->columns : shape->columns / 2;
}

/* An owner keeps more than an even share of the k-tiles, so that its peers have handed over when it ends. */
StreamKPlan matmul_stream_k(const MatmulProblem *problem, const MatmulShape *shape)
{
    int64_t along_m = clusters_along_m(problem, shape), along_n = ceil_div(problem->columns, shape->columns);
    bool is_wide = problem->rows <= problem->columns;
    int64_t members = is_wide ? along_m : along_n, owners = problem->batches * (is_wide ? along_n : along_m);
    int64_t teams = problem->sm_count / shape->multicast / members, each = k_tiles_per_split(problem, shape);
    if (teams <= owners || !problem->is_static || each > MAX_STREAM_K_TILES)
        return (StreamKPlan){0};
    int64_t head = ceil_div(owners * each, teams) + HANDOVER_K_TILES, tail = each - head;
    if (tail < 1)
        return (StreamKPlan){0};
    int64_t share = ceil_div(owners * tail, teams - owners), peers = ceil_div(owners * tail, share);
    ASSERT(owners + peers <= teams);
    return (StreamKPlan){is_wide, (int)members, (int)owners, (int)peers, (int)head, (int)tail, (int)share};
}

static int stage_bytes(const MatmulProblem *p, const MatmulShape *shape)
{
    int right = p->is_bf16x6 ? bf16x6_bytes(shape->columns) : shape->columns * K_TILE_BYTES;
    return p->lefts * matmul_tile_rows(shape) * K_TILE_BYTES + p->rights * right;
}

/* Returns the shared memory that a block may take if a second block is to fit on its SM. The driver reserves
 * some for each block, and as much again is left as a margin. */
static int half_sm_shared_bytes(const Target *target)
{
    int reserved = target->sm_shared_bytes - target->block_shared_bytes;
    return target->sm_shared_bytes / 2 - 2 * reserved;
}

/* A kernel of one consumer that occupies most SMs keeps to half of an SM's shared memory if that still gives
 * a deep pipeline. Programmatic dependent launch can then start the next kernel's block beside it. */
static int count_stages(const MatmulProblem *p, const MatmulShape *shape)
{
    int warps = shape->consumers * WGMMA.threads / p->target->warp_size;
    int fixed = warps * p->staging_bytes + matmul_split_k_bytes(shape, p->matmuls) + BARRIER_BYTES;
    int stages = (p->target->block_shared_bytes - fixed) / stage_bytes(p, shape),
        in_half = (half_sm_shared_bytes(p->target) - fixed) / stage_bytes(p, shape);
    if (shape->consumers == 1 && in_half > LEAST_STAGES &&
        2 * count_tiles(p, shape) * shape->split_k > p->sm_count)
        stages = in_half;
    return stages < MAX_STAGES ? stages : MAX_STAGES;
}

/* The largest tiles leave the epilogue so few registers that it is slow. They are offered only where
 * ping-pong hides the epilogue or a long K outweighs it. */
static int most_accumulators(const MatmulProblem *p, const MatmulShape *shape)
{
    if (p->gathers || p->is_bf16x6)
        return ROOMY_ACCUMULATORS;
    if (p->promotes)
        return MAX_ACCUMULATORS - scratch_registers(matmul_scratch_columns(p, shape));
    bool tolerates_slow_epilogue = shape->pingpong || p->k * p->element_bytes >= LONG_K_BYTES;
    return p->matmuls == 1 && tolerates_slow_epilogue ? MAX_ACCUMULATORS : USUAL_ACCUMULATORS;
}

/* A tile of an N-major B is made of whole swizzled rows. Under split-K each block runs the epilogue for an
 * equal part of the columns, which must hold whole partial reductions. */
static bool columns_divide(const MatmulProblem *p, const MatmulShape *shape)
{
    int epilogue_columns = p->partial_columns ? p->partial_columns : EPILOGUE_ATOMS * WGMMA.n;
    return (!p->has_n_major_b || shape->columns * p->element_bytes % K_TILE_BYTES == 0) &&
           shape->columns % (shape->split_k * epilogue_columns) == 0;
}

/* Every block of a split-K cluster must get at least one k-tile. */
static bool allows_split_k(const MatmulProblem *p, const MatmulShape *shape)
{
    return p->may_split && shape->multicast == 1 && !shape->pingpong && shape->m_tiles == 1 &&
           (shape->split_k - 1) * k_tiles_per_split(p, shape) < k_tiles(p);
}

static bool allows_stream_k(const MatmulProblem *p, const MatmulShape *shape)
{
    return shape->consumers > 1 && !shape->pingpong && shape->split_k == 1 &&
           matmul_stream_k(p, shape).peers > 0;
}

static bool allows_bf16x6(const MatmulShape *shape)
{
    return shape->m_tiles == 1 && !shape->pingpong && shape->multicast == 1 && shape->columns % BF16X6_K == 0;
}

static bool is_possible(const MatmulProblem *p, const MatmulShape *shape)
{
    return accumulators_per_thread(p, shape) <= most_accumulators(p, shape) &&
           shape->stages >= LEAST_STAGES && columns_divide(p, shape) &&
           (!p->is_bf16x6 || allows_bf16x6(shape)) && (shape->split_k == 1 || allows_split_k(p, shape)) &&
           (!shape->stream_k || allows_stream_k(p, shape));
}

static double overlap(const GemmRates *rates, double a, double b)
{
    return fmax(a, b) + rates->contention * fmin(a, b);
}

/* Prices the time for which promotion leaves the tensor cores idle in a k-tile whose MMAs take `mma`.
 * Cooperative consumers promote while the other multiplies. */
static double promotion_clocks(const MatmulProblem *p, const MatmulShape *shape, double mma)
{
    int accumulators = accumulators_per_thread(p, shape);
    int passes = accumulators / scratch_registers(matmul_scratch_columns(p, shape));
    double own = accumulators + passes * DRAIN_CLOCKS;
    return shape->consumers > 1 && !shape->pingpong ? fmax(0, own - mma / 2) : own;
}

/* Prices one k-tile of the mainloop, while `blocks` blocks compete for the L2 cache. Each MMA atom along M
 * reads its own rows of A and all of B from shared memory, and writing the stage counts half. */
static double k_tile_clocks(const MatmulProblem *p, const MatmulShape *shape, double blocks)
{
    const GemmRates *rates = p->target->gemm_rates;
    double rows = matmul_tile_rows(shape), atoms = p->matmuls * rows / WGMMA.m;
    double mma = atoms * WGMMA.m * shape->columns * K_TILE_BYTES / rates->mma_bytes_per_clock;
    int parts = p->promotes ? shape->columns / matmul_scratch_columns(p, shape) : 1;
    mma += p->promotes ? promotion_clocks(p, shape, mma) : 0;
    double shared =
        (atoms * (parts * WGMMA.m + shape->columns) * K_TILE_BYTES + stage_bytes(p, shape) / 2.0) /
        rates->shared_bytes_per_clock;
    if (p->is_bf16x6)
        mma = mma * BF16X6_PRODUCTS / 2 + SPLITTING_CLOCKS;
    double a_bytes = p->lefts * fmin(rows, (double)p->rows) * K_TILE_BYTES,
           b_bytes = p->rights * shape->columns * K_TILE_BYTES;
    double load = fmax((a_bytes + b_bytes) / rates->load_bytes_per_clock,
                       blocks * (a_bytes + b_bytes / shape->multicast) / rates->l2_bytes_per_clock);
    double latency = fmax(rates->load_latency_clocks / (shape->stages - 1),
                          rates->k_tile_clocks + p->gathers * rates->gathered_row_clocks * rows);
    return overlap(rates, fmax(mma, shared), fmax(load, latency));
}

/* Prices one block's epilogue of one tile, including the reduction of split-K. */
static double epilogue_clocks(const MatmulProblem *p, const MatmulShape *shape)
{
    const GemmRates *rates = p->target->gemm_rates;
    double rows = matmul_tile_rows(shape),
           elements = fmin(rows, (double)p->rows) * shape->columns / shape->split_k;
    double reduction =
        rates->split_k_clocks + p->matmuls * rows * shape->columns / rates->split_k_accumulators_per_clock;
    int accumulators = accumulators_per_thread(p, shape);
    bool is_cramped = p->epilogue_loads ? accumulators > ROOMY_ACCUMULATORS
                                        : accumulators == MAX_ACCUMULATORS && !shape->pingpong;
    /* Under ping-pong, a long mainloop leaves time for the loads that few registers can't start early. */
    is_cramped &= !shape->pingpong || p->k * p->element_bytes < LONG_K_BYTES;
    double per_element = p->epilogue_operations / rates->epilogue_operations_per_clock +
                         p->epilogue_bytes / rates->epilogue_bytes_per_clock;
    return rates->epilogue_clocks + (shape->split_k > 1 ? reduction : 0) +
           elements * (shape->pingpong ? rates->pingpong_epilogue_factor : 1) *
               (is_cramped ? rates->cramped_epilogue_factor : 1) * per_element;
}

/* Prices moving each tensor through DRAM once. A gathered A is left out, since its rows repeat elements. */
static double dram_clocks(const MatmulProblem *p)
{
    double m = (double)p->rows, n = (double)p->columns, k = (double)p->k;
    double operands = (p->rights * n + (p->gathers ? 0 : p->lefts * m)) * k * p->element_bytes;
    return (double)p->batches * (operands + m * n * p->epilogue_bytes) /
           p->target->gemm_rates->dram_bytes_per_clock;
}

/* Prices the owner that has the most peers: its k-tiles, adding each peer's partial tile, and the epilogue.
 */
static double stream_k_clocks(const MatmulProblem *p, const MatmulShape *shape)
{
    const GemmRates *rates = p->target->gemm_rates;
    StreamKPlan plan = matmul_stream_k(p, shape);
    ASSERT(plan.peers > 0);
    double peers = (double)ceil_div(plan.tail - 1, plan.share) + 1;
    return plan.head * k_tile_clocks(p, shape, p->sm_count) + rates->stream_k_clocks +
           peers * matmul_acc_bytes(shape, p->matmuls) / rates->stream_k_bytes_per_clock +
           epilogue_clocks(p, shape);
}

/* Prices a schedule whose blocks run in waves, with one tile or one split of a tile for each SM in a wave. */
static double waves_clocks(const MatmulProblem *p, const MatmulShape *shape)
{
    const GemmRates *rates = p->target->gemm_rates;
    int sms =
        shape->split_k > 2 ? p->sm_count / rates->cluster_group_sms * rates->cluster_filled_sms : p->sm_count;
    int64_t blocks = count_tiles(p, shape) * shape->split_k;
    double waves = (double)ceil_div(blocks, sms), epilogue = epilogue_clocks(p, shape);
    double mainloop =
        (double)k_tiles_per_split(p, shape) * k_tile_clocks(p, shape, fmin((double)blocks, sms));
    double later_wave = shape->pingpong ? fmax(mainloop, (mainloop + epilogue) / 2) +
                                              rates->pingpong_contention * fmin(mainloop, epilogue)
                                        : mainloop + epilogue;
    return mainloop + epilogue + (waves - 1) * later_wave;
}

double matmul_clocks(const MatmulProblem *p, MatmulShape candidate)
{
    const GemmRates *rates = p->target->gemm_rates;
    candidate.stages = count_stages(p, &candidate);
    ASSERT(candidate.stages >= LEAST_STAGES);
    double on_sms = candidate.stream_k ? stream_k_clocks(p, &candidate) : waves_clocks(p, &candidate);
    return overlap(rates, on_sms, dram_clocks(p)) + (candidate.multicast > 1 ? rates->multicast_clocks : 0);
}

/* Adds the schedule to the candidates without stream-K and with it, as far as each is possible. */
static void offer(Arena *arena, const MatmulProblem *problem, MatmulShape shape, MatmulShapeList *candidates)
{
    shape.stages = count_stages(problem, &shape);
    for (int stream_k = 0; stream_k < 2; stream_k++) {
        shape.stream_k = stream_k;
        if (is_possible(problem, &shape))
            VEC_PUSH(arena, *candidates, shape);
    }
}

MatmulShapeList matmul_candidates(Arena *arena, const MatmulProblem *problem)
{
    static const MatmulShape CONSUMERS[] = {{.consumers = 1, .m_tiles = 1},
                                            {.consumers = 2, .m_tiles = 1},
                                            {.consumers = 2, .m_tiles = 2},
                                            {.consumers = 2, .m_tiles = 2, .pingpong = true},
                                            {.consumers = 2, .m_tiles = 1, .pingpong = true}};
    static const int COLUMNS[] = {256, 224, 192, 176, 160, 144, 128, 112, 96, 64, 48, 32};
    ASSERT(problem->target->gemm_rates && problem->element_bytes > 0);
    MatmulShapeList candidates = {0};
    for (int i = 0; i < COUNT_OF(CONSUMERS) * COUNT_OF(COLUMNS); i++) {
        MatmulShape shape = CONSUMERS[i / COUNT_OF(COLUMNS)];
        shape.columns = COLUMNS[i % COUNT_OF(COLUMNS)];
        for (shape.multicast = 1; shape.multicast <= MAX_MULTICAST; shape.multicast++) {
            for (shape.split_k = 1; shape.split_k <= problem->target->max_cluster; shape.split_k *= 2)
                offer(arena, problem, shape, &candidates);
        }
    }
    return candidates;
}

MatmulShape matmul_with_stages(const MatmulProblem *problem, MatmulShape shape)
{
    shape.stages = count_stages(problem, &shape);
    int64_t iterations =
        k_tiles_per_split(problem, &shape) * ceil_div(count_tiles(problem, &shape), problem->sm_count);
    if (iterations < shape.stages)
        shape.stages = iterations < LEAST_STAGES ? LEAST_STAGES : (int)iterations;
    return shape;
}
