/* A stand-in for compute-sanitizer. It knows which bytes a kernel may touch, and aborts on a call that the tool would refuse. */

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

typedef struct { size_t size; uintptr_t start; } Bytes;
typedef struct { uint16_t id, size; uint32_t reserved, usage, type; size_t bytes_size; Bytes *bytes; uint32_t category, name_type; void *name; } HeapDescription;
typedef struct { Bytes whole, regions[16]; } Heap;
typedef struct { uint16_t id, size; uint32_t type; Heap *heap; size_t count, bytes_size; Bytes *bytes; void *handles; } NewRegions;
typedef struct { uint16_t id, size; uint32_t type; size_t count, address_size; uintptr_t *addresses; } OldRegions;
typedef struct { uint16_t version, size, module, id; size_t count; struct { size_t id, count; void **slots; } *segments; void *unused[2]; } Module;

static Heap heaps[64], *const END = heaps + 64;
static int has(Bytes bytes, uintptr_t address) { return address - bytes.start < bytes.size; }

static Heap *heap_at(uintptr_t address) {
    for (Heap *heap = heaps; heap < END; heap++) if (has(heap->whole, address)) return heap;
    return NULL;
}

static Bytes *region_at(uintptr_t address) {
    Heap *heap = heap_at(address);
    for (int index = 0; heap && index < 16; index++) if (has(heap->regions[index], address)) return &heap->regions[index];
    return NULL;
}

/* -1 if the tool knows nothing of the address. */
int stand_in_may_touch(uintptr_t address) { return heap_at(address) ? !!region_at(address) : -1; }

static void *new_domain(void) { return heaps; }

/* The driver's stand-in. */
size_t stand_in_allocation_size(uintptr_t start);

static Heap *add_heap(void *domain, const HeapDescription *new) {
    assert(domain == heaps && new->id == 0x102 && new->size == sizeof *new && new->usage == 1 && new->type == 1);
    assert(!heap_at(new->bytes->start) && new->bytes->size == stand_in_allocation_size(new->bytes->start));
    Heap *vacant = heaps;
    while (vacant->whole.size) vacant++;
    return vacant->whole = *new->bytes, vacant;
}

static void add_regions(void *domain, const NewRegions *new) {
    uintptr_t first = new->bytes->start, last = first + new->bytes->size - 1;
    assert(new->size == sizeof *new && new->count == 1 && heap_at(first) == new->heap && heap_at(last) == new->heap);
    assert(!region_at(first) && !region_at(last));
    Bytes *vacant = new->heap->regions;
    while (vacant->size) vacant++;
    *vacant = *new->bytes;
}

static void remove_regions(void *domain, const OldRegions *old) {
    assert(old->size == sizeof *old && old->count == 1 && region_at(*old->addresses)->start == *old->addresses);
    region_at(*old->addresses)->size = 0;
}

int InitializeInjectionNvtx2(const void *(*table_of)(uint32_t)) {
    const struct { size_t size; int (*slots_of)(int, void ****, unsigned *); } *callbacks = table_of(1);
    void ***slots;
    unsigned count;
    return callbacks->slots_of(5, &slots, &count) && count > 12 && (*slots[12] = new_domain);
}

int InitializeInjectionNvtxExtension(Module *module) {
    void **slots = module->segments->slots;
    slots[0] = add_heap, slots[3] = add_regions, slots[5] = remove_regions;
    return module->size == sizeof *module && module->module == 1;
}
