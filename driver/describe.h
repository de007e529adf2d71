/* An image with a module's entries and buffers and no steps, for the interpreter. */
#ifndef TG_DRIVER_DESCRIBE_H
#define TG_DRIVER_DESCRIBE_H

#include "ir/graph.h"
#include "runtime/abi.h"

const TgImage *describe(const Module *module);

#endif
