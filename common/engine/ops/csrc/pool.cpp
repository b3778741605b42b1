#include "pool.h"

#include <algorithm>
#include <chrono>

namespace kvrelay {
namespace {

using Clock = std::chrono::steady_clock;

// Helper threads spin for longer than Python takes between two steps, so that they keep their cores
// while the worker is busy.
constexpr auto kSpinBeforeSleep = std::chrono::milliseconds(2);
// A worker whose stamp is older than this counts as idle, since it may have died or frozen.
constexpr uint64_t kStaleNanoseconds = 1'000'000'000;

// One turn of a spin loop. It yields now and then, since the awaited thread may need this core.
void relax(int& spins) {
  if (++spins % 64 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

CoreShare::CoreShare(uint64_t* stamps, int workers, int slot)
    : stamps_(reinterpret_cast<std::atomic<uint64_t>*>(stamps)), workers_(workers), slot_(slot) {}

int CoreShare::claim(int cores) {
  if (!stamps_) return cores;
  const uint64_t now = std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  stamps_[slot_].store(now, std::memory_order_relaxed);
  int busy = 0, rank = 0;
  for (int slot = 0; slot < workers_; ++slot) {
    if (slot == slot_) rank = busy;
    const uint64_t stamp = stamps_[slot].load(std::memory_order_relaxed);
    busy += slot == slot_ || (stamp != 0 && stamp + kStaleNanoseconds > now);
  }
  return std::max(1, cores / busy + (rank < cores % busy));
}

void CoreShare::release() {
  if (stamps_) stamps_[slot_].store(0, std::memory_order_relaxed);
}

Pool::Pool(int threads) : size_(threads), ranges_(new TaskRange[threads]), first_asleep_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::help, this, thread);
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::run(int tasks, int threads, Call call, const void* body) {
  wanted_.store(threads);
  if (tasks <= 1 || threads == 1) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  call_ = call;
  body_ = body;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads; ++thread) {
    const uint64_t first = uint64_t(tasks) * thread / threads;
    const uint64_t end = uint64_t(tasks) * (thread + 1) / threads;
    ranges_[thread].bounds.store(first | end << 32, std::memory_order_release);
  }
  job_.fetch_add(1);
  if (first_asleep_.load() < threads) {
    {
      std::lock_guard lock(mutex_);
      first_asleep_ = size_;
    }
    wake_.notify_all();
  }
  work(0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) relax(spins);
}

int Pool::claim_task(int owner, bool from_front) {
  std::atomic<uint64_t>& bounds = ranges_[owner].bounds;
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (static_cast<uint32_t>(seen) < seen >> 32) {
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
      return static_cast<int>(from_front ? static_cast<uint32_t>(seen) : rest >> 32);
    }
  }
  return -1;
}

void Pool::work(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size_; ++offset) {
    for (int task; (task = claim_task((thread + offset) % size_, offset == 0)) >= 0; ++finished) {
      call_(body_, task, thread);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Pool::help(int thread) {
  uint64_t done = 0;
  const auto needed = [&] { return job_.load() != done && thread < wanted_.load(); };
  while (!stopping_) {
    const auto give_up = Clock::now() + kSpinBeforeSleep;
    for (int spins = 0; !needed() && thread < wanted_.load(); relax(spins)) {
      if (spins % 64 == 63 && Clock::now() > give_up) break;
    }
    if (!needed()) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] {
        first_asleep_ = std::min(first_asleep_.load(), thread);
        return stopping_ || needed();
      });
    }
    done = job_.load();
    work(thread);
  }
}

}  // namespace kvrelay
