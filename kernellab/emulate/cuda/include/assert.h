// A failed assertion becomes a fault with its line, where the C library's would end the process.
#include_next <assert.h>

#if !defined(NDEBUG) && defined(KERNELLAB_INLINE)
#undef assert
#define assert(...) ((__VA_ARGS__) ? (void)0 : ::kernellab::fail_assertion(#__VA_ARGS__))
#endif
