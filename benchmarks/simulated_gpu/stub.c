/* A stub of the CUDA runtime, the driver and cuBLAS. It reports H100s, backed by host memory, whose kernels do nothing.
 *
 * It is loaded before torch, so the dynamic linker finds these functions first. Arguments that a function ignores are
 * left undeclared, which the x86-64 and AArch64 calling conventions allow.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

#define CUDART_VERSION 13020

/* runtime.py reads and sets these. */
long simulated_capacity = 81559L << 20;
long simulated_device_count = 8;
long simulated_driver_version = CUDART_VERSION;
long simulated_without_values;
long simulated_launches;
long simulated_stray_launches;
void (*simulated_on_wait)(void);

/* numerics.py sets `checking` while it runs an operation only for its argument checks and allocations. It computes the
 * values on the CPU afterwards. */
static __thread int checking, current_device, last_error;

void simulated_set_checking(int on) { checking = on; }

static int skips_values(void) { return checking || simulated_without_values; }

/* Memory */

#define MAX_BLOCKS (1 << 16)

static struct block {
  char *start;
  size_t size;
  int on_host;
} blocks[MAX_BLOCKS];
static int block_count;
static long device_bytes;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int track(char *start, size_t size, int on_host) {
  pthread_mutex_lock(&blocks_lock);
  if (block_count == MAX_BLOCKS) abort();
  blocks[block_count++] = (struct block){start, size, on_host};
  if (!on_host) device_bytes += size;
  pthread_mutex_unlock(&blocks_lock);
  return cudaSuccess;
}

static int untrack(void *start, int unmap) {
  pthread_mutex_lock(&blocks_lock);
  for (int n = 0; n < block_count; n++) {
    if (blocks[n].start != start) continue;
    if (!blocks[n].on_host) device_bytes -= blocks[n].size;
    if (unmap) munmap(start, blocks[n].size + 1);
    blocks[n] = blocks[--block_count];
    break;
  }
  pthread_mutex_unlock(&blocks_lock);
  return cudaSuccess;
}

static int allocate(void **start, size_t size, int on_host) {
  if (!on_host && device_bytes + (long)size > simulated_capacity) return cudaErrorMemoryAllocation;
  /* Pages that are never touched cost nothing. The extra byte is there because mmap refuses a size of 0. */
  *start = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*start == MAP_FAILED) return cudaErrorMemoryAllocation;
  /* A forked loader process that touches device memory crashes, as it would on a real GPU. */
  if (!on_host) madvise(*start, size + 1, MADV_DONTFORK);
  return track(*start, size, on_host);
}

int cudaMalloc(void **start, size_t size) { return allocate(start, size, 0); }
int cudaHostAlloc(void **start, size_t size) { return allocate(start, size, 1); }
int cudaMallocHost(void **start, size_t size) { return allocate(start, size, 1); }
int cudaFree(void *start) { return untrack(start, 1); }
int cudaFreeHost(void *start) { return untrack(start, 1); }
int cudaHostRegister(void *start, size_t size) { return track(start, size, 1); }
int cudaHostUnregister(void *start) { return untrack(start, 0); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const char *pointer) {
  memset(attributes, 0, sizeof *attributes);
  attributes->device = current_device;
  attributes->devicePointer = attributes->hostPointer = (void *)pointer;
  pthread_mutex_lock(&blocks_lock);
  for (int n = 0; n < block_count; n++)
    if (blocks[n].start <= pointer && pointer < blocks[n].start + blocks[n].size)
      attributes->type = blocks[n].on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  pthread_mutex_unlock(&blocks_lock);
  return cudaSuccess;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = simulated_capacity - device_bytes;
  *total_bytes = simulated_capacity;
  return cudaSuccess;
}

/* Synchronization, copies and kernels */

static int wait_for_device(void) {
  if (simulated_on_wait) simulated_on_wait();
  return cudaSuccess;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size) {
  if (!skips_values()) memmove(to, from, size);
  return cudaSuccess;
}

int cudaMemcpy(void *to, const void *from, size_t size) {
  cudaMemcpyAsync(to, from, size);
  return wait_for_device();
}

int cudaMemsetAsync(void *to, int value, size_t size) {
  if (!skips_values()) memset(to, value, size);
  return cudaSuccess;
}

int cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size); }

static int launch(void) {
  simulated_launches++;
  /* A launch that bypassed numerics.py leaves its output uncomputed. Tests check that there are none. */
  if (!skips_values()) simulated_stray_launches++;
  return cudaSuccess;
}

