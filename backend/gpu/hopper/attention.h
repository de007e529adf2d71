/* What the attention kernel's producer and consumers share. */
#ifndef TG_BACKEND_GPU_HOPPER_ATTENTION_H
#define TG_BACKEND_GPU_HOPPER_ATTENTION_H

#include "backend/gpu/hopper/flash.h"

enum { MOST_BIASES = 2 };

/* After its tile, a stage of values holds what the scores of the same keys read: the biases, which are
 * matrices of rows by keys; a bit for each key, of the form's mask on keys; and the notes. */
typedef struct {
    Flash flash;
    ScoreForm form;
    Feed values;
    Slot biases[MOST_BIASES];
    int bias_count;
    int bits_offset; /* also the bytes of the stage's tiles */
    Notes notes;
} Attending;

void attention_consume(void *data, Value warp); /* given the Attending */

#endif
