// Linked into every kernel's library.

#include "../include/kernellab/runtime.h"

extern "C" {
// Every `extern __shared__` array is given this name. Thread-local, like all shared memory: an OS thread runs one block.
// The room to spare keeps an overrun from landing in a static array.
__attribute__((aligned(KERNELLAB_SHARED_ALIGNMENT))) __thread char kernellab_dynamic_shared[kernellab::MaxSharedBytes + 32768];

__attribute__((visibility("default"))) char* kernellab_find_dynamic_shared() { return kernellab_dynamic_shared; }
}
