/* The device's operations as calls of runtime/sim/abi.h. */
#include "backend/device/plain.h"
#include "runtime/sim/abi.h"

static const VectorType WORD = {ELEMENT_I32, 1}, WORDS = {ELEMENT_I32, VECTOR_WORDS},
                        NOTHING = {ELEMENT_VOID, 1}, POINTER = {ELEMENT_POINTER, 1};

/* The others are hints, or fences that the simulation's one order of memory makes needless. */
static const char *const FUNCTIONS[GPU_INSTRUCTION_COUNT] = {
    [GPU_THREAD] = "tg_sim_thread",
    [GPU_BLOCK] = "tg_sim_block",
    [GPU_BLOCK_COUNT] = "tg_sim_block_count",
    [GPU_GRID_WAIT] = "tg_sim_grid_wait",
    [GPU_GRID_WAIT_EAGERLY] = "tg_sim_grid_wait",
    [GPU_BARRIER] = "tg_sim_barrier",
    [GPU_BARRIER_ARRIVE] = "tg_sim_barrier_arrive",
    [GPU_WARP_SYNC] = "tg_sim_warp_sync",
    [GPU_CLUSTER_MEET] = "tg_sim_cluster_sync",
    [GPU_CLUSTER_SYNC] = "tg_sim_cluster_sync",
    [GPU_ASYNC_FENCE] = "tg_sim_async_fence",
    [GPU_YIELD] = "tg_sim_yield",
    [GPU_SHUFFLE] = "tg_sim_shuffle",
    [GPU_SHUFFLE_XOR] = "tg_sim_shuffle_xor",
    [GPU_BALLOT] = "tg_sim_ballot",
    [GPU_COPY_COMMIT] = "tg_sim_copy_async_commit",
    [GPU_COPY_WAIT] = "tg_sim_copy_async_wait",
    [GPU_COPY_ARRIVE] = "tg_sim_copy_async_arrive",
    [GPU_MBARRIER_INIT] = "tg_sim_mbarrier_init",
    [GPU_MBARRIER_ARRIVE] = "tg_sim_mbarrier_arrive",
    [GPU_MBARRIER_ARRIVE_REMOTE] = "tg_sim_mbarrier_arrive_remote",
    [GPU_MBARRIER_EXPECT] = "tg_sim_mbarrier_expect",
    [GPU_MBARRIER_WAIT] = "tg_sim_mbarrier_wait",
    [GPU_MBARRIER_WAIT_FOR_CLUSTER] = "tg_sim_mbarrier_wait",
    [GPU_STORE_MATRICES] = "tg_sim_store_matrices",
    [GPU_STORE_TRANSPOSED] = "tg_sim_store_transposed",
    [GPU_WGMMA_FENCE] = "tg_sim_wgmma_fence",
    [GPU_WGMMA_COMMIT] = "tg_sim_wgmma_commit",
    [GPU_WGMMA_WAIT] = "tg_sim_wgmma_wait",
    [GPU_WIDEN_F16] = "tg_sim_widen_f16",
    [GPU_WIDEN_LOW_BF16] = "tg_sim_widen_low_bf16",
    [GPU_WIDEN_HIGH_BF16] = "tg_sim_widen_high_bf16",
    [GPU_NARROW_F16] = "tg_sim_narrow_f16",
    [GPU_NARROW_BF16] = "tg_sim_narrow_bf16",
    [GPU_NARROW_PAIR_F16] = "tg_sim_narrow_pair_f16",
    [GPU_NARROW_PAIR_BF16] = "tg_sim_narrow_pair_bf16",
    [GPU_NARROW_PAIR_F8E4M3] = "tg_sim_narrow_pair_f8e4m3",
    [GPU_ROUND_TF32] = "tg_sim_round_tf32",
    [GPU_AND_OR] = "tg_sim_and_or",
    [GPU_PERMUTE_BYTES] = "tg_sim_permute_bytes",
    [GPU_FAST_EXP2] = "tg_sim_fast_exp2",
    [GPU_FAST_RECIPROCAL] = "tg_sim_fast_reciprocal",
    [GPU_FAST_DIV] = "tg_sim_fast_div",
};

/* An integer that is narrower than a word is passed and returned as one. */
static Value instruction(Gen *g, Instruction which, VectorType type, bool is_pure, Values operands)
{
    if (!FUNCTIONS[which] ||
        (!g->target.has_async_copy && (which == GPU_COPY_COMMIT || which == GPU_COPY_WAIT)))
        return NULL;
    Value *arguments = NEW_ARRAY(&g->ctx->arena, Value, operands.count);
    for (int i = 0; i < operands.count; i++) {
        Value operand = operands.items[i];
        bool is_narrow = element_size(type_of(operand).element) < WORD_BYTES;
        arguments[i] = is_narrow ? gen_cast_unsigned(g, operand, ELEMENT_I32) : operand;
    }
    bool is_narrow = type.element == ELEMENT_I16;
    Value result = (is_pure ? gen_pure_call : gen_call)(g, FUNCTIONS[which], is_narrow ? WORD : type,
                                                        (Values){arguments, operands.count});
    return is_narrow ? gen_cast(g, result, ELEMENT_I16) : result;
}

