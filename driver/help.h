/* The text of --help. */
#ifndef TG_DRIVER_HELP_H
#define TG_DRIVER_HELP_H

#include <stdio.h>

void help_print(FILE *stream);

/* The name of each pass once, in the pipeline's order. */
void help_print_passes(FILE *stream);

#endif
