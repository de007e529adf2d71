/* Moves a constant factor of 16-bit queries or keys to their scores, where attention applies it for nothing.
 * The operand is then what its projection made, so it needs no kernel, and the projections can be packed. */
#include "passes/attention/match.h"
#include "passes/simplify/fold.h"
#include "passes/simplify/simplify.h"

static bool is_widened(const Tensor *tensor, DType half)
{
    return tensor->node->prim == PRIM_CONVERT && tensor->node->operands[0]->type->dtype == half;
}

/* Returns the operand without its factor, which then multiplies `factor`. Returns NULL if it has none, or if
 * something else needs the product. */
static Tensor *without_factor(Rewriter *r, const Tensor *operand, double *factor)
{
    const Node *node = operand->node;
    if (!only_user(operand))
        return NULL;
    if (node_is(node, FAMILY_VIEW)) {
        Tensor *source = without_factor(r, node->operands[0], factor);
        return source ? rewrite_on(r, node, source) : NULL;
    }
    DType half = operand->type->dtype;
    bool is_rounded = node->prim == PRIM_CONVERT && node->operands[0]->type->dtype == DTYPE_F32 &&
                      only_user(node->operands[0]);
    const Node *mul = is_rounded ? node->operands[0]->node : node;
    for (int i = 0; i < 2 && mul->prim == PRIM_MUL; i++) {
        const Tensor *other = mul->operands[1 - i];
        Number number;
        if (constant_value(mul->operands[i], &number) && number.f > 0 && number.f <= 1 &&
            (!is_rounded || is_widened(other, half))) {
            *factor *= number.f;
            return rewrite_get(r, is_rounded ? other->node->operands[0] : other);
        }
    }
    return NULL;
}

/* A backward pass computes the scores again, and they must then agree with the statistics that were kept. */
static bool may_rescale(const Node *matmul)
{
    bool is_named = false;
    VEC_EACH (user, matmul->results[0]->users) {
        if (!node_names_matmul(*user, matmul->results[0]))
            continue;
        if ((*user)->prim != PRIM_ATTEND || (*user)->result_count > 1)
            return false;
        is_named = true;
    }
    return is_named && dtype_is_half(matmul->operands[0]->type->dtype);
}

static void copy_matmul(Rewriter *r, const Node *node)
{
    double factor = 1;
    Tensor *operands[2];
    for (int i = 0; i < COUNT_OF(operands); i++) {
        Tensor *plain = without_factor(r, node->operands[i], &factor);
        operands[i] = plain ? plain : rewrite_get(r, node->operands[i]);
    }
    Tensor *matmul = BUILD(r->to, PRIM_MATMUL, arg_tensor(operands[0]), arg_tensor(operands[1]));
    rewrite_set(r, node->results[0], factor == 1 ? matmul : apply_number(r->to, PRIM_MUL, matmul, factor));
}

static void copy_or_rescale(Rewriter *r, const Node *node)
{
    if (node->prim == PRIM_MATMUL && may_rescale(node)) {
        copy_matmul(r, node);
    } else if (node->prim == PRIM_ATTEND && rewrite_get(r, node->operands[1])->node->prim == PRIM_MUL) {
        Arg *args = arena_copy(&r->ctx->arena, rewrite_args(r, node), node->arg_count * sizeof(Arg));
        args[1].tensor = args[1].tensor->node->operands[0];
        rewrite_results(r, node, build_like(r->to, node, args)->results);
    } else {
        rewrite_copy(r, node);
    }
}

void move_scales_to_scores(Module *module)
{
    rewrite_module(module, copy_or_rescale, NULL);
}
