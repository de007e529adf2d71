/* What the attention kernel's producer and consumers share. */
#ifndef TG_BACKEND_GPU_HOPPER_ATTENTION_H
#define TG_BACKEND_GPU_HOPPER_ATTENTION_H

#include "backend/gpu/hopper/ring.h"
#include "backend/gpu/hopper/softmax.h"
#include "backend/gpu/hopper/tile.h"

typedef struct {
    Tile tile;
    Ring ring;
} Feed;

typedef struct {
    Emitter *e;
    ScoreForm form;
    int consumers; /* warpgroups, each with 64 rows of a tile */
    int block_keys;

    bool pairs_tiles; /* a job is a late tile and an early one, which under a causal mask cost the same as any
                         other two */
    Feed queries, keys, values;
    Epilogue epilogue;
    Expr row_tiles, batch_jobs, jobs;
} Flash;

/* A tile of rows, and the blocks of keys that it sees: at least one. */
typedef struct {
    Point batch;
    Expr row;
    Value first_block, end_block;
    Value query_turn, first_turn; /* in the rings */
} FlashTile;

/* Calls `visit` for each of this block's tiles. Whole warps call it. */
void flash_each_tile(const Flash *flash, void (*visit)(void *data, const FlashTile *tile), void *data);

void flash_consume(const Flash *flash, Value warp);

#endif
