#include "client/cli/files/tensor_file.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "client/cli/files/npy.h"
#include "tests/client/status_testing.h"

namespace fp8d::cli {
namespace {

using client::Must;
using testing::HasSubstr;

std::string Safetensors(const std::string& header, const std::string& data = "") {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

std::string OneTensor(const std::string& dtype, const std::string& shape,
                      const std::string& offsets) {
  return Safetensors(R"({"w":{"dtype":")" + dtype + R"(","shape":)" + shape +
                         R"(,"data_offsets":)" + offsets + "}}",
                     "12345678");
}

std::string Npy(const std::string& descr, const std::string& shape, const std::string& data) {
  const std::string text =
      "{'descr': " + descr + ", 'fortran_order': True, 'shape': " + shape + "}";
  return std::string(kNpyMagic) + std::string{1, 0, static_cast<char>(text.size()), 0} + text +
         data;
}

class TensorFileTest : public testing::Test {
 protected:
  TensorFileTest() { std::filesystem::create_directory(folder_); }
  ~TensorFileTest() override { std::filesystem::remove_all(folder_); }

  absl::StatusOr<TensorReader> Open(const std::string& bytes) {
    std::ofstream(folder_ / "in", std::ios::binary) << bytes;
    return TensorReader::Open(folder_ / "in");
  }

  std::string Refusal(const std::string& bytes) {
    return std::string(Open(bytes).status().message());
  }

  static std::string Text(const TensorReader& reader, size_t index) {
    const Bytes bytes = Must(reader.Read(reader.contents().entries.at(index)));
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  const std::filesystem::path folder_ = testing::TempDir() + "fp8ctl-" + std::to_string(getpid());
};

TEST_F(TensorFileTest, ReadsUnsortedUnalignedAndPaddedSafetensors) {
  const TensorReader reader = Must(Open(
      Safetensors(R"({"a":{"dtype":"F32","shape":[],"data_offsets":[1,5]},"__metadata__":null,)"
                  R"("b":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
                  R"("c":{"dtype":"F16","shape":[0,3],"data_offsets":[2,2]}}     )",
                  "12345")));
  EXPECT_EQ(Text(reader, 0), "1");
  EXPECT_EQ(Text(reader, 1), "2345");
  EXPECT_EQ(Text(reader, 2), "");
}

TEST_F(TensorFileTest, TellsAHeaderLengthFromThePickleMagicThatItResembles) {
  EXPECT_EQ(Refusal(Safetensors("{}" + std::string(0x0280 - 2, ' '))), "");
}

TEST_F(TensorFileTest, NamesTheFaultInASafetensorsHeader) {
  EXPECT_THAT(Refusal(OneTensor("F32", "[3]", "[0,12]")), HasSubstr("truncated"));
  EXPECT_THAT(Refusal(OneTensor("F32", "[3]", "[0,8]")), HasSubstr("fp32 [3] needs 12"));
  EXPECT_THAT(Refusal(OneTensor("F32", "[4294967296,4294967296]", "[0,0]")),
              HasSubstr("overflows"));
  EXPECT_THAT(Refusal(OneTensor("F32", "[18446744073709551615]", "[0,0]")), HasSubstr("overflows"));
  EXPECT_THAT(Refusal(OneTensor("F32", "[-2]", "[0,8]")), HasSubstr("negative"));
  EXPECT_THAT(Refusal(OneTensor("F32", "2", "[0,8]")), HasSubstr("not a list"));
  EXPECT_THAT(Refusal(OneTensor("F32", "[2]", "[8,0]")), HasSubstr("data_offsets"));
  EXPECT_THAT(Refusal(OneTensor("F24", "[2]", "[0,8]")), HasSubstr("unknown dtype \"F24\""));
  EXPECT_THAT(Refusal(OneTensor("F4", "[16]", "[0,8]")), HasSubstr("already quantized"));
  EXPECT_THAT(Refusal(Safetensors(R"({"w":1})")), HasSubstr("\"dtype\" is missing"));
  EXPECT_THAT(Refusal(Safetensors(R"({"w":{},"w":{}})")), HasSubstr("\"w\" appears twice"));
  EXPECT_THAT(Refusal(Safetensors(R"({"__metadata__":{"k":1}})")), HasSubstr("not a string"));
  EXPECT_THAT(Refusal(Safetensors("{\"\xFF\":1}")), HasSubstr("UTF-8"));
  EXPECT_THAT(Refusal(Safetensors("{\"w\":" + std::string(100000, '['))), HasSubstr("too deeply"));
}

TEST_F(TensorFileTest, ReadsFortranOrderBigEndianNpy) {
  const TensorReader reader = Must(Open(Npy("'>i2'", "(2L, 3L)", "AaDdBbEeCcFf")));
  EXPECT_EQ(Text(reader, 0), "aAbBcCdDeEfF");
}

TEST_F(TensorFileTest, NamesTheFaultInANpyHeader) {
  EXPECT_THAT(Refusal(Npy("'<f4'", "(3,)", "12345678")), HasSubstr("truncated"));
  EXPECT_THAT(Refusal(Npy("'<f4'", "(1,)", "12345678")), HasSubstr("more than one array"));
  EXPECT_THAT(Refusal(Npy("'<f4'", "(4294967296, 4294967296)", "")), HasSubstr("overflows"));
  EXPECT_THAT(Refusal(Npy("'<f4'", "(99999999999999999999,)", "")), HasSubstr("overflows"));
  EXPECT_THAT(Refusal(Npy("'<f4'", "(-1,)", "")), HasSubstr("expected a dimension"));
  EXPECT_THAT(Refusal(Npy("'<U3'", "()", "")), HasSubstr("\"<U3\" is not supported"));
  EXPECT_THAT(Refusal(Npy("[('a', '<f4')]", "()", "")), HasSubstr("structured"));
}

TEST_F(TensorFileTest, RefusesEveryPrefixOfAFile) {
  for (const std::string& whole : {OneTensor("F32", "[2]", "[0,8]"), Npy("'<f4'", "()", "1234")}) {
    EXPECT_EQ(Refusal(whole), "");
    for (size_t size = 1; size < whole.size(); ++size) {
      EXPECT_THAT(Refusal(whole.substr(0, size)), HasSubstr("truncated")) << size;
    }
  }
}

TEST_F(TensorFileTest, WritesAlignedTensorsAndOnlyWholeFiles) {
  const TensorReader source =
      Must(Open(Safetensors(R"({"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
                            R"("b":{"dtype":"I64","shape":[],"data_offsets":[1,9]}})",
                            "123456789")));
  const std::span<const Entry> entries = source.contents().entries;
  {
    TensorWriter writer = Must(TensorWriter::Create(folder_ / "out", source.contents(), source));
    Must(writer.Copy(source, entries.first(1)));
    EXPECT_THAT(writer.Commit().message(), HasSubstr("\"b\" was never written"));
  }
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder_)), 1);

  TensorWriter writer = Must(TensorWriter::Create(folder_ / "out", source.contents(), source));
  Must(writer.Copy(source, entries));
  Must(writer.Commit());
  const TensorReader copy = Must(TensorReader::Open(folder_ / "out"));
  EXPECT_EQ(copy.file().size(), writer.size());
  EXPECT_EQ(copy.contents().entries.at(0).offset % 8, 0);
  EXPECT_EQ(Text(copy, 0), "23456789");
}

TEST(BatchesTest, BoundsEachBatchButNeverSplitsATensor) {
  std::vector<Entry> entries;
  for (const int64_t mebibytes : {1, 2, 1000, 20, 20, 1}) {
    entries.push_back({.type = ElementType::FromName("uint8"), .shape = {mebibytes << 20}});
  }
  using testing::SizeIs;
  EXPECT_THAT(Batches(entries), testing::ElementsAre(SizeIs(2), SizeIs(1), SizeIs(1), SizeIs(2)));
}

}  // namespace
}  // namespace fp8d::cli
