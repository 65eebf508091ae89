#include "client/cli/files/fp8_file.h"

#include "tests/client/status_testing.h"

namespace fp8d::cli {
namespace {

using client::Fails;
using client::Must;
using enum absl::StatusCode;

Contents Model() {
  return {.entries = {{"w", ElementType::FromName("bf16"), {2, 130, 40}},
                      {"ids", ElementType::FromName("int64"), {3}}},
          .metadata = {{"format", "pt"}}};
}

Contents QuantizedModel() {
  return Must(PlanFp8File(Model(), {.granularity = client::Granularity::k128x128}));
}

// Files with exactly this metadata exist, so it can change only with the version.
TEST(Fp8FileTest, WritesVersion1) {
  const Contents contents = QuantizedModel();
  EXPECT_EQ(contents.metadata,
            (Metadata{{"format", "pt"},
                      {"fp8d.format_version", "1"},
                      {"fp8d.tensors", R"({"w":{"dtype":"BF16","granularity":"128x128",)"
                                       R"("pow2":false,"scale_inv":"w_scale_inv"}})"}}));
  const Fp8File file = Must(Fp8File::Parse(contents));
  EXPECT_EQ(file.scalings.at("w").scale_inv.shape, (client::Shape{3, 1}));
  EXPECT_EQ(file.unchanged.metadata, Model().metadata);
  EXPECT_EQ(file.unchanged.entries.size(), 1);
}

TEST(Fp8FileTest, RefusesANameCollision) {
  Contents model = Model();
  model.entries[1].name = "w_scale_inv";
  EXPECT_TRUE(Fails(PlanFp8File(model, {}), kAlreadyExists, "\"w_scale_inv\""));
}

TEST(Fp8FileTest, RefusesWhatDisagreesWithItsMetadata) {
  const auto parse = [](void (*damage)(Contents&)) {
    Contents contents = QuantizedModel();
    damage(contents);
    return Fp8File::Parse(contents).status();
  };
  EXPECT_TRUE(Fails(parse([](Contents& c) { c.metadata["fp8d.format_version"] = "2"; }),
                    kUnimplemented, "is \"2\", but this release reads version 1"));
  EXPECT_TRUE(Fails(parse([](Contents& c) { c.metadata["fp8d.tensors"] = "[]"; }), kInvalidArgument,
                    "not a JSON object"));
  EXPECT_TRUE(Fails(parse([](Contents& c) { c.metadata["fp8d.tensors"] = "{}"; }), kInvalidArgument,
                    "gives no scales"));
  EXPECT_TRUE(
      Fails(parse([](Contents& c) { c.entries[0].name = "v"; }), kNotFound, "not in the file"));
  EXPECT_TRUE(Fails(parse([](Contents& c) { c.entries[1].name = "s"; }), kNotFound,
                    "\"w_scale_inv\" is missing"));
  EXPECT_TRUE(Fails(parse([](Contents& c) { c.entries[1].shape = {1, 3}; }), kInvalidArgument,
                    "needs fp32 [3, 1]"));
}

}  // namespace
}  // namespace fp8d::cli
