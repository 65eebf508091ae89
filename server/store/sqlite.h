// As much of a wrapper around SQLite as the store needs.

#ifndef FP8D_SERVER_STORE_SQLITE_H_
#define FP8D_SERVER_STORE_SQLITE_H_

#include <sqlite3.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"

namespace fp8d::sqlite {

class Row {
 public:
  explicit Row(sqlite3_stmt* statement) : statement_(statement) {}

  int64_t Integer(int column) const { return sqlite3_column_int64(statement_, column); }
  double Real(int column) const { return sqlite3_column_double(statement_, column); }
  // Valid until the next row.
  std::string_view Bytes(int column) const {
    const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
  }

 private:
  sqlite3_stmt* statement_;
};

// Not thread-safe. Statements are string literals, and each is prepared once.
class Database {
 public:
  absl::Status Open(const std::string& path) {
    sqlite3* opened = nullptr;
    const int code =
        sqlite3_open_v2(path.c_str(), &opened,
                        SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, nullptr);
    handle_.reset(opened);
    return Check(code);
  }

  sqlite3* handle() const { return handle_.get(); }

  // Arguments are numbers, or strings that are bound as blobs.
  template <typename... Arguments>
  absl::Status Query(const char* sql, absl::FunctionRef<absl::Status(const Row&)> each_row,
                     const Arguments&... arguments) {
    Statement& statement = statements_[sql];
    if (statement == nullptr) {
      sqlite3_stmt* prepared = nullptr;
      ABSL_RETURN_IF_ERROR(Check(sqlite3_prepare_v2(handle(), sql, -1, &prepared, nullptr)));
      statement.reset(prepared);
    }
    // A row's function may prepare another statement, which moves this one's owner.
    const std::unique_ptr<sqlite3_stmt, Calls<sqlite3_reset>> running(statement.get());
    [[maybe_unused]] int index = 0;
    absl::Status bound;
    (bound.Update(Check(Bind(running.get(), ++index, arguments))), ...);
    ABSL_RETURN_IF_ERROR(bound);
    int code = sqlite3_step(running.get());
    for (; code == SQLITE_ROW; code = sqlite3_step(running.get())) {
      ABSL_RETURN_IF_ERROR(each_row(Row(running.get())));
    }
    return Check(code == SQLITE_DONE ? SQLITE_OK : code);
  }

  template <typename... Arguments>
  absl::Status Run(const char* sql, const Arguments&... arguments) {
    return Query(sql, [](const Row&) { return absl::OkStatus(); }, arguments...);
  }

  // The result of a query that gives one integer, or no row.
  template <typename... Arguments>
  absl::StatusOr<std::optional<int64_t>> Integer(const char* sql, const Arguments&... arguments) {
    std::optional<int64_t> result;
    const auto note = [&](const Row& row) {
      result = row.Integer(0);
      return absl::OkStatus();
    };
    ABSL_RETURN_IF_ERROR(Query(sql, note, arguments...));
    return result;
  }

  // Any number of statements, which are not kept.
  absl::Status RunScript(const std::string& sql) {
    return Check(sqlite3_exec(handle(), sql.c_str(), nullptr, nullptr, nullptr));
  }

  absl::Status InTransaction(absl::FunctionRef<absl::Status()> work) {
    ABSL_RETURN_IF_ERROR(Run("BEGIN"));
    absl::Status status = work();
    if (status.ok()) status = Run("COMMIT");
    if (sqlite3_get_autocommit(handle()) == 0) Run("ROLLBACK").IgnoreError();
    return status;
  }

 private:
  template <auto kFunction>
  struct Calls {
    void operator()(auto* object) const { kFunction(object); }
  };
  using Statement = std::unique_ptr<sqlite3_stmt, Calls<sqlite3_finalize>>;

  template <typename Value>
  static int Bind(sqlite3_stmt* statement, int index, const Value& value) {
    if constexpr (std::is_floating_point_v<Value>) {
      return sqlite3_bind_double(statement, index, value);
    } else if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
      return sqlite3_bind_int64(statement, index, static_cast<int64_t>(value));
    } else {
      // A null pointer would bind NULL.
      const char* data = value.empty() ? "" : value.data();
      return sqlite3_bind_blob64(statement, index, data, value.size(), SQLITE_STATIC);
    }
  }

  absl::Status Check(int code) const {
    if (code == SQLITE_OK) return absl::OkStatus();
    const std::string_view message = sqlite3_errmsg(handle());
    if (code == SQLITE_FULL || code == SQLITE_IOERR) return absl::ResourceExhaustedError(message);
    const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR;
    return damaged ? absl::DataLossError(message) : absl::InternalError(message);
  }

  std::unique_ptr<sqlite3, Calls<sqlite3_close>> handle_;
  absl::flat_hash_map<const char*, Statement> statements_;
};

}  // namespace fp8d::sqlite

#endif  // FP8D_SERVER_STORE_SQLITE_H_
