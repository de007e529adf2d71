/* The plan of Hopper's attention kernel, which sm90_plan.c makes and sm90.c carries out. */
#ifndef TG_BACKEND_GPU_ATTENTION_SM90_H
#define TG_BACKEND_GPU_ATTENTION_SM90_H

#include "backend/gpu/attention/flash.h"
#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/warp_epilogue.h"

enum { MAX_BIASES = 2, MAX_SCORE_VECTORS = 4 };

/* A pipeline, and what each of its stages holds, in this order:
 *
 *   tiles          which one thread loads by TMA
 *   key bits       one for each key, of the mask on keys
 *   score vectors  the parts of the scores that depend on the row alone, or on the key alone, a word each
 *
 * For the last two, each thread of the producing warpgroup computes one row or key. */
typedef struct {
    Pipeline pipeline;
    TileSource sources[2 * MAX_B2B_MATMULS + MAX_BIASES];
    int source_count, tile_bytes;
    Scalar key_mask;
    Role role; /* of the score vectors */
    ScalarList vectors;
    int vectors_offset;
} Feed;

/* A b2b has no feed of values. They come with its keys, of which they are often the same matrix. */
enum { FEED_ROWS, FEED_KEYS, FEED_VALUES, FEED_COUNT };

typedef struct {
    Flash flash;
    Feed feeds[FEED_COUNT];
    int feed_count;
    int first_value, first_bias; /* among the last feed's sources; a bias is a matrix of rows by keys */
    WarpEpilogue epilogue;
    int consumers; /* warpgroups, each with 64 rows of a tile */
    int sizes[ROLE_COUNT];
    bool pairs_tiles; /* a job is a late tile and an early one, which under a causal mask cost as much as any
                         other two */
} AttentionPlan;

/* Returns false if the operands don't allow it. */
bool sm90_attention_plan(const Lowering *lowering, AttentionPlan *plan);

/* Whether the threads of the producing warpgroup have a share in filling it. */
static inline bool feed_needs_threads(const Feed *feed)
{
    return feed->key_mask || feed->vectors.count;
}

#endif
