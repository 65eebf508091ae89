#include "server/store/store_schema.h"

#include <optional>

#include "absl/strings/str_replace.h"
#include "server/base/errors.h"
#include "server/store/store.h"

namespace fp8d::store_schema {
namespace {

using sqlite::Database;
using sqlite::Row;

constexpr int64_t kApplicationId = 0x66703864;  // "fp8d"
static_assert(Store::kFormatVersion == 2, "kFormat2 has the number too");

constexpr char kFormat1[] = R"sql(
PRAGMA application_id = 0x66703864;
CREATE TABLE IF NOT EXISTS sessions (key INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE,
  owner BLOB, label BLOB, device BLOB, lease_nanoseconds INTEGER, head_checksum INTEGER,
  history_len INTEGER, margin INTEGER, algorithm INTEGER, initial_scale REAL,
  step INTEGER, last_commit_digest INTEGER, checksum INTEGER, generation INTEGER) STRICT;
CREATE TABLE IF NOT EXISTS slots (session INTEGER, name BLOB, format INTEGER,
  history BLOB, open_amax REAL, previous_amax REAL, PRIMARY KEY (session, name)) STRICT;
CREATE TABLE IF NOT EXISTS changes (position INTEGER PRIMARY KEY AUTOINCREMENT,
  session INTEGER, step INTEGER, commits INTEGER, digest INTEGER, amaxes BLOB,
  checksum INTEGER) STRICT;
CREATE INDEX IF NOT EXISTS changes_by_session ON changes (session);
)sql";

// `totals.checksums` is the sum of all rows' checksums. It shows a row that is missing or old, as
// when a damaged log hides the pages that a half-done checkpoint had yet to copy.
constexpr char kFormat2[] = R"sql(
PRAGMA user_version = 2;
CREATE TABLE layers (session INTEGER, name BLOB, record BLOB, checksum INTEGER,
  PRIMARY KEY (session, name)) STRICT;
CREATE TABLE marks (session INTEGER PRIMARY KEY, moving INTEGER, expired_at INTEGER,
  checksum INTEGER) STRICT;
CREATE TABLE totals (writes INTEGER, checksums INTEGER, schema_checksum INTEGER) STRICT;
)sql";

constexpr char kTriggers[] = R"sql(
CREATE TRIGGER $_insert AFTER INSERT ON $ BEGIN
  UPDATE totals SET checksums = checksums + ifnull(NEW.checksum, 0); END;
CREATE TRIGGER $_update AFTER UPDATE ON $ BEGIN
  UPDATE totals SET checksums = checksums + NEW.checksum - ifnull(OLD.checksum, 0); END;
CREATE TRIGGER $_delete AFTER DELETE ON $ BEGIN
  UPDATE totals SET checksums = checksums - OLD.checksum; END;
)sql";

absl::StatusOr<int64_t> ReadNumber(Database& database, const char* sql) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<int64_t> number, database.Integer(sql));
  return number.value_or(0);
}

absl::StatusOr<int64_t> SumOfChecksums(Database& database) {
  return ReadNumber(database,
                    "SELECT sum(checksum) FROM (SELECT checksum FROM sessions UNION ALL "
                    "SELECT checksum FROM changes UNION ALL SELECT checksum FROM layers UNION ALL "
                    "SELECT checksum FROM marks)");
}

absl::StatusOr<uint32_t> SchemaChecksum(Database& database) {
  Digest digest;
  ABSL_RETURN_IF_ERROR(database.Query(
      "SELECT type, name, tbl_name, sql FROM sqlite_schema ORDER BY name", [&](const Row& row) {
        digest.Add(row.Bytes(0), row.Bytes(1), row.Bytes(2), row.Bytes(3));
        return absl::OkStatus();
      }));
  return digest.value();
}

absl::StatusOr<uint64_t> CheckTotals(Database& database) {
  ABSL_ASSIGN_OR_RETURN(const int64_t checksums, SumOfChecksums(database));
  ABSL_ASSIGN_OR_RETURN(const uint32_t schema, SchemaChecksum(database));
  ABSL_ASSIGN_OR_RETURN(
      const std::optional<int64_t> writes,
      database.Integer("SELECT writes FROM totals WHERE checksums = ? AND schema_checksum = ?",
                       checksums, schema));
  if (writes) return *writes;
  return absl::DataLossError("its tables do not add up to the checksums in `totals`");
}

}  // namespace

absl::StatusOr<Header> Check(Database& database) {
  ABSL_ASSIGN_OR_RETURN(const int64_t tables,
                        ReadNumber(database, "SELECT count(*) FROM sqlite_schema"));
  ABSL_ASSIGN_OR_RETURN(const int64_t application, ReadNumber(database, "PRAGMA application_id"));
  ABSL_ASSIGN_OR_RETURN(const int64_t version, ReadNumber(database, "PRAGMA user_version"));
  if (tables == 0 && application == 0 && version == 0) return Header{};
  if (application != kApplicationId) return absl::FailedPreconditionError("it is not fp8d's");
  if (version < 1 || version > Store::kFormatVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("it has format version ", version, ", but this server reads versions 1 to ",
                     Store::kFormatVersion, "; use the release that wrote it"));
  }
  ABSL_RETURN_IF_ERROR(database.Query("PRAGMA integrity_check(1)", [](const Row& row) {
    return row.Bytes(0) == "ok" ? absl::OkStatus() : absl::DataLossError(Quote(row.Bytes(0)));
  }));
  if (version == 1) return Header{.version = 1};
  ABSL_ASSIGN_OR_RETURN(const uint64_t writes, CheckTotals(database));
  return Header{static_cast<int>(version), writes};
}

absl::Status Migrate(Database& database) {
  ABSL_RETURN_IF_ERROR(database.RunScript(absl::StrCat(kFormat1, kFormat2)));
  for (const char* table : {"sessions", "changes", "layers", "marks"}) {
    ABSL_RETURN_IF_ERROR(database.RunScript(absl::StrReplaceAll(kTriggers, {{"$", table}})));
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t checksums, SumOfChecksums(database));
  ABSL_ASSIGN_OR_RETURN(const uint32_t schema, SchemaChecksum(database));
  return database.Run("INSERT INTO totals VALUES (0, ?, ?)", checksums, schema);
}

absl::Status SetWrites(Database& database, uint64_t writes) {
  return database.Run("UPDATE totals SET writes = ?", writes);
}

}  // namespace fp8d::store_schema
