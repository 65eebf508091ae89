#include "server/store/store_format.h"

#include <optional>
#include <string>

#include "server/base/errors.h"
#include "server/messages/validate.h"

namespace fp8d::store_format {
namespace {

using sqlite::Database;
using sqlite::Row;

template <typename Number>
void Put(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

template <typename Number>
bool Take(std::string_view& bytes, Number& number) {
  if (bytes.size() < sizeof number) return false;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  bytes.remove_prefix(sizeof number);
  return true;
}

template <typename... Values>
uint32_t RowChecksum(const Values&... values) {
  Digest digest;
  digest.Add(values...);
  return digest.value();
}

uint32_t ChecksumOf(std::string_view id, const ScalingChange& change, std::string_view amaxes) {
  return RowChecksum(id, change.step, change.commits, change.digest, amaxes);
}

uint32_t ChecksumOf(const SessionHead& head) {
  return RowChecksum(head.id, head.owner, head.label, head.device,
                     absl::ToInt64Nanoseconds(head.lease), head.generation);
}

absl::StatusOr<ScalingChange> ReadChange(std::string_view id, const Row& row) {
  ScalingChange change{.step = static_cast<uint64_t>(row.Integer(1)),
                       .commits = row.Integer(2) != 0,
                       .digest = static_cast<uint64_t>(row.Integer(3))};
  std::string_view bytes = row.Bytes(4);
  bool whole = ChecksumOf(id, change, bytes) == row.Integer(5);
  while (whole && !bytes.empty()) {
    ScalingChange::Amax& entry = change.amaxes.emplace_back();
    uint32_t length = 0;
    whole = Take(bytes, entry.format) && Take(bytes, entry.amax) && Take(bytes, length) &&
            length <= bytes.size();
    entry.slot = bytes.substr(0, length);
    bytes.remove_prefix(entry.slot.size());
  }
  if (whole) return change;
  return absl::DataLossError(absl::StrCat("change ", row.Integer(0), " fails its checksum"));
}

absl::Status ReadSlots(Database& database, int64_t key, Snapshot& state) {
  const auto add = [&](const Row& row) {
    SlotSnapshot& slot =
        state.slots.emplace_back(std::string(row.Bytes(0)), static_cast<Format>(row.Integer(1)));
    std::string_view history = row.Bytes(2);
    for (float amax = 0; Take(history, amax);) slot.history.push_back(amax);
    slot.open_amax = static_cast<float>(row.Real(3));
    slot.previous_amax = static_cast<float>(row.Real(4));
    return absl::OkStatus();
  };
  return database.Query(
      "SELECT name, format, history, open_amax, previous_amax FROM slots WHERE session = ? "
      "ORDER BY name",
      add, key);
}

absl::Status Replay(Database& database, int64_t key, StoredSession& session) {
  ScalingState state(session.state);
  const auto apply = [&](const Row& row) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const ScalingChange change, ReadChange(session.head.id, row));
    if (change.step != state.step()) {
      return absl::DataLossError(absl::StrCat("the commit of step ", state.step(), " is missing"));
    }
    state.Apply(change);
    session.position = row.Integer(0);
    session.journal_bytes += StoredBytes(change);
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(database.Query(
      "SELECT position, step, commits, digest, amaxes, checksum FROM changes WHERE session = ? "
      "ORDER BY position",
      apply, key));
  session.state = state.Export();
  return absl::OkStatus();
}

absl::Status ReadSession(Database& database, const Row& row, const Limits& limits,
                         StoredSession& session) {
  session.head = {std::string(row.Bytes(1)),         std::string(row.Bytes(2)),
                  std::string(row.Bytes(3)),         std::string(row.Bytes(4)),
                  absl::Nanoseconds(row.Integer(5)), static_cast<uint32_t>(row.Integer(14))};
  Snapshot& state = session.state;
  state.options = {static_cast<int32_t>(row.Integer(7)), static_cast<int32_t>(row.Integer(8)),
                   static_cast<AmaxAlgorithm>(row.Integer(9))};
  if (row.Real(10) != 0) state.options.initial_scale = static_cast<float>(row.Real(10));
  state.step = row.Integer(11);
  state.last_commit_digest = row.Integer(12);
  ABSL_RETURN_IF_ERROR(ReadSlots(database, row.Integer(0), state));
  if (ChecksumOf(session.head) != row.Integer(6) || Checksum(state) != row.Integer(13)) {
    return absl::DataLossError("it fails its checksum");
  }
  ABSL_RETURN_IF_ERROR(Validate(state, limits));
  ABSL_RETURN_IF_ERROR(Replay(database, row.Integer(0), session));
  return Validate(state, limits);
}

std::string Serialize(const LayerRecord& record) {
  std::string bytes;
  Put(bytes, record.weight_version);
  Put(bytes, record.weight_id);
  Put(bytes, record.has_sums);
  return bytes;
}

absl::Status ReadLayers(Database& database, int64_t key, StoredSession& session) {
  const auto add = [&](const Row& row) {
    const auto record = std::make_shared<LayerRecord>(std::string(row.Bytes(0)));
    std::string_view bytes = row.Bytes(1);
    const bool whole = RowChecksum(session.head.id, record->name, bytes) == row.Integer(2) &&
                       Take(bytes, record->weight_version) && Take(bytes, record->weight_id) &&
                       Take(bytes, record->has_sums);
    if (!whole) return absl::DataLossError("layer " + Quote(record->name) + " fails its checksum");
    session.layers[record->name] = record;
    return absl::OkStatus();
  };
  return database.Query("SELECT name, record, checksum FROM layers WHERE session = ?", add, key);
}

absl::Status ReadMarks(Database& database, int64_t key, StoredSession& session) {
  const auto note = [&](const Row& row) {
    if (RowChecksum(session.head.id, row.Integer(0), row.Integer(1)) != row.Integer(2)) {
      return absl::DataLossError("its marks fail their checksum");
    }
    session.marks.moving = row.Integer(0) != 0;
    if (row.Integer(1) != 0) session.marks.expired_at = absl::FromUnixMillis(row.Integer(1));
    return absl::OkStatus();
  };
  return database.Query("SELECT moving, expired_at, checksum FROM marks WHERE session = ?", note,
                        key);
}

// Rows that have lost their session would otherwise pass for nothing.
absl::Status CheckNoOrphans(Database& database) {
  return database.Query(
      "SELECT session FROM changes UNION SELECT session FROM layers UNION "
      "SELECT session FROM marks EXCEPT SELECT key FROM sessions",
      [](const Row&) { return absl::DataLossError("it has rows that belong to no session"); });
}

absl::StatusOr<std::optional<int64_t>> KeyOf(Database& database, std::string_view id) {
  return database.Integer("SELECT key FROM sessions WHERE id = ?", id);
}

}  // namespace

absl::StatusOr<std::vector<StoredSession>> ReadAll(Database& database, int version,
                                                   const Limits& limits) {
  std::vector<StoredSession> sessions;
  if (version == 0) return sessions;
  const auto read = [&](const Row& row) -> absl::Status {
    StoredSession& session = sessions.emplace_back();
    ABSL_RETURN_IF_ERROR(ReadSession(database, row, limits, session));
    if (version == 1) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(ReadLayers(database, row.Integer(0), session));
    return ReadMarks(database, row.Integer(0), session);
  };
  ABSL_RETURN_IF_ERROR(database.Query(
      "SELECT key, id, owner, label, device, lease_nanoseconds, head_checksum, history_len, "
      "margin, algorithm, initial_scale, step, last_commit_digest, checksum, generation "
      "FROM sessions ORDER BY key",
      [&](const Row& row) {
        return In(read(row), "the session labelled " + Quote(row.Bytes(3)));
      }));
  ABSL_RETURN_IF_ERROR(version == 1 ? absl::OkStatus() : CheckNoOrphans(database));
  return sessions;
}

absl::Status AddSession(Database& database, const SessionHead& head, const Snapshot& state,
                        const LayerRecords& layers) {
  // An expired session that a full disk kept may have had this id.
  ABSL_RETURN_IF_ERROR(RemoveSession(database, head.id));
  const ScalingOptions& options = state.options;
  ABSL_RETURN_IF_ERROR(database.Run(
      "INSERT INTO sessions (id, owner, label, device, lease_nanoseconds, head_checksum, "
      "history_len, margin, algorithm, initial_scale, generation) "
      "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
      head.id, head.owner, head.label, head.device, absl::ToInt64Nanoseconds(head.lease),
      ChecksumOf(head), options.history_len, options.margin, options.algorithm,
      options.initial_scale.value_or(0), head.generation));
  ABSL_RETURN_IF_ERROR(ChangeLayers(database, head.id, layers));
  return ReplaceSnapshot(database, head.id, state, 0);
}

absl::Status RemoveSession(Database& database, std::string_view id) {
  ABSL_ASSIGN_OR_RETURN(const auto key, KeyOf(database, id));
  if (!key) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(database.Run("DELETE FROM changes WHERE session = ?", *key));
  ABSL_RETURN_IF_ERROR(database.Run("DELETE FROM slots WHERE session = ?", *key));
  ABSL_RETURN_IF_ERROR(database.Run("DELETE FROM layers WHERE session = ?", *key));
  ABSL_RETURN_IF_ERROR(database.Run("DELETE FROM marks WHERE session = ?", *key));
  return database.Run("DELETE FROM sessions WHERE key = ?", *key);
}

// Here and below, REPLACE would pass over the triggers that keep the totals.
absl::Status SetMarks(Database& database, std::string_view id, const SessionMarks& marks) {
  const int64_t moving = marks.moving ? 1 : 0;
  const int64_t expired_at = marks.expired_at ? absl::ToUnixMillis(*marks.expired_at) : 0;
  return database.Run(
      "INSERT INTO marks SELECT key, ?, ?, ? FROM sessions WHERE id = ? ON CONFLICT DO UPDATE SET "
      "moving = excluded.moving, expired_at = excluded.expired_at, checksum = excluded.checksum",
      moving, expired_at, RowChecksum(id, moving, expired_at), id);
}

absl::Status ChangeLayers(Database& database, std::string_view id, const LayerRecords& changes) {
  if (changes.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const auto key, KeyOf(database, id));
  if (!key) return absl::OkStatus();
  for (const auto& [name, record] : changes) {
    if (record == nullptr) {
      ABSL_RETURN_IF_ERROR(
          database.Run("DELETE FROM layers WHERE session = ? AND name = ?", *key, name));
      continue;
    }
    const std::string bytes = Serialize(*record);
    ABSL_RETURN_IF_ERROR(
        database.Run("INSERT INTO layers VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
                     "record = excluded.record, checksum = excluded.checksum",
                     *key, name, bytes, RowChecksum(id, name, bytes)));
  }
  return absl::OkStatus();
}

absl::Status ReplaceSnapshot(Database& database, std::string_view id, const Snapshot& state,
                             int64_t position) {
  ABSL_ASSIGN_OR_RETURN(const auto key, KeyOf(database, id));
  if (!key) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(
      database.Run("DELETE FROM changes WHERE session = ? AND position <= ?", *key, position));
  for (const SlotSnapshot& slot : state.slots) {
    const std::string_view history(reinterpret_cast<const char*>(slot.history.data()),
                                   slot.history.size() * sizeof(float));
    ABSL_RETURN_IF_ERROR(database.Run("REPLACE INTO slots VALUES (?, ?, ?, ?, ?, ?)", *key,
                                      slot.name, slot.format, history, slot.open_amax,
                                      slot.previous_amax));
  }
  return database.Run(
      "UPDATE sessions SET step = ?, last_commit_digest = ?, checksum = ? WHERE key = ?",
      state.step, state.last_commit_digest, Checksum(state), *key);
}

absl::StatusOr<int64_t> AppendChange(Database& database, std::string_view id,
                                     const ScalingChange& change) {
  std::string amaxes;
  amaxes.reserve(StoredBytes(change));
  for (const auto& [slot, format, amax] : change.amaxes) {
    Put(amaxes, format);
    Put(amaxes, amax);
    Put(amaxes, static_cast<uint32_t>(slot.size()));
    amaxes.append(slot);
  }
  ABSL_RETURN_IF_ERROR(database.Run(
      "INSERT INTO changes (session, step, commits, digest, amaxes, checksum) "
      "SELECT key, ?, ?, ?, ?, ? FROM sessions WHERE id = ?",
      change.step, change.commits, change.digest, amaxes, ChecksumOf(id, change, amaxes), id));
  return sqlite3_last_insert_rowid(database.handle());
}

}  // namespace fp8d::store_format
