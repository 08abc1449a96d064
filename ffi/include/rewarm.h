// rewarm: tiered storage for LLM KV blocks and model weights. Exact bytes, or a miss.
// SPDX-License-Identifier: Apache-2.0
//
// A function that can fail returns a rewarm_status, and rewarm_error_message() says why. A pointer
// may be NULL only where that is said, or where its count is 0. A handle or a string that a
// function returns through a pointer is NULL after a failure. Text is UTF-8, and ends with a NUL.
// No argument is kept after a call has returned, unless its "Ownership" says so. Handles may be
// freed in any order. A child of fork() must open a store of its own.

#ifndef REWARM_H
#define REWARM_H

// Generated from ffi/src by `make header`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a call ended. A missing or damaged block is a miss, not an error. Later versions may add
// errors, so compare with REWARM_OK.
typedef enum {
    // It worked.
    REWARM_OK = 0,
    // An argument or a setting is wrong. Nothing stored was changed: fix the call.
    REWARM_INVALID_ARGUMENT = 1,
    // A newer rewarm wrote the store, which was left untouched: upgrade.
    REWARM_NEWER_FORMAT = 2,
    // A disk, the remote or a model's source failed: fix it, or go on uncached.
    REWARM_STORAGE_ERROR = 3,
    // A GPU or its driver failed the transfer. The store stays usable.
    REWARM_DEVICE_ERROR = 4,
    // A tier made no progress: try again later.
    REWARM_TIMEOUT = 5,
    // The store was closed, or was opened before fork(): open it again.
    REWARM_CLOSED = 6,
    // A fault in rewarm itself: please report it.
    REWARM_INTERNAL_ERROR = 7,
} rewarm_status;

// Where a block lies.
typedef enum {
    // Nowhere that is known.
    REWARM_TIER_NONE = 0,
    // GPU memory.
    REWARM_TIER_HBM = 1,
    // Host memory.
    REWARM_TIER_DRAM = 2,
    // A local drive.
    REWARM_TIER_DISK = 3,
    // The store that hosts share.
    REWARM_TIER_REMOTE = 4,
} rewarm_tier;

// A load under way, which goes as far as it has been given destinations.
typedef struct rewarm_load rewarm_load;

// The version of a model that its source held when it was opened. While it is open, nothing else
// evicts it from the disk tier.
typedef struct rewarm_model rewarm_model;

// One model's blocks.
typedef struct rewarm_namespace rewarm_namespace;

// An open store. Any number of threads and processes may use one directory at once.
typedef struct rewarm_store rewarm_store;

// A put, get, lookup or prefetch under way. Once it has ended, nothing touches your memory.
typedef struct rewarm_transfer rewarm_transfer;

// A name and its value.
typedef struct {
    // Such as "dram".
    const char *name;
    // As people type it, such as "4GiB".
    const char *value;
} rewarm_pair;

// A key names its block's content: putting one that is present keeps the first value.
typedef struct {
    // Any bytes.
    const void *data;
    // From 1 to 1,024.
    size_t bytes;
} rewarm_key;

// A range of memory, on the host or a GPU.
typedef struct {
    // Its first byte. A put only reads it.
    void *address;
    // Its length.
    size_t bytes;
} rewarm_fragment;

// The blocks of a put or a get. Zero it, then set `struct_bytes` and what you need.
typedef struct {
    // sizeof(rewarm_batch), so that later versions can add fields.
    size_t struct_bytes;
    // One key a block, in prefix order.
    const rewarm_key *keys;
    // The length of `keys`.
    size_t key_count;
    // The first block's fragments, then the second's, and so on. A block has 1 byte to 1 GiB.
    const rewarm_fragment *fragments;
    // The length of `fragments`.
    size_t fragment_count;
    // How many fragments each block has, or NULL if all have as many.
    const size_t *fragments_per_key;
    // The keys of the chain before these, so that its head stays warm and the remote can find it.
    const rewarm_key *after;
    // The length of `after`.
    size_t after_count;
    // 1 if the fragments lie on a GPU, 0 if on the host.
    uint32_t on_gpu;
    // That GPU's ordinal.
    uint32_t gpu;
    // The cudaStream_t or hipStream_t whose queued work comes first. NULL is the default stream.
    // It must outlive the transfer.
    void *stream;
} rewarm_batch;

