/* --save-state: every state, whole, in a file that --weights reads at any world size. */
#include "runtime/main/job.h"

#include "runtime/main/write.h"
#include "runtime/ranks/collective.h"
#include "runtime/sizes.h"

#include <stdlib.h>
#include <string.h>

/* Fills the host tensor `whole` from all ranks' parts, which follow one another in the device's `parts`. */
static TgStatus interleave(TgDevice *device, const TgTensor *whole, int axis, const char *parts,
                           TgError *error)
{
    size_t ranks = (size_t)tg_world_size(device->program->image), bytes = tg_tensor_bytes(whole);
    size_t run = (size_t)(whole->shape[axis] * whole->strides[axis]) / ranks, part_bytes = bytes / ranks;
    char *part = malloc(part_bytes + 1);
    TgStatus status = part ? TG_OK : TG_NO_MEMORY(error);
    for (size_t rank = 0; rank < ranks && status == TG_OK; rank++) {
        status = device->ops->copy(device, TG_DEVICE_TO_HOST, part, parts + rank * part_bytes, part_bytes,
                                   NULL, error);
        for (size_t at = 0; at < part_bytes && status == TG_OK; at += run)
            memcpy(whole->data + at * ranks + rank * run, part + at, run);
    }
    free(part);
    return status;
}

/* Only a rank that `keeps` the result gives `whole` memory of its own. */
static TgStatus gather(const TgContext *context, int state, bool keeps, TgTensor *whole, TgError *error)
{
    TgDevice *device = context->device;
    TgSlot parts = {0};
    TG_TRY(tg_slot_allocate(&parts, device, tg_tensor_bytes(whole), error));
    TgCollective collective = {.kind = TG_STEP_ALL_GATHER,
                               .element = whole->element,
                               .source = tg_context_address(context, state),
                               .target = parts.address,
                               .count = tg_tensor_elements(whole) / tg_world_size(context->image)};
    TgStatus status = device->ops->communicate(device, &collective, 1, NULL, error);
    if (status == TG_OK)
        status = device->ops->wait(device, NULL, error);
    if (status == TG_OK && keeps) {
        whole->data = malloc(tg_tensor_bytes(whole) + 1);
        status = whole->data ? interleave(device, whole, tg_buffer(context->image, state)->shard_axis,
                                          parts.address, error)
                             : TG_NO_MEMORY(error);
    }
    tg_slot_release(&parts, device);
    return status;
}

static bool is_split(const TgContext *context, uint32_t index)
{
    return context->device->world && tg_buffer(context->image, context->states[index])->is_sharded;
}

static TgStatus save(const TgJob *job, TgItem *items, TgError *error)
{
    const TgContext *context = job->context;
    bool writes = tg_job_writes(job, job->options.save_state);
    if (context->device->world)
        TG_TRY(tg_world_agree(context->device->world, "saves its state", error));
    for (uint32_t i = 0; i < context->state_count; i++) {
        const TgBuffer *buffer = tg_buffer(job->image, context->states[i]);
        items[i] = (TgItem){tg_string(job->image, buffer->name), tg_whole_tensor(job->image, buffer, NULL)};
        if (is_split(context, i)) {
            TG_TRY(gather(context, context->states[i], writes, &items[i].tensor, error));
        } else {
            items[i].tensor.data = tg_context_address(context, context->states[i]);
            items[i].tensor.on_gpu = context->device->gpu != TG_NONE;
        }
    }
    TgItems all = {context->device, items, context->state_count,
                   job->options.data.count ? &job->progress : NULL};
    TgPath path = tg_job_path(job, job->options.save_state);
    return writes ? tg_write_file(path.text, tg_write_safetensors, &all, error) : TG_OK;
}

TgStatus tg_job_save_state(TgJob *job, TgError *error)
{
    TG_TRY(tg_context_finish(job->context, NULL, error));
    TgItem *items = calloc(job->context->state_count + 1, sizeof *items);
    if (!items)
        return TG_NO_MEMORY(error);
    TgStatus status = save(job, items, error);
    for (uint32_t i = 0; i < job->context->state_count; i++)
        if (is_split(job->context, i))
            free(items[i].tensor.data);
    free(items);
    return status;
}
