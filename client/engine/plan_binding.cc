// Runs the plan of a description on borrowed tensors.

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "absl/container/inlined_vector.h"
#include "client/engine/borrowed_tensor.h"
#include "client/engine/descriptions.h"
#include "core/experts.h"

namespace fp8d::engine {
namespace {

class DescribedPlan {
 public:
  DescribedPlan(const std::shared_ptr<Device>& device, nb::handle work, bool fixed_buffers)
      : plan_(device), tensors_(work, plan_) {
    const auto plan = Parse<decltype(&PlanBlock)>(
        "description", Field<std::string>(work.type(), "__name__"),
        {{"Block", PlanBlock}, {"Experts", PlanExperts}, {"GroupedProducts", PlanGroupedProducts}});
    forward_phases_ = plan(work, tensors_, plan_.program());
    plan_.Seal(fixed_buffers);
  }

  size_t forward_phases() const { return forward_phases_; }

  std::vector<std::vector<size_t>> uses() const {
    std::vector<std::vector<size_t>> uses(plan_.phase_count());
    for (size_t i = 0; i < uses.size(); ++i) uses[i] = plan_.uses(i);
    return uses;
  }

  std::vector<size_t> buffer_bytes() const {
    std::vector<size_t> bytes;
    for (const Plan::Buffer& buffer : plan_.buffers()) bytes.push_back(buffer.bytes);
    return bytes;
  }

  // Python's own loop would add a tenth to a small layer's time.
  std::optional<std::pair<size_t, size_t>> Launch(const nb::list& phases, const nb::list& buffers,
                                                  nb::handle allocate, nb::handle to_dlpack,
                                                  uintptr_t stream, int64_t timed,
                                                  bool samples) const {
    for (size_t i = 0; i < phases.size(); ++i) {
      const auto phase = nb::cast<nb::tuple>(phases[i]);
      for (const nb::handle made : phase[2]) {
        const auto buffer = nb::cast<size_t>(made[0]);
        if (buffers[buffer].is_none()) buffers[buffer] = allocate(made[1], made[2], made[3]);
      }
      const bool is_timed = std::cmp_equal(i, timed);
      if (const Index unfit =
              Run(nb::cast<size_t>(phase[0]), buffers, to_dlpack, stream, is_timed, samples)) {
        return std::pair(i, *unfit);
      }
      for (const nb::handle freed : phase[3]) buffers[nb::cast<size_t>(freed)] = nb::none();
    }
    return std::nullopt;
  }

 private:
  // Unless a buffer needs a packed copy, which it then returns.
  Index Run(size_t phase, const nb::list& buffers, nb::handle to_dlpack, uintptr_t stream,
            bool timed, bool samples) const {
    if (phase >= plan_.phase_count() || buffers.size() != plan_.buffers().size()) {
      Raise(Invalid("the plan has no phase ", phase, " over ", buffers.size(), " buffers"));
    }
    absl::InlinedVector<std::byte*, 64> addresses(buffers.size());
    for (const size_t buffer : plan_.uses(phase)) {
      const nb::object capsule = to_dlpack(buffers[buffer]);
      const BorrowedTensor tensor(capsule);
      if (!Fits(tensor, buffer)) return buffer;
      addresses[buffer] = tensor.data();
    }
    const nb::gil_scoped_release unlocked;
    Raise(plan_.Run(phase, addresses, StreamHandle(stream), timed, samples));
    return std::nullopt;
  }

  // False where a packed copy would fit.
  bool Fits(const BorrowedTensor& tensor, size_t index) const {
    const Device& device = plan_.device();
    if (!tensor.IsOn(device.gpu())) {
      Raise(
          Invalid("its tensors must all be on one device, the input's ", device.backend().name()));
    }
    const Plan::Buffer& buffer = plan_.buffers()[index];
    const bool is_given = index < tensors_.size();
    if (is_given ? tensor.bytes() != buffer.bytes || tensor.dtype() != tensors_[index].dtype
                 : tensor.bytes() < buffer.bytes) {
      Raise(Invalid("a tensor's size or type is not what it was in the forward pass"));
    }
    const size_t alignment = device.gpu() ? buffer.alignment : 1;
    // A wrapper, such as a collective's pending result, has no memory of its own.
    if (tensor.data() == nullptr && tensor.size() > 0) return false;
    return tensor.IsPacked(is_given && tensors_[index].is_column_major()) &&
           reinterpret_cast<uintptr_t>(tensor.data()) % alignment == 0;
  }

  Plan plan_;
  const Tensors tensors_;
  size_t forward_phases_ = 0;
};

}  // namespace

void BindPlan(nb::module_& module) {
  module.def("check_options", [](nb::handle options) { ReadOptions(options); });
  module.def("check_recipe", [](const std::string& recipe, const Device& device) {
    Raise(CheckRuns(ParseRecipe(recipe), device.backend()));
  });
  module.def("check_experts", [](const std::string& recipe, int64_t count, int64_t width,
                                 int64_t hidden, const Device& device) {
    Raise(CheckExperts(ParseRecipe(recipe), count, width, hidden, device.backend()));
  });
  module.def("weight_rule", [](const std::string& recipe) {
    const OperandRule rule = RulesOf(ParseRecipe(recipe)).weight.direct;
    return std::pair(SidesOf(rule.group), rule.pow2);
  });
  nb::class_<DescribedPlan>(module, "Plan")
      .def(nb::init<const std::shared_ptr<Device>&, nb::handle, bool>())
      .def_prop_ro("forward_phases", &DescribedPlan::forward_phases)
      .def_prop_ro("uses", &DescribedPlan::uses)
      .def_prop_ro("buffer_bytes", &DescribedPlan::buffer_bytes)
      .def("launch", &DescribedPlan::Launch);
}

}  // namespace fp8d::engine
