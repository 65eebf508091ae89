// An input is one session's life: a few requests, some of them damaged.

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_replace.h"
#include "tests/fuzz/request_maker.h"
#include "tests/fuzz/rig.h"
#include "tests/fuzz/targets.h"
#include "tests/fuzz/vandal.h"

namespace fp8d::fuzz {
namespace {

constexpr int kMostCalls = 6;

enum class Mode { kPlain, kDamagedBytes, kRecorded };

struct Answer {
  absl::Status status;
  // Only in Mode::kRecorded, with the ids of buffers left out.
  std::string response;
};

// They are random, so two servers differ in them.
void ClearWeightIds(google::protobuf::Message& message) {
  if (auto* layer = google::protobuf::DynamicCastMessage<v1::Layer>(&message)) {
    layer->clear_weight_id();
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) ClearWeightIds(*reflection.MutableMessage(&message, field));
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      ClearWeightIds(*reflection.MutableRepeatedMessage(&message, field, i));
    }
  }
}

class Conversation {
 public:
  Conversation(Rig& rig, Choices choices, Mode mode) : rig_(rig), choices_(choices), mode_(mode) {}

  std::vector<Answer> Hold() && {
    Snapshot fresh;
    fresh.options = {.history_len = 1 + choices_.Below(3),
                     .margin = choices_.Among({0, 1, 64}),
                     .algorithm = static_cast<AmaxAlgorithm>(choices_.Below(2))};
    if (choices_.OneIn(4)) fresh.options.initial_scale = choices_.Among({1.0F, 0x1p126F});
    id_ = rig_.sessions().Open(fresh, {}).value().id;
    fingerprint_ = TakeFingerprint();
    if (choices_.OneIn(3)) CreateBuffer();
    if (choices_.OneIn(2)) Send<v1::CreateLayerResponse>(maker_.CreateLayer());
    if (choices_.OneIn(6)) {
      for (auto& stack : maker_.CreateStacks()) Send<v1::CreateLayerResponse>(std::move(stack));
    }
    for (int i = 0; i < kMostCalls && (i == 0 || !choices_.empty()); ++i) SendAny();
    rig_.Export(id_);
    rig_.Close(id_);
    return std::move(answers_);
  }

 private:
  // All that a refused call must leave as it was.
  using Fingerprint = std::tuple<uint64_t, uint32_t, uint64_t, uint64_t, uint64_t, uint64_t>;

  Fingerprint TakeFingerprint() const {
    SessionDetail detail = rig_.sessions().Get(id_, /*all_slots=*/true, {}).value();
    const SessionSummary& summary = detail.summary;
    uint64_t versions = 0;
    for (const LayerInfo& layer : detail.layers) versions += layer.weight_version;
    return std::tuple(summary.step, Checksum({.slots = std::move(detail.slots)}), versions,
                      summary.layer_count, summary.handle_count, summary.memory_bytes);
  }

  template <typename Response, typename Request>
  Response Send(Request request) {
    request.set_session_id(id_);
    for (int i = 0; i < 4 && choices_.OneIn(i == 0 ? 4 : 2); ++i) DamageField(choices_, request);
    Response response;
    if (mode_ == Mode::kDamagedBytes && choices_.OneIn(2)) {
      std::string bytes = request.SerializeAsString();
      DamageBytes(choices_, bytes);
      if (!request.ParseFromString(bytes)) return response;
    }
    std::optional<CallId> id;
    if (choices_.OneIn(2)) id = {.number = call_number_ += choices_.Among({1, 1, 0, 1, 0, -1})};
    const absl::Status status = rig_.Send(request, response, id);
    const auto before = std::exchange(fingerprint_, TakeFingerprint());
    if (!status.ok()) {
      CheckIsRefusal(status);
      CHECK(fingerprint_ == before) << "the session changed despite " << status;
    }
    if constexpr (requires { response.clear_timing(); }) response.clear_timing();
    ClearWeightIds(response);
    if constexpr (requires { response.buffer_id(); }) {
      if (status.ok()) tensors_.AddBuffer(response.buffer_id());
    }
    std::string bytes = mode_ == Mode::kRecorded ? response.SerializeAsString() : "";
    for (const std::string& id : tensors_.buffers()) absl::StrReplaceAll({{id, ""}}, &bytes);
    answers_.push_back({status, std::move(bytes)});
    return response;
  }