// A checkpoint in safetensors files. Zero it, then set `struct_bytes` and what you need.
typedef struct {
    // sizeof(rewarm_source), so that later versions can add fields.
    size_t struct_bytes;
    // A file, a folder, a Hugging Face model id, or an s3://, gs:// or az:// URL.
    const char *location;
    // A Hugging Face branch, tag or commit, or NULL for "main".
    const char *revision;
} rewarm_source;

// A tensor's description. Only the library makes one, and later versions may add fields.
typedef struct {
    // Its name in the checkpoint.
    const char *name;
    // Its element type as safetensors spells it, such as "BF16".
    const char *dtype;
    // Its extent along each axis.
    const size_t *shape;
    // The length of `shape`, which is 0 for a scalar.
    size_t axis_count;
    // The memory that it takes.
    size_t bytes;
} rewarm_tensor;

// What to load, and where to. Zero it, then set `struct_bytes` and what you need.
typedef struct {
    // sizeof(rewarm_plan), so that later versions can add fields.
    size_t struct_bytes;
    // Indexes in rising order, or NULL for the first `tensor_count`. No other tensor is read.
    const size_t *tensors;
    // How many tensors to load.
    size_t tensor_count;
    // 1 if the destinations lie on a GPU, 0 if on the host.
    uint32_t on_gpu;
    // That GPU's ordinal.
    uint32_t gpu;
    // The stream whose queued work comes first. It must outlive the load, and not be per-thread.
    void *stream;
    // 1 to hash on the way what rewarm_model_digest would otherwise have to read again.
    uint64_t hashes;
} rewarm_plan;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
//
// Ownership: the library's, for ever. Threads: any.
const char *rewarm_version(void);

// Why this thread's last failed call failed, or "" if none has. It is never NULL.
//
// Ownership: the library's, until this thread's next failure. Threads: each has its own.
const char *rewarm_error_message(void);

// Opens a store, making it if need be. The settings have the names that they have in Python, such
// as "dir", "dram", "disk" and "remote", and each "dir" adds a drive. Those left out come from
// REWARM_* variables, then from defaults. Warnings go to standard error: see REWARM_LOG.
//
// Ownership: free `*store` with rewarm_store_free. Threads: any.
rewarm_status rewarm_store_open(const rewarm_pair *settings,
                                size_t setting_count,
                                rewarm_store **store);

// Waits until all that was put is durable on disk, and on the remote. Fails if any was lost.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_store_flush(const rewarm_store *store);

// Flushes, and frees the store's threads and memory. Later calls on it and its namespaces return
// REWARM_CLOSED. This one may be repeated.
//
// Ownership: every handle must still be freed. Threads: any, also beside other calls.
rewarm_status rewarm_store_close(const rewarm_store *store);

// Frees a handle, or does nothing with NULL. A store that is still open closes once its
// namespaces, models and loads are freed too, and then only logs a failed flush.
//
// Ownership: takes `store`. Threads: any, once no other call is using `store`.
void rewarm_store_free(rewarm_store *store);

// Each tier's fill and this process's counters, as a JSON object. Later versions add fields.
//
// Ownership: free `*json` with rewarm_string_free. Threads: any.
rewarm_status rewarm_store_stats(const rewarm_store *store, char **json);

// Sets `values[i]` to the integer that rewarm_store_stats has under `names[i]`, such as "misses"
// or "disk.used_bytes". A name that it lacks is an error, as is "remote.hits" with no remote.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_store_counters(const rewarm_store *store,
                                    const char *const *names,
                                    size_t count,
                                    uint64_t *values);

// What each namespace holds, as a JSON array. With a remote, this lists that too.
//
// Ownership: free `*json` with rewarm_string_free. Threads: any.
rewarm_status rewarm_store_namespaces(const rewarm_store *store, char **json);

// Frees a string that the library has returned, unchanged, or does nothing with NULL.
//
// Ownership: takes `string`. Threads: any.
void rewarm_string_free(char *string);

