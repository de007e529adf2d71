/* Makes a model: opens the device, joins any other ranks, and has the weights brought there. */
#include "runtime/model/model.h"

#include "runtime/base/error.h"
#include "runtime/model/program.h"
#include "runtime/model/variants.h"
#include "runtime/ranks/collective.h"

#include <stdlib.h>

TgStatus tg_slot_allocate(TgSlot *slot, TgDevice *device, size_t bytes, TgError *error)
{
    TG_TRY(device->ops->allocate(device, TG_MEMORY_DEVICE, bytes, &slot->address, error));
    slot->is_owned = true;
    return TG_OK;
}

void tg_slot_release(TgSlot *slot, TgDevice *device)
{
    if (slot->is_owned)
        device->ops->release(device, TG_MEMORY_DEVICE, slot->address);
    *slot = (TgSlot){0};
}

static TgStatus join_world(TgModel *model, TgError *error)
{
    TgMembership self;
    if (tg_world_size(model->image) == 1)
        return TG_OK;
    TG_TRY(tg_find_membership(tg_world_size(model->image), &self, error));
    return tg_world_open(&self, tg_build_hash(model->image), &model->world, error);
}

/* Variants may order their collectives differently, so all ranks must have taken the same. */
static TgStatus agree_on_variant(const TgModel *model, TgError *error)
{
    TgError intent;
    tg_say(&intent, "runs the kernels for %s", tg_string(model->image, model->image->arch));
    return tg_world_agree(model->world, intent.message, error);
}

static TgStatus build(TgModel *model, const TgProgram *program, TgPlace place, const TgWeightSource *source,
                      TgError *error)
{
    TG_TRY(join_world(model, error));
    TG_TRY(tg_open_best_variant(program, place, &model->device, error));
    model->image = model->device->program->image;
    model->slots = calloc(model->image->buffers.count + 1, sizeof *model->slots);
    if (!model->slots)
        return TG_NO_MEMORY(error);
    if (model->world && program->next)
        TG_TRY(agree_on_variant(model, error));
    model->device->world = model->world;
    model->device->rank = model->world ? model->world->self.rank : 0;
    TG_TRY(tg_check_weights(model->image, source, error));
    int saved;
    TG_TRY(model->device->ops->enter(model->device, &saved, error));
    TgStatus status = tg_model_fill(model, source, error);
    model->device->ops->leave(model->device, saved);
    return status;
}

void tg_model_drop_first_state(TgModel *model)
{
    for (uint32_t i = 0; i < model->image->buffers.count; i++)
        if (tg_buffer(model->image, i)->kind == TG_BUFFER_STATE)
            tg_slot_release(&model->slots[i], model->device);
}

void tg_model_give_up(TgModel *model, const TgError *cause)
{
    if (model->world)
        tg_world_fail(model->world, NULL, "rank %d failed: %s", model->world->self.rank,
                      cause ? cause->message : "see its own report");
}

TgStatus tg_model_open(const TgProgram *program, TgPlace place, const TgWeightSource *source,
                       const TgHooks *hooks, TgModel **model, TgError *error)
{
    *model = calloc(1, sizeof **model);
    if (!*model)
        return TG_NO_MEMORY(error);
    **model = (TgModel){.image = program->image, .hooks = hooks};
    TgStatus status = build(*model, program, place, source, error);
    if (status != TG_OK) {
        tg_model_give_up(*model, error);
        tg_model_free(*model);
        *model = NULL;
    }
    return status;
}

TgStatus tg_model_load(const TgProgram *program, int device, const char *path, TgModel **model,
                       TgError *error)
{
    *model = NULL;
    TG_TRY(tg_check_program(program, error));
    TgArchive archive = {0};
    TgWeightSource source = {.archive = &archive, .origin = path};
    TgStatus status =
        path ? tg_read_weights(program->image, &archive, path, &source.unmatched, error) : TG_OK;
    if (status == TG_OK)
        status = tg_model_open(program, (TgPlace){.number = device}, &source, NULL, model, error);
    tg_archive_free(&archive);
    return status;
}

static TgStatus collect(TgArchive *archive, const char *const *names, const DLTensor *tensors, int count,
                        DLDevice own, TgError *error)
{
    for (int i = 0; i < count; i++) {
        if (!names || !tensors || !names[i])
            return TG_FAIL(error, TG_ERROR_ARGUMENT, "a name, or the array of names or tensors, is NULL");
        TgTensor tensor;
        if (tg_tensor_from_dlpack(&tensor, &tensors[i], own, error) != TG_OK) {
            tg_say_first(error, "tensor '%s' ", names[i]);
            return TG_ERROR_ARGUMENT;
        }
        TG_TRY(tg_archive_add(archive, names[i], &tensor, error));
    }
    return TG_OK;
}

TgStatus tg_model_create(const TgProgram *program, int device, const char *const *names,
                         const DLTensor *tensors, int count, int flags, TgModel **model, TgError *error)
{
    *model = NULL;
    TG_TRY(tg_check_program(program, error));
    if (flags & ~TG_BORROW)
        return TG_FAIL(error, TG_ERROR_ARGUMENT, "the flags %d are unknown", flags);
    TgArchive archive = {0};
    TgStatus status = collect(&archive, names, tensors, count, tg_own_memory(program, device), error);
    TgWeightSource source = {
        .archive = &archive, .origin = "the tensors given", .may_borrow = flags & TG_BORROW};
    if (status == TG_OK)
        status = tg_model_open(program, (TgPlace){.number = device}, &source, NULL, model, error);
    tg_archive_free(&archive);
    return status;
}

void tg_model_free(TgModel *model)
{
    if (!model)
        return;
    TgDevice *device = model->device;
    int saved;
    if (device && model->slots && device->ops->enter(device, &saved, NULL) == TG_OK) {
        for (uint32_t i = 0; i < model->image->buffers.count; i++)
            tg_slot_release(&model->slots[i], device);
        if (model->world)
            device->ops->disconnect(device);
        device->ops->leave(device, saved);
    }
    if (device)
        device->ops->close(device);
    if (model->world)
        tg_world_close(model->world);
    free(model->slots);
    free(model);
}
