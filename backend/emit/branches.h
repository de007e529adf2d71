/* A choice by position usually computes both sides, with masked loads. Where a piece of a concatenation looks
 * up several elements, as a resized image does, a branch around it is cheaper. */
#ifndef TG_BACKEND_EMIT_BRANCHES_H
#define TG_BACKEND_EMIT_BRANCHES_H

#include "backend/emit/emit.h"

/* Gives operand `side` of the prim.where `choice`. Where that side is not chosen, it may have any value. */
Value emit_side(Emitter *e, const Point *point, Scalar choice, int side);

#endif