static Value apply_to_pairs(Gen *g, Prim prim, DType dtype, Values words)
{
    static const TgSimPairOp OPERATIONS[PRIM_COUNT] = {
        [PRIM_ADD] = TG_SIM_ADD,     [PRIM_SUB] = TG_SIM_SUB,     [PRIM_MUL] = TG_SIM_MUL,
        [PRIM_MAXIMUM] = TG_SIM_MAX, [PRIM_MINIMUM] = TG_SIM_MIN, [PRIM_FMA] = TG_SIM_FMA};
    return gen_pure_call(g, "tg_sim_apply_to_pairs", WORD,
                         VALUES(gen_int(g, OPERATIONS[prim]), gen_int(g, dtype == DTYPE_BF16), words.items[0],
                                words.items[1], words.items[words.count - 1]));
}

static Value on_stack(Gen *g, Value value)
{
    VectorType type = type_of(value);
    Value slot = gen_stack(g, (int64_t)type.width * element_size(type.element));
    gen_store(g, slot, value, 1);
    return slot;
}

static Value byte_offset(Gen *g, Memory memory, Value index, int64_t offset)
{
    return gen_opi(g, OP_MUL, gen_opi(g, OP_ADD, gen_cast(g, index, ELEMENT_I64), offset),
                   element_size(memory.element));
}

static Value global_address(Gen *g, Memory memory, Place place, TgSimAccess access)
{
    Value offset = byte_offset(g, memory, place.index, place.offset);
    Value bytes = gen_int(g, place.width * element_size(memory.element));
    return gen_call(g, "tg_sim_global", POINTER,
                    VALUES(memory.base, offset, bytes, bytes, gen_int(g, access)));
}

static Value load(Gen *g, Memory memory, Place place)
{
    VectorType type = {memory.element, place.width};
    Variable loaded = gen_variable(g, "loaded", gen_zero(g, type));
    GEN_IF (g, place.mask)
        gen_set(g, loaded, gen_load(g, type, global_address(g, memory, place, TG_SIM_READ), 1));
    return gen_get(g, loaded);
}

static void store(Gen *g, Memory memory, Place place, Value value)
{
    GEN_IF (g, place.mask)
        gen_store(g, global_address(g, memory, place, TG_SIM_WRITE), value, 1);
}

static Value atomic_address(Gen *g, Memory memory, Value index)
{
    return global_address(g, memory, (Place){.index = index, .width = 1}, TG_SIM_ATOMIC);
}

static void add_vector(Gen *g, Memory memory, Place place, Value value)
{
    Value first = global_address(g, memory, place, TG_SIM_ATOMIC);
    for (int i = 0; i < place.width; i++) {
        Value address = gen_address(g, first, gen_int(g, i), WORD_BYTES);
        gen_atomic_add(g, address, gen_element(g, value, i));
    }
}

static Value take_ticket(Gen *g, Value counter)
{
    return gen_call(g, "tg_sim_take_ticket", WORD, VALUES(counter));
}

static Value shared_address(Gen *g, SharedPlace place, VectorType type, TgSimAccess kind)
{
    Value at = gen_opi(g, OP_ADD, place.address, place.offset);
    Value bytes = gen_int(g, type.width * element_size(type.element)), access = gen_int(g, kind);
    if (place.rank)
        return gen_call(g, "tg_sim_shared_remote", POINTER, VALUES(at, place.rank, bytes, bytes, access));
    return gen_call(g, "tg_sim_shared", POINTER, VALUES(at, bytes, bytes, access));
}

static Value load_shared(Gen *g, VectorType type, SharedPlace place)
{
    return gen_load(g, type, shared_address(g, place, type, TG_SIM_READ), 1);
}

static void store_shared(Gen *g, SharedPlace place, Value value)
{
    gen_store(g, shared_address(g, place, type_of(value), TG_SIM_WRITE), value, 1);
}

static void store_async(Gen *g, SharedPlace place, Value words, Value barrier)
{
    Value at = gen_opi(g, OP_ADD, place.address, place.offset);
    gen_call(
        g, "tg_sim_store_async", NOTHING,
        VALUES(at, place.rank, on_stack(g, words), gen_int(g, type_of(words).width * WORD_BYTES), barrier));
}

static void copy_async(Gen *g, Value target, Memory memory, Value index, int bytes, Value read)
{
    if (!g->target.has_async_copy) {
        plain_copy(g, target, memory, index, bytes, read);
        return;
    }
    gen_call(g, "tg_sim_copy_async", NOTHING,
             VALUES(target, memory.base, byte_offset(g, memory, index, 0), gen_int(g, bytes), read));
}

