/* A plug-in to start from: `blockscale` in plain C, on the host.
 *
 *   cc -O2 -shared -fPIC -I device/include device/example/plugin.c -o libmine.so -lm
 *   fp8check --kernel blockscale --arch cpu --level quick --plugin ./libmine.so */
#include <fp8check/plugin.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { kBlock = 128 };

static const struct fp8check_tensor* tensor(const struct fp8check_call* call, const char* name) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    if (strcmp(call->tensors[i].name, name) == 0) return &call->tensors[i];
  }
  return NULL;
}

static const char* key(const struct fp8check_call* call, const char* name) {
  for (size_t i = 0; i < call->key_count; ++i) {
    if (strcmp(call->keys[i].key, name) == 0) return call->keys[i].value;
  }
  return "";
}

static void* at(const struct fp8check_tensor* matrix, int64_t row, int64_t column) {
  return (char*)matrix->data + row * matrix->strides[0] + column * matrix->strides[1];
}

static float from_e4m3fn(int code) {
  const int exponent = code >> 3 & 15;
  const int fraction = code & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  const float size =
      exponent == 0 ? ldexpf((float)fraction, -9) : ldexpf((float)(8 + fraction), exponent - 10);
  return code & 0x80 ? -size : size;
}

static uint16_t to_bf16(float x) {
  const union {
    float value;
    uint32_t bits;
  } f32 = {x};
  return isnan(x) ? 0x7FC0 : (f32.bits + 0x7FFF + (f32.bits >> 16 & 1)) >> 16;
}

/* Put the call of your own kernel here. */
static void blockscale(const struct fp8check_call* call) {
  const struct fp8check_tensor* a = tensor(call, "a");
  const struct fp8check_tensor* b = tensor(call, "b");
  const struct fp8check_tensor* a_scale = tensor(call, "a_scale");
  const struct fp8check_tensor* b_scale = tensor(call, "b_scale");
  const struct fp8check_tensor* out = tensor(call, "out");
  float value[256];
  for (int code = 0; code < 256; ++code) value[code] = from_e4m3fn(code);

  for (int64_t m = 0; m < out->shape[0]; ++m) {
    for (int64_t n = 0; n < out->shape[1]; ++n) {
      float sum = 0;
      for (int64_t group = 0; group < a_scale->shape[1]; ++group) {
        float products = 0;
        for (int64_t k = group * kBlock; k < (group + 1) * kBlock && k < a->shape[1]; ++k) {
          products += value[*(uint8_t*)at(a, m, k)] * value[*(uint8_t*)at(b, n, k)];
        }
        const float scale =
            *(float*)at(a_scale, m, group) * *(float*)at(b_scale, n / kBlock, group);
        sum = fmaf(products, scale, sum);
      }
      *(uint16_t*)at(out, m, n) = to_bf16(sum);
    }
  }
}

/* Cases outside these limits are skipped, and the report counts them. */
static const struct fp8check_setting kLimits[] = {
    {"a_dtype", "e4m3fn"},           {"b_dtype", "e4m3fn"},
    {"out_dtype", "bf16"},           {"block", "128x128"},
    {"b_layout", "row-major"},       {"a_scale_layout", "row-major"},
    {"b_scale_layout", "row-major"}, {"bias", "false"}};

static enum fp8check_status run(void* context, const struct fp8check_call* call, char* message) {
  (void)context;
  if (strcmp(call->kernel, "blockscale") != 0) {
    snprintf(message, FP8CHECK_MESSAGE_BYTES, "the example runs only blockscale");
    return FP8CHECK_UNSUPPORTED;
  }
  for (size_t i = 0; i < sizeof kLimits / sizeof *kLimits; ++i) {
    if (strcmp(key(call, kLimits[i].key), kLimits[i].value) != 0) {
      snprintf(message, FP8CHECK_MESSAGE_BYTES, "the example needs %s=%s", kLimits[i].key,
               kLimits[i].value);
      return FP8CHECK_UNSUPPORTED;
    }
  }
  blockscale(call);
  return FP8CHECK_OK;
}

const struct fp8check_plugin* fp8check_plugin_v1(void) {
  static const struct fp8check_plugin plugin = {.name = "example", .run = run};
  return &plugin;
}
