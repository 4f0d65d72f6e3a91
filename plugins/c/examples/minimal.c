// cc minimal.c $(pkg-config --cflags --libs subpool)

#include <stdio.h>
#include <string.h>

#include <subpool.h>

int main(void) {
    subpool_context *context = NULL;
    subpool_provider *host = NULL;
    subpool_manager *manager = NULL;
    void *ptr = NULL;

    int failed = subpool_context_create(NULL, &context) || subpool_provider_host(&host);
    subpool_manager_desc desc = {.struct_size = sizeof desc, .provider = host, .max_size = 1 << 30};
    subpool_key key = {.memory_type = SUBPOOL_MEMORY_HOST};
    failed = failed || subpool_manager_create(context, &desc, &manager) ||
             subpool_allocate(manager, key, 4096, 64, NULL, &ptr);
    if (!failed) {
        memset(ptr, 1, 4096);
        failed = subpool_free(context, ptr, NULL);
    }
    if (failed) fprintf(stderr, "%s\n", subpool_last_error());

    subpool_manager_destroy(manager);
    subpool_provider_destroy(host);
    subpool_context_destroy(context);
    return failed;
}
