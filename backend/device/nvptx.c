/* The device's operations in PTX. No other file holds any, which `make lint` checks. */
#include <string.h>

#include "backend/device/plain.h"
#include "ir/base/text.h"
#include "runtime/abi.h"

enum { MAX_EXTRAS = 2 };

#define WAIT_AT(scope)                                                \
    ("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire." scope \
     ".shared::cta.b64 p, [$0], $1; @!p bra again; }")

/* `$0` and on name the result and then the operands. `#` stands for the last operand, as a literal. A name
 * that starts with `llvm.` is an intrinsic, whose range LLVM knows. */
static const char *const TEXTS[GPU_INSTRUCTION_COUNT] = {
    [GPU_THREAD] = "llvm.nvvm.read.ptx.sreg.tid.x",
    [GPU_BLOCK] = "llvm.nvvm.read.ptx.sreg.ctaid.x",
    [GPU_BLOCK_COUNT] = "llvm.nvvm.read.ptx.sreg.nctaid.x",
    [GPU_GRID_WAIT] = "griddepcontrol.wait; griddepcontrol.launch_dependents;",
    [GPU_GRID_WAIT_EAGERLY] = "griddepcontrol.launch_dependents; griddepcontrol.wait;",
    [GPU_BARRIER] = "bar.sync $0, $1;",
    [GPU_BARRIER_ARRIVE] = "bar.arrive $0, $1;",
    [GPU_WARP_SYNC] = "bar.warp.sync -1;",
    [GPU_CLUSTER_MEET] = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
    [GPU_CLUSTER_SYNC] = "barrier.cluster.arrive; barrier.cluster.wait;",
    [GPU_FENCE] = "fence.acq_rel.gpu;",
    [GPU_ASYNC_FENCE] = "fence.proxy.async.shared::cta;",
    [GPU_SHUFFLE] = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;",
    [GPU_SHUFFLE_XOR] = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
    [GPU_BALLOT] = "vote.sync.ballot.b32 $0, $1, -1;",
    [GPU_COPY_COMMIT] = "cp.async.commit_group;",
    [GPU_COPY_WAIT] = "cp.async.wait_group #;",
    [GPU_COPY_ARRIVE] = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];",
    [GPU_MBARRIER_INIT] = "mbarrier.init.shared::cta.b64 [$0], $1;",
    [GPU_MBARRIER_PUBLISH] = "fence.mbarrier_init.release.cluster;",
    [GPU_MBARRIER_ARRIVE] = "mbarrier.arrive.shared::cta.b64 _, [$0];",
    [GPU_MBARRIER_ARRIVE_REMOTE] =
        "{ .reg .b32 a; mapa.shared::cluster.u32 a, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [a]; }",
    [GPU_MBARRIER_EXPECT] = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    [GPU_MBARRIER_WAIT] = WAIT_AT("cta"),
    [GPU_MBARRIER_WAIT_FOR_CLUSTER] = WAIT_AT("cluster"),
    [GPU_PREFETCH_BYTES] = "cp.async.bulk.prefetch.L2.global [$0], $1;",
    [GPU_PREFETCH_TENSOR_MAP] = "prefetch.tensormap [$0];",
    [GPU_STORE_MATRICES] = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};",
    [GPU_STORE_TRANSPOSED] = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};",
    [GPU_WGMMA_FENCE] = "wgmma.fence.sync.aligned;",
    [GPU_WGMMA_COMMIT] = "wgmma.commit_group.sync.aligned;",
    [GPU_WGMMA_WAIT] = "wgmma.wait_group.sync.aligned #;",
    [GPU_TAKE_REGISTERS] = "setmaxnreg.inc.sync.aligned.u32 #;",
    [GPU_YIELD_REGISTERS] = "setmaxnreg.dec.sync.aligned.u32 #;",
    [GPU_WIDEN_F16] = "cvt.f32.f16 $0, $1;",
    [GPU_WIDEN_LOW_BF16] = "shl.b32 $0, $1, 16;",
    [GPU_WIDEN_HIGH_BF16] = "and.b32 $0, $1, 0xffff0000;",
    [GPU_NARROW_F16] = "cvt.rn.f16.f32 $0, $1;",
    [GPU_NARROW_BF16] = "cvt.rn.bf16.f32 $0, $1;",
    [GPU_NARROW_PAIR_F16] = "cvt.rn.f16x2.f32 $0, $2, $1;",
    [GPU_NARROW_PAIR_BF16] = "cvt.rn.bf16x2.f32 $0, $2, $1;",
    [GPU_NARROW_PAIR_F8E4M3] = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;",
    [GPU_ROUND_TF32] = "cvt.rna.tf32.f32 $0, $1;",
    [GPU_AND_OR] = "lop3.b32 $0, $1, $2, $3, 0xea;",
    [GPU_PERMUTE_BYTES] = "prmt.b32 $0, $1, $1, #;",
    [GPU_FAST_EXP2] = "ex2.approx.ftz.f32 $0, $1;",
    [GPU_FAST_RECIPROCAL] = "rcp.approx.ftz.f32 $0, $1;",
    [GPU_FAST_DIV] = "div.full.f32 $0, $1, $2;",
};

