#include "backend/gpu/tile/dequantize.h"

enum {
    CODE_BYTES = SPAN_OUTPUTS * SPAN_BYTES, /* of half a weight tile */
    SIGN = 0x8000,
    INT8_SIGN = 0x80,
    F8_FRACTION_BITS = 3,
    F4_FRACTION_BITS = 1
};

static int span_scale_bytes(const QuantizedWeights *weights)
{
    return weights->scales ? weights->groups * dtype_bytes(weights->scales->dtype) : 0;
}

static int half_slot_bytes(const QuantizedWeights *weights)
{
    return CODE_BYTES + SPAN_OUTPUTS * span_scale_bytes(weights);
}

int weight_slot_bytes(const QuantizedWeights *weights)
{
    return 2 * half_slot_bytes(weights);
}

static Value scales_in(Gen *g, const QuantizedWeights *weights, Value slot)
{
    Value line = gen_opi(g, OP_UDIV, gpu_lane(g), SPAN_LANES);
    return gen_opi(g, OP_ADD, gen_mad(g, line, span_scale_bytes(weights), slot), CODE_BYTES);
}

void weight_tile_resolve(Emitter *e, const WeightTile *tile)
{
    for (int half = 0; half < 2; half++)
        if (quantized_is_chosen(tile->weights[half]))
            emit_invariants(e, &tile->outputs[half], tile->weights[half]->load,
                            ~ROLE_BIT(tile->weights[half]->k));
}

/* Gives the place of a lane's first code or scale in the span that starts at `k`. */
static Place weight_place(Emitter *e, const QuantizedWeights *weights, Scalar load, Point output, Expr k)
{
    Point point = point_at(output, weights->k, k, NULL);
    Place place = emit_place(e, &point, load->index, load->mask, load->roles);
    if (load != weights->load)
        return place;
    Value lane = gen_opi(e->g, OP_UREM, gpu_thread(e->g), SPAN_LANES);
    place.index = gen_mad(e->g, gen_cast(e->g, lane, type_of(place.index).element),
                          VECTOR_BYTES / dtype_bytes(load->dtype), place.index);
    return place;
}

void weight_tile_load(Emitter *e, const WeightTile *tile, Value span, Value slot)
{
    Gen *g = e->g;
    Expr number = emit_leaf(e, span, expr_int(e->ctx, tile->weights[0]->spans));
    Expr k = expr_scale(e->ctx, number, span_inputs(tile->weights[0]->bits));
    for (int half = 0; half < 2; half++) {
        const QuantizedWeights *weights = tile->weights[half];
        Value start = gen_opi(g, OP_ADD, slot, half * half_slot_bytes(weights));
        Place place = weight_place(e, weights, weights->load, tile->outputs[half], k);
        Value target = gen_mad(g, gpu_lane(g), VECTOR_BYTES, start);
        gpu_copy_async(g, target, launch_argument(e, weights->load->number), place, VECTOR_BYTES);
        if (!weights->scales)
            continue;
        place = weight_place(e, weights, weights->scales, tile->outputs[half], k);
        target = scales_in(g, weights, start);
        GEN_IF (g, gen_is_zero(g, gen_opi(g, OP_UREM, gpu_thread(g), SPAN_LANES)))
            gpu_copy_async(g, target, launch_argument(e, weights->scales->number), place,
                           span_scale_bytes(weights));
    }
}

PackedSpan weight_tile_read(Gen *g, const QuantizedWeights *weights, Value slot)
{
    PackedSpan span = {.weights = weights};
    Value own = gen_mad(g, gpu_lane(g), VECTOR_BYTES, slot);
    for (int half = 0; half < 2; half++) {
        int offset = half * half_slot_bytes(weights);
        span.words[half] = gpu_shared_load(g, (VectorType){ELEMENT_I32, SPAN_WORDS}, own, offset);
        if (weights->scales)
            span.scales[half] = gpu_shared_load(
                g, (VectorType){element_of_size(dtype_bytes(weights->scales->dtype)), weights->groups},
                scales_in(g, weights, slot), offset);
    }
    return span;
}

