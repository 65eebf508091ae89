// The store's tables, and the way of sessions into and out of them. Users keep these files, so a
// change to either takes a new Store::kFormatVersion and a migration.

#ifndef FP8D_SERVER_SESSION_STORE_FORMAT_H_
#define FP8D_SERVER_SESSION_STORE_FORMAT_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/session/sqlite.h"
#include "server/session/store.h"

namespace fp8d::store_format {

// Checks the whole store, and writes nothing. An empty database has no sessions.
absl::StatusOr<std::vector<StoredSession>> ReadAll(sqlite::Database& database,
                                                   const Limits& limits);

// Each of these needs a transaction around it.
absl::Status CreateTables(sqlite::Database& database);
absl::Status AddSession(sqlite::Database& database, const SessionHead& head, const Snapshot& state);
absl::Status RemoveSession(sqlite::Database& database, std::string_view id);
absl::Status ReplaceSnapshot(sqlite::Database& database, std::string_view id, const Snapshot& state,
                             int64_t position);

absl::StatusOr<int64_t> AppendChange(sqlite::Database& database, std::string_view id,
                                     const ScalingChange& change);

}  // namespace fp8d::store_format

#endif  // FP8D_SERVER_SESSION_STORE_FORMAT_H_
