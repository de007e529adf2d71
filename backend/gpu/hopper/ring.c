#include "backend/gpu/hopper/ring.h"

enum { SWIZZLE_PERIOD = 1024 };

void ring_allocate(Emitter *e, Ring *ring)
{
    ring->memory = gpu_shared(e, ring->stages * ring->stage_bytes, SWIZZLE_PERIOD);
}

void rings_start(Emitter *e, Ring *const *rings, int count)
{
    Gen *g = e->g;
    for (int i = 0; i < count; i++)
        rings[i]->barriers = gpu_shared(e, 2 * rings[i]->stages * MBARRIER_BYTES, MBARRIER_BYTES);
    Value thread = gpu_thread(g);
    for (int i = 0; i < count; i++) {
        const Ring *ring = rings[i];
        GEN_IF (g, gen_opi(g, OP_LT, thread, ring->stages)) {
            Value full = gen_mad(g, thread, MBARRIER_BYTES, ring->barriers);
            mbarrier_init(g, full, ring->fillers);
            mbarrier_init(g, gen_opi(g, OP_ADD, full, ring->stages * MBARRIER_BYTES),
                          ring->readers * ring->cluster);
        }
    }
    mbarrier_publish(e);
}

Value ring_stage(Gen *g, const Ring *ring, Value turn)
{
    return gen_mad(g, gen_opi(g, OP_UREM, turn, ring->stages), ring->stage_bytes, ring->memory);
}

Value ring_full_barrier(Gen *g, const Ring *ring, Value turn)
{
    return gen_mad(g, gen_opi(g, OP_UREM, turn, ring->stages), MBARRIER_BYTES, ring->barriers);
}

static Value empty_barrier(Gen *g, const Ring *ring, Value turn)
{
    return gen_opi(g, OP_ADD, ring_full_barrier(g, ring, turn), ring->stages * MBARRIER_BYTES);
}

static Value parity(Gen *g, const Ring *ring, Value turn)
{
    return gen_opi(g, OP_AND, gen_opi(g, OP_UDIV, turn, ring->stages), 1);
}

void ring_wait_empty(Gen *g, const Ring *ring, Value turn)
{
    Value barrier = empty_barrier(g, ring, turn);
    mbarrier_wait(g, barrier, gen_opi(g, OP_XOR, parity(g, ring, turn), 1));
}

void ring_wait_full(Gen *g, const Ring *ring, Value turn)
{
    Value barrier = ring_full_barrier(g, ring, turn);
    mbarrier_wait(g, barrier, parity(g, ring, turn));
}

void ring_release(Gen *g, const Ring *ring, Value turn)
{
    Value lane = gen_opi(g, OP_UREM, gpu_thread(g), WARP_SIZE), barrier = empty_barrier(g, ring, turn);
    GEN_IF (g, gen_opi(g, OP_LT, lane, ring->cluster))
        mbarrier_arrive(g, barrier, ring->cluster > 1 ? lane : NULL);
}

void ring_drain(Gen *g, const Ring *ring, Value turn)
{
    if (ring->cluster == 1)
        return;
    GEN_FOR (g, later, turn, gen_opi(g, OP_ADD, turn, ring->stages), gen_int(g, 1))
        ring_wait_empty(g, ring, later);
}
