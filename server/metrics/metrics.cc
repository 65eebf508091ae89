#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <pthread.h>

#include <array>
#include <chrono>
#include <exception>
#include <iterator>
#include <mutex>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"

namespace fp8d {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;

// 2 us to 10 s, in steps of about 1.6.
const Histogram::BucketBoundaries& Buckets() {
  static const Histogram::BucketBoundaries buckets = {
      2e-6,   3e-6, 5e-6, 7e-6, 1e-5, 1.5e-5, 2e-5,   3e-5, 5e-5, 7e-5, 1e-4,
      1.5e-4, 2e-4, 3e-4, 5e-4, 7e-4, 1e-3,   1.5e-3, 2e-3, 3e-3, 5e-3, 1e-2,
      2e-2,   5e-2, 0.1,  0.2,  0.5,  1,      2,      5,    10};
  return buckets;
}

// While it lives, new threads get 1 MiB stacks. With the usual 8, the HTTP server's would take half
// a GiB of a limited address space.
class SmallStacks {
 public:
  SmallStacks() {
    pthread_getattr_default_np(&usual_);
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 20);
    pthread_setattr_default_np(&small);
    pthread_attr_destroy(&small);
  }
  ~SmallStacks() {
    pthread_setattr_default_np(&usual_);
    pthread_attr_destroy(&usual_);
  }

 private:
  pthread_attr_t usual_{};
};

class TransportCounters {
 public:
  TransportCounters(Family<Counter>& family, const char* transport)
      : in_(family.Add({{"transport", transport}, {"direction", "in"}})),
        out_(family.Add({{"transport", transport}, {"direction", "out"}})) {}

  void Add(ByteCounts bytes) {
    in_.Increment(static_cast<double>(bytes.in));
    out_.Increment(static_cast<double>(bytes.out));
  }

 private:
  Counter& in_;
  Counter& out_;
};

// One kernel's series on one device.
struct KernelSeries {
  void Add(const KernelTime& time) const {
    seconds->Observe(time.seconds);
    bytes->Increment(static_cast<double>(time.work.bytes));
    if (flops != nullptr) flops->Increment(static_cast<double>(time.work.flops));
  }

  Histogram* seconds = nullptr;
  Counter* bytes = nullptr;
  // Null but for products.
  Counter* flops = nullptr;
};

// The casts of the server, or of the trainers on one kind of device.
struct CastSeries {
  void Add(const Counts& counts) const {
    elements.Increment(static_cast<double>(counts.elements));
    nonfinite.Increment(static_cast<double>(counts.nonfinite));
    clipped.Increment(static_cast<double>(counts.clipped));
    recasts.Increment(static_cast<double>(counts.recasts));
  }

  Counter& elements;
  Counter& nonfinite;
  Counter& clipped;
  Counter& recasts;
};

// They are made anew for each scrape, so that an operand which is no longer among the worst goes.
std::vector<prometheus::MetricFamily> HealthFamilies(const std::vector<LabelledHealth>& worst) {
  prometheus::Registry registry;
  const auto add = [&](const char* name, const char* help, auto value_of) {
    auto& family = prometheus::BuildGauge().Name(name).Help(help).Register(registry);
    // Where sessions share a label, the worse operand is set last.
    for (const LabelledHealth& operand : worst | std::views::reverse) {
      family.Add({{"session", operand.session}, {"operand", operand.slot}})
          .Set(static_cast<double>(
              value_of(operand.health, operand.health.quality.value_or(Quality{}))));
    }
  };
  add("fp8d_worst_operand_sqnr_db", "The SQNR of a sample of an operand that FP8 hurts most.",
      [](const Health&, const Quality& quality) { return quality.sqnr_db; });
  add("fp8d_worst_operand_flushed_share", "The share of that sample that was flushed to zero.",
      [](const Health&, const Quality& quality) { return quality.flushed_share; });
  add("fp8d_worst_operand_recasts", "The casts of that operand that the guard has made again.",
      [](const Health& health, const Quality&) { return health.recasts; });
  add("fp8d_worst_operand_nonfinite", "The NaNs and infinities in that operand so far.",
      [](const Health& health, const Quality&) { return health.nonfinite; });
  return registry.Collect();
}

}  // namespace

class Metrics::Impl final : public prometheus::Collectable {
  // First, since the members below register with it.
  prometheus::Registry registry_;

  template <typename Kind>
  Family<Kind>& Add(const char* name, const char* help) {
    return prometheus::detail::Builder<Kind>().Name(name).Help(help).Register(registry_);
  }

