/* Quantized weights as operand B of wgmma. A producer warpgroup loads their codes straight into registers, a
 * k-tile ahead, and dequantizes them into a stage by stmatrix. The consumers see 16-bit weights, so they keep
 * every schedule and epilogue. Each warp has a quarter of the tile's outputs.
 *
 *   for each tile:  open, start;  for each k-tile:  advance, acquire a stage, store */
#ifndef TG_BACKEND_GPU_TILE_WEIGHT_STREAM_H
#define TG_BACKEND_GPU_TILE_WEIGHT_STREAM_H

#include "backend/gpu/tile/dequantize.h"
#include "backend/gpu/tile/pipeline.h"
#include "ir/plan/matmul_limits.h"

enum {
    /* With fewer rows, each weight is used too little to be worth its way through shared memory. */
    LEAST_STREAMED_ROWS = 129,
    MAX_STREAM_OUTPUTS = 8 /* of a lane */
};

/* Returns false unless the matmul's right operand is quantized weights that can be streamed. */
bool source_by_dequantizing(const Lowering *lowering, Scalar matmul, TileSource *source);

typedef struct {
    Emitter *e;
    const TileSource *source;
    const QuantizedWeights *weights;
    Expr thread; /* in the warpgroup */
    int count;
    Point outputs[MAX_STREAM_OUTPUTS];
    Variable codes[MAX_STREAM_OUTPUTS], scales[MAX_STREAM_OUTPUTS]; /* of the next k-tile */
    PackedSpan pairs[MAX_STREAM_OUTPUTS / 2];                       /* of this one */
} WeightStream;

typedef struct {
    WeightStream items[MAX_MATMULS];
    int count;
} WeightStreams;

/* Makes a stream for each source that has weights, for the tile at `origin`. */
WeightStreams weight_streams_open(Emitter *e, const TileSource *sources, int count, Point origin,
                                  Expr thread);

/* Brings the first k-tiles into the L2 cache, unless data choose them. It may precede the grid dependency
 * wait. */
void weight_streams_warm(const WeightStreams *streams, Value first_k_tile);

void weight_streams_start(const WeightStreams *streams, Value first_k_tile, Value count);

/* Takes the codes of that k-tile, and starts to load those of the next. */
void weight_streams_advance(WeightStreams *streams, Value k_tile);

/* Each warp then arrives once at the stage's barrier, unless there are no streams. */
void weight_streams_store(const WeightStreams *streams, const Pipeline *pipeline, Value iteration);

#endif
