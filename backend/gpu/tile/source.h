/* An operand's way from global memory into a stage of a pipeline:
 *
 *   TMA       One thread names a box of a matrix. Its batch coordinates may be loaded from memory,
 *             as the page of a block of keys is. In a stack, each box lies within one of the matrices.
 *   cp.async  Threads copy aligned vectors from any addresses, which also gathers a convolution's patches.
 *   computed  Threads evaluate any scalar, and store it.
 *
 * Each gives zeros past the edges. Quantized weights have a source of their own, in dequantize.h. */
#ifndef TG_BACKEND_GPU_TILE_SOURCE_H
#define TG_BACKEND_GPU_TILE_SOURCE_H

#include "backend/gpu/tile/mma.h"
#include "ir/plan/stack.h"

typedef struct {
    Scalar scalar;
    SharedTile tile;
    int planes;    /* tiles that follow each other: 1, or the bf16s whose sum is an f32 operand */
    int offset;    /* in a stage */
    bool is_alias; /* another source fills the same bytes */

    bool uses_tma;
    MatrixView view;
    MatrixStack stack; /* has no matrices unless the operand is one */
    int multicast;     /* blocks that want the same tile, and each fetch a part of it for all */
    bool is_streamed;  /* no block wants it much later than the first that does */
    bool keeps_bits;   /* else TMA rounds an f32 to TF32 */
    Value maps[MAX_STACKED];
} TileSource;

/* Returns false unless TMA can read the operand. A tile of a paged operand must lie within one page. The
 * launch must run only where kernel_counts_fit. */
bool source_by_tma(const Lowering *lowering, Scalar operand, Role outer, Role k, TileSource *source);

/* The tile need not have its size yet. */
TileSource source_by_threads(Scalar operand, SharedTile tile);

/* A padded tile whose lines run along whichever role the operand's loads favour. */
SharedTile tile_for_operand(const Lowering *lowering, Scalar operand, DType dtype, Role outer, Role k);

/* Returns false unless cp.async can read the operand, into the tile of tile_for_operand. */
bool source_by_copies(const Lowering *lowering, Scalar operand, Role outer, Role k, TileSource *source);

/* Swizzles the tile for ldmatrix if its lines will fill whole panels. Else it is padded, which TMA can't do.
 */
void source_swizzle(TileSource *source, const int *sizes);

/* Sizes the tile, and appends it to a stage. */
void source_place(TileSource *source, const int *sizes, int *stage_bytes);
int source_bytes(const TileSource *source);

/* Gives the load of a source that uses TMA, or the first of its stack. */
Scalar source_first_load(const TileSource *source);

/* Whether it reads only what no kernel of the call writes, and so may load before the grid dependency wait.
 */
bool source_is_constant(const Kernel *kernel, const TileSource *source);

/* A kernel that loads its weights early tells by these bits which operands it means. */
enum { LOAD_WEIGHTS = 1, LOAD_INPUTS = 2 };

/* Adds its tensor map to the launch, and has the thread of that number prefetch it. */
void source_map(Emitter *e, TileSource *source, int thread);

/* Loads and checks whatever data chooses the sources' matrices at this origin, so that a loop along K need
 * not. */
void source_resolve(Emitter *e, const TileSource *sources, int count, Point origin);

/* Does the same for the lines that this thread copies, where data chooses each by itself. */
void source_resolve_lines(Emitter *e, const TileSource *source, Point origin, Expr thread);

/* One thread calls it. `barrier` hears of every byte of the tile, those outside the matrix too. Without one,
 * the tile only goes into the L2 cache. */
void source_load_by_tma(Emitter *e, const TileSource *source, Value stage, Point origin, Value barrier);

/* All the threads that `thread` counts call it. Some of the tile may still be on its way by cp.async. */
void source_load_by_threads(Emitter *e, const TileSource *source, Value stage, Point origin, Expr thread);

/* Does the same if the tile `exists`. Else the origin may lie anywhere, and the tile may get zeros, which
 * saves cp.async a branch. */
void source_load_if(Emitter *e, const TileSource *source, Value stage, Point origin, Expr thread,
                    Value exists);

MmaOperand source_operand(Gen *g, const TileSource *source, Value stage);

/* The tensor cores take 16-bit floats, so an f32 may go to them as this many bf16s whose sum it is. */
enum { MAX_PLANES = 3 };

/* Gives a vector for each of `count` planes, which is 1 or MAX_PLANES. */
void split_planes(Gen *g, Value values, int count, Value *planes);

#endif
