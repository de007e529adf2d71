/* What the files of this folder share. A function that finds a fault fails, and names the primitive. */
#ifndef TG_IR_INFER_INTERNAL_H
#define TG_IR_INFER_INTERNAL_H

#include "ir/infer/rules.h"

/* Fails with a message that begins with the primitive's name. */
#define REJECT(ctx, node, format, ...) fail((ctx), "prim.%s " format, node_name(node), __VA_ARGS__)

/* checks.c */
bool infer_accepts(Prim prim, DType dtype);

/* The operand's type, if the primitive takes its elements. */
const Type *infer_accepted(Context *ctx, const Node *node, int operand);

_Noreturn void infer_mismatch(Context *ctx, const Node *node, const char *need, const Type *a, const Type *b);
void infer_check_same_shape(Context *ctx, const Node *node, const Type *a, const Type *b);
void infer_check_same_dtype(Context *ctx, const Node *node, const Type *a, const Type *b);
int infer_axis(Context *ctx, const Node *node, Arg axis, const Type *type);
const char *infer_sizes_text(Context *ctx, Arg list);
Shape infer_one_for_each_axis(Context *ctx, const Node *node, Arg list, const Type *type);
const Type *infer_first_of_list(Context *ctx, const Node *node);

/* Dense, and nested like `type`. */
const Type *infer_laid_out_like(Context *ctx, DType dtype, const Type *type);

/* views.c */
const Type *infer_view(Context *ctx, const Node *node);

/* moves.c */
const Type *infer_pad(Context *ctx, const Node *node);
const Type *infer_cat(Context *ctx, const Node *node);
const Type *infer_picked(Context *ctx, const Node *node);
const Type *infer_scatter(Context *ctx, const Node *node);

/* combine.c */
const Type *infer_reduce(Context *ctx, const Node *node);
const Type *infer_scan(Context *ctx, const Node *node, int result);
const Type *infer_recur(Context *ctx, const Node *node, int result);
const Type *infer_argsort(Context *ctx, const Node *node);
const Type *infer_matmul(Context *ctx, const Node *node);
const Type *infer_weighing(Context *ctx, const Node *node, int result);
const Type *infer_collective(Context *ctx, const Node *node);

#endif
