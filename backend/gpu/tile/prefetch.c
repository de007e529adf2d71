#include "backend/gpu/tile/prefetch.h"

enum { GRAIN_BYTES = 512 /* of a block's share */ };

/* A request covers whole vectors, so a buffer's last few bytes may be left out. */
void prefetch_later_weights(Emitter *e)
{
    Gen *g = e->g;
    for (int i = 0; i < e->kernel->prefetched_bytes.count; i++) {
        ASSERT(e->kernel->prefetched_bytes.items[i] <= INT32_MAX / 2);
        int bytes = (int)e->kernel->prefetched_bytes.items[i] / VECTOR_BYTES * VECTOR_BYTES;
        Value grains = gen_op(g, OP_UDIV, gen_int(g, bytes / GRAIN_BYTES), gpu_block_count(g));
        Value share = gen_opi(g, OP_MUL, gen_opi(g, OP_ADD, grains, 1), GRAIN_BYTES);
        Value first = gen_mul(g, gpu_block(g), share), left = gen_sub(g, gen_int(g, bytes), first);
        GEN_IF (g, gen_opi(g, OP_GT, left, 0)) {
            Value address = gen_address(g, launch_prefetched(e, i), first, 1);
            gpu_do(g, GPU_PREFETCH_BYTES, VALUES(address, gen_op(g, OP_MIN, left, share)));
        }
    }
}