static void tma_copy(Gen *g, TmaCopy copy)
{
    if (!copy.barrier)
        return;
    Value coordinates = on_stack(g, gen_join(g, copy.coordinates.items, copy.coordinates.count));
    Value blocks = gen_int(g, copy.multicast > 1 ? (1 << copy.multicast) - 1 : 0);
    gen_call(g, "tg_sim_tma_load", NOTHING, VALUES(copy.target, copy.map, coordinates, copy.barrier, blocks));
}

static Value load_matrices(Gen *g, SharedPlace row, bool transposes)
{
    Value slot = gen_stack(g, VECTOR_BYTES), at = gen_opi(g, OP_ADD, row.address, row.offset);
    gen_call(g, "tg_sim_load_matrices", NOTHING, VALUES(slot, at, gen_int(g, transposes)));
    return gen_load(g, WORDS, slot, VECTOR_BYTES);
}

static Value mma(Gen *g, DType dtype, Value a, Value b, Value accumulators)
{
    Value slot = on_stack(g, accumulators), left = on_stack(g, a), right = on_stack(g, b);
    if (!target_has_mma_sync(&g->target))
        gen_call(g,
                 g->target.mma == &MFMA         ? "tg_sim_mfma"
                 : g->target.mma == &WMMA_RDNA3 ? "tg_sim_wmma_rdna3"
                                                : "tg_sim_wmma_rdna4",
                 NOTHING, VALUES(slot, right, left, gen_int(g, dtype == DTYPE_BF16)));
    else if (dtype == DTYPE_F32)
        gen_call(g, "tg_sim_mma_tf32", NOTHING, VALUES(slot, left, right));
    else
        gen_call(g, "tg_sim_mma", NOTHING, VALUES(slot, left, right, gen_int(g, dtype == DTYPE_BF16)));
    return gen_load(g, type_of(accumulators), slot, VECTOR_BYTES);
}

/* They lie together in memory, so that the simulation can write them when the wgmma is waited for. */
static Variable *registers(Gen *g, int count, Value initial)
{
    VectorType type = type_of(initial);
    Value memory = gen_stack(g, (int64_t)count * element_size(type.element));
    Variable *variables = NEW_ARRAY(&g->ctx->arena, Variable, count);
    for (int i = 0; i < count; i++) {
        variables[i] = (Variable){gen_address(g, memory, gen_int(g, i), element_size(type.element)), type};
        gen_set(g, variables[i], initial);
    }
    return variables;
}

static Value whole_descriptor(Gen *g, Value low)
{
    return gen_opi(g, OP_OR, gen_cast_unsigned(g, low, ELEMENT_I64), (int64_t)WGMMA_DESCRIPTOR_HIGH << 32);
}

static void wgmma(Gen *g, Wgmma w)
{
    int flags = (w.b_type == DTYPE_BF16 ? TG_SIM_WGMMA_BF16 : 0) |
                (w.b_type == DTYPE_F32 ? TG_SIM_WGMMA_TF32 : 0) |
                (dtype_is_storage(w.b_type) ? TG_SIM_WGMMA_FP8 : 0) |
                (w.a_type == DTYPE_F8E5M2 ? TG_SIM_WGMMA_E5M2_A : 0) |
                (w.b_type == DTYPE_F8E5M2 ? TG_SIM_WGMMA_E5M2_B : 0) |
                (w.a.is_transposed ? TG_SIM_WGMMA_TRANSPOSE_A : 0) |
                (w.b.is_transposed ? TG_SIM_WGMMA_TRANSPOSE_B : 0);
    Value words = w.a.registers ? on_stack(g, w.a.registers) : gen_zero(g, POINTER);
    Value right = whole_descriptor(g, w.b.descriptor),
          left = w.a.registers ? right : whole_descriptor(g, w.a.descriptor);
    gen_call(g, "tg_sim_wgmma", NOTHING,
             VALUES(w.accumulators->slot, words, left, right, gen_int(g, w.n),
                    gen_cast(g, w.accumulates, ELEMENT_I32), gen_int(g, flags)));
}

const DeviceOps SIM_OPS = {
    .math_name = libm_name,
    .instruction = instruction,
    .apply_to_pairs = apply_to_pairs,
    .load = load,
    .store = store,
    .prefetch = plain_prefetch,
    .atomic_address = atomic_address,
    .add_vector = add_vector,
    .take_ticket = take_ticket,
    .shared_base = plain_shared_base,
    .load_shared = load_shared,
    .store_shared = store_shared,
    .store_async = store_async,
    .copy_async = copy_async,
    .tma_copy = tma_copy,
    .load_matrices = load_matrices,
    .mma = mma,
    .registers = registers,
    .wgmma = wgmma,
    .pin = plain_pin,
};