static Value instruction(Gen *g, Instruction which, VectorType type, bool is_pure, Values operands)
{
    const char *text = TEXTS[which];
    if (!text)
        return NULL;
    if (strncmp(text, "llvm.", strlen("llvm.")) == 0)
        return gen_pure_call(g, text, type, operands);
    const char *literal = strchr(text, '#');
    if (literal)
        text = arena_printf(&g->ctx->arena, "%.*s%d%s", (int)(literal - text), text,
                            (int)gen_constant_value(operands.items[--operands.count]), literal + 1);
    Value result = NULL;
    gen_asm(g, (Asm){text, type.element, type.element != ELEMENT_VOID, .is_pure = is_pure}, operands,
            &result);
    return result;
}

static const char *math_name(Gen *g, const char *function, Values operands)
{
    return arena_printf(&g->ctx->arena, "__nv_%s", libm_name(g, function, operands));
}

static void statement(Gen *g, const char *text, Values inputs)
{
    gen_asm(g, (Asm){.text = text}, inputs, NULL);
}

static Value expression(Gen *g, const char *text, ElementType element, Values inputs)
{
    Value result = NULL;
    gen_asm(g, (Asm){text, element, 1, .is_pure = true}, inputs, &result);
    return result;
}

static void put_list(Text *text, int first, int count)
{
    for (int i = 0; i < count; i++)
        text_printf(text, "%s$%d", i ? ", " : "{", first + i);
    text_puts(text, "}");
}

static void unpack(Gen *g, Value vector, Value *elements)
{
    for (int i = 0; i < type_of(vector).width; i++)
        elements[i] = gen_element(g, vector, i);
}

static Value apply_to_pairs(Gen *g, Prim prim, DType dtype, Values words)
{
    static const char *const NAMES[PRIM_COUNT] = {[PRIM_ADD] = "add.rn",      [PRIM_SUB] = "sub.rn",
                                                  [PRIM_MUL] = "mul.rn",      [PRIM_MAXIMUM] = "max.NaN",
                                                  [PRIM_MINIMUM] = "min.NaN", [PRIM_FMA] = "fma.rn"};
    const char *text = arena_printf(&g->ctx->arena, "%s.%sx2 $0, $1, $2%s;", NAMES[prim], dtype_name(dtype),
                                    prim == PRIM_FMA ? ", $3" : "");
    return expression(g, text, ELEMENT_I32, words);
}

static int type_bytes(VectorType type)
{
    return type.width * element_size(type.element);
}

/* The registers that an access of this type moves. A byte travels in a 16-bit register. */
static VectorType register_type(VectorType type)
{
    int bytes = type_bytes(type);
    if (element_size(type.element) >= WORD_BYTES)
        return type;
    return bytes >= WORD_BYTES ? (VectorType){ELEMENT_I32, bytes / WORD_BYTES} : (VectorType){ELEMENT_I16, 1};
}

/* What a load and a store have in common. The mask and the policy may be NULL. Among the instruction's
 * operands they come after the registers and the address. */
typedef struct {
    const char *space;
    Value address;
    int64_t offset;
    Value mask, policy;
} PtxAccess;

/* Appends the mask and the policy to `extras`, and returns how many of them there are. */
static int put_end(Text *text, PtxAccess access, int registers, Value *extras)
{
    int count = 0;
    if (access.mask)
        extras[count++] = access.mask;
    if (access.policy) {
        extras[count++] = access.policy;
        text_printf(text, ", $%d", registers + count);
    }
    text_puts(text, ";");
    return count;
}

static void put_operation(Text *text, const char *verb, PtxAccess access, VectorType type)
{
    int count = register_type(type).width;
    if (access.mask)
        text_printf(text, "@$%d ", count + 1);
    text_printf(text, "%s.%s%s", verb, access.space, access.policy ? ".L2::cache_hint" : "");
    if (count > 1)
        text_printf(text, ".v%d", count);
    text_printf(text, ".b%d ", 8 * type_bytes(type) / count);
}

