/* Multiplies tiles into accumulators in registers: by an MMA atom, or by FMAs (SIMT). */
#ifndef TG_BACKEND_GPU_TILE_MMA_H
#define TG_BACKEND_GPU_TILE_MMA_H

#include "backend/gpu/tile/layout.h"

/* An operand is a tile in shared memory, whose roles are K and one of the accumulators'. A may instead lie in
 * registers: as a tile with the layout of accumulators, or as the atom's one fragment of four words. */
typedef struct {
    const SharedTile *tile;
    Value address;
    int offset, first_k; /* constants that join the address: in bytes, and along K */
    const RegTile *registers;
    Value fragment;
} MmaOperand;

/* Moves an operand in shared memory by `count` steps along a role. A swizzled tile moves by whole periods. */
MmaOperand mma_operand_moved(Gen *g, MmaOperand operand, Role role, Value count, int step);

/* acc += A * B, over `k` elements. mma.sync rounds f32 operands to TF32, and wgmma cuts them short.
 *
 * A wgmma is only issued. The caller brackets it with wgmma_fence and wgmma_commit, and waits for it. It
 * overwrites the accumulators where `accumulates` is false, and all other units take NULL for that. */
void tile_mma(Emitter *e, const MmaAtom *atom, const RegTile *acc, MmaOperand a, MmaOperand b, int k,
              Value accumulates);

/* These are the two halves of one mma.sync step, for a kernel that reads a step ahead. The first gives the
 * words of all of a warp's fragments of an operand, from `k` on. `outer` is one of the accumulators' roles.
 */
Value tile_read_fragments(Emitter *e, const RegTile *acc, MmaOperand operand, Role outer, int k);
void tile_mma_fragments(Emitter *e, const RegTile *acc, DType dtype, Value a, Value b);

/* Does the same as tile_mma with FMAs, in a loop that takes `unroll` vectors along K at a time. Where an
 * operand's lines do not run along K, the layout must give a thread whole vectors of them. */
void tile_fma(Emitter *e, const RegTile *acc, MmaOperand a, MmaOperand b, int k, int unroll);

static inline void wgmma_fence(Gen *g)
{
    gpu_do(g, GPU_WGMMA_FENCE, NO_VALUES);
}

static inline void wgmma_commit(Gen *g)
{
    gpu_do(g, GPU_WGMMA_COMMIT, NO_VALUES);
}

static inline void wgmma_wait(Gen *g, int pending_groups)
{
    gpu_do(g, GPU_WGMMA_WAIT, VALUES(gen_int(g, pending_groups)));
}

/* Zeroes accumulators that a wgmma may or may not add to. Left undefined, they would make ptxas before 12.9
 * serialize it (note C7515), and left as they were, they would stay live through the epilogue. */
void wgmma_clear(Gen *g, const RegTile *acc);

/* The warps of a warpgroup, each of which holds some of the atom's rows. */
static inline int warpgroup_warps(const Target *target)
{
    return WGMMA.threads / target->warp_size;
}

#endif
