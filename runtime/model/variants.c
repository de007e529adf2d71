#include "runtime/model/variants.h"

#include "runtime/base/cpu_level.h"
#include "runtime/base/error.h"
#include "runtime/image.h"

TgError tg_architectures(const TgProgram *program)
{
    TgError list = {""};
    for (const TgProgram *variant = program; variant; variant = variant->next)
        tg_say_more(&list, "%s%s", variant == program ? "" : ", ",
                    tg_string(variant->image, variant->image->arch));
    return list;
}

static TgStatus open_variant(const TgProgram *variant, TgPlace place, TgDevice **device, TgError *error)
{
    TG_TRY(tg_check_cpu(variant->image, error));
    return variant->device->open(variant, place, device, error);
}

/* Only the driver knows all that it can load, so each is tried. The last asks the least of the device, and
 * its refusal is the one to report. */
TgStatus tg_open_best_variant(const TgProgram *program, TgPlace place, TgDevice **device, TgError *error)
{
    TgStatus status = TG_ERROR_DEVICE;
    for (const TgProgram *variant = program; variant && status == TG_ERROR_DEVICE; variant = variant->next)
        status = open_variant(variant, place, device, error);
    if (status == TG_ERROR_DEVICE && program->next)
        tg_say_first(
            error, "none of the program's architectures (%s) runs here: ", tg_architectures(program).message);
    return status;
}