static void put_registers(Text *text, int first, int count)
{
    if (count > 1)
        put_list(text, first, count);
    else
        text_printf(text, "$%d", first);
}

/* The operand of PTX's .L2::cache_hint, or NULL for the normal policy. */
static Value ptx_policy(Gen *g, L2Policy policy)
{
    static const char *const POLICIES[] = {
        [L2_EVICT_FIRST] = "createpolicy.fractional.L2::evict_first.b64 $0;",
        [L2_EVICT_LAST] = "createpolicy.fractional.L2::evict_last.b64 $0;"};
    return POLICIES[policy] ? expression(g, POLICIES[policy], ELEMENT_I64, NO_VALUES) : NULL;
}

static Value load_with(Gen *g, VectorType type, PtxAccess access)
{
    VectorType registers = register_type(type);
    int count = registers.width;
    Text text = {.arena = &g->ctx->arena};
    put_operation(&text, "ld", access, type);
    put_registers(&text, 0, count);
    text_printf(&text, ", [$%d+%lld]", count, (long long)access.offset);
    Value results[VECTOR_WORDS], inputs[MAX_EXTRAS + 1] = {access.address};
    int extras = put_end(&text, access, count, inputs + 1);
    for (int i = 0; i < count; i++)
        results[i] = gen_zero(g, (VectorType){registers.element, 1});
    Asm code = {.text = text_string(&text),
                .element = registers.element,
                .result_count = count,
                .is_tied = access.mask != NULL};
    gen_asm(g, code, (Values){inputs, 1 + extras}, results);
    Value value = gen_join(g, results, count);
    return type_bytes(type) == 1 ? gen_cast(g, value, ELEMENT_I8) : gen_bitcast(g, value, type.element);
}

static void store_with(Gen *g, Value value, PtxAccess access)
{
    VectorType type = type_of(value), registers = register_type(type);
    int count = registers.width;
    value =
        type_bytes(type) == 1 ? gen_cast(g, value, ELEMENT_I16) : gen_bitcast(g, value, registers.element);
    Value inputs[VECTOR_WORDS + MAX_EXTRAS + 1] = {access.address};
    for (int i = 0; i < count; i++)
        inputs[i + 1] = gen_element(g, value, i);
    Text text = {.arena = &g->ctx->arena};
    put_operation(&text, "st", access, type);
    text_printf(&text, "[$0+%lld], ", (long long)access.offset);
    put_registers(&text, 1, count);
    int extras = put_end(&text, access, count, inputs + count + 1);
    statement(g, text_string(&text), (Values){inputs, count + 1 + extras});
}

/* Leaves in `place` the offset in bytes that fits into the instruction. */
static Value global_address(Gen *g, Memory memory, Place *place)
{
    enum { OFFSET_LIMIT = 1 << 20 };
    bool fits = place->offset > -OFFSET_LIMIT && place->offset < OFFSET_LIMIT;
    Value index =
        fits ? place->index : gen_opi(g, OP_ADD, gen_cast(g, place->index, ELEMENT_I64), place->offset);
    place->offset = fits ? place->offset * element_size(memory.element) : 0;
    return gen_address(g, memory.base, index, element_size(memory.element));
}

static PtxAccess global_access(Gen *g, Memory memory, Place place, bool is_load)
{
    const char *space = memory.caching == CACHE_COHERENT              ? "relaxed.gpu.global"
                        : memory.caching == CACHE_CONSTANT && is_load ? "global.nc"
                                                                      : "global";
    Value address = global_address(g, memory, &place);
    return (PtxAccess){space, address, place.offset, place.mask, ptx_policy(g, memory.l2_policy)};
}

static Value load(Gen *g, Memory memory, Place place)
{
    return load_with(g, (VectorType){memory.element, place.width}, global_access(g, memory, place, true));
}

static void store(Gen *g, Memory memory, Place place, Value value)
{
    store_with(g, value, global_access(g, memory, place, false));
}

static void prefetch(Gen *g, Memory memory, Place place)
{
    Value address = global_address(g, memory, &place);
    const char *text = arena_printf(&g->ctx->arena, "%sprefetch.global.L2 [$0+%lld];",
                                    place.mask ? "@$1 " : "", (long long)place.offset);
    statement(g, text, place.mask ? VALUES(address, place.mask) : VALUES(address));
}

static void add_vector(Gen *g, Memory memory, Place place, Value value)
{
    Value inputs[1 + VECTOR_WORDS] = {global_address(g, memory, &place)};
    for (int i = 0; i < place.width; i++)
        inputs[1 + i] = gen_element(g, value, i);
    Text text = {.arena = &g->ctx->arena};
    text_printf(&text, "red.relaxed.gpu.global.add.v%d.f32 [$0+%lld], ", place.width,
                (long long)place.offset);
    put_list(&text, 1, place.width);
    text_puts(&text, ";");
    statement(g, text_string(&text), (Values){inputs, 1 + place.width});
}

