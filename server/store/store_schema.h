// The store's tables, and the checks that cover a whole store. Users keep these files, so a change
// takes a new Store::kFormatVersion and a migration.

#ifndef FP8D_SERVER_STORE_STORE_SCHEMA_H_
#define FP8D_SERVER_STORE_STORE_SCHEMA_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/store/sqlite.h"

namespace fp8d::store_schema {

struct Header {
  // 0 for an empty database.
  int version = 0;
  // The transactions since it got format 2.
  uint64_t writes = 0;
};

// Checks all but the rows' own checksums, and writes nothing.
absl::StatusOr<Header> Check(sqlite::Database& database);

// Each of these needs a transaction around it.
// Brings an empty database, or one of format 1, to the present format.
absl::Status Migrate(sqlite::Database& database);
absl::Status SetWrites(sqlite::Database& database, uint64_t writes);

}  // namespace fp8d::store_schema

#endif  // FP8D_SERVER_STORE_STORE_SCHEMA_H_
