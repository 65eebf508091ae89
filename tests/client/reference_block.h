// A block in plain fp64, with the derivatives written from the formulas.

#ifndef FP8D_TESTS_CLIENT_REFERENCE_BLOCK_H_
#define FP8D_TESTS_CLIENT_REFERENCE_BLOCK_H_

#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

namespace fp8d::client::reference {

// A row-major matrix, whose width the stage knows.
using Values = std::vector<double>;

struct Stage {
  enum class Kind { kLinear, kLayerNorm, kRmsNorm, kSwiGlu };

  bool is_norm() const { return kind == Kind::kLayerNorm || kind == Kind::kRmsNorm; }

  Kind kind = Kind::kLinear;
  bool add_residual = false;
  size_t in = 0;
  size_t out = 0;
  std::vector<float> weight;
  std::vector<float> bias;
  // Set by Forward(), with the residual added.
  Values input;
  // Set by Backward().
  Values grad_weight;
  Values grad_bias;
};

inline double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Normalizes `row` in place, and returns the factor that it was multiplied by.
inline double Normalize(const Stage& stage, Values& row) {
  const auto count = static_cast<double>(row.size());
  double mean = 0;
  double variance = 0;
  if (stage.kind == Stage::Kind::kLayerNorm) {
    for (const double x : row) mean += x / count;
  }
  for (const double x : row) variance += (x - mean) * (x - mean) / count;
  const double factor = 1 / std::sqrt(variance + 1e-5);
  for (double& x : row) x = (x - mean) * factor;
  return factor;
}

inline void ForwardRow(const Stage& s, Values x, std::span<double> y) {
  if (s.is_norm()) Normalize(s, x);
  for (size_t n = 0; n < s.out; ++n) {
    y[n] = s.bias.empty() ? 0 : s.bias[n];
    if (s.kind == Stage::Kind::kSwiGlu) {
      y[n] = x[n] * Sigmoid(x[n]) * x[s.out + n];
    } else if (s.is_norm()) {
      y[n] += x[n] * s.weight[n];
    } else {
      for (size_t k = 0; k < s.in; ++k) y[n] += x[k] * s.weight[n * s.in + k];
    }
  }
}

// `dx` starts as zeros.
inline void BackwardRow(Stage& s, Values x, std::span<const double> dy, std::span<double> dx) {
  for (size_t n = 0; n < s.bias.size(); ++n) s.grad_bias[n] += dy[n];
  if (s.kind == Stage::Kind::kSwiGlu) {
    for (size_t n = 0; n < s.out; ++n) {
      const double sigmoid = Sigmoid(x[n]);
      dx[n] = dy[n] * x[s.out + n] * sigmoid * (1 + x[n] * (1 - sigmoid));
      dx[s.out + n] = dy[n] * x[n] * sigmoid;
    }
  } else if (s.is_norm()) {
    const double factor = Normalize(s, x);
    const double centred = s.kind == Stage::Kind::kLayerNorm ? 1 : 0;
    for (size_t n = 0; n < s.out; ++n) {
      s.grad_weight[n] += dy[n] * x[n];
      for (size_t k = 0; k < s.in; ++k) {
        const double jacobian =
            (n == k ? 1 : 0) - (centred + x[n] * x[k]) / static_cast<double>(s.in);
        dx[k] += dy[n] * s.weight[n] * factor * jacobian;
      }
    }
  } else {
    for (size_t n = 0; n < s.out; ++n) {
      for (size_t k = 0; k < s.in; ++k) {
        s.grad_weight[n * s.in + k] += dy[n] * x[k];
        dx[k] += dy[n] * s.weight[n * s.in + k];
      }
    }
  }
}

inline Values RowOf(const Values& values, size_t row, size_t width) {
  const auto span = std::span(values).subspan(row * width, width);
  return {span.begin(), span.end()};
}

inline void AddTo(Values& sum, const Values& term) {
  for (size_t i = 0; i < term.size(); ++i) sum.at(i) += term[i];
}

inline Values Forward(std::vector<Stage>& stages, std::span<const float> input) {
  Values x(input.begin(), input.end());
  Values residual;
  for (Stage& s : stages) {
    if (s.add_residual) AddTo(x, residual);
    if (s.is_norm()) residual = x;
    s.input = x;
    const size_t rows = x.size() / s.in;
    x.assign(rows * s.out, 0);
    for (size_t row = 0; row < rows; ++row) {
      ForwardRow(s, RowOf(s.input, row, s.in), std::span(x).subspan(row * s.out));
    }
  }
  return x;
}

// Returns the input's gradient.
inline Values Backward(std::vector<Stage>& stages, std::span<const float> grad_output) {
  Values dy(grad_output.begin(), grad_output.end());
  Values grad_residual;
  for (auto s = stages.rbegin(); s != stages.rend(); ++s) {
    s->grad_weight.assign(s->weight.size(), 0);
    s->grad_bias.assign(s->bias.size(), 0);
    Values dx(s->input.size());
    for (size_t row = 0; row < dx.size() / s->in; ++row) {
      BackwardRow(*s, RowOf(s->input, row, s->in), RowOf(dy, row, s->out),
                  std::span(dx).subspan(row * s->in));
    }
    if (s->is_norm()) {
      AddTo(dx, grad_residual);
      grad_residual = s->add_residual ? dx : Values();
    }
    dy = dx;
  }
  return dy;
}

}  // namespace fp8d::client::reference

#endif  // FP8D_TESTS_CLIENT_REFERENCE_BLOCK_H_
