/* What the threads of FlashAttention (Dao and others, 2022) do between their two matmuls, on any GPU. The
 * scores never leave the registers. For a tile of rows, and each block of keys:
 *
 *   scores[i] = left[i] * right[i]                 # Q * K^T
 *   probs[j]  = f[j](scores), where masks hold
 *   acc[j]   += probs[j] * values[j]               # P * V
 *
 * Attention has one of each, and f is the online softmax and any dropout. Its backward pass is made of
 * back-to-back matmuls (b2b), with up to two of each, and any pointwise f. The mainloops in sm80.c and sm90.c
 * do the matmuls. */
#ifndef TG_BACKEND_GPU_ATTENTION_FLASH_H
#define TG_BACKEND_GPU_ATTENTION_FLASH_H

#include "backend/emit/attention.h"
#include "backend/gpu/tile/softmax.h"
#include "backend/gpu/tile/source.h"

typedef struct {
    ScalarList matmuls; /* none if a mask is known to hide every score */
    ScalarList results;
    bool has_softmax;
    /* A result's score or prob is its score mod (FlexAttention's term for a pointwise function of the
     * matmuls) where its mask holds, and else -inf or 0. A mask is a product of conditions that are linear in
     * the row and the key, so it costs only in the blocks that it cuts. */
    Scalar mods[MAX_B2B_MATMULS];
    Expr masks[MAX_B2B_MATMULS];
    Scalar key_mask; /* a further one on the key alone, as for padding, or NULL */
    Scalar power,
        exponent; /* an exponential in the score mods of a b2b, or NULL, and its exponent to the base 2 */

    Emitter *e;
    RegTile scores[MAX_B2B_MATMULS], probs[MAX_B2B_MATMULS], acc[MAX_B2B_MATMULS];
    Softmax softmax;
} Flash;

/* With `takes_key_mask`, the caller applies any key mask, by flash_apply_key_bits. */
Flash flash_plan(Context *ctx, const Kernel *kernel, bool takes_key_mask);

/* Whether `s` depends on the role, and on nothing else but the batch. */
bool is_function_of(Context *ctx, Scalar s, Role role);

/* Appends a tile of values to a stage. In a b2b it may instead become an alias of one of the right operands.
 */
void flash_place_values(const Flash *flash, const Lowering *lowering, TileSource *values,
                        const TileSource *rights, const int *sizes, int *stage_bytes);

/* Gives the kernel as its epilogue sees it, without the stores by row. */
const Kernel *flash_epilogue_kernel(Context *ctx, const Kernel *kernel);

/* Whether the kernel needs a row's true max. Its sum with the other statistic is the same for any number near
 * it, and so is whether it is -inf. */
bool flash_shows_row_max(const Kernel *kernel);

/* Gives the keys that any of `rows` rows from the origin may see, as i32s. A whole warp calls it. */
KeyRange visible_keys(Emitter *e, Point origin, int rows);

/* Makes the tiles. The columns of `scores` are keys. */
void flash_allocate(Emitter *e, Flash *flash, RegLayout scores, RegLayout acc, Expr thread);

/* Each tile of rows starts and ends with these. At the end, acc holds the results. */
void flash_begin_tile(Flash *flash, Point origin);
void flash_end_tile(const Flash *flash, Point origin);

/* These are the steps for a block of keys, in order. The first is for each vector of the scores, at its
 * point, and is needless unless flash_has_score_mod. */
bool flash_has_score_mod(const Flash *flash);
void flash_apply_score_mods(const Flash *flash, int vector, const Point *point);
void flash_apply_masks(const Flash *flash, Point origin);
/* Each word has the key mask of a warp's worth of keys. A block whose keys all show costs only the test. */
void flash_apply_key_bits(const Flash *flash, Value words);
void flash_make_probs(const Flash *flash, Point origin, Value is_first);

#endif
