// A work-stealing thread pool. Threads claim one task at a time, so a thread that loses its core
// delays only that task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace kvrelay {

// Lets workers on one machine split its cores while several are busy. `stamps` is shared memory
// with a word for each worker: when it last began an op, or 0 while it is idle.
class CoreShare {
 public:
  CoreShare() = default;
  CoreShare(uint64_t* stamps, int workers, int slot);
  // Marks this worker busy and returns its part of `cores`.
  int claim(int cores);
  void release();

 private:
  std::atomic<uint64_t>* stamps_ = nullptr;
  int workers_ = 0, slot_ = 0;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  int size() const { return size_; }

  // Calls `body(task, thread)` for each task on up to `threads` threads, the caller among them.
  // Each thread starts on its own range of tasks, and then steals from the far end of the others'.
  template <class Body>
  void run(int tasks, int threads, const Body& body) {
    const Call call = [](const void* target, int task, int thread) {
      (*static_cast<const Body*>(target))(task, thread);
    };
    run(tasks, threads, call, &body);
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(64) TaskRange {
    // The next task is in the low 32 bits, and the range's end in the high 32.
    std::atomic<uint64_t> bounds{0};
  };

  void run(int tasks, int threads, Call call, const void* body);
  void work(int thread);
  int claim_task(int owner, bool from_front);
  void help(int thread);

  const int size_;
  std::unique_ptr<TaskRange[]> ranges_;
  // `call_` and `body_` need no lock. A thread reads them only after it has claimed a task, and
  // `run` cannot return until that task is done.
  Call call_ = nullptr;
  const void* body_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> job_{0};
  std::atomic<int> wanted_{1};
  std::atomic<int> first_asleep_;
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
};

}  // namespace kvrelay