 public:
  Impl(std::string_view version, const std::vector<std::string>& devices) {
    Add<Gauge>("fp8d_build_info", "1, labelled with the server's version.")
        .Add({{"version", std::string(version)}})
        .Set(1);
    Add<Gauge>("process_start_time_seconds", "When the server started, in Unix time.")
        .Add({})
        .Set(std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch())
                 .count());
    for (const std::string& device : devices) {
      auto& series = kernels.emplace_back();
      for (const std::string_view kernel : kKernelNames) series.push_back(SeriesOf(kernel, device));
    }
    auto& stage_family = Add<Histogram>("fp8d_call_stage_duration_seconds",
                                        "Time in each stage of the calls that ran on a device.");
    for (const char* stage : {"queue", "copy_in", "compute", "copy_out"}) {
      stages.push_back(&stage_family.Add({{"stage", stage}}, Buckets()));
    }
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    const std::scoped_lock lock(collecting);
    const Gauges now = gauges();
    draining.Set(now.draining ? 1 : 0);
    failed_writes.Increment(static_cast<double>(now.failed_writes) - failed_writes.Value());
    sessions.Set(static_cast<double>(now.sessions));
    for (const DeviceStatus& device : now.devices) {
      queued.Add({{"device", device.name}}).Set(static_cast<double>(device.queued_bytes));
      for (const auto& [kind, use] : {std::pair("device", device.memory),
                                      {"pinned", device.pinned},
                                      {"shared", device.shared}}) {
        memory_limit.Add({{"device", device.name}, {"kind", kind}})
            .Set(static_cast<double>(use.limit));
        for (const auto& [state, bytes] : {std::pair("used", use.used), {"cached", use.cached}}) {
          memory.Add({{"device", device.name}, {"kind", kind}, {"state", state}})
              .Set(static_cast<double>(bytes));
        }
      }
    }
    std::vector<prometheus::MetricFamily> families = registry_.Collect();
    std::ranges::move(HealthFamilies(now.worst), std::back_inserter(families));
    return families;
  }

  // Both make the series that do not exist yet.
  KernelSeries SeriesOf(std::string_view kernel, const std::string& device) {
    const prometheus::Labels labels = {{"kernel", std::string(kernel)}, {"device", device}};
    const bool is_product =
        kernel == Name(Kernel::kMatmul) || kernel == Name(Kernel::kGroupedMatmul);
    return {&kernel_seconds.Add(labels, Buckets()), &kernel_bytes.Add(labels),
            is_product ? &kernel_flops.Add(labels) : nullptr};
  }
  CastSeries CastSeriesOf(const prometheus::Labels& labels) {
    return {elements.Add(labels), nonfinite.Add(labels), clipped.Add(labels), recasts.Add(labels)};
  }

  Family<Histogram>& kernel_seconds = Add<Histogram>(
      "fp8d_kernel_duration_seconds", "Time of each kernel launch, by the device's clock.");
  Family<Counter>& kernel_bytes =
      Add<Counter>("fp8d_kernel_bytes_total", "Tensor bytes that kernels read and wrote.");
  Family<Counter>& kernel_flops =
      Add<Counter>("fp8d_kernel_flops_total", "Floating-point operations of the products.");
  std::vector<std::vector<KernelSeries>> kernels;
  std::vector<Histogram*> stages;
  Family<Counter>& calls = Add<Counter>("fp8d_calls_total", "Calls, by method and gRPC status.");
  Family<Histogram>& call_seconds =
      Add<Histogram>("fp8d_call_duration_seconds", "Time from a call's arrival to its response.");
  Family<Counter>& bytes =
      Add<Counter>("fp8d_transferred_bytes_total", "Tensor bytes of the calls that succeeded.");
  TransportCounters network{bytes, "network"};
  TransportCounters shared_memory{bytes, "shared_memory"};
  TransportCounters cuda_ipc{bytes, "cuda_ipc"};
  Family<Counter>& elements =
      Add<Counter>("fp8d_input_elements_total", "Elements that were cast or measured.");
  Family<Counter>& nonfinite =
      Add<Counter>("fp8d_nonfinite_elements_total", "NaNs and infinities in inputs.");
  Family<Counter>& clipped =
      Add<Counter>("fp8d_clipped_elements_total", "Elements that a cast left saturated.");
  Family<Counter>& recasts =
      Add<Counter>("fp8d_recasts_total", "Tensors that the guard cast again.");
  CastSeries own_casts = CastSeriesOf({});
  Counter& expired =
      Add<Counter>("fp8d_expired_sessions_total", "Sessions whose lease ran out.").Add({});
  Counter& failed_writes =
      Add<Counter>("fp8d_store_failed_writes_total", "Writes to --state_dir that failed.").Add({});
  Gauge& sessions = Add<Gauge>("fp8d_sessions", "Live sessions.").Add({});
  Gauge& max_sessions = Add<Gauge>("fp8d_max_sessions", "The flag --max_sessions.").Add({});
  Gauge& max_queued = Add<Gauge>("fp8d_max_queued_bytes", "The flag --max_queued_bytes.").Add({});
  Gauge& draining = Add<Gauge>("fp8d_draining", "1 while the server drains its sessions.").Add({});
  Family<Gauge>& memory = Add<Gauge>("fp8d_memory_bytes", "The memory pools.");
  Family<Gauge>& memory_limit = Add<Gauge>("fp8d_memory_limit_bytes", "The pools' limits.");
  Family<Gauge>& queued = Add<Gauge>("fp8d_queued_bytes", "Bytes of calls that wait or run.");

  // Two scrapes at once would both add the same failed writes.
  mutable std::mutex collecting;
  std::function<Gauges()> gauges;
  std::unique_ptr<prometheus::Exposer> exposer;
};