// Opens the keys called `name`, which must tell apart all that changes a block's bytes: the
// weights, the layout and the rank. `dtype`, such as "bfloat16", steers the codec; with NULL,
// blocks are not compressed. `rewarm ls` shows the pairs in `info`.
//
// Ownership: free `*kv` with rewarm_namespace_free. Threads: any.
rewarm_status rewarm_namespace_open(const rewarm_store *store,
                                    const char *name,
                                    const char *dtype,
                                    const rewarm_pair *info,
                                    size_t info_count,
                                    rewarm_namespace **kv);

// Frees a handle, or does nothing with NULL. The blocks stay.
//
// Ownership: takes `kv`. Threads: any, once no other call is using `kv`.
void rewarm_namespace_free(rewarm_namespace *kv);

// Stores blocks. When it returns, other processes see them. It waits when the disk is behind.
//
// Ownership: the fragments may be reused when it returns. Threads: any.
rewarm_status rewarm_put(const rewarm_namespace *kv, const rewarm_batch *batch);

// Fills blocks, and sets `hits[i]` for each key. A miss leaves its block's bytes unspecified.
//
// Ownership: nothing touches the fragments once it returns, on a GPU too. Threads: any.
rewarm_status rewarm_get(const rewarm_namespace *kv, const rewarm_batch *batch, bool *hits);

// Starts a put, and returns at once. With a DRAM tier, the transfer ends without waiting for the
// disk. Its results say which blocks were accepted.
//
// Ownership: the batch and its arrays are copied. The fragments' memory is borrowed until the
// transfer has ended or is freed. Free `*transfer` with rewarm_transfer_free. Threads: any.
rewarm_status rewarm_start_put(const rewarm_namespace *kv,
                               const rewarm_batch *batch,
                               rewarm_transfer **transfer);

// Starts a get, and returns at once. The transfer's results say which keys hit.
//
// Ownership: as for rewarm_start_put. Threads: any.
rewarm_status rewarm_start_get(const rewarm_namespace *kv,
                               const rewarm_batch *batch,
                               rewarm_transfer **transfer);

// Counts the leading keys that are present in any tier. It is a hint: a get may still miss. With a
// remote, it waits up to three seconds for that one's answer.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_prefix(const rewarm_namespace *kv,
                            const rewarm_key *keys,
                            size_t key_count,
                            size_t *present);

// Moves as much of a chain into DRAM as fits, and waits for that.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_prefetch(const rewarm_namespace *kv, const rewarm_key *keys, size_t key_count);

// Sets `tiers[i]` to the fastest tier of each key. It is a hint, and asks no remote.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_locate(const rewarm_namespace *kv,
                            const rewarm_key *keys,
                            size_t key_count,
                            rewarm_tier *tiers);

// Counts a use of a chain, for eviction, without reading it.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_touch(const rewarm_namespace *kv, const rewarm_key *keys, size_t key_count);

// Starts what rewarm_prefix does, and returns at once. The transfer's results say which keys are
// present, so the prefix ends at the first that is false.
//
// Ownership: the keys are copied. Free `*transfer` with rewarm_transfer_free. Threads: any.
rewarm_status rewarm_start_lookup(const rewarm_namespace *kv,
                                  const rewarm_key *keys,
                                  size_t key_count,
                                  rewarm_transfer **transfer);

// Starts a prefetch, and returns at once. The transfer's results say which blocks it moved. If
// `transfer` is NULL, the prefetch runs to its end by itself.
//
// Ownership: the keys are copied. Free `*transfer` with rewarm_transfer_free. Threads: any.
rewarm_status rewarm_start_prefetch(const rewarm_namespace *kv,
                                    const rewarm_key *keys,
                                    size_t key_count,
                                    rewarm_transfer **transfer);

// Starts moving the most recently used blocks into DRAM, until that is half full. Call it as the
// engine starts, so that its first requests need not wait for the disk.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_start_warming(const rewarm_namespace *kv);

// A descriptor for poll or epoll. It becomes readable when the transfer has ended or has stalled,
// and rewarm_transfer_wait then waits at most for a copy that has begun.
//
// Ownership: the transfer's, which closes it. Do not read it or close it. Threads: any.
rewarm_status rewarm_transfer_descriptor(const rewarm_transfer *transfer, int *descriptor);

// Waits at most `timeout_ms` for the end, well or badly, and says whether it has come. 0 only
// looks, and a negative timeout has no limit.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_transfer_poll(const rewarm_transfer *transfer,
                                   int timeout_ms,
                                   bool *has_ended);