/* Converting integers is several times slower than reading memory allows. So a code becomes the end of the
 * fraction of a float in which its lowest bit is worth 1, and the rest of that float is subtracted. All of
 * this works on words that hold a pair of 16-bit floats. */

static Value pair_of_bits(Gen *g, uint64_t bits)
{
    return gen_integer(g, ELEMENT_I32, (int32_t)(uint32_t)(bits << CODE_HALF_BITS | bits));
}

static Value pair_of(Gen *g, DType half, double value)
{
    return pair_of_bits(g, number_bits((Number){.f = value}, half));
}

static int fraction_bits(DType half)
{
    enum { BF16_FRACTION_BITS = 7, F16_FRACTION_BITS = 10 };
    return half == DTYPE_BF16 ? BF16_FRACTION_BITS : F16_FRACTION_BITS;
}

/* Gives a * b + c, which in every use is exact before it rounds. */
static Value pair_fma(Gen *g, DType half, Value a, Value b, Value c)
{
    return device_ops(g)->apply_to_pairs(g, PRIM_FMA, half, VALUES(a, b, c));
}

static Value pair_multiply(Gen *g, DType half, Value a, Value b)
{
    return pair_fma(g, half, a, b, pair_of(g, half, -0.0));
}

static Value pair_subtract(Gen *g, DType half, Value a, Value b)
{
    return pair_fma(g, half, b, pair_of(g, half, -1), a);
}

/* Gives (word & mask) | rest, of which ptxas would make two instructions. */
static Value masked_into(Gen *g, Value word, int mask, Value rest)
{
    return gpu_do(g, GPU_AND_OR, VALUES(word, pair_of_bits(g, (uint64_t)mask), rest));
}

static Value as_fraction(Gen *g, DType half, Value word, int mask)
{
    return masked_into(g, word, mask, pair_of(g, half, 1 << fraction_bits(half)));
}

static Value shifted_right(Gen *g, Value word, int bits)
{
    return gen_opi(g, bits < 0 ? OP_SHL : OP_USHR, word, bits < 0 ? -bits : bits);
}

/* The bits, moved into place, are a float whose exponent has the wrong bias. */
static Value dequantize_float(Gen *g, DType half, Value word, int position, int bits)
{
    int fraction = bits == INT4_BITS ? F4_FRACTION_BITS : F8_FRACTION_BITS,
        gap = fraction_bits(half) - fraction;
    int bias = (1 << (CODE_HALF_BITS - 2 - fraction_bits(half))) - 1,
        own_bias = (1 << (bits - 2 - fraction)) - 1;
    Value sign =
        gen_op(g, OP_AND, shifted_right(g, word, position + bits - CODE_HALF_BITS), pair_of_bits(g, SIGN));
    Value small =
        masked_into(g, shifted_right(g, word, position - gap), ((1 << (bits - 1)) - 1) << gap, sign);
    return pair_multiply(g, half, small,
                         pair_of_bits(g, (uint64_t)(2 * bias - own_bias) << fraction_bits(half)));
}

static Value dequantize_int8(Gen *g, DType half, Value word)
{
    Value low = as_fraction(g, half, word, INT8_MAX);
    return pair_subtract(g, half, low, as_fraction(g, half, word, INT8_SIGN));
}

static Value half_twice(Gen *g, Value word, int which)
{
    enum { LOW_TWICE = 0x1010, HIGH_TWICE = 0x3232 };
    return gpu_do(g, GPU_PERMUTE_BYTES, VALUES(word, gen_int(g, which ? HIGH_TWICE : LOW_TWICE)));
}

static Value scales_of(Gen *g, const PackedSpan *span, int line, int fragment)
{
    return gen_element(g, span->scales[line],
                       fragment * FRAGMENT_K * span->weights->groups / span_inputs(span->weights->bits));
}