/* Reject the launch configurations that a real device would reject. */
int __cudaPushCallConfiguration(struct uint3 grid, struct uint3 block) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || block.x * block.y * block.z > 1024)
    last_error = cudaErrorInvalidConfiguration;
  return cudaSuccess;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

#define WAITS(name) int name(void) { return wait_for_device(); }
WAITS(cudaDeviceSynchronize)
WAITS(cudaEventSynchronize)
WAITS(cudaStreamSynchronize)

#define LAUNCHES(name) int name(void) { return launch(); }
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemv_v2)

#define CREATES_HANDLE(name) int name(void **handle) { *handle = malloc(1); return 0; }
CREATES_HANDLE(__cudaGetKernel)
CREATES_HANDLE(cudaEventCreate)
CREATES_HANDLE(cudaEventCreateWithFlags)
CREATES_HANDLE(cudaStreamCreate)
CREATES_HANDLE(cudaStreamCreateWithFlags)
CREATES_HANDLE(cudaStreamCreateWithPriority)
CREATES_HANDLE(cublasCreate_v2)
CREATES_HANDLE(cublasLtMatmulDescCreate)
CREATES_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_HANDLE(cublasLtMatrixLayoutCreate)

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *count) {
  memset(results, 0, 96); /* sizeof(cublasLtMatmulHeuristicResult_t) */
  *count = 1;
  return 0;
}

/* The devices */

#define ANSWERS(name, value) int name(int *answer) { *answer = (value); return 0; }
ANSWERS(cuDriverGetVersion, simulated_driver_version)
ANSWERS(cudaDeviceCanAccessPeer, 0)
ANSWERS(cudaDriverGetVersion, simulated_driver_version)
ANSWERS(cudaGetDevice, current_device)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
ANSWERS(cudaRuntimeGetVersion, CUDART_VERSION)

#define ANSWERS_FOR_STREAM(name) int name(void *stream, int *answer) { *answer = 0; return 0; }
ANSWERS_FOR_STREAM(cudaStreamGetCaptureInfo)
ANSWERS_FOR_STREAM(cudaStreamGetPriority)
ANSWERS_FOR_STREAM(cudaStreamIsCapturing)

int cudaGetDeviceCount(int *count) {
  /* A driver supports every runtime of its own major version, but none of a later major version. */
  if (simulated_driver_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = simulated_device_count;
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

int cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  attributes->binaryVersion = attributes->ptxVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->sharedSizeBytes = 0;
  return cudaSuccess;
}

static const struct cudaDeviceProp H100 = {
    .name = "Simulated H100",
    .major = 9,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448,
    .sharedMemPerMultiprocessor = 233472,
    .l2CacheSize = 50 << 20,
};

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = H100;
  properties->totalGlobalMem = simulated_capacity;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = H100.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = H100.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = H100.multiProcessorCount; break;
    case cudaDevAttrMaxGridDimX: *value = H100.maxGridSize[0]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = H100.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = H100.sharedMemPerBlockOptin; break;
    default: *value = 1024;
  }
  return cudaSuccess;
}

/* The driver API. This library is built with the driver's soname, libcuda.so.1. */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return 0;
}

int cuCtxGetCurrent(void **context) {
  *context = (void *)1;
  return 0;
}

/* What Triton and Inductor call to load and launch the kernels that they compile. */

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }

int cuFuncGetAttribute(int *value, int attribute) {
  /* CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK and CU_FUNC_ATTRIBUTE_NUM_REGS. The others are sizes of memory. */
  *value = attribute == 0 ? H100.maxThreadsPerBlock : attribute == 4 ? 32 : 0;
  return 0;
}

/* They ask only for the device's address of a pointer, which is the pointer itself. */
int cuPointerGetAttribute(void **address, int attribute, void *pointer) {
  *address = pointer;
  return 0;
}

int cuGetErrorString(int error, const char **text) {
  *text = "an error of the simulated GPU";
  return 0;
}

ANSWERS_FOR_STREAM(cuStreamIsCapturing)
ANSWERS(cuCtxGetDevice, current_device)
ANSWERS(cuDeviceGetCount, simulated_device_count)
CREATES_HANDLE(cuDevicePrimaryCtxRetain)
CREATES_HANDLE(cuModuleGetFunction)
CREATES_HANDLE(cuModuleLoad)
CREATES_HANDLE(cuModuleLoadData)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)

static int not_supported(void) { return cudaErrorNotSupported; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = not_supported;
  if (status) *status = 0;
  return cudaSuccess;
}
