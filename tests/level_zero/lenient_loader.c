/* Stands in front of the Level Zero loader. In capture mode, Intel's driver does the work of these
 * two calls and then reports that nothing can be made resident. Every other symbol is found in the
 * real loader, which this library depends on. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

static unsigned forgive(unsigned result) { return result == 0x78000001 ? 0 : result; }

unsigned zeContextMakeMemoryResident(void *context, void *device, void *start, size_t size) {
    __typeof__(zeContextMakeMemoryResident) *real = dlsym(RTLD_NEXT, __func__);
    return forgive(real(context, device, start, size));
}

unsigned zeVirtualMemMap(void *context, void *start, size_t size, void *memory, size_t offset, unsigned access) {
    __typeof__(zeVirtualMemMap) *real = dlsym(RTLD_NEXT, __func__);
    return forgive(real(context, start, size, memory, offset, access));
}
