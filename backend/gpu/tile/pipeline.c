#include "backend/gpu/tile/pipeline.h"

/* One thread does them all. Lanes with a barrier each would take turns, with a fence in every turn. */
static void initialize_barriers(Gen *g, const Pipeline *p)
{
    ASSERT(p->producers > 0 && p->consumers > 0 && p->multicast > 0);
    for (int i = 0; i < 2 * p->stages; i++) {
        Value arrivals = gen_int(g, i < p->stages ? p->producers : p->consumers * p->multicast);
        gpu_do(g, GPU_MBARRIER_INIT, VALUES(gen_opi(g, OP_ADD, p->barriers, i * MBARRIER_BYTES), arrivals));
    }
}

void pipelines_start(Emitter *e, Pipeline *const *pipelines, int count)
{
    Gen *g = e->g;
    for (int i = 0; i < count; i++)
        pipelines[i]->barriers = gpu_shared(e, 2 * pipelines[i]->stages * MBARRIER_BYTES, MBARRIER_BYTES);
    GEN_IF (g, gen_is_zero(g, gpu_thread(g)))
        for (int i = 0; i < count; i++)
            initialize_barriers(g, pipelines[i]);
    mbarrier_publish(e);
}

Value pipeline_stage(Gen *g, const Pipeline *p, Value iteration)
{
    return gen_mad(g, gen_opi(g, OP_UREM, iteration, p->stages), p->stage_bytes, p->memory);
}

Value pipeline_next_stage(Gen *g, const Pipeline *p, Value stage)
{
    Value next = gen_opi(g, OP_ADD, stage, p->stage_bytes),
          end = gen_opi(g, OP_ADD, p->memory, p->stages * p->stage_bytes);
    return gen_select(g, gen_op(g, OP_EQ, next, end), p->memory, next);
}

Value pipeline_full_barrier(Gen *g, const Pipeline *p, Value iteration)
{
    return gen_mad(g, gen_opi(g, OP_UREM, iteration, p->stages), MBARRIER_BYTES, p->barriers);
}

static Value empty_barrier(Gen *g, const Pipeline *p, Value iteration)
{
    return gen_opi(g, OP_ADD, pipeline_full_barrier(g, p, iteration), p->stages * MBARRIER_BYTES);
}

static Value parity(Gen *g, const Pipeline *p, Value iteration)
{
    return gen_opi(g, OP_AND, gen_opi(g, OP_UDIV, iteration, p->stages), 1);
}

void pipeline_acquire(Gen *g, const Pipeline *p, Value iteration)
{
    Value barrier = empty_barrier(g, p, iteration);
    gpu_do(g, GPU_MBARRIER_WAIT, VALUES(barrier, gen_opi(g, OP_XOR, parity(g, p, iteration), 1)));
}

void pipeline_expect(Gen *g, const Pipeline *p, Value iteration, int bytes)
{
    gpu_do(g, GPU_MBARRIER_EXPECT, VALUES(pipeline_full_barrier(g, p, iteration), gen_int(g, bytes)));
}

void pipeline_commit(Gen *g, const Pipeline *p, Value iteration)
{
    if (p->producers)
        gpu_do(g, GPU_COPY_ARRIVE, VALUES(pipeline_full_barrier(g, p, iteration)));
    else
        gpu_do(g, GPU_COPY_COMMIT, NO_VALUES);
}

void pipeline_wait(Emitter *e, const Pipeline *p, Value iteration)
{
    Gen *g = e->g;
    if (p->producers) {
        Value barrier = pipeline_full_barrier(g, p, iteration);
        gpu_do(g, GPU_MBARRIER_WAIT, VALUES(barrier, parity(g, p, iteration)));
    } else {
        ASSERT(p->in_flight >= 0 && p->in_flight < p->stages);
        gpu_do(g, GPU_COPY_WAIT, VALUES(gen_int(g, p->in_flight)));
    }
    if (p->copies_for_wgmma)
        gpu_do(g, GPU_ASYNC_FENCE, NO_VALUES);
    if (p->is_warp_private)
        gpu_warp_sync(g);
    else if (!p->producers)
        gpu_sync(e);
}

void pipeline_release(Gen *g, const Pipeline *p, Value iteration)
{
    Value lane = gpu_lane(g), barrier = empty_barrier(g, p, iteration);
    GEN_IF (g, gen_opi(g, OP_LT, lane, p->multicast)) {
        if (p->multicast > 1)
            gpu_do(g, GPU_MBARRIER_ARRIVE_REMOTE, VALUES(barrier, lane));
        else
            gpu_do(g, GPU_MBARRIER_ARRIVE, VALUES(barrier));
    }
}

void pipeline_drain(Emitter *e, const Pipeline *p, Value iteration)
{
    Gen *g = e->g;
    if (p->multicast > 1)
        GEN_FOR (g, later, iteration, gen_opi(g, OP_ADD, iteration, p->stages), gen_int(g, 1))
            pipeline_acquire(g, p, later);
    if (p->producers && p->copies_for_wgmma)
        gpu_do(g, GPU_COPY_COMMIT, NO_VALUES);
    if (!p->producers || p->copies_for_wgmma)
        gpu_do(g, GPU_COPY_WAIT, VALUES(gen_int(g, 0)));
    if (!p->producers)
        gpu_sync(e);
}
