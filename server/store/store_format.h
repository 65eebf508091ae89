// The way of sessions into and out of the store's tables. Users keep these files, so a change
// takes a new Store::kFormatVersion and a migration.

#ifndef FP8D_SERVER_STORE_STORE_FORMAT_H_
#define FP8D_SERVER_STORE_STORE_FORMAT_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/sqlite.h"
#include "server/store/store.h"

namespace fp8d::store_format {

// Checks each row, and writes nothing. `version` is the database's format, or 0 if it is empty.
absl::StatusOr<std::vector<StoredSession>> ReadAll(sqlite::Database& database, int version,
                                                   const Limits& limits);

// Each of these needs a transaction around it.
absl::Status AddSession(sqlite::Database& database, const SessionHead& head, const Snapshot& state,
                        const LayerRecords& layers);
absl::Status RemoveSession(sqlite::Database& database, std::string_view id);
absl::Status SetMarks(sqlite::Database& database, std::string_view id, const SessionMarks& marks);
absl::Status ChangeLayers(sqlite::Database& database, std::string_view id,
                          const LayerRecords& changes);
absl::Status ReplaceSnapshot(sqlite::Database& database, std::string_view id, const Snapshot& state,
                             int64_t position);

absl::StatusOr<int64_t> AppendChange(sqlite::Database& database, std::string_view id,
                                     const ScalingChange& change);

}  // namespace fp8d::store_format

#endif  // FP8D_SERVER_STORE_STORE_FORMAT_H_
