// Streams and events. One thread runs the steps: each stream's in order, but the streams at random.
#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "machine.h"

using namespace machine;

namespace {
struct Scheduler {
    std::mutex lock;
    std::condition_variable queued;
    std::vector<Stream*> streams;

    Scheduler() {
        for (int gpu = 0; gpu < GPU_COUNT; gpu++) streams.push_back(new Stream{gpu, {}});
        std::thread([this] { run(); }).detach();
    }

    void run() {
        std::mt19937 random(setting("seed"));
        std::unique_lock guard(lock);
        for (;;) {
            std::vector<Stream*> busy;
            for (Stream* stream : streams)
                if (!stream->steps.empty()) busy.push_back(stream);
            if (busy.empty()) {
                queued.wait(guard);
                continue;
            }
            Stream* stream = busy[random() % busy.size()];
            // A hung GPU runs only the stream that the test names.
            if (long spared = setting("hang_all_but"); spared && spared != (long)stream) {
                guard.unlock();
                std::this_thread::sleep_for(std::chrono::milliseconds(1));
                guard.lock();
                continue;
            }
            Step& step = stream->steps.front();
            guard.unlock();
            if (random() % 8 == 0)
                std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
            current_gpu() = stream->gpu;
            bool over = step();
            guard.lock();
            if (over) stream->steps.pop_front();
        }
    }
};

Scheduler& scheduler() {
    static Scheduler& one = *new Scheduler;
    return one;
}

Stream* or_default(Stream* stream) {
    std::lock_guard guard(scheduler().lock);
    return stream ? stream : scheduler().streams[current_gpu()];
}

bool is_set(const std::shared_ptr<bool>& flag) {
    std::lock_guard guard(scheduler().lock);
    return *flag;
}
}  // namespace

int& machine::current_gpu() {
#ifdef __HIP_PLATFORM_AMD__
    thread_local int gpu = 0;
#else
    thread_local int gpu = -1;
#endif
    return gpu;
}

Stream* machine::create_stream() {
    std::lock_guard guard(scheduler().lock);
    return scheduler().streams.emplace_back(new Stream{current_gpu(), {}});
}

int machine::enqueue(Stream* stream, Step step) {
    stream = or_default(stream);
    if (stream->gpu != current_gpu()) return BAD_HANDLE;
    std::lock_guard guard(scheduler().lock);
    stream->steps.push_back(std::move(step));
    scheduler().queued.notify_one();
    return OK;
}

int machine::query(Stream* stream) {
    stream = or_default(stream);
    std::lock_guard guard(scheduler().lock);
    return stream->steps.empty() ? OK : NOT_READY;
}

int machine::record(Event* event, Stream* stream) {
    if (event->gpu != current_gpu()) return BAD_HANDLE;
    auto reached = std::make_shared<bool>(false);
    int status = enqueue(stream, [reached] {
        std::lock_guard guard(scheduler().lock);
        return *reached = true;
    });
    if (status == OK) event->reached = reached;
    return status;
}

int machine::wait_for(Stream* stream, Event* event) {
    return enqueue(stream, [reached = event->reached] { return is_set(reached); });
}

int machine::query(Event* event) { return is_set(event->reached) ? OK : NOT_READY; }

long machine::queued_steps() {
    std::lock_guard guard(scheduler().lock);
    long steps = 0;
    for (Stream* stream : scheduler().streams) steps += stream->steps.size();
    return steps;
}
