/* The online softmax of a warpgroup's rows, over one block of keys after another, in registers. */
#ifndef TG_BACKEND_GPU_HOPPER_SOFTMAX_H
#define TG_BACKEND_GPU_HOPPER_SOFTMAX_H

#include "backend/gpu/hopper/epilogue.h"
#include "backend/gpu/scores.h"

/* The score is `scale * core` where `mask` holds, else -inf. */
typedef struct {
    Attention attention;
    Scalar core;
    double scale;
    Expr mask; /* a product of conditions that are linear in the row and the key */
} ScoreForm;

enum { THREAD_ROWS = 2 };

typedef struct {
    Emitter *e;
    const ScoreForm *form;
    Variable top[THREAD_ROWS], total[THREAD_ROWS];
    Value factor[THREAD_ROWS]; /* by which the last block shrank all that came before */
} Softmax;

ScoreForm score_form(Context *ctx, const Kernel *kernel);

/* Whether the mask is a product of conditions that are linear in the row and the key. */
bool is_linear_mask(Context *ctx, const Kernel *kernel, Expr mask);

/* Whether such a mask holds over a whole patch of keys, all of which exist. NULL if that is always so. */
Value hides_nothing(Emitter *e, const Patch *patch, Expr mask);

Softmax softmax_begin(Emitter *e, const ScoreForm *form);

/* Turns the products of the patch, whose columns are keys, into weights. */
void softmax_add_block(Softmax *softmax, const Patch *patch, Fragment products);

void softmax_rescale(const Softmax *softmax, Fragment sums);
void softmax_finish(Softmax *softmax, const Patch *patch, Fragment sums);

#endif
