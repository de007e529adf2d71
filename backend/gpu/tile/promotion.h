/* Promotion, as in CUTLASS's and DeepGEMM's fp8 kernels. The tensor cores cut their sums short, so they sum
 * only one k-tile, into a scratch accumulator, which is then added to the real ones in f32:
 *
 *   multiply this k-tile's scales, start to load the next one's, and wait for the stage
 *   for each matmul, m-tile and part of the columns:
 *       scratch = A * B, by wgmma, and wait for it; after the last one, release the stage
 *       acc += scratch * (the row's scale * the column's scale)
 *
 * The tensor cores are kept busy meanwhile by the other consumer. */
#ifndef TG_BACKEND_GPU_TILE_PROMOTION_H
#define TG_BACKEND_GPU_TILE_PROMOTION_H

#include "backend/gpu/tile/mma.h"
#include "backend/gpu/tile/pipeline.h"
#include "ir/plan/matmul_limits.h"

typedef struct {
    int columns; /* of the scratch; they divide the accumulators' */

    /* promotion_allocate fills in the rest. */
    Emitter *e;
    const Pipeline *pipeline;
    ScalarList matmuls;
    const RegTile *acc; /* for each matmul */
    RegTile scratch;
} Promotion;

/* Counts the registers of the scratch. */
int promotion_registers(const Promotion *p);

void promotion_allocate(Promotion *p, Emitter *e, const Pipeline *pipeline, ScalarList matmuls,
                        const RegTile *acc);

/* The scales that a thread needs of one side of a matmul. */
typedef struct {
    Scalar scalar;
    Point *points;
    int count;
    Variable *next; /* those of the next k-tile; NULL if there are too many to load early */
} ThreadScales;

typedef struct {
    const Promotion *promotion;
    ThreadScales rows[MAX_MATMULS], columns[MAX_MATMULS];
} PromotedTile;

/* `origin` is the first point of the warp's accumulators, which the caller clears. */
PromotedTile promotion_begin(const Promotion *p, Point origin, Value first_k_tile);

/* Adds a k-tile, which that iteration of the pipeline brings. There are operands for each matmul. */
void promotion_step(const PromotedTile *tile, const MmaOperand *a, const MmaOperand *b, Value iteration,
                    Value k_tile);

#endif