static Value take_ticket(Gen *g, Value counter)
{
    return gen_atomic_add(g, counter, gen_int(g, 1));
}

static PtxAccess shared_access(Gen *g, SharedPlace place)
{
    if (!place.rank)
        return (PtxAccess){"shared", place.address, .offset = place.offset};
    Value mapped =
        expression(g, "mapa.shared::cluster.u32 $0, $1, $2;", ELEMENT_I32, VALUES(place.address, place.rank));
    return (PtxAccess){"shared::cluster", mapped, .offset = place.offset};
}

static Value load_shared(Gen *g, VectorType type, SharedPlace place)
{
    return load_with(g, type, shared_access(g, place));
}

static void store_shared(Gen *g, SharedPlace place, Value value)
{
    store_with(g, value, shared_access(g, place));
}

static void store_async(Gen *g, SharedPlace place, Value words, Value barrier)
{
    enum { FIXED_INPUTS = 3 };
    static const char *const PAYLOADS[] = {
        [1] = "b32 [a], $3", [2] = "v2.b32 [a], {$3, $4}", [4] = "v4.b32 [a], {$3, $4, $5, $6}"};
    int count = type_of(words).width;
    Value inputs[FIXED_INPUTS + VECTOR_WORDS] = {gen_opi(g, OP_ADD, place.address, place.offset), barrier,
                                                 place.rank};
    unpack(g, words, inputs + FIXED_INPUTS);
    const char *text = arena_printf(
        &g->ctx->arena,
        "{ .reg .b32 a, b; mapa.shared::cluster.u32 a, $0, $2; mapa.shared::cluster.u32 b, $1, $2; "
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.%s, [b]; }",
        PAYLOADS[count]);
    statement(g, text, (Values){inputs, FIXED_INPUTS + count});
}

static void copy_async(Gen *g, Value target, Memory memory, Value index, int bytes, Value read)
{
    Value source = gen_address(g, memory.base, index, element_size(memory.element));
    const char *text = arena_printf(&g->ctx->arena, "cp.async.%s.shared.global [$0], [$1], %d, $2;",
                                    bytes == VECTOR_BYTES ? "cg" : "ca", bytes);
    statement(g, text, VALUES(target, source, read));
}

static void tma_copy(Gen *g, TmaCopy copy)
{
    enum { FIXED_INPUTS = 4, PTX_WITH_CTA_COPIES = 86 };
    int rank = copy.coordinates.count, blocks = copy.multicast > 1 ? (1 << copy.multicast) - 1 : 0;
    /* On sm_120, a copy that names the cluster compiles to a call besides the instruction. */
    bool is_own = !blocks && g->target.ptx_version >= PTX_WITH_CTA_COPIES;
    int fixed = copy.barrier ? FIXED_INPUTS : 1;
    Value inputs[FIXED_INPUTS + TG_MAX_MAP_RANK] = {copy.map, copy.target, copy.barrier,
                                                    gen_integer(g, ELEMENT_I16, blocks)};
    for (int i = 0; i < rank; i++)
        inputs[fixed + i] = copy.coordinates.items[i];
    Text text = {.arena = &g->ctx->arena};
    if (copy.barrier)
        text_printf(
            &text,
            "%scp.async.bulk.tensor.%dd.shared::%s.global.mbarrier::complete_tx::bytes%s%s [$1], [$0, ",
            copy.evicts_first ? "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
                              : "",
            rank, is_own ? "cta" : "cluster", blocks ? ".multicast::cluster" : "",
            copy.evicts_first ? ".L2::cache_hint" : "");
    else
        text_printf(&text, "cp.async.bulk.prefetch.tensor.%dd.L2.global [$0, ", rank);
    put_list(&text, fixed, rank);
    if (copy.barrier)
        text_printf(&text, "], [$2]%s%s", blocks ? ", $3" : "", copy.evicts_first ? ", policy; }" : ";");
    else
        text_puts(&text, "];");
    statement(g, text_string(&text), (Values){inputs, fixed + rank});
}

static Value load_matrices(Gen *g, SharedPlace row, bool transposes)
{
    const char *text =
        arena_printf(&g->ctx->arena, "ldmatrix.sync.aligned.m8n8.x4%s.shared.b16 {$0, $1, $2, $3}, [$4+%d];",
                     transposes ? ".trans" : "", row.offset);
    Value words[VECTOR_WORDS];
    gen_asm(g, (Asm){text, ELEMENT_I32, .result_count = VECTOR_WORDS}, VALUES(row.address), words);
    return gen_join(g, words, VECTOR_WORDS);
}

