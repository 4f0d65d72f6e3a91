/* A stand-in for compute-sanitizer. It knows which bytes a kernel may touch, and aborts on a call that the tool would refuse. */

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

typedef struct { size_t size; uintptr_t start; } Bytes;
typedef struct { uint16_t id, size; uint32_t reserved, usage, type; size_t bytes_size; Bytes *bytes; uint32_t category, name_type; void *name; } HeapDescription;
typedef struct { Bytes whole, usable; } Heap;
typedef struct { uint16_t id, size; uint32_t type; Heap *heap; size_t count, bytes_size; Bytes *bytes; void *handles; } NewRegions;
typedef struct { uint16_t id, size; uint32_t type; size_t count, address_size; uintptr_t *addresses; } OldRegions;
typedef struct { uint16_t version, size, module, id; size_t count; struct { size_t id, count; void **slots; } *segments; void *unused[2]; } Module;

static Heap heaps[64], *const END = heaps + 64;
static int has(Bytes bytes, uintptr_t address) { return address - bytes.start < bytes.size; }

static Heap *heap_at(uintptr_t address) {
    for (Heap *heap = heaps; heap < END; heap++) if (has(heap->whole, address)) return heap;
    return NULL;
}

/* -1 if the tool knows nothing of the address. */
int stand_in_may_touch(uintptr_t address) { return heap_at(address) ? has(heap_at(address)->usable, address) : -1; }

static void *new_domain(void) { return heaps; }
static void remove_heap(void *domain, Heap *heap) { assert(domain == heaps && !heap->usable.size), heap->whole.size = 0; }

static Heap *add_heap(void *domain, const HeapDescription *new) {
    assert(domain == heaps && new->id == 0x102 && new->size == sizeof *new && new->usage == 1 && new->type == 1);
    for (Heap *heap = heaps; heap < END; heap++) assert(!heap->whole.size || !(has(*new->bytes, heap->whole.start) || has(heap->whole, new->bytes->start)));
    Heap *vacant = heaps;
    while (vacant->whole.size) vacant++;
    return vacant->whole = *new->bytes, vacant;
}

static void add_regions(void *domain, const NewRegions *new) {
    assert(new->size == sizeof *new && new->count == 1 && has(new->heap->whole, new->bytes->start + new->bytes->size - 1));
    new->heap->usable = *new->bytes;
}

static void remove_regions(void *domain, const OldRegions *old) {
    assert(old->size == sizeof *old && old->count == 1 && stand_in_may_touch(*old->addresses) == 1);
    heap_at(*old->addresses)->usable.size = 0;
}

int InitializeInjectionNvtx2(const void *(*table_of)(uint32_t)) {
    const struct { size_t size; int (*slots_of)(int, void ****, unsigned *); } *callbacks = table_of(1);
    void ***slots;
    unsigned count;
    return callbacks->slots_of(5, &slots, &count) && count > 12 && (*slots[12] = new_domain);
}

int InitializeInjectionNvtxExtension(Module *module) {
    void **slots = module->segments->slots;
    slots[0] = add_heap, slots[1] = remove_heap, slots[3] = add_regions, slots[5] = remove_regions;
    return module->size == sizeof *module && module->module == 1;
}
