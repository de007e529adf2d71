/* Checks each access to global and shared memory: its range, its alignment, and what is in flight there. */
#include "runtime/sim/machine.h"

#include <inttypes.h>

static const char *verb(int32_t access)
{
    return access == TG_SIM_READ ? "a load" : access == TG_SIM_WRITE ? "a store" : "an atomic";
}

static const char *name_of(const TgSimMachine *machine, const TgSimRegion *region)
{
    return region->buffer ? tg_string(machine->context->image, region->buffer->name) : "faults";
}

/* Whether no launch that may still be running writes it. What came before the call may write an input. An
 * input that the kernel does not take as a constant would be a temporary in another program, so it counts as
 * one. */
static bool is_settled(const TgSimMachine *machine, const TgSimRegion *region)
{
    const TgBuffer *buffer = region->buffer;
    return buffer->kind == TG_BUFFER_WEIGHT || buffer->kind == TG_BUFFER_DERIVED ||
           (buffer->kind == TG_BUFFER_INPUT && region->is_constant &&
            machine->step != tg_context_step(machine->context, 0));
}

void tg_sim_use_region(TgSimBlock *block, const TgSimRegion *region, bool writes)
{
    TgSimMachine *machine = block->machine;
    if (writes && !region->is_written)
        tg_sim_fault(machine, "it writes '%s', which the step only reads", name_of(machine, region));
    if (machine->kernel->uses_pdl && !block->life.has_grid_wait && region->buffer &&
        !is_settled(machine, region))
        tg_sim_fault(machine,
                     "it uses programmatic dependent launch, and touches '%s' before griddepcontrol.wait",
                     name_of(machine, region));
}

/* Several arguments may start at one address, so this finds the one that suits the access best. */
static const TgSimRegion *find_region(const TgSimMachine *machine, const void *buffer, int64_t end,
                                      bool writes)
{
    const TgSimRegion *found = NULL;
    for (const TgSimRegion *region = machine->regions;
         region < machine->regions + machine->step->arguments.count; region++) {
        if (region->address != buffer)
            continue;
        if (end <= region->bytes && (region->is_written || !writes))
            return region;
        if (!found || region->is_written)
            found = region;
    }
    return found;
}

void *tg_sim_global(void *buffer, int64_t offset, int32_t bytes, int32_t alignment, int32_t access)
{
    TgSimBlock *block = tg_sim_self()->block;
    TgSimMachine *machine = block->machine;
    int64_t end = offset < 0 || offset > INT64_MAX - bytes ? INT64_MAX : offset + bytes;
    const TgSimRegion *region = buffer ? find_region(machine, buffer, end, access != TG_SIM_READ) : NULL;
    if (!region) {
        tg_sim_fault(machine, "%s goes through a pointer that is no argument of the launch", verb(access));
        return NULL;
    }
    if (end > region->bytes)
        tg_sim_fault(machine,
                     "%s of %d bytes at offset %" PRId64 " is out of range for '%s', which has %" PRId64
                     " bytes",
                     verb(access), bytes, offset, name_of(machine, region), region->bytes);
    if ((offset | (uintptr_t)buffer) & (uintptr_t)(alignment - 1))
        tg_sim_fault(machine, "%s at offset %" PRId64 " of '%s' is misaligned: it needs a multiple of %d",
                     verb(access), offset, name_of(machine, region), alignment);
    tg_sim_use_region(block, region, access != TG_SIM_READ);
    machine->progress += access == TG_SIM_WRITE;
    return (char *)buffer + offset;
}

static const char *hazard(const TgSimBlock *block, const TgSimWord *word, TgSimUse use)
{
    if (word->is_mbarrier)
        return "which holds an mbarrier";
    if (word->is_awaited)
        return "which an asynchronous copy is still writing";
    if (word->readers && (use == TG_SIM_STORE || use == TG_SIM_ASYNC_STORE))
        return "which a wgmma is still reading";
    if (use == TG_SIM_ASYNC_LOAD && word->fence > block->life.fences)
        return "which a thread stored with no fence.proxy.async since";
    return NULL;
}

char *tg_sim_use_shared(TgSimBlock *block, int32_t offset, int32_t bytes, int32_t alignment, TgSimUse use,
                        const char *operation)
{
    TgSimMachine *machine = block->machine;
    if (offset < 0 || offset > machine->kernel->shared_bytes - bytes)
        tg_sim_fault(machine,
                     "%s of %d bytes at offset %d is out of range for shared memory, which has %d bytes",
                     operation, bytes, offset, machine->kernel->shared_bytes);
    if (offset & (alignment - 1))
        tg_sim_fault(machine, "%s at offset %d of shared memory is misaligned: it needs a multiple of %d",
                     operation, offset, alignment);
    for (int32_t i = offset / TG_SIM_WORD; i * TG_SIM_WORD < offset + bytes; i++) {
        TgSimWord *word = &block->words[i];
        const char *danger = hazard(block, word, use);
        if (danger)
            tg_sim_fault(machine, "%s touches offset %d of block %d's shared memory, %s", operation,
                         i * TG_SIM_WORD, block->life.index, danger);
        if (use == TG_SIM_STORE)
            word->fence = block->life.fences + 1;
        else if (use == TG_SIM_ASYNC_STORE)
            *word = (TgSimWord){.is_awaited = true};
        else if (use == TG_SIM_ASYNC_LOAD)
            word->readers++;
    }
    return block->shared + offset;
}

void tg_sim_release_shared(TgSimBlock *block, int32_t offset, int32_t bytes, TgSimUse use)
{
    for (int32_t i = offset / TG_SIM_WORD; i * TG_SIM_WORD < offset + bytes; i++) {
        block->words[i].is_awaited = false;
        block->words[i].readers -= use == TG_SIM_ASYNC_LOAD;
    }
}

static void *access_shared(TgSimBlock *block, int32_t offset, int32_t bytes, int32_t alignment,
                           int32_t access)
{
    return tg_sim_use_shared(block, offset, bytes, alignment,
                             access == TG_SIM_READ ? TG_SIM_LOAD : TG_SIM_STORE, verb(access));
}

void *tg_sim_shared(int32_t offset, int32_t bytes, int32_t alignment, int32_t access)
{
    return access_shared(tg_sim_self()->block, offset, bytes, alignment, access);
}

void *tg_sim_shared_remote(int32_t offset, int32_t rank, int32_t bytes, int32_t alignment, int32_t access)
{
    return access_shared(tg_sim_peer(tg_sim_self()->block, rank), offset, bytes, alignment, access);
}

void tg_sim_async_fence(void)
{
    TgSimBlock *block = tg_sim_self()->block;
    tg_sim_require(block->machine, TG_SIM_HOPPER, "fence.proxy.async");
    block->life.fences++;
}
