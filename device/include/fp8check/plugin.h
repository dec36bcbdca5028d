/* The C interface between fp8check and a kernel. fp8check's own back ends use it too.
 *
 * A plug-in is a shared library that exports fp8check_plugin_v1. It runs kernels and never judges
 * them. fp8check owns every buffer: it allocates them through the plug-in, keeps them between
 * calls, poisons the outputs, and guards the bytes around them. Calls come from one thread at a
 * time.
 *
 * These structures never change. A later version of the interface gets another entry point. */
#ifndef FP8CHECK_PLUGIN_H_
#define FP8CHECK_PLUGIN_H_

#include <stddef.h> /* NOLINT(modernize-deprecated-headers): this is C */
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#ifdef __cplusplus
extern "C" {
#endif

enum fp8check_status {
  FP8CHECK_OK = 0,
  FP8CHECK_UNSUPPORTED = 1, /* the kernel does not take this case, which is skipped */
  FP8CHECK_FAILED = 2,      /* the kernel or its launch failed, and so does the case */
  FP8CHECK_NO_DEVICE = 3,   /* there is no GPU or no driver */
  FP8CHECK_UNAVAILABLE = 4  /* there is a GPU, but it cannot be used, or it is out of memory */
};

/* Every function that can fail writes its reason, as a C string, into `message`. */
enum { FP8CHECK_MESSAGE_BYTES = 512 };

struct fp8check_tensor {
  const char* name;  /* as in a case file; the names of outputs start with "out" */
  const char* dtype; /* "e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0", "f16", "bf16", "f32",
                        "int8", "uint8", "int32" or "int64" */
  size_t rank;
  const int64_t* shape;   /* as stored */
  const int64_t* strides; /* in bytes; the last axis has no gaps */
  void* data;             /* in the plug-in's memory, aligned to 256 bytes */
};

struct fp8check_setting {
  const char* key;
  const char* value;
};

struct fp8check_call {
  const char* kernel; /* "blockscale", ... */
  const char* arch;   /* "gfx950", ... */
  size_t tensor_count;
  const struct fp8check_tensor* tensors;
  size_t key_count;
  const struct fp8check_setting* keys; /* the contract, with every default filled in */
  size_t tuning_count;
  const struct fp8check_setting* tuning; /* the columns of a tuning table's row, if there is one */
};

struct fp8check_device {
  char arch[32];  /* of the GPU that will run the kernels, such as "sm_90" or "gfx950" */
  char name[224]; /* its product name */
};

struct fp8check_plugin {
  const char* name; /* what reports call the subject */
  void* context;    /* the first argument of every function */

  /* Finds the GPU, once, before any other call. NULL: the kernels run on the host. */
  enum fp8check_status (*open)(void* context, struct fp8check_device* device, char* message);

  /* The GPU's memory, aligned to 256 bytes. All four NULL: the kernels take host memory. */
  enum fp8check_status (*allocate)(void* context, size_t bytes, void** memory, char* message);
  void (*release)(void* context, void* memory);
  enum fp8check_status (*upload)(void* context, void* to, const void* from, size_t bytes,
                                 char* message);
  enum fp8check_status (*download)(void* context, void* to, const void* from, size_t bytes,
                                   char* message);

  /* Runs the kernel, and waits for it. With FP8CHECK_OK, `message` may name the kernel that ran. */
  enum fp8check_status (*run)(void* context, const struct fp8check_call* call, char* message);
};

__attribute__((visibility("default"))) const struct fp8check_plugin* fp8check_plugin_v1(void);

#ifdef __cplusplus
}
#endif

#endif /* FP8CHECK_PLUGIN_H_ */
