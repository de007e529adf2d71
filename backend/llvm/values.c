/* Types, constants, casts and lanes. */
#include "backend/llvm/internal.h"

int lane_bytes(Lane lane)
{
    static const int BYTES[] = {[LANE_I1] = 1,  [LANE_I8] = 1,  [LANE_I16] = 2,
                                [LANE_I32] = 4, [LANE_I64] = 8, [LANE_F16] = 2,
                                [LANE_F32] = 4, [LANE_F64] = 8, [LANE_POINTER] = 8};
    return BYTES[lane];
}

bool lane_is_float(Lane lane)
{
    return lane >= LANE_F16 && lane <= LANE_F64;
}

Lane lane_of_bytes(int bytes)
{
    return (Lane)(LANE_I8 + __builtin_ctz(bytes));
}

static LLVMTypeRef lane_type(Gen *g, Lane lane)
{
    LLVMContextRef context = g->llvm->context;
    switch (lane) {
    case LANE_VOID:
        return LLVMVoidTypeInContext(context);
    case LANE_I1:
        return LLVMInt1TypeInContext(context);
    case LANE_F16:
        return LLVMHalfTypeInContext(context);
    case LANE_F32:
        return LLVMFloatTypeInContext(context);
    case LANE_F64:
        return LLVMDoubleTypeInContext(context);
    case LANE_POINTER:
        return LLVMPointerTypeInContext(context, gen_is_ptx(g) ? GLOBAL_SPACE : 0);
    default:
        return LLVMIntTypeInContext(context, 8 * lane_bytes(lane));
    }
}

LLVMTypeRef llvm_type(Gen *g, Form form)
{
    LLVMTypeRef lane = lane_type(g, form.lane);
    return form.width > 1 ? LLVMVectorType(lane, form.width) : lane;
}

static Lane lane_of_type(LLVMTypeRef type)
{
    switch (LLVMGetTypeKind(type)) {
    case LLVMIntegerTypeKind:
        return LLVMGetIntTypeWidth(type) == 1 ? LANE_I1 : lane_of_bytes((int)LLVMGetIntTypeWidth(type) / 8);
    case LLVMHalfTypeKind:
        return LANE_F16;
    case LLVMFloatTypeKind:
        return LANE_F32;
    case LLVMDoubleTypeKind:
        return LANE_F64;
    case LLVMPointerTypeKind:
        return LANE_POINTER;
    default:
        return LANE_VOID;
    }
}

Form form_of(Value value)
{
    LLVMTypeRef type = LLVMTypeOf(value);
    if (LLVMGetTypeKind(type) != LLVMVectorTypeKind)
        return (Form){lane_of_type(type), 1};
    return (Form){lane_of_type(LLVMGetElementType(type)), (int)LLVMGetVectorSize(type)};
}

Value gen_int(Gen *g, int value)
{
    return gen_integer(g, LANE_I32, value);
}

Value gen_integer(Gen *g, Lane lane, int64_t value)
{
    int spare_bits = lane == LANE_I1 ? 63 : 64 - 8 * lane_bytes(lane);
    return LLVMConstInt(lane_type(g, lane), (uint64_t)value << spare_bits >> spare_bits, false);
}

Value gen_float(Gen *g, Lane lane, double value)
{
    return LLVMConstReal(lane_type(g, lane), value);
}

Value gen_f32(Gen *g, double value)
{
    return gen_float(g, LANE_F32, value);
}

Value gen_zero(Gen *g, Form form)
{
    return LLVMConstNull(llvm_type(g, form));
}

Value gen_undefined(Gen *g, Lane lane)
{
    return LLVMGetUndef(lane_type(g, lane));
}

bool gen_is_constant(Value value)
{
    return LLVMIsConstant(value);
}

Value gen_iota(Gen *g, Lane lane, int width)
{
    Value *numbers = NEW_ARRAY(&g->ctx->arena, Value, width);
    for (int i = 0; i < width; i++)
        numbers[i] = gen_integer(g, lane, i);
    return width > 1 ? LLVMConstVector(numbers, width) : numbers[0];
}

static Value cast(Gen *g, Value a, Lane lane, bool is_signed)
{
    Form from = form_of(a);
    if (from.lane == lane)
        return a;
    LLVMTypeRef to = llvm_type(g, (Form){lane, from.width});
    is_signed = is_signed && from.lane != LANE_I1;
    return LLVMBuildCast(g->llvm->builder, LLVMGetCastOpcode(a, is_signed, to, is_signed), a, to, "");
}

Value gen_cast(Gen *g, Value a, Lane lane)
{
    return cast(g, a, lane, true);
}

Value gen_cast_unsigned(Gen *g, Value a, Lane lane)
{
    return cast(g, a, lane, false);
}

Value gen_bitcast(Gen *g, Value a, Lane lane)
{
    Form from = form_of(a);
    Form to = {lane, from.width * lane_bytes(from.lane) / lane_bytes(lane)};
    return LLVMBuildBitCast(g->llvm->builder, a, llvm_type(g, to), "");
}

Value gen_shuffle(Gen *g, Value a, Value b, const int *picks, int count)
{
    int width = form_of(a).width;
    if (count == 1)
        return gen_lane(g, picks[0] < width ? a : b, picks[0] % width);
    Value *mask = NEW_ARRAY(&g->ctx->arena, Value, count);
    for (int i = 0; i < count; i++)
        mask[i] = width > 1 ? gen_int(g, picks[i]) : picks[i] ? b : a;
    if (width == 1)
        return gen_join(g, mask, count);
    return LLVMBuildShuffleVector(g->llvm->builder, a, b, LLVMConstVector(mask, count), "");
}

Value gen_splat(Gen *g, Value a, int width)
{
    Form form = form_of(a);
    if (width == 1 || form.width > 1)
        return a;
    Value empty = LLVMGetPoison(llvm_type(g, (Form){form.lane, width}));
    Value first = LLVMBuildInsertElement(g->llvm->builder, empty, a, gen_int(g, 0), "");
    return LLVMBuildShuffleVector(g->llvm->builder, first, empty, gen_zero(g, (Form){LANE_I32, width}), "");
}

Value gen_lane(Gen *g, Value a, int lane)
{
    return form_of(a).width == 1 ? a : LLVMBuildExtractElement(g->llvm->builder, a, gen_int(g, lane), "");
}

Value gen_lanes(Gen *g, Value a, int first, int count)
{
    if (form_of(a).width == 1 || form_of(a).width == count)
        return a;
    int *picks = NEW_ARRAY(&g->ctx->arena, int, count);
    for (int i = 0; i < count; i++)
        picks[i] = first + i;
    return gen_shuffle(g, a, a, picks, count);
}

Value gen_join(Gen *g, const Value *parts, int count)
{
    if (count == 1)
        return parts[0];
    Form part = form_of(parts[0]);
    int width = part.width * count;
    if (part.width > 1 && count % 2 == 0) {
        Value low = gen_join(g, parts, count / 2), high = gen_join(g, parts + count / 2, count / 2);
        return LLVMBuildShuffleVector(g->llvm->builder, low, high, gen_iota(g, LANE_I32, width), "");
    }
    Value joined = LLVMGetPoison(llvm_type(g, (Form){part.lane, width}));
    for (int i = 0; i < width; i++) {
        Value lane = gen_lane(g, parts[i / part.width], i % part.width);
        joined = LLVMBuildInsertElement(g->llvm->builder, joined, lane, gen_int(g, i), "");
    }
    return joined;
}
