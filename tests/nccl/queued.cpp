// A backend for tests that looks to the host as ProcessGroupNCCL does. It moves CPU tensors over gloo.
//
// A thread stands for the stream, and runs the operations in order. Calls only queue them: a blocking call
// returns no Work, wait() does not block, and futures are complete from the start. An operation whose peer
// has failed never ends, until abort() or until the watchdog ends the process.
// Under the name "nccl2", a blocking call returns a Work too, and a barrier blocks the host in that Work.
// The file also answers the few calls of CUDA's driver that faultlab makes.
#include <pthread.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>

namespace {

using Clock = std::chrono::steady_clock;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using Result = c10::intrusive_ptr<c10::ivalue::Future>;
using Transfer = std::function<WorkPtr(c10d::Backend&)>;

// Shared with the threads, which can outlive the backend. Operations are numbered from 1.
struct Stream {
  struct Kernel {
    std::vector<Transfer> transfers;
    Clock::time_point queued;
    Result result = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  };

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Kernel> kernels;  // all of them: freeing a tensor can need the GIL
  size_t finished = 0;
  bool aborted = false, closed = false;

  size_t push(std::vector<Transfer> transfers) {
    std::lock_guard lock(mutex);
    TORCH_CHECK_WITH(DistBackendError, !aborted, "NCCL communicator was aborted");
    kernels.push_back({std::move(transfers), Clock::now()});
    changed.notify_all();
    return kernels.size();
  }

  bool has_passed(size_t number) {
    std::lock_guard lock(mutex);
    return aborted || finished >= number;
  }

  Result result_of(size_t number) {
    std::lock_guard lock(mutex);
    return kernels[number - 1].result;
  }

  void synchronize() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&, last = kernels.size()] { return aborted || finished >= last; });
  }

  void set(bool Stream::*flag) {
    std::lock_guard lock(mutex);
    this->*flag = true;
    changed.notify_all();
  }

  void run(c10d::Backend& gloo) {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return aborted || closed || finished < kernels.size(); });
      if (aborted || closed) return;
      auto& kernel = kernels[finished];
      lock.unlock();
      try {
        std::vector<WorkPtr> works;
        for (auto& transfer : kernel.transfers) works.push_back(transfer(gloo));
        for (auto& work : works) {
          if (work) work->wait();
        }
      } catch (const std::exception&) {
        return;
      }
      kernel.result->markCompleted(static_cast<uint8_t>(c10d::WorkResult::SUCCESS));
      lock.lock();
      finished++;
      changed.notify_all();
    }
  }

  void watch(std::chrono::milliseconds timeout, const char* log) {
    std::unique_lock lock(mutex);
    while (!aborted && !closed) {
      if (finished == kernels.size()) {
        changed.wait(lock);
      } else if (auto deadline = kernels[finished].queued + timeout; Clock::now() < deadline) {
        changed.wait_until(lock, deadline);
      } else {
        std::fputs(log, stderr);
        std::abort();
      }
    }
  }
};

auto& streams = *new std::vector<std::shared_ptr<Stream>>;  // never freed, as above

// The program's own stream is represented by the last operation on each other stream that it waits for.
using Event = std::map<Stream*, size_t>;
Event awaited;
std::mutex awaited_mutex;

void await(Stream& stream, size_t number) {
  std::lock_guard lock(awaited_mutex);
  awaited[&stream] = std::max(awaited[&stream], number);
}

class QueuedWork : public c10d::Work {
 public:
  QueuedWork(std::shared_ptr<Stream> stream, size_t number, Tensors outputs, bool blocks)
      : stream_(std::move(stream)), number_(number), outputs_(std::move(outputs)), blocks_(blocks) {}

  bool isCompleted() override { return stream_->has_passed(number_); }

  bool wait(std::chrono::milliseconds) override {
    await(*stream_, number_);
    if (blocks_) stream_->synchronize();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return stream_->result_of(number_); }

 private:
  std::shared_ptr<Stream> stream_;
  size_t number_;
  Tensors outputs_;
  bool blocks_;
};

