/* An analytical cost model of the wgmma GEMM: the schedules that the kernel can have for a problem, and the
 * SM clocks that each is estimated to take.
 *
 * The kernel is persistent and warp-specialized, as in CUTLASS. A producer loads k-tiles of both operands
 * into a pipeline in shared memory, and one or two consumer warpgroups run the MMAs and the epilogue. With
 * overlap(a, b) = max(a, b) + contention * min(a, b), the model is:
 *
 *     k-tile = overlap(max(MMAs, shared memory traffic), max(loads, their latency))
 *     tile   = k-tiles * k-tile + epilogue
 *     kernel = overlap(waves * tile, DRAM traffic)
 *
 * Ping-pong hides the epilogues of all waves but one. Multicast, split-K and stream-K each add a cost of
 * their own. The rates come from Target.gemm_rates, and the limits from the rest of the Target. */
#ifndef TG_BACKEND_GPU_MATMUL_SM90_COST_H
#define TG_BACKEND_GPU_MATMUL_SM90_COST_H

#include "backend/gpu/tile/scheduler.h"

/* A k-tile is the slice of K that one pipeline stage holds. It is one swizzled row of shared memory long. */
enum { K_TILE_BYTES = 128 };

typedef struct {
    const Target *target;
    int64_t batches, rows, columns, k; /* the batch count, M, N and K, in elements */
    int element_bytes;                 /* of both operands */
    int matmuls;                       /* GEMMs that the kernel computes for the same tile */
    int lefts, rights;                 /* distinct A and B operands among those GEMMs */
    bool may_split;                    /* K is static, which split-K needs */
    bool is_static;                    /* every size is static, which stream-K needs */
    int partial_columns;               /* of the row partials that the epilogue writes, or 0 */
    bool gathers;                      /* TMA cannot describe A, so a producer warpgroup gathers it */
    bool promotes;                     /* each k-tile is summed in a scratch accumulator first */
    bool is_bf16x6;                    /* f32s are split into planes of bf16 */
    bool has_n_major_b;                /* some B operand is N-major */
    int staging_bytes;                 /* of shared memory that the epilogue takes for each warp */
    int epilogue_operations;           /* of arithmetic, for each element of the result */
    int epilogue_bytes;                /* loaded and stored, for each element of the result */
    bool epilogue_loads;               /* some of `epilogue_bytes` are loaded */
    int sm_count;                      /* the SMs that the kernel is planned for */
} MatmulProblem;

/* A schedule of the kernel. Two consumers are cooperative, and share each tile, unless `pingpong` is set. */
typedef struct {
    int consumers; /* warpgroups that run MMAs */
    int m_tiles;   /* MMA atoms that each consumer stacks along M */
    int columns;   /* of a tile */
    bool pingpong; /* each consumer has its own tiles, and runs its epilogue beside the other's mainloop */
    int multicast; /* blocks, adjacent along M, that share their loads of B by TMA multicast: 1 or 2 */
    int split_k;   /* blocks of a cluster that divide one tile's K among them */
    bool stream_k; /* blocks without a tile become peers, which take over the last k-tiles of the others */
    int stages;    /* of the pipeline */
} MatmulShape;

typedef VEC(MatmulShape) MatmulShapeList;

int matmul_tile_rows(const MatmulShape *shape);

/* Returns the bytes of one tile's accumulators, for a kernel of `matmuls` GEMMs. */
int matmul_acc_bytes(const MatmulShape *shape, int matmuls);

/* Returns the columns of promotion's scratch accumulator, or 0 without one. */
int matmul_scratch_columns(const MatmulProblem *problem, const MatmulShape *shape);

StreamKPlan matmul_stream_k(const MatmulProblem *problem, const MatmulShape *shape);

/* Returns the bytes of shared memory in which a split-K block receives the accumulators of its peers. */
int matmul_split_k_bytes(const MatmulShape *shape, int matmuls);

/* Lists every schedule that can run the problem. Where M is dynamic, the list is the same for every M. */
MatmulShapeList matmul_candidates(Arena *arena, const MatmulProblem *problem);

/* Estimates the time of one of the problem's candidates, without the launch. It ignores `stages`. */
double matmul_clocks(const MatmulProblem *p, MatmulShape candidate);

/* Gives the schedule as many pipeline stages as fit in shared memory and as a block can fill. */
MatmulShape matmul_with_stages(const MatmulProblem *problem, MatmulShape shape);

#endif
