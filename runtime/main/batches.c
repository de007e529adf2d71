/* --data: cuts the inputs' batches from longer tensors, in order, and starts over where no whole one is left.
 */
#include "runtime/main/job.h"

#include "runtime/ranks/collective.h"

#include <inttypes.h>
#include <string.h>

/* A tensor with one axis more than its input holds a batch in each row. */
static bool is_stacked(const TgBuffer *buffer, const TgTensor *all)
{
    return all->ndim == (int)buffer->shape.count + 1;
}

static TgTensor batch_at(const TgJob *job, const TgBuffer *buffer, const TgTensor *all, int64_t row)
{
    TgTensor batch = *all;
    batch.data += row * all->strides[0];
    batch.shape[0] = job->batch_rows;
    batch.is_mapped = false; /* its pages stay, for the next batch and the next epoch */
    if (is_stacked(buffer, all)) {
        batch.ndim--;
        memcpy(batch.shape, all->shape + 1, (size_t)batch.ndim * sizeof *batch.shape);
        memcpy(batch.strides, all->strides + 1, (size_t)batch.ndim * sizeof *batch.strides);
    }
    return batch;
}

static TgStatus measure(TgJob *job, const TgBuffer *buffer, const TgTensor *all, TgError *error)
{
    const char *name = tg_string(job->image, buffer->name), *type = tg_string(job->image, buffer->type);
    if (!is_stacked(buffer, all) && (all->ndim == 0 || all->ndim != (int)buffer->shape.count)) {
        tg_say(error, "the data for input '%s' is ", name);
        tg_say_type(error, all);
        tg_say_more(error, ", which holds no batches of %s along its first axis", type);
        return TG_ERROR_ARGUMENT;
    }
    int64_t rows = is_stacked(buffer, all) ? 1 : tg_whole_tensor(job->image, buffer, job->dims).shape[0];
    if (rows < 1)
        return TG_FAIL(error, TG_ERROR_ARGUMENT, "input '%s' is %s; set the size of a batch with --dim", name,
                       type);
    if (all->shape[0] < rows)
        return TG_FAIL(error, TG_ERROR_ARGUMENT,
                       "the data for input '%s' has %" PRId64 " rows, and a batch takes %" PRId64, name,
                       all->shape[0], rows);
    if (job->batch_rows && (rows != job->batch_rows || all->shape[0] != job->data_rows))
        return TG_FAIL(error, TG_ERROR_ARGUMENT,
                       "the data for input '%s' has %" PRId64 " rows in batches of %" PRId64
                       ", but that for another has %" PRId64 " in batches of %" PRId64,
                       name, all->shape[0], rows, job->data_rows, job->batch_rows);
    job->batch_rows = rows;
    job->data_rows = all->shape[0];
    return TG_OK;
}

TgStatus tg_job_take_first_batch(TgJob *job, TgError *error)
{
    for (uint32_t i = 0; i < job->entry->inputs.count; i++) {
        const TgBuffer *buffer = tg_buffer(job->image, tg_call_buffer(job->image, job->entry, i));
        const TgTensor *all = tg_archive_find(&job->data, tg_string(job->image, buffer->name));
        if (!all)
            continue;
        TG_TRY(measure(job, buffer, all, error));
        TgTensor batch = batch_at(job, buffer, all, 0);
        TG_TRY(tg_archive_add(&job->inputs, tg_string(job->image, buffer->name), &batch, error));
    }
    return job->batch_rows ? TG_OK : TG_FAIL(error, TG_ERROR_ARGUMENT, "the files of --data hold no tensor");
}

TgStatus tg_job_feed_batch(TgJob *job, TgError *error)
{
    if (job->progress.row > job->data_rows - job->batch_rows)
        job->progress.row = 0;
    for (const TgOperand *input = job->operands; input < job->operands + job->entry->inputs.count; input++) {
        const TgTensor *all = tg_archive_find(&job->data, input->item.name);
        if (!all)
            continue;
        TgTensor batch = batch_at(job, input->buffer, all, job->progress.row);
        TG_TRY(tg_fill_buffer(job->model->device, input->buffer, input->slot.address, &batch, error));
    }
    job->progress.row += job->batch_rows;
    return TG_OK;
}
