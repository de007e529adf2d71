/* The producer of Hopper's GEMM, whose pseudocode is in sm90.c. */
#include "backend/gpu/matmul/sm90.h"
#include "backend/gpu/tile/bf16x6.h"
#include "backend/gpu/tile/patches.h"
#include "backend/gpu/tile/prefetch.h"

enum {
    PREFETCHED_BYTES = 128 << 10 /* of weights, by each block of the first row of tiles */
};

static Point k_tile_origin(const Gemm *m, Point origin, Value k_tile)
{
    return origin_at(m->e, origin, ROLE_K, k_tile, m->scheduler.sizes[ROLE_K]);
}

/* Starts TMA for the weights, or for the other operands. The call for weights comes first, and is needed even
 * if there are none, since it tells the barrier of all the stage's bytes. */
static void load_by_tma(const Gemm *m, Point origin, Value iteration, int which)
{
    Gen *g = m->e->g;
    Value stage = pipeline_stage(g, &m->pipeline, iteration),
          barrier = pipeline_full_barrier(g, &m->pipeline, iteration);
    int bytes = 0;
    EACH_SOURCE (source, m)
        bytes += source->uses_tma ? source_bytes(source) : 0;
    if (which == LOAD_WEIGHTS)
        pipeline_expect(g, &m->pipeline, iteration, bytes);
    EACH_SOURCE (source, m)
        if (source->uses_tma && source_is_constant(m->e->kernel, source) == (which == LOAD_WEIGHTS))
            source_load_by_tma(m->e, source, stage, origin, barrier);
}

/* While the kernel before this one still runs, the first stages get their weights, and the L2 cache gets the
 * next ones. Returns the number of those stages. The producer must not acquire them: if all operands are
 * weights, the consumers may have used and released them by then. */
static Value load_weights_early(const Gemm *m, Value is_leader)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    if (m->scheduler.ranged)
        return gen_int(g, 0);
    WorkTile work = scheduler_work(&m->scheduler, gen_int(g, 0));
    Value count = gen_opi(g, OP_MIN, work.k_count, m->pipeline.stages);
    GEN_IF (g, is_leader) {
        Point origin = scheduler_origin(&m->scheduler, work.job);
        GEN_FOR (g, i, gen_int(g, 0), count, gen_int(g, 1))
            load_by_tma(m, k_tile_origin(m, origin, gen_add(g, work.first_k, i)), i, LOAD_WEIGHTS);
        Value ahead = gen_opi(g, OP_MIN, work.k_count, PREFETCHED_BYTES / (m->shape.columns * K_TILE_BYTES));
        GEN_IF (g, gen_is_zero(g, emit_index(e, origin.at[ROLE_ROW])))
            GEN_FOR (g, i, count, ahead, gen_int(g, 1))
                EACH_SOURCE (source, m)
                    if (source->uses_tma && source_is_constant(e->kernel, source))
                        source_load_by_tma(e, source, m->pipeline.memory,
                                           k_tile_origin(m, origin, gen_add(g, work.first_k, i)), NULL);
    }
    return count;
}

/* Fills a stage, which is known to be free if the iteration is below `early`. */
static void produce_stage(const Gemm *m, Point origin, Value iteration, Value early, Expr thread)
{
    Gen *g = m->e->g;
    Value is_leader = gen_is_zero(g, emit_index(m->e, thread));
    GEN_IF (g, gen_op(g, OP_GE, iteration, early)) {
        pipeline_acquire(g, &m->pipeline, iteration);
        GEN_IF (g, is_leader)
            load_by_tma(m, origin, iteration, LOAD_WEIGHTS);
    }
    GEN_IF (g, is_leader)
        load_by_tma(m, origin, iteration, LOAD_INPUTS);
    EACH_SOURCE (source, m)
        if (!source->uses_tma)
            (source->tile.along == ROLE_ROW && dtype_is_half(source->tile.dtype) ? source_gather_pixels
                                                                                 : source_load_by_threads)(
                m->e, source, pipeline_stage(g, &m->pipeline, iteration), origin, thread);
    if (m->gathers)
        pipeline_commit(g, &m->pipeline, iteration);
}

static void split_stage_before(const Gemm *m, Value next, Expr thread)
{
    Gen *g = m->e->g;
    GEN_IF (g, gen_opi(g, OP_GT, next, 0)) {
        Value iteration = gen_opi(g, OP_SUB, next, 1), stage = pipeline_stage(g, &m->pipeline, iteration);
        pipeline_wait(m->e, &m->pipeline, iteration);
        bf16x6_split_right(m->e, source_operand(g, &m->sources[m->b[0]], stage), ROLE_K,
                           &m->sources[m->a[0]].tile, thread);
        bf16x6_publish(g, &m->planes, iteration);
    }
}

void sm90_gemm_produce(const Gemm *m)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    Value number = gen_opi(g, OP_UREM, gpu_thread(g), WGMMA.threads), is_leader = gen_is_zero(g, number);
    Expr thread = emit_leaf(e, number, expr_int(e->ctx, WGMMA.threads));
    Value early = load_weights_early(m, is_leader);
    GEN_IF (g, has_producing_warpgroup(m) ? ALWAYS : is_leader) {
        gpu_grid_dependency_wait(e);
        Variable iterations = gen_variable(g, "iterations", gen_int(g, 0));
        GEN_FOR (g, count, gen_int(g, 0), m->scheduler.job_count, gen_int(g, 1)) {
            WorkTile work = scheduler_work(&m->scheduler, count);
            Point tile = scheduler_origin(&m->scheduler, work.job);
            source_resolve(e, m->sources, m->source_count, tile);
            EACH_SOURCE (source, m)
                if (!source->uses_tma)
                    source_resolve_lines(e, source, tile, thread);
            GEN_FOR (g, k_tile, work.first_k, gen_add(g, work.first_k, work.k_count), gen_int(g, 1)) {
                Value iteration = gen_get(g, iterations);
                gen_set(g, iterations, gen_opi(g, OP_ADD, iteration, 1));
                produce_stage(m, k_tile_origin(m, tile, k_tile), iteration, early, thread);
                if (m->is_bf16x6)
                    split_stage_before(m, iteration, thread);
            }
        }
        if (m->is_bf16x6)
            split_stage_before(m, gen_get(g, iterations), thread);
        GEN_IF (g, is_leader)
            prefetch_later_weights(e);
        pipeline_drain(e, &m->pipeline, gen_get(g, iterations));
    }
}
