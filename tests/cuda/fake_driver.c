/* A libcuda.so.1 that prints what it is asked. Built against cuda.h, so each signature is the real one. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define SAY(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), CUDA_SUCCESS)

int parameter_sizes[16];

#undef cuGetProcAddress
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return CUDA_SUCCESS;
}
/* NVRTC looks for the driver's cache. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)(100L + device), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return SAY("context %ld", (long)context); }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 8 : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 166912 : 0;
    return CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)1, SAY("load %.3s", (char *)image + 1); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return *function = (CUfunction)7, SAY("function %s", name); }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    return *value = attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? 1024 : 512, CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? SAY("allow %d", value) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void **parameters, void **extra) {
    if (gx == 666) return CUDA_ERROR_ILLEGAL_ADDRESS;
    printf("launch %ld grid %u %u %u block %u %u %u shared %u stream %ld with", (long)function, gx, gy, gz, bx, by, bz, shared, (long)stream);
    for (int at = 0; parameter_sizes[at]; at++) {
        unsigned long value = 0;
        memcpy(&value, parameters[at], parameter_sizes[at]);
        printf(" %lx", value);
    }
    return SAY("%s", extra ? " and extra" : "");
}
