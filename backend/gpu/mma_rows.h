/* A block that owns a tile of rows and walks along the keys, as those of attention and of chains do. */
#ifndef TG_BACKEND_GPU_MMA_ROWS_H
#define TG_BACKEND_GPU_MMA_ROWS_H

#include "backend/gpu/mma_product.h"
#include "backend/gpu/scores.h"

enum { ROW_BLOCK_WARPS = 4 };

typedef struct {
    Emitter *e;
    int sizes[ROLE_COUNT], blocks_down; /* of each warp */
    Value starts[ROLE_COUNT];
    Point batch;
    Value warp_row;
} RowBlock;

typedef struct {
    SharedTile tile;
    Value address;
    Scalar operand;
} StagedTile;

/* The larger of the inner and the column extent. */
int row_block_head(const Kernel *kernel);

/* Begins a launch. */
RowBlock row_block_begin(Lowering *lowering, int blocks_down, int keys);

StagedTile row_block_stage(const RowBlock *block, Scalar operand, Role inner, Role outer);
void row_block_fill(const RowBlock *block, const StagedTile *staged); /* from the block's starts */
void row_block_await(const RowBlock *block);

/* Of the lane's rows, two in each of the warp's blocks. */
Point row_block_point(const RowBlock *block, int row);

/* Those that may be visible, from the start of a tile. */
KeyRange row_block_keys(const RowBlock *block);

MmaSums row_block_multiply(const RowBlock *block, const StagedTile *left, const StagedTile *right);

/* Makes the stores by point, and ends the launch. `sums` is parallel to `results`. */
void row_block_end(const RowBlock *block, ScalarList results, const MmaSums *sums, Expr serves);

#endif
