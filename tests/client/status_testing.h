#ifndef FP8D_TESTS_CLIENT_STATUS_TESTING_H_
#define FP8D_TESTS_CLIENT_STATUS_TESTING_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace fp8d::client {

// On failure these throw, which GoogleTest reports as the end of that one test.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

inline testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                      std::string_view cause) {
  if (status.code() == code && status.message().find(cause) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the status is " << status.ToString();
}

template <typename T>
testing::AssertionResult Fails(const absl::StatusOr<T>& result, absl::StatusCode code,
                               std::string_view cause) {
  return Fails(result.status(), code, cause);
}

}  // namespace fp8d::client

#endif  // FP8D_TESTS_CLIENT_STATUS_TESTING_H_
