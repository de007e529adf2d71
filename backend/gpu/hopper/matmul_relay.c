/* How the blocks that would else be idle hand the sums over the tail of a tile's depth to its owner.
 *
 * Helpers take the tails in order, so an owner's number plus a helper's names slots that no other two teams
 * share. */
#include "backend/gpu/hopper/matmul.h"

enum { VECTOR_SUMS = 4, VECTORS_TOGETHER = 16 };

typedef struct {
    Memory sums, flags;
    Place place, flag; /* this thread's first vector, and its warp's */
    int threads;
} Slot;

static Slot slot_of(const Matmul *m, Value job, Value helper)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    int pair = m->shape.pair, warps = m->shape.consumers * WARPGROUP_WARPS;
    Value thread = gpu_thread(g), rank = gen_opi(g, OP_UREM, gpu_block(g), pair);
    Value number = gen_mad(g, gen_mad(g, helper, m->relay.plan.members, job), pair, rank);
    Slot slot = {launch_scratch(e, m->relay.scratch, LANE_F32), launch_counters(e, m->relay.blocks * warps),
                 .threads = warps * WARP_SIZE};
    int size = matmul_sum_bytes(&m->shape, m->products.count) / (int)sizeof(float);
    slot.sums.caching = CACHE_COHERENT;
    slot.place = (Place){.index = gen_mad(g, number, size, gen_opi(g, OP_MUL, thread, VECTOR_SUMS)),
                         .width = VECTOR_SUMS,
                         .alignment = VECTOR_SUMS};
    slot.flag =
        (Place){.index = gen_mad(g, number, warps, gen_opi(g, OP_UDIV, thread, WARP_SIZE)), .width = 1};
    return slot;
}

static Place vector_place(const Slot *slot, int vector)
{
    Place place = slot->place;
    place.offset = (int64_t)vector * slot->threads * VECTOR_SUMS;
    return place;
}

static Value own_lane(Gen *g)
{
    return gen_opi(g, OP_UREM, gpu_thread(g), WARP_SIZE);
}

void relay_give(const Matmul *m, Value job, const Fragment *sums, int count)
{
    Gen *g = m->e->g;
    Slot slot = slot_of(m, job, m->relay.team);
    int vectors = m->shape.columns / COLUMNS_PER_VECTOR;
    for (int i = 0; i < count * vectors; i++)
        memory_store(g, slot.sums, vector_place(&slot, i),
                     fragment_vector(g, sums[i / vectors], i % vectors));
}

void relay_announce(const Matmul *m)
{
    Gen *g = m->e->g;
    gpu_warp_sync(g);
    gpu_fence(g);
    Value lane = own_lane(g);
    GEN_FOR (g, number, lane, m->job_count, gen_int(g, WARP_SIZE)) {
        Slot slot = slot_of(m, matmul_stint(m, number).job, m->relay.team);
        memory_store(g, slot.flags, slot.flag, gen_int(g, 1));
    }
}

static void add_slot(const Matmul *m, const Slot *slot, const Fragment *sums, int count)
{
    Gen *g = m->e->g;
    int vectors = m->shape.columns / COLUMNS_PER_VECTOR, total = count * vectors;
    for (int first = 0; first < total; first += VECTORS_TOGETHER) {
        Value parts[VECTORS_TOGETHER];
        int end = first + VECTORS_TOGETHER < total ? first + VECTORS_TOGETHER : total;
        for (int i = first; i < end; i++)
            parts[i - first] = memory_load(g, slot->sums, vector_place(slot, i));
        for (int i = first; i < end; i++)
            fragment_set_vector(
                g, sums[i / vectors], i % vectors,
                gen_add(g, fragment_vector(g, sums[i / vectors], i % vectors), parts[i - first]));
    }
}

void relay_take(const Matmul *m, Value job, const Fragment *sums, int count)
{
    Gen *g = m->e->g;
    const RelayPlan *plan = &m->relay.plan;
    Value start = gen_opi(g, OP_MUL, gen_opi(g, OP_UDIV, job, plan->members), plan->tail),
          first = gen_opi(g, OP_UDIV, start, plan->share);
    Value end = gen_opi(g, OP_UDIV, gen_opi(g, OP_ADD, start, plan->tail + plan->share - 1), plan->share);
    Value own = gen_add(g, first, own_lane(g));
    GEN_FOR (g, helper, own, end, gen_int(g, WARP_SIZE)) {
        Slot slot = slot_of(m, job, helper);
        GEN_WHILE (g, gen_is_zero(g, memory_load(g, slot.flags, slot.flag)))
            gpu_yield(g);
    }
    gpu_fence(g);
    gpu_warp_sync(g);
    GEN_FOR (g, helper, first, end, gen_int(g, 1)) {
        Slot slot = slot_of(m, job, helper);
        slot.flag.mask = gen_is_zero(g, own_lane(g));
        memory_store(g, slot.flags, slot.flag, gen_int(g, 0));
        add_slot(m, &slot, sums, count);
    }
}
