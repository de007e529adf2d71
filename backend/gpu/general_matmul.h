/* What the tiled matmul asks of the units that multiply: ordinary lanes, or the tensor cores of mma.sync. */
#ifndef TG_BACKEND_GPU_GENERAL_MATMUL_H
#define TG_BACKEND_GPU_GENERAL_MATMUL_H

#include "backend/gpu/general_tile.h"

/* Workers, which are threads or warps, each own a part of the block's tile. Several groups of them may share
 * the depth of each slab, and then each group has its own sums. */
typedef struct {
    int rows, columns, depth_bytes;
    int part_rows, part_columns, groups;
    int stages;
} TileShape;

/* One worker's share of one product. */
typedef struct {
    Gen *g;
    TileShape shape;
    int depth;                 /* of its group's share of a slab */
    Value down, across, group; /* its place among the workers */
    SharedTile a, b;
    Variable *totals;
} Worker;

enum { SHAPE_LARGE, SHAPE_MEDIUM, SHAPE_SMALL, SHAPE_COUNT };

typedef struct {
    int worker_threads;
    TileShape shapes[SHAPE_COUNT];
    void (*begin)(Worker *worker);
    void (*multiply)(const Worker *worker, Value a, Value b); /* from where its group's share starts */
    void (*spill)(const Worker *worker, const SharedTile *sums, Value address);
} Multiplier;

extern const Multiplier LANE_MULTIPLIER, WIDE_LANE_MULTIPLIER, MMA_MULTIPLIER;

#endif
