// The calls that benches/sweep times through the C library, and its plain copy. rust_side.rs has
// the same functions. Each returns NULL, or why it failed.
#include <rewarm.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call) \
    if ((call) != REWARM_OK) return rewarm_error_message()

enum { KEY_BYTES = 32, COPY_BYTES = 64 << 10 };

typedef struct {
    rewarm_store *store;
    rewarm_namespace *kv;
} side;

// `Work` in benches/sweep/work.py.
typedef struct {
    const char *keys;
    char *memory;
    size_t count, batch, block_bytes, fragments;
} work;

static size_t least(size_t one, size_t other) { return one < other ? one : other; }

static rewarm_fragment fragment(const work *it, size_t block, size_t layer) {
    size_t bytes = it->block_bytes / it->fragments;
    return (rewarm_fragment){it->memory + (layer * it->count + block) * bytes, bytes};
}

static void list_keys(const work *it, size_t first, size_t count, rewarm_key *keys) {
    for (size_t at = 0; at < count; at++)
        keys[at] = (rewarm_key){it->keys + (first + at) * KEY_BYTES, KEY_BYTES};
}

const char *side_open(const char *dir, const char *dram, const char *disk, const char *dtype,
                      side **opened) {
    side *it = *opened = calloc(1, sizeof *it);
    rewarm_pair settings[] = {{"dir", dir}, {"dram", dram}, {"disk", disk}};
    TRY(rewarm_store_open(settings, 3, &it->store));
    TRY(rewarm_namespace_open(it->store, "bench", dtype, NULL, 0, &it->kv));
    return NULL;
}

const char *side_flush(side *it) {
    TRY(rewarm_store_flush(it->store));
    return NULL;
}

const char *side_close(side *it) {
    rewarm_namespace_free(it->kv);
    rewarm_store_free(it->store);
    free(it);
    return NULL;
}

const char *side_transfer(side *it, const work *job, bool is_put) {
    rewarm_key keys[job->batch];
    bool hits[job->batch];
    rewarm_fragment *fragments = malloc(job->batch * job->fragments * sizeof *fragments);
    const char *failure = NULL;
    for (size_t first = 0; first < job->count && !failure; first += job->batch) {
        size_t count = least(job->batch, job->count - first);
        list_keys(job, first, count, keys);
        for (size_t at = 0; at < count; at++)
            for (size_t layer = 0; layer < job->fragments; layer++)
                fragments[at * job->fragments + layer] = fragment(job, first + at, layer);
        rewarm_batch batch = {.struct_bytes = sizeof batch, .keys = keys, .key_count = count,
                              .fragments = fragments, .fragment_count = count * job->fragments};
        if ((is_put ? rewarm_put(it->kv, &batch) : rewarm_get(it->kv, &batch, hits)) != REWARM_OK)
            failure = rewarm_error_message();
        else if (!is_put && memchr(hits, false, count))
            failure = "a block missed";
    }
    free(fragments);
    return failure;
}

const char *side_prefix(side *it, const work *job) {
    rewarm_key keys[job->batch];
    for (size_t first = 0; first < job->count; first += job->batch) {
        size_t count = least(job->batch, job->count - first), present;
        list_keys(job, first, count, keys);
        TRY(rewarm_prefix(it->kv, keys, count, &present));
        if (present != count) return "a key is absent";
    }
    return NULL;
}

// Loads a model's tensors one after another into `out`.
const char *side_load(side *it, const char *location, char *out) {
    rewarm_model *model;
    rewarm_plan plan = {.struct_bytes = sizeof plan};
    TRY(rewarm_model_open(it->store, &(rewarm_source){sizeof(rewarm_source), location, NULL}, &model));
    TRY(rewarm_model_tensor_count(model, &plan.tensor_count));
    rewarm_fragment *destinations = malloc(plan.tensor_count * sizeof *destinations);
    for (size_t at = 0; at < plan.tensor_count; at++) {
        const rewarm_tensor *tensor;
        TRY(rewarm_model_tensor(model, at, &tensor));
        destinations[at] = (rewarm_fragment){out, tensor->bytes};
        out += tensor->bytes;
    }
    TRY(rewarm_model_load(model, &plan, destinations));
    free(destinations);
    rewarm_model_free(model);
    return NULL;
}

// Gathers the fragments into `packed`, or scatters them from it. Pieces of 64 KiB copy fastest.
void plain_copy(const work *job, char *packed, bool gathers) {
    for (size_t block = 0; block < job->count; block++)
        for (size_t layer = 0; layer < job->fragments; layer++) {
            rewarm_fragment part = fragment(job, block, layer);
            for (size_t at = 0; at < part.bytes; at += COPY_BYTES) {
                char *loose = (char *)part.address + at;
                size_t bytes = least(COPY_BYTES, part.bytes - at);
                memcpy(gathers ? packed : loose, gathers ? loose : packed, bytes);
                packed += bytes;
            }
        }
}