// Waits for the end, and returns the transfer's status. `count` is its number of keys, to get a
// result for each, or 0 to get none. It may be repeated.
//
// Ownership: the transfer must still be freed. Threads: any.
rewarm_status rewarm_transfer_wait(const rewarm_transfer *transfer, bool *results, size_t count);

// Frees a transfer, or does nothing with NULL. One that has not ended is cancelled: this waits
// only for a copy that has begun, and then nothing touches your memory.
//
// Ownership: takes `transfer`. Threads: any, once no other call is using `transfer`.
void rewarm_transfer_free(rewarm_transfer *transfer);

// Asks the source what it holds now, and reads the headers of its files.
//
// Ownership: free `*model` with rewarm_model_free. Threads: any.
rewarm_status rewarm_model_open(const rewarm_store *store,
                                const rewarm_source *source,
                                rewarm_model **model);

// Counts its tensors. They are numbered from 0, file by file in the order of their bytes.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_model_tensor_count(const rewarm_model *model, size_t *count);

// Describes a tensor.
//
// Ownership: `*tensor` is the model's, and lasts until that is freed. Threads: any.
rewarm_status rewarm_model_tensor(const rewarm_model *model,
                                  size_t index,
                                  const rewarm_tensor **tensor);

// Finds a tensor's index by its name. A name that the model lacks is an error.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_model_find(const rewarm_model *model, const char *name, size_t *index);

// A hash of the tensors' names, types and bytes, whatever files hold them: put it in the name of
// the model's namespace. It reads only the tensors that no load on this host has hashed.
//
// Ownership: free `*digest` with rewarm_string_free. Threads: any.
rewarm_status rewarm_model_digest(const rewarm_model *model, char **digest);

// Frees a model, or does nothing with NULL. Its loads go on.
//
// Ownership: takes `model`. Threads: any, once no other call is using `model`.
void rewarm_model_free(rewarm_model *model);

// Fills `destinations[i]` with the plan's tensor `i`, through the store's tiers. Each must have
// its tensor's size. The bytes are exact, or the load fails.
//
// Ownership: nothing touches the destinations once it returns. Threads: any.
rewarm_status rewarm_model_load(const rewarm_model *model,
                                const rewarm_plan *plan,
                                const rewarm_fragment *destinations);

// Starts a load, for an engine that uses tensors as they come, or has room for few at a time.
//
// Ownership: the plan is copied. Free `*load` with rewarm_load_free. Threads: any.
rewarm_status rewarm_model_start_load(const rewarm_model *model,
                                      const rewarm_plan *plan,
                                      rewarm_load **load);

// Says how many of the plan's tensors must have destinations before a wait for the first `count`.
// That keeps every thread busy, and is at most 512 MiB and one tensor further.
//
// Ownership: nothing changes hands. Threads: any.
rewarm_status rewarm_load_horizon(const rewarm_load *load, size_t count, size_t *horizon);

// Gives the plan's next tensor its destination, which must have the tensor's size.
//
// Ownership: the memory is borrowed until the tensor is ready or the load is freed. Threads: any.
rewarm_status rewarm_load_supply(const rewarm_load *load, void *address, size_t bytes);

// Waits at most `timeout_ms` for the plan's first `count` tensors, and says whether they are
// ready. 0 only looks, and a negative timeout has no limit. One wait gets the error that ended a
// load, and later ones get REWARM_CLOSED.
//
// Ownership: those that are ready are yours again. After a failure, free the load before you reuse
// the others. Threads: any.
rewarm_status rewarm_load_wait(const rewarm_load *load,
                               size_t count,
                               int timeout_ms,
                               bool *are_ready);

// The bytes that have come so far from the cache, the remote tier and the source, as JSON.
//
// Ownership: free `*json` with rewarm_string_free. Threads: any.
rewarm_status rewarm_load_traffic(const rewarm_load *load, char **json);

// Stops a load and frees it, or does nothing with NULL. Then nothing touches the destinations.
//
// Ownership: takes `load`. Threads: any, once no other call is using `load`.
void rewarm_load_free(rewarm_load *load);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* REWARM_H */
