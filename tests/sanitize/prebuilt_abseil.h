// Comes first in every file of a sanitizer build. Where abseil and protobuf see a sanitizer, their
// headers change the layout of containers and poison parts of them. The prebuilt libraries do
// neither, so the headers must not see it.

#ifndef FP8D_TESTS_SANITIZE_PREBUILT_ABSEIL_H_
#define FP8D_TESTS_SANITIZE_PREBUILT_ABSEIL_H_

#include "absl/base/config.h"

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER

#endif  // FP8D_TESTS_SANITIZE_PREBUILT_ABSEIL_H_