Metrics::Metrics(std::string_view version, const std::vector<std::string>& devices)
    : impl_(std::make_shared<Impl>(version, devices)) {}

Metrics::~Metrics() { StopServing(); }

absl::StatusOr<std::string> Metrics::Serve(const std::string& address,
                                           std::function<Gauges()> gauges) {
  impl_->gauges = std::move(gauges);
  try {
    const SmallStacks small_stacks;
    // Each connection holds a thread, until it has been silent for the timeout.
    impl_->exposer = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", address, "num_threads", "64", "request_timeout_ms", "2000"});
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat("cannot serve metrics on ", address,
                                               ": the port is taken, or the address is not this ",
                                               "machine's; set another with --metrics_listen"));
  }
  impl_->exposer->RegisterCollectable(impl_);
  return absl::StrCat(address.substr(0, address.rfind(':')), ":",
                      impl_->exposer->GetListeningPorts().front());
}

void Metrics::StopServing() { impl_->exposer.reset(); }

void Metrics::SetLimits(uint64_t max_sessions, uint64_t max_queued_bytes) {
  impl_->max_sessions.Set(static_cast<double>(max_sessions));
  impl_->max_queued.Set(static_cast<double>(max_queued_bytes));
}

void Metrics::AddMethod(std::string_view method) {
  using enum absl::StatusCode;
  for (const auto code : {kInternal, kResourceExhausted, kUnauthenticated, kUnavailable}) {
    impl_->calls.Add({{"method", std::string(method)}, {"code", absl::StatusCodeToString(code)}});
  }
}

void Metrics::CountCall(std::string_view method, absl::StatusCode code, double seconds) {
  const std::string name(method);
  impl_->calls.Add({{"method", name}, {"code", absl::StatusCodeToString(code)}}).Increment();
  impl_->call_seconds.Add({{"method", name}}, Buckets()).Observe(seconds);
}

void Metrics::CountStages(const StageTimes& stages) {
  const std::array seconds = {stages.queue, stages.copy_in, stages.compute, stages.copy_out};
  for (size_t i = 0; i < seconds.size(); ++i) impl_->stages[i]->Observe(seconds[i]);
}

void Metrics::CountKernels(size_t device, const std::vector<KernelTime>& kernels) {
  for (const KernelTime& time : kernels) {
    impl_->kernels[device][static_cast<size_t>(time.kernel)].Add(time);
  }
}

void Metrics::CountBytes(ByteCounts network, const SharedBytes& shared) {
  impl_->network.Add(network);
  impl_->shared_memory.Add(shared.host);
  impl_->cuda_ipc.Add(shared.cuda);
}

void Metrics::CountCasts(const Counts& counts) { impl_->own_casts.Add(counts); }

void Metrics::CountTrainer(const TrainerReport& report) {
  const std::string device = report.device == TrainerDevice::kCuda ? "trainer:cuda" : "trainer:cpu";
  impl_->CastSeriesOf({{"device", device}}).Add(report.counts);
  // Finding a series takes its family's lock, so each is found once.
  std::array<KernelSeries, kKernelNames.size()> found;
  for (const KernelTime& time : report.kernels) {
    KernelSeries& series = found[static_cast<size_t>(time.kernel)];
    if (series.seconds == nullptr) series = impl_->SeriesOf(Name(time.kernel), device);
    series.Add(time);
  }
}

void Metrics::CountExpiredSessions(uint64_t sessions) {
  impl_->expired.Increment(static_cast<double>(sessions));
}

}  // namespace fp8d
