/* The online softmax of a warpgroup's rows, over one block of keys after another, in registers. */
#ifndef TG_BACKEND_GPU_HOPPER_SOFTMAX_H
#define TG_BACKEND_GPU_HOPPER_SOFTMAX_H

#include "backend/gpu/hopper/score_form.h"

/* A thread has pairs of columns in two rows, which a quad of lanes shares. */
enum { THREAD_ROWS = 2, QUAD = 4, PAIR_COLUMNS = 8 };

typedef struct {
    Emitter *e;
    const ScoreForm *form;
    Fragment sums;
    Variable *weights;                             /* rounded, a word for each pair */
    Variable top[THREAD_ROWS], total[THREAD_ROWS]; /* the totals are each lane's own until the end */
} Softmax;

/* Starts a tile of rows. */
void softmax_begin(Softmax *softmax);

/* Turns a block's masked cores into weights. It may shrink the sums. */
void softmax_add_block(const Softmax *softmax, Fragment scores, Value is_first);

/* Divides the sums by the totals. */
void softmax_finish(const Softmax *softmax, const Patch *patch);

#endif
