/* What the attention kernel's producer and consumers share. */
#ifndef TG_BACKEND_GPU_HOPPER_ATTENTION_H
#define TG_BACKEND_GPU_HOPPER_ATTENTION_H

#include "backend/gpu/hopper/ring.h"
#include "backend/gpu/hopper/softmax.h"
#include "backend/gpu/hopper/tile.h"

enum {
    MOST_BLOCK_KEYS = 128,
    SPARE_WORDS = 32, /* registers for the epilogue's early loads */
    PRODUCER_REGISTERS = 24,
    CONSUMER_REGISTERS = 240
};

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

static inline int round_up(int64_t value, int multiple)
{
    return (int)((value + multiple - 1) / multiple) * multiple;
}

/* Whether the kernel's tiles can be counted in 32 bits. */
bool flash_can_count(const Kernel *kernel);

/* Chooses the consumers, the blocks of keys and the jobs. Returns whether there are more tiles than
 * processors. */
bool flash_divide(const Lowering *lowering, Flash *flash, int most_keys, Expr mask);

/* A consuming warp. */
typedef struct {
    Value group;
    Expr row, lane; /* of the warp in the tile, and of the thread in the warp */
} FlashWarp;

FlashWarp flash_warp(const Flash *flash, Value warp);
Patch flash_patch(const Flash *flash, const FlashWarp *warp, const FlashTile *tile, int columns);
Patch flash_key_patch(const Flash *flash, Patch rows, Value block);

enum { WEIGHT_WORDS = 4 }; /* that a thread holds of 16 keys */

/* Words for a block of rounded weights, two to a word. */
Variable *flash_weights(const Flash *flash);

/* Like flash_each_tile, for consumers, who may then take turns at the tensor cores. */
void flash_consume_tiles(const Flash *flash, const FlashWarp *warp,
                         void (*visit)(void *data, const FlashTile *tile), void *data);
void flash_await_turn(const Flash *flash, const FlashWarp *warp);
void flash_pass_turn(const Flash *flash, const FlashWarp *warp);

/* `sums` becomes the product of two tiles, in a group of its own. */
void start_tile_product(Gen *g, Fragment sums, const Tile *left, WgmmaOperand a, const Tile *right,
                        WgmmaOperand b);

/* Within a group that the caller fences and commits. */
void add_weighted_tile(Gen *g, Fragment sums, const Variable *weights, const Tile *values, WgmmaOperand b,
                       Value accumulates);

void flash_consume(const Flash *flash, Value warp);

#endif
