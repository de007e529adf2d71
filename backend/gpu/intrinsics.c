#include "backend/gpu/intrinsics.h"

enum { SMALL_ELEMENTS = 1 << 20 };

Value gpu_thread(Gen *g)
{
    return gpu_do(g, GPU_THREAD, NO_VALUES);
}

Value gpu_lane(Gen *g)
{
    return gen_opi(g, OP_UREM, gpu_thread(g), warp_size(g));
}

Value gpu_block(Gen *g)
{
    return gpu_do(g, GPU_BLOCK, NO_VALUES);
}

Value gpu_block_count(Gen *g)
{
    return gpu_do(g, GPU_BLOCK_COUNT, NO_VALUES);
}

Value gpu_uniform(Gen *g, Value value)
{
    return gen_is_constant(value) ? value : gpu_shuffle(g, value, gen_int(g, 0));
}

Value gpu_uniform_warp(Gen *g)
{
    return gpu_uniform(g, gen_opi(g, OP_UDIV, gpu_thread(g), warp_size(g)));
}

/* Such a kernel is short or streams weights, so the ones after it do well to start fetching theirs. */
static bool has_small_activations(const Kernel *kernel)
{
    VEC_EACH (argument, kernel->arguments)
        if (!argument->is_constant && argument->elements->max > SMALL_ELEMENTS)
            return false;
    return true;
}

void gpu_grid_dependency_wait(Emitter *e)
{
    if (!e->g->target.has_pdl)
        return;
    e->launch->uses_pdl = true;
    gpu_do(e->g, has_small_activations(e->kernel) ? GPU_GRID_WAIT_EAGERLY : GPU_GRID_WAIT, NO_VALUES);
}

void gpu_grid_dependency_wait_eagerly(Emitter *e)
{
    ASSERT(e->g->target.has_pdl);
    e->launch->uses_pdl = true;
    gpu_do(e->g, GPU_GRID_WAIT_EAGERLY, NO_VALUES);
}

void gpu_sync(Emitter *e)
{
    gpu_barrier(e->g, gen_int(e->g, 0), e->launch->threads);
}

void gpu_barrier(Gen *g, Value id, int threads)
{
    gpu_do(g, GPU_BARRIER, VALUES(id, gen_int(g, threads)));
}

void gpu_barrier_arrive(Gen *g, Value id, int threads)
{
    gpu_do(g, GPU_BARRIER_ARRIVE, VALUES(id, gen_int(g, threads)));
}

void gpu_warp_sync(Gen *g)
{
    gpu_do(g, GPU_WARP_SYNC, NO_VALUES);
}

void gpu_fence(Gen *g)
{
    gpu_do(g, GPU_FENCE, NO_VALUES);
}

void gpu_yield(Gen *g)
{
    gpu_do(g, GPU_YIELD, NO_VALUES);
}

Value gpu_take_ticket(Gen *g, Memory counters, Value index)
{
    return device_ops(g)->take_ticket(g, memory_atomic_address(g, counters, index));
}

Value gpu_pin(Gen *g, Value value)
{
    VectorType type = type_of(value);
    ASSERT(element_size(type.element) == WORD_BYTES);
    Value *words = NEW_ARRAY(&g->ctx->arena, Value, type.width);
    for (int i = 0; i < type.width; i++)
        words[i] = gen_element(g, value, i);
    device_ops(g)->pin(g, words, type.width);
    return gen_join(g, words, type.width);
}

Value gpu_shared(Emitter *e, int bytes, int alignment)
{
    int offset = (e->launch->shared_bytes + alignment - 1) / alignment * alignment;
    e->launch->shared_bytes = offset + bytes;
    ASSERT(e->launch->shared_bytes <= e->g->target.block_shared_bytes);
    return gen_opi(e->g, OP_ADD, device_ops(e->g)->shared_base(e->g), offset);
}

/* A block costs a little more than it asks for, so one more than `blocks` do not fit. */
void gpu_limit_occupancy(Emitter *e, int blocks)
{
    int least = e->g->target.sm_shared_bytes / (blocks + 1);
    if (e->launch->uses_pdl && e->launch->shared_bytes < least)
        e->launch->shared_bytes = least;
}

static int access_width(VectorType type)
{
    int most = VECTOR_BYTES / element_size(type.element);
    return type.width < most ? type.width : most;
}

Value shared_load(Gen *g, VectorType type, SharedPlace place)
{
    VectorType part = {type.element, access_width(type)};
    int count = type.width / part.width;
    Value *parts = NEW_ARRAY(&g->ctx->arena, Value, count);
    for (int i = 0; i < count; i++, place.offset += VECTOR_BYTES)
        parts[i] = device_ops(g)->load_shared(g, part, place);
    return gen_join(g, parts, count);
}

void shared_store(Gen *g, SharedPlace place, Value value)
{
    int width = access_width(type_of(value));
    for (int first = 0; first < type_of(value).width; first += width, place.offset += VECTOR_BYTES)
        device_ops(g)->store_shared(g, place, gen_elements(g, value, first, width));
}

Value gpu_shared_load(Gen *g, VectorType type, Value address, int offset)
{
    return shared_load(g, type, (SharedPlace){address, offset, NULL});
}

void gpu_shared_store(Gen *g, Value address, int offset, Value value)
{
    shared_store(g, (SharedPlace){address, offset, NULL}, value);
}

void gpu_copy_async(Gen *g, Value target, Memory memory, Place place, int bytes)
{
    gpu_copy_part_async(g, target, memory, place, bytes, gen_int(g, bytes));
}

void gpu_copy_part_async(Gen *g, Value target, Memory memory, Place place, int bytes, Value read)
{
    ASSERT(type_of(place.index).width == 1);
    read = gen_select(g, place.mask, read, gen_int(g, 0));
    /* A sum of 64 bits can't wrap, so its constant can move into the instruction. */
    Value index = gen_opi(g, OP_ADD, gen_cast(g, place.index, ELEMENT_I64), place.offset);
    device_ops(g)->copy_async(g, target, memory, index, bytes, read);
}

void mbarrier_publish(Emitter *e)
{
    if (e->launch->cluster == 1) {
        gpu_do(e->g, GPU_ASYNC_FENCE, NO_VALUES);
        gpu_sync(e);
    } else {
        gpu_do(e->g, GPU_MBARRIER_PUBLISH, NO_VALUES);
        gpu_do(e->g, GPU_CLUSTER_MEET, NO_VALUES);
    }
}

Mailbox mailbox_open(Emitter *e, int bytes)
{
    Gen *g = e->g;
    Mailbox mailbox = {gpu_shared(e, MBARRIER_BYTES, MBARRIER_BYTES)};
    GEN_IF (g, gen_is_zero(g, gpu_thread(g))) {
        gpu_do(g, GPU_MBARRIER_INIT, VALUES(mailbox.barrier, gen_int(g, 1)));
        gpu_do(g, GPU_MBARRIER_EXPECT, VALUES(mailbox.barrier, gen_int(g, bytes)));
    }
    return mailbox;
}

void mailbox_send(Gen *g, Mailbox mailbox, SharedPlace place, Value message)
{
    device_ops(g)->store_async(g, place, gen_bitcast(g, message, ELEMENT_I32), mailbox.barrier);
}

void mailbox_wait(Gen *g, Mailbox mailbox)
{
    gpu_do(g, GPU_MBARRIER_WAIT_FOR_CLUSTER, VALUES(mailbox.barrier, gen_int(g, 0)));
}
