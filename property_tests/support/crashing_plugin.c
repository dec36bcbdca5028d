/* Prints, and then crashes on blockscale, or ends the process as if all were well. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fp8check/plugin.h"

/* NOLINTNEXTLINE(readability-non-const-parameter): the interface fixes the type */
static enum fp8check_status run(void* context, const struct fp8check_call* call, char* message) {
  (void)context;
  (void)message;
  puts("noise");
  fflush(stdout);
  if (strcmp(call->kernel, "blockscale") == 0) abort();
  exit(0);
}

const struct fp8check_plugin* fp8check_plugin_v1(void) {
  static const struct fp8check_plugin plugin = {.name = "crashing", .run = run};
  return &plugin;
}
