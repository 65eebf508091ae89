// Keeps a session's LayerRecords in step with its layers.

#ifndef FP8D_SERVER_OPERATIONS_LAYER_RECORDS_H_
#define FP8D_SERVER_OPERATIONS_LAYER_RECORDS_H_

#include "server/messages/layer_record.h"
#include "server/operations/planner.h"

namespace fp8d {

// Once the call has run: gives each layer that it has changed its new record.
void UpdateRecords(SessionEdits& edits);

// Whether clients would get old weights or partial sums in silence, if a crash of the machine lost
// these changes to `records`.
bool MustOutlastCrash(const LayerRecords& changes, const LayerRecords& records);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_LAYER_RECORDS_H_