class QueuedBackend : public c10d::Backend {
 public:
  QueuedBackend(BackendPtr gloo, std::chrono::milliseconds timeout, std::string name)
      : Backend(gloo->getRank(), gloo->getSize()),
        stream_(streams.emplace_back(new Stream)),
        name_(std::move(name)),
        is_nccl2_(name_ == "nccl2") {
    std::thread([stream = stream_, gloo] { stream->run(*gloo); }).detach();
    auto log = is_nccl2_ ? "Aborting process on rank 0 due to timeout\n"
                         : "Watchdog caught collective operation timeout\n";
    watchdog_ = std::thread([stream = stream_, timeout, log] { stream->watch(timeout, log); });
    if (!is_nccl2_) pthread_setname_np(watchdog_.native_handle(), "pt_nccl_watchdg");
  }

  ~QueuedBackend() override {
    stream_->set(&Stream::closed);
    watchdog_.join();
  }

  const std::string getBackendName() const override { return name_; }

  void abort() override { stream_->set(&Stream::aborted); }

  void shutdown() override {
    stream_->synchronize();
    stream_->set(&Stream::closed);
  }

  bool supportsCoalescing() const override { return true; }

  void startCoalescing() override { batch_.emplace(); }

  WorkPtr endCoalescing() override {
    auto number = stream_->push(*std::exchange(batch_, std::nullopt));
    return c10::make_intrusive<QueuedWork>(stream_, number, Tensors(), false);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return queue([=](auto& gloo) mutable { return gloo.allreduce(tensors, options); }, tensors, options.asyncOp);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return queue([=](auto& gloo) mutable { return gloo.broadcast(tensors, options); }, tensors, options.asyncOp);
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return queue([=](auto& gloo) mutable { return gloo.send(tensors, peer, 0); }, tensors, true);
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return queue([=](auto& gloo) mutable { return gloo.recv(tensors, peer, 0); }, tensors, true);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    auto number = stream_->push({[](auto& gloo) { return gloo.barrier(); }});
    if (!options.asyncOp) await(*stream_, number);
    if (options.asyncOp || is_nccl2_) return c10::make_intrusive<QueuedWork>(stream_, number, Tensors(), true);
    stream_->synchronize();
    return {};
  }

 private:
  WorkPtr queue(Transfer transfer, const Tensors& outputs, bool is_async) {
    if (batch_) {
      batch_->push_back(std::move(transfer));
      return {};
    }
    auto number = stream_->push({std::move(transfer)});
    if (!is_async) await(*stream_, number);
    if (is_async || is_nccl2_) return c10::make_intrusive<QueuedWork>(stream_, number, outputs, false);
    return {};
  }

  std::shared_ptr<Stream> stream_;
  std::string name_;
  bool is_nccl2_;
  std::optional<std::vector<Transfer>> batch_;
  std::thread watchdog_;
};

}  // namespace

extern "C" {
int cuDeviceGet(int* device, int index) { return *device = index; }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }

int cuEventCreate(void** event, unsigned) {
  *event = new Event;
  return 0;
}

int cuEventRecord(void* event, void*) {
  std::lock_guard lock(awaited_mutex);
  *static_cast<Event*>(event) = awaited;
  return 0;
}

int cuEventQuery(void* event) {
  constexpr int kNotReady = 600;
  for (auto [stream, number] : *static_cast<Event*>(event)) {
    if (!stream->has_passed(number)) return kNotReady;
  }
  return 0;
}
}

PYBIND11_MODULE(queued, module) {
  module.def("backend", [](BackendPtr gloo, std::chrono::milliseconds timeout, std::string name) -> BackendPtr {
    return c10::make_intrusive<QueuedBackend>(std::move(gloo), timeout, std::move(name));
  });
  module.def("compute", [](std::chrono::milliseconds duration) {
    auto kernel = [=](auto&) {
      std::this_thread::sleep_for(duration);
      return WorkPtr();
    };
    await(*streams.front(), streams.front()->push({kernel}));
  });
  module.def("synchronize", [] {
    auto all = streams;
    pybind11::gil_scoped_release unlocked;
    for (auto& stream : all) stream->synchronize();
  });
}