  void CreateBuffer() {
    v1::CreateBufferRequest request;
    request.set_size(TensorMaker::kBufferBytes);
    if (choices_.OneIn(4)) request.set_kind(v1::BUFFER_KIND_SHARED_HOST);
    Send<v1::CreateBufferResponse>(std::move(request));
  }

  void SendAny() {
    switch (choices_.Below(24)) {
      case 1:
        Send<v1::CreateLayerResponse>(maker_.CreateLayer());
        break;
      case 2: {
        v1::DeleteLayerRequest request;
        request.set_layer(maker_.LayerName());
        Send<v1::DeleteLayerResponse>(std::move(request));
        break;
      }
      case 3:
        CreateBuffer();
        break;
      case 4: {
        v1::WriteBufferRequest request;
        tensors_.InBuffer(*request.mutable_to());
        request.set_data(std::string(8 * choices_.Below(256), '\x3D'));
        Send<v1::WriteBufferResponse>(std::move(request));
        break;
      }
      case 5: {
        v1::ReadBufferRequest request;
        tensors_.InBuffer(*request.mutable_source());
        request.set_size(32 * choices_.Below(256));
        Send<v1::ReadBufferResponse>(std::move(request));
        break;
      }
      case 6: {
        v1::DeleteBufferRequest request;
        if (!tensors_.buffers().empty()) request.set_buffer_id(choices_.Among(tensors_.buffers()));
        Send<v1::DeleteBufferResponse>(std::move(request));
        break;
      }
      default:
        last_run_ = maker_.Run();
        last_run_.set_step(std::get<0>(fingerprint_));
        [[fallthrough]];
      case 7:  // A retry.
      case 8:
        Send<v1::RunResponse>(last_run_);
    }
  }

  Rig& rig_;
  Choices choices_;
  const Mode mode_;
  TensorMaker tensors_{choices_};
  RequestMaker maker_{choices_, tensors_};
  std::string id_;
  Fingerprint fingerprint_;
  uint64_t call_number_ = 1;
  v1::RunRequest last_run_;
  std::vector<Answer> answers_;
};

// ASan cannot see a read of pooled memory that was never written, which could hold another client's
// tensor. But such a read makes two servers with different garbage give different answers.
void CheckSameAnswers(const std::vector<Answer>& direct, const std::vector<Answer>& staged) {
  for (size_t i = 0; i < direct.size(); ++i) {
    // Staging takes more memory.
    if (absl::IsResourceExhausted(staged.at(i).status) &&
        direct[i].status.code() != staged[i].status.code()) {
      return;
    }
    CHECK_EQ(direct[i].status.code(), staged[i].status.code()) << "call " << i;
    CHECK(direct[i].response == staged[i].response)
        << "call " << i << ": the responses differ from byte "
        << std::ranges::mismatch(direct[i].response, staged[i].response).in1 -
               direct[i].response.begin();
  }
}

}  // namespace

bool FuzzRequests(Choices choices) {
  static Rig& direct = *new Rig(/*staged=*/false, /*garbage=*/0x47);
  static Rig& staged = *new Rig(/*staged=*/true, /*garbage=*/0xFF);
  const Mode mode =
      choices.Among({Mode::kPlain, Mode::kPlain, Mode::kDamagedBytes, Mode::kRecorded});
  const std::vector<Answer> answers = Conversation(direct, choices, mode).Hold();
  if (mode == Mode::kRecorded)
    CheckSameAnswers(answers, Conversation(staged, choices, mode).Hold());
  return !answers.empty() && answers.back().status.ok();
}

}  // namespace fp8d::fuzz
