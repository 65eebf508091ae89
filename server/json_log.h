#ifndef FP8D_SERVER_JSON_LOG_H_
#define FP8D_SERVER_JSON_LOG_H_

namespace fp8d {

// From now on, writes each log entry to standard error as one line of JSON.
void LogAsJson();

}  // namespace fp8d

#endif  // FP8D_SERVER_JSON_LOG_H_
