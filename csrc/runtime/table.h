/* A hash table from numbers to pointers, with linear probing. All of it runs under the lock. */
#ifndef ALLOCATOR_TABLE_H
#define ALLOCATOR_TABLE_H

#include "platform.h"

/* It starts zeroed, and is at most half full. */
typedef struct {
    struct TableSlot *slots;
    size_t capacity, count;
} Table;

/* The key must be new. False if the host is out of memory. */
bool table_add(Table *, uint64_t key, void *value);

/* Both return NULL unless the key is there. */
void *table_find(const Table *, uint64_t key);
void *table_remove(Table *, uint64_t key);

#endif
