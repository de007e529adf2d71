/* Takes scores apart, so that a scale is free, and a mask costs only where it hides something. */
#ifndef TG_BACKEND_GPU_HOPPER_SCORE_FORM_H
#define TG_BACKEND_GPU_HOPPER_SCORE_FORM_H

#include "backend/gpu/hopper/epilogue.h"
#include "backend/gpu/scores.h"

/* The score is `scale * core` where both masks hold, else -inf. */
typedef struct {
    Attention attention;
    Scalar core;
    double scale;
    Expr mask;       /* a product of conditions that are linear in the row and the key */
    Scalar key_mask; /* one on the key alone, as for padding, or NULL */
} ScoreForm;

ScoreForm score_form(Context *ctx, const Kernel *kernel);

/* Whether the mask is a product of conditions that are linear in the row and the key. */
bool is_linear_mask(Context *ctx, const Kernel *kernel, Expr mask);

/* False if such a mask holds over a whole patch of keys, all of which exist. NULL if that is always so. */
Value may_hide(Emitter *e, const Patch *patch, Expr mask);

#endif
