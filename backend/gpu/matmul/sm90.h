/* What the roles of Hopper's GEMM share. sm90.c has the consumers and the launch, and sm90_producer.c the
 * producer. */
#ifndef TG_BACKEND_GPU_MATMUL_SM90_H
#define TG_BACKEND_GPU_MATMUL_SM90_H

#include "backend/gpu/matmul/sm90_cost.h"
#include "backend/gpu/tile/promotion.h"
#include "backend/gpu/tile/source.h"
#include "backend/gpu/tile/split_k.h"
#include "backend/gpu/tile/warp_epilogue.h"

typedef struct {
    Emitter *e;
    ScalarList matmuls;
    TileSource sources[2 * MAX_MATMULS]; /* each once, though two matmuls may share one */
    int source_count, a[MAX_MATMULS], b[MAX_MATMULS];
    bool gathers, is_bf16x6;
    Expr serves; /* the condition on the dims under which it runs at all */
    MatmulShape shape;
    Scheduler scheduler;
    Pipeline pipeline;
    Pipeline planes; /* in BF16x6 */
    SplitK parts;
    WarpEpilogue epilogue;
    Value warp, warpgroup; /* of a consumer */
    RegTile acc[MAX_MATMULS];
    Promotion promotion;     /* it has no columns unless the matmuls promote */
    const Kernel *side_work; /* or NULL */
} Gemm;

#define EACH_SOURCE(source, m)                                                                          \
    for (__typeof__(&(m)->sources[0]) source = (m)->sources; source < (m)->sources + (m)->source_count; \
         source++)

static inline bool is_left(const TileSource *source)
{
    return source->tile.along == ROLE_ROW || source->tile.across == ROLE_ROW;
}

static inline int consumer_warps(const Gemm *m)
{
    return m->shape.consumers * warpgroup_warps(&m->e->g->target);
}

static inline bool has_producing_warpgroup(const Gemm *m)
{
    return m->gathers || m->is_bf16x6;
}

/* The producer's warp or warpgroup calls it. It fills a stage for each k-tile of each of the block's work
 * tiles. */
void sm90_gemm_produce(const Gemm *m);

#endif
