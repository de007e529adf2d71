/* The schedules of the mma.sync GEMM, and the choice among them. */
#ifndef TG_BACKEND_GPU_MATMUL_SM80_CHOICE_H
#define TG_BACKEND_GPU_MATMUL_SM80_CHOICE_H

#include "backend/gpu/tile/source.h"
#include "ir/plan/matmul_limits.h"

typedef struct {
    ScalarList matmuls;
    TileSource sources[2 * MAX_MATMULS]; /* each once, though two matmuls may share one */
    int source_count, a[MAX_MATMULS], b[MAX_MATMULS];
} GemmOperands;

typedef struct {
    int rows, columns;           /* of a block's tile */
    int warp_rows, warp_columns; /* of a warp's part */
    int groups;                  /* of warps, which each take a slice of every k-tile (sliced-K) */
    int slice_bytes;             /* along K */
    int blocks;                  /* that share an SM */
    int stages;
} MultistageShape;

typedef struct {
    MultistageShape shape;
    Expr serves; /* the condition on the dims under which it runs */
} MultistageLaunch;

typedef VEC(MultistageLaunch) MultistageLaunchList;

static inline Role source_outer(const TileSource *source)
{
    return source->tile.along == ROLE_K ? source->tile.across : source->tile.along;
}

static inline int multistage_warps(const MultistageShape *shape)
{
    return shape->rows / shape->warp_rows * (shape->columns / shape->warp_columns) * shape->groups;
}

/* Gives a tile's size along each role. */
void multistage_sizes(const MultistageShape *shape, const GemmOperands *operands, int *sizes);

/* Lays the sources out in a stage, and returns its bytes. */
int multistage_place(const MultistageShape *shape, GemmOperands *operands);

/* Gives the registers that a thread needs, during the mainloop or after it. */
int multistage_registers(const MultistageShape *shape, const GemmOperands *operands, bool in_mainloop);

/* Gives one launch for static sizes, and else a few, of which exactly one serves. */
MultistageLaunchList multistage_choose(const Lowering *lowering, const GemmOperands *operands);

#endif
