#include "table.h"

typedef struct TableSlot {
    uint64_t key;
    void *value; /* NULL if the slot is empty */
} Slot;

static inline size_t home_of(const Table *table, uint64_t key)
{
    return key * UINT64_C(0x9e3779b97f4a7c15) >> (__builtin_clzl(table->capacity) + 1);
}

/* The key's slot, or the empty one where it would go. */
static inline Slot *slot_of(const Table *table, uint64_t key)
{
    size_t i = home_of(table, key);

    while (table->slots[i].value && table->slots[i].key != key)
        i = (i + 1) & (table->capacity - 1);
    return &table->slots[i];
}

static __attribute__((noinline)) bool double_slots(Table *table)
{
    size_t capacity = table->capacity ? 2 * table->capacity : 64;
    Table larger = {host_allocate(capacity, sizeof(Slot)), capacity, table->count};

    if (!larger.slots)
        return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].value)
            *slot_of(&larger, table->slots[i].key) = table->slots[i];
    host_free(table->slots);
    *table = larger;
    return true;
}

bool table_add(Table *table, uint64_t key, void *value)
{
    if (UNLIKELY(2 * table->count == table->capacity) && !double_slots(table))
        return false;
    *slot_of(table, key) = (Slot){key, value};
    table->count++;
    return true;
}

void *table_find(const Table *table, uint64_t key)
{
    return table->count ? slot_of(table, key)->value : NULL;
}

void *table_remove(Table *table, uint64_t key)
{
    Slot *slots = table->slots, *found = table->count ? slot_of(table, key) : NULL;
    void *value = found ? found->value : NULL;

    if (!value)
        return NULL;
    /* Later entries move back, so that no search stops short at the gap. */
    size_t mask = table->capacity - 1, gap = found - slots;
    for (size_t i = (gap + 1) & mask; slots[i].value; i = (i + 1) & mask) {
        if (((i - home_of(table, slots[i].key)) & mask) >= ((i - gap) & mask)) {
            slots[gap] = slots[i];
            gap = i;
        }
    }
    slots[gap].value = NULL;
    table->count--;
    return value;
}