static Value dequantize_pair(Gen *g, const PackedSpan *span, int line, int pair)
{
    const QuantizedWeights *weights = span->weights;
    DType half = weights->half;
    int fields = CODE_HALF_BITS / weights->bits, position = pair % fields * weights->bits;
    Value word = gen_element(g, span->words[line], pair / fields);
    if (weights->load->dtype == DTYPE_F8E4M3 || weights->scale_type == DTYPE_F8E8M0)
        return dequantize_float(g, half, word, position, weights->bits);
    word = shifted_right(g, word, position);
    bool is_int4 = weights->bits == INT4_BITS;
    Value code = is_int4 ? as_fraction(g, half, word, INT4_MAX) : dequantize_int8(g, half, word);
    if (!weights->has_zeros)
        return code;
    Value zeros = half_twice(g, scales_of(g, span, line, pair / 2), 1);
    return pair_subtract(g, half, code,
                         is_int4 ? as_fraction(g, half, zeros, INT4_MAX) : dequantize_int8(g, half, zeros));
}

Value dequantize_unscaled(Gen *g, const PackedSpan *span, int fragment)
{
    Value pairs[VECTOR_WORDS];
    for (int i = 0; i < VECTOR_WORDS; i++)
        pairs[i] = dequantize_pair(g, span, i % 2, 2 * fragment + i / 2);
    return gen_join(g, pairs, VECTOR_WORDS);
}

Value dequantize_scale(Gen *g, const PackedSpan *span, int half, int fragment)
{
    DType dtype = span->weights->scale_type;
    Value word = scales_of(g, span, half, fragment);
    return dtype == DTYPE_F32 ? gen_bitcast(g, word, ELEMENT_F32)
                              : emit_convert(g, gen_cast(g, word, element_for(dtype)), dtype, DTYPE_F32);
}

/* Gives the scale as a pair, or NULL if the pairs' type can't hold it. */
static Value scale_pair(Gen *g, const PackedSpan *span, int half, int fragment)
{
    const QuantizedWeights *weights = span->weights;
    if (weights->scale_type == DTYPE_F8E8M0 && weights->half == DTYPE_BF16)
        return half_twice(g, gen_bitcast(g, dequantize_scale(g, span, half, fragment), ELEMENT_I32), 1);
    return weights->scale_type == weights->half ? half_twice(g, scales_of(g, span, half, fragment), 0) : NULL;
}

/* For a scale that the pairs' type can't hold. Gives the rounded products, and sets what the rounding left.
 */
static Value pair_multiply_widened(Gen *g, DType half, Value pair, Value scale, Value *rest)
{
    Value exact = gen_op(g, OP_MUL, emit_convert(g, gen_bitcast(g, pair, ELEMENT_I16), half, DTYPE_F32),
                         gen_splat(g, scale, 2));
    Value rounded = emit_convert(g, exact, DTYPE_F32, half);
    Value left = gen_sub(g, exact, emit_convert(g, rounded, half, DTYPE_F32));
    *rest = gen_bitcast(g, emit_convert(g, left, DTYPE_F32, half), ELEMENT_I32);
    return gen_bitcast(g, rounded, ELEMENT_I32);
}

void dequantize(Gen *g, const PackedSpan *span, int fragment, Value *parts)
{
    const QuantizedWeights *weights = span->weights;
    parts[0] = dequantize_unscaled(g, span, fragment);
    if (!weights->scales)
        return;
    Value rounded[VECTOR_WORDS], rests[VECTOR_WORDS];
    for (int i = 0; i < VECTOR_WORDS; i++) {
        Value steps = gen_element(g, parts[0], i), scale = scale_pair(g, span, i % 2, fragment);
        if (!scale) {
            rounded[i] = pair_multiply_widened(g, weights->half, steps,
                                               dequantize_scale(g, span, i % 2, fragment), &rests[i]);
            continue;
        }
        rounded[i] = pair_multiply(g, weights->half, steps, scale);
        if (weights->parts > 1)
            rests[i] = pair_fma(g, weights->half, steps, scale,
                                gen_op(g, OP_XOR, rounded[i], pair_of_bits(g, SIGN)));
    }
    for (int part = 0; part < weights->parts; part++)
        parts[part] = gen_join(g, part ? rests : rounded, VECTOR_WORDS);
}