static Value mma(Gen *g, DType dtype, Value a, Value b, Value accumulators)
{
    const char *type = dtype == DTYPE_F32 ? "tf32" : dtype_name(dtype);
    const char *text = arena_printf(&g->ctx->arena,
                                    "mma.sync.aligned.m16n8k%d.row.col.f32.%s.%s.f32 {$0, $1, $2, $3}, "
                                    "{$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};",
                                    MMA_SYNC.k_bytes / dtype_bytes(dtype), type, type);
    Value inputs[VECTOR_WORDS + VECTOR_WORDS / 2], results[VECTOR_WORDS];
    unpack(g, a, inputs);
    unpack(g, b, inputs + VECTOR_WORDS);
    unpack(g, accumulators, results);
    gen_asm(g, (Asm){text, ELEMENT_F32, VECTOR_WORDS, .is_tied = true}, (Values){inputs, COUNT_OF(inputs)},
            results);
    return gen_join(g, results, VECTOR_WORDS);
}

static const char *wgmma_type(DType dtype)
{
    return dtype == DTYPE_F32 ? "tf32" : dtype_name(dtype) + (dtype_is_storage(dtype) ? strlen("f8") : 0);
}

/* A descriptor's two words are joined only inside the instruction, since ptxas 13.0 can lose the upper one
 * from a 64-bit sum in a loop. */
static const char *wgmma_text(Gen *g, const Wgmma *w, int count)
{
    Text text = {.arena = &g->ctx->arena};
    text_printf(&text, "{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, $%d, 0; mov.b64 b, {$%d, %d}; ", count,
                count + 1, WGMMA_DESCRIPTOR_HIGH);
    if (!w->a.registers)
        text_printf(&text, "mov.b64 a, {$%d, %d}; ", count + 2, WGMMA_DESCRIPTOR_HIGH);
    text_printf(&text, "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s ", w->n,
                WGMMA.k_bytes / dtype_bytes(w->b_type), wgmma_type(w->a_type), wgmma_type(w->b_type));
    put_list(&text, 0, count);
    text_puts(&text, ", ");
    if (w->a.registers) {
        put_list(&text, count + 2, VECTOR_WORDS);
        text_printf(&text, ", b, p, 1, 1, %d; }", w->b.is_transposed);
    } else if (!dtype_is_half(w->b_type)) {
        text_puts(&text, "a, b, p, 1, 1; }");
    } else {
        text_printf(&text, "a, b, p, 1, 1, %d, %d; }", w->a.is_transposed, w->b.is_transposed);
    }
    return text_string(&text);
}

static void wgmma(Gen *g, Wgmma w)
{
    int count = w.n * WGMMA.m / WGMMA.threads;
    Value inputs[2 + VECTOR_WORDS] = {gen_cast(g, w.accumulates, ELEMENT_I32), w.b.descriptor,
                                      w.a.descriptor};
    if (w.a.registers)
        unpack(g, w.a.registers, inputs + 2);
    Value *values = NEW_ARRAY(&g->ctx->arena, Value, count);
    for (int i = 0; i < count; i++)
        values[i] = gen_get(g, w.accumulators[i]);
    gen_asm(g, (Asm){wgmma_text(g, &w, count), ELEMENT_F32, count, .is_tied = true},
            (Values){inputs, 2 + (w.a.registers ? VECTOR_WORDS : 1)}, values);
    for (int i = 0; i < count; i++)
        gen_set(g, w.accumulators[i], values[i]);
}

static void pin(Gen *g, Value *values, int count)
{
    gen_asm(g, (Asm){"", type_of(values[0]).element, count, .is_tied = true}, NO_VALUES, values);
}

const DeviceOps NVPTX_OPS = {
    .math_name = math_name,
    .instruction = instruction,
    .apply_to_pairs = apply_to_pairs,
    .load = load,
    .store = store,
    .prefetch = prefetch,
    .atomic_address = plain_address,
    .add_vector = add_vector,
    .take_ticket = take_ticket,
    .shared_base = gen_shared_base,
    .load_shared = load_shared,
    .store_shared = store_shared,
    .store_async = store_async,
    .copy_async = copy_async,
    .tma_copy = tma_copy,
    .load_matrices = load_matrices,
    .mma = mma,
    .registers = plain_registers,
    .wgmma = wgmma,
    .pin = pin,
};
