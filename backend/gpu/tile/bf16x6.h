/* BF16x6: products of f32s on the tensor cores, at full precision (Henry, Tang and Heinecke, 2019).
 *
 * An f32 is the exact sum of three bf16s, its planes, each at most 2^-8 of the one before. Of the nine
 * products of planes, the three smallest are typically 2^-27 of the whole, and are left out. Tensor cores
 * truncate as they add, so the six go smallest first into fresh accumulators, which the caller promotes after
 * each k-tile.
 *
 * Both operands are first scaled by 2^24, so that subnormals too split exactly and no product underflows that
 * an f32 could show. What overflows instead, and what meets an infinity or a NaN, leaves an accumulator that
 * is not finite. Those alone are computed again, slowly, in f64.
 *
 * A stage of a pipeline gets f32s, so no operand needs a second copy in global memory:
 *
 *   producer (a warpgroup)                      consumer
 *   for each k-tile:                            for each k-tile:
 *       start to load A and B                       wait for the stage, and split its rows of A in registers
 *       wait for the k-tile before                  wait for the planes of B
 *       split its B in place, and publish that      scratch = A * B, by 12 wgmmas
 *                                                   release the stage;  acc += scratch
 *
 * While one consumer splits and adds, the other has the tensor cores. The planes of B make one tile, in which
 * they follow each other along K. */
#ifndef TG_BACKEND_GPU_TILE_BF16X6_H
#define TG_BACKEND_GPU_TILE_BF16X6_H

#include "backend/gpu/tile/mma.h"
#include "backend/gpu/tile/pipeline.h"
#include "ir/plan/matmul_limits.h"

enum {
    BF16X6_PLANES = 3,
    BF16X6_K = 32,   /* of a k-tile */
    BF16X6_STEPS = 2 /* atoms along a k-tile */
};

#define BF16X6_SCALE 0x1p24

/* The room for the planes of that many columns of B, whether its lines run along K or not. */
static inline int bf16x6_bytes(int columns)
{
    const int panel = 2 * BF16X6_K, k_major = 2 * columns,
              n_major = (columns + panel - 1) / panel * BF16X6_PLANES * BF16X6_K;
    return (k_major > n_major ? k_major : n_major) * SWIZZLE_BYTES;
}

/* Gives a second pipeline over the same stages, which are full once B is split. Nobody acquires or releases
 * them. */
Pipeline bf16x6_pipeline(const Target *target, const Pipeline *loads);

/* The producer, whose threads `thread` counts, replaces a k-tile of B with its planes, in the order along K
 * that suits A. `left` is A's tile, or NULL if A is in registers. It uses the named barrier 1. */
void bf16x6_split_right(Emitter *e, MmaOperand right, Role k, const SharedTile *left, Expr thread);
void bf16x6_publish(Gen *g, const Pipeline *planes, Value iteration);

typedef struct {
    Value fragments[BF16X6_STEPS][BF16X6_PLANES];
} LeftPlanes;

/* A warp splits a k-tile of A: its rows from `row` on in shared memory, or the columns from `k` on of a tile
 * that has the layout of accumulators. */
LeftPlanes bf16x6_split_shared(Emitter *e, MmaOperand left, Expr row, Expr lane);
LeftPlanes bf16x6_split_registers(Gen *g, const RegTile *left, int k);

/* Waits for the scaled product, and gives it in a new tile like `acc`. `right` is as before its split. */
RegTile bf16x6_multiply(Emitter *e, const RegTile *acc, const LeftPlanes *left, MmaOperand right);

/* Gives that product of a stage that holds one k-tile of both operands, and releases the stage. The operands'
 * addresses are those in that stage. */
RegTile bf16x6_multiply_stage(Emitter *e, const RegTile *acc, const Pipeline *loads, const Pipeline *planes,
                              Value iteration, MmaOperand left, Expr row, MmaOperand right);

/* The rest is in bf16x6_finish.c. `origin` is the first point of the warp's accumulators. */

/* Takes the scale out of the sum of a range of a matmul's k-tiles, and mends what is not finite. */
void bf16x6_finish(Emitter *e, const RegTile *acc, Point origin, Scalar matmul, Value first_k, Value k_count);

/* Adds the finished product of `right` and the k-tile of `left` from column `k` on. `planes` is that k-tile
 * of `right` in shared memory. The origin also has the first column of `left`. */
void bf16x6_add_product(Emitter *e, const RegTile *acc, Point origin, const RegTile *left, int k,
                        Scalar right, MmaOperand planes);

#endif
