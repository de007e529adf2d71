/* Finds the NVIDIA driver at run time, and turns its errors into messages. */
#include "runtime/cuda/driver.h"

#include "runtime/error.h"

#include <dlfcn.h>
#include <string.h>

#define ADVICE "or build with --target cpu"

static const struct {
    const char *symbol;
    size_t offset;
} functions[] = {
#define DESCRIBE(name, suffix, parameters) {#name #suffix, offsetof(TgCudaDriver, name)},
    TG_CUDA_FUNCTIONS(DESCRIBE)
#undef DESCRIBE
};

TgStatus tg_cuda_check(const TgCudaDriver *driver, int result, const char *function, TgError *error)
{
    if (result == TG_CU_SUCCESS)
        return TG_OK;
    const char *name, *text;
    if (driver->cuGetErrorName(result, &name) != TG_CU_SUCCESS ||
        driver->cuGetErrorString(result, &text) != TG_CU_SUCCESS)
        return TG_FAIL(error, TG_ERROR_DEVICE, "%s failed with CUDA error %d", function, result);
    return TG_FAIL(error, result == TG_CU_OUT_OF_MEMORY ? TG_ERROR_MEMORY : TG_ERROR_DEVICE,
                   "%s failed: %s (%s)", function, text, name);
}

TgStatus tg_cuda_driver_open(TgCudaDriver *driver, TgError *error)
{
    /* The driver starts threads, so its code must never be unmapped. */
    driver->library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    if (!driver->library)
        return TG_FAIL(
            error, TG_ERROR_DEVICE,
            "this program needs the NVIDIA driver, which can't be loaded (%s); install it, " ADVICE,
            dlerror());
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        void *address = dlsym(driver->library, functions[i].symbol);
        if (!address)
            return TG_FAIL(error, TG_ERROR_DEVICE,
                           "the NVIDIA driver is too old: it lacks %s; install one for CUDA 12 or later",
                           functions[i].symbol);
        memcpy((char *)driver + functions[i].offset, (const void *)&address, sizeof address);
    }
    int result = driver->cuInit(0);
    if (result == TG_CU_NO_DEVICE)
        return TG_FAIL(error, TG_ERROR_DEVICE,
                       "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES, " ADVICE);
    if (result == TG_CU_STUB_LIBRARY)
        return TG_FAIL(
            error, TG_ERROR_DEVICE,
            "libcuda.so.1 is the Toolkit's stub and no NVIDIA driver; install the driver, " ADVICE);
    return tg_cuda_check(driver, result, "cuInit", error);
}

void tg_cuda_driver_close(TgCudaDriver *driver)
{
    if (driver->library)
        dlclose(driver->library);
}
