// What `convert` tells of the weights that it has chosen.

#ifndef FP8D_CLIENT_CLI_CONVERT_WARNINGS_H_
#define FP8D_CLIENT_CLI_CONVERT_WARNINGS_H_

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "client/cli/files/contents.h"
#include "client/cli/files/json.h"

namespace fp8d::cli {

// Gives each text once, with the first tensor that it is true of and their number.
class Warnings {
 public:
  void Add(const Entry& tensor, const std::string& text);
  // Warns if a tensor-parallel split over `ranks` would cut through the weight's blocks.
  void CheckSplit(const Entry& weight, const Json& config, int64_t ranks);

  std::vector<std::string> Lines() const;

 private:
  std::map<std::string, std::pair<Entry, int>> found_;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CONVERT_WARNINGS_H_
