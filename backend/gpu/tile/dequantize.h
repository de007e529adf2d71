/* The source of quantized weights, which lie as ir/target/quantized_layout.h describes. As in Marlin, they
 * stay packed on their way through shared memory, and are dequantized in registers into fragments of A.
 *
 * A warp has a weight tile: 16 outputs, which are the rows of A. It fetches one span of their K at a time,
 * into a slot of its own. */
#ifndef TG_BACKEND_GPU_TILE_DEQUANTIZE_H
#define TG_BACKEND_GPU_TILE_DEQUANTIZE_H

#include "backend/gpu/tile/source.h"
#include "ir/target/quantized_layout.h"

enum {
    WEIGHT_TILE_ROWS = 2 * SPAN_OUTPUTS,
    FRAGMENT_K = 16,
    /* An int4 weight for an f32 input takes two bf16s. The second is never multiplied by the input's last
     * plane: that is below f32's precision, or would spoil an infinity. */
    MAX_WEIGHT_PARTS = 2,
    QUANTIZED_SHARED_BYTES = 96 << 10 /* every GPU has a little more for a block, and Hopper for two */
};

/* The two factors of a matmul with quantized weights. */
typedef struct {
    Scalar load;   /* of the codes */
    Scalar scales; /* the load of a group's scale, with its zero point if it has one; bytes may have none */
    DType scale_type; /* of 16 bits beside a zero point, f8e8m0 for f4e2m1, and else f32 */
    bool has_zeros;
    bool is_rounded; /* the kernel's scalars round a scaled weight to 16 bits */
    int bits, spans;
    int groups; /* in a span */
    int parts;  /* of a dequantized weight */
    Role k;
    Scalar input; /* the other factor */
    int planes;   /* of the input */
    DType half;   /* of the parts and the planes */
} QuantizedWeights;

/* Returns false unless `weight` dequantizes codes that lie in spans along the role `k`. Values from memory
 * may choose the matrix, as they do an expert's. */
bool quantized_match(Context *ctx, const Kernel *kernel, Scalar input, Scalar weight, Role k,
                     QuantizedWeights *weights);

/* The roles that such values depend on, as bits. */
uint64_t quantized_chosen_by(const QuantizedWeights *weights);

static inline bool quantized_is_chosen(const QuantizedWeights *weights)
{
    return weights->load->index->has_value;
}

/* Whether the two have the same formats. */
bool quantized_alike(const QuantizedWeights *a, const QuantizedWeights *b);

/* A lane has one output in each half of the tile. The halves may belong to different matrices that are alike.
 */
typedef struct {
    const QuantizedWeights *weights[2];
    Point outputs[2];
} WeightTile;

/* Loads and checks whatever data chooses the tile's matrices, so that a loop along K need not. */
void weight_tile_resolve(Emitter *e, const WeightTile *tile);

int weight_slot_bytes(const QuantizedWeights *weights);

/* Starts cp.asyncs. The lanes must meet between their end and weight_tile_read, and between that and the next
 * load into the slot. */
void weight_tile_load(Emitter *e, const WeightTile *tile, Value span, Value slot);

/* A lane's share of one span, in registers. */
typedef struct {
    const QuantizedWeights *weights;
    Value words[2], scales[2];
} PackedSpan;

PackedSpan weight_tile_read(Gen *g, const QuantizedWeights *weights, Value slot);

/* Gives the span's fragment of that number, which still lacks its group's scale. */
Value dequantize_unscaled(Gen *g, const PackedSpan *span, int fragment);
Value dequantize_scale(Gen *g, const PackedSpan *span, int half, int fragment); /* an f32 */

/* Gives a fragment for each part of the weights. */
void dequantize(Gen *g, const PackedSpan *span, int fragment, Value *parts);

#endif
