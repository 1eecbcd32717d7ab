// The random numbers of the steps, equal to those that torchvision's steps would get.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace tfs::images {

// The lowest and the highest value of a uniform draw.
using Bounds = std::array<double, 2>;

class Draws {
 public:
  virtual ~Draws() = default;

  // torch.randint(count)
  virtual int32_t below(int32_t count) = 0;
  // torch.rand()
  virtual float unit() = 0;
  // Tensor.uniform_
  virtual float uniform(Bounds bounds) = 0;
  // random.choices if `by_python`, and otherwise torch.multinomial.
  virtual size_t choose(const std::vector<double>& weights, bool by_python) = 0;
  // torch.exp, which draws nothing. Its last bit depends on the build of torch.
  virtual float exp(float power) = 0;
};

// The words of std::mt19937, which torch's generator gives too. This one computes its state word by
// word as it is needed, since computing all of it takes as long as a batch of ten small images.
class LazyTwister {
 public:
  explicit LazyTwister(uint32_t seed) { state_[0] = seed; }

  uint32_t next() {
    const size_t ahead = at_ + kShift;
    if (num_seeded_ < kSize) seed_until(ahead + 1);
    const uint32_t joined = (state_[at_] & 0x80000000) | (state_[(at_ + 1) % kSize] & 0x7FFFFFFF);
    uint32_t word = state_[at_] = state_[ahead % kSize] ^ joined >> 1 ^ (joined & 1) * 0x9908B0DF;
    at_ = (at_ + 1) % kSize;
    word ^= word >> 11;
    word ^= word << 7 & 0x9D2C5680;
    word ^= word << 15 & 0xEFC60000;
    return word ^ word >> 18;
  }

 private:
  static constexpr size_t kSize = 624, kShift = 397;

  void seed_until(size_t end) {
    uint32_t last = state_[num_seeded_ - 1];
    for (size_t i = num_seeded_; i < end; ++i) {
      state_[i] = last = 1812433253 * (last ^ last >> 30) + static_cast<uint32_t>(i);
    }
    num_seeded_ = end;
  }

  uint32_t state_[kSize];
  size_t num_seeded_ = 1, at_ = 0;
};

// The draws that follow torch.manual_seed(seed), without calling torch for the usual ones.
class SeededDraws final : public Draws {
 public:
  // Returns draws by torch itself from a generator with this seed, after it has given some words.
  using TakeOver = std::function<Draws&(size_t num_words)>;

  // `rounds_once` says whether torch's uniform_ multiplies and adds in one instruction.
  SeededDraws(uint64_t seed, bool rounds_once, TakeOver take_over)
      : engine_(static_cast<uint32_t>(seed)),
        rounds_once_(rounds_once),
        take_over_(std::move(take_over)) {}

  int32_t below(int32_t count) override {
    if (torch_) return torch_->below(count);
    return static_cast<int32_t>(word() % static_cast<uint32_t>(count));
  }

  float unit() override {
    return torch_ ? torch_->unit() : static_cast<float>(word() & 0xFFFFFF) * 0x1p-24f;
  }

  float uniform(Bounds bounds) override {
    if (torch_) return torch_->uniform(bounds);
    const auto low = static_cast<float>(bounds[0]), high = static_cast<float>(bounds[1]);
    const float value =
        rounds_once_ ? std::fma(unit(), high - low, low) : unit() * (high - low) + low;
    if (value < high || low == high) return value;
    --num_words_;  // Some releases of torch turn the upper bound into the lower, so ask this one.
    return by_torch().uniform(bounds);
  }

  size_t choose(const std::vector<double>& weights, bool by_python) override {
    return by_torch().choose(weights, by_python);
  }

  float exp(float power) override { return by_torch().exp(power); }

 private:
  uint32_t word() {
    ++num_words_;
    return engine_.next();
  }

  // Hands this draw and all later ones to torch.
  Draws& by_torch() {
    if (!torch_) torch_ = &take_over_(num_words_);
    return *torch_;
  }

  LazyTwister engine_;
  bool rounds_once_;
  TakeOver take_over_;
  size_t num_words_ = 0;
  Draws* torch_ = nullptr;
};

// Draws a share of `area` and an aspect ratio, as erasing and resized cropping do. Returns the
// rounded sides of that rectangle: first the one that grows with the ratio.
inline std::array<double, 2> draw_rectangle(Draws& draws, double area, Bounds share,
                                            Bounds log_ratio) {
  const double part = area * draws.uniform(share);
  const float power = draws.uniform(log_ratio);
  const auto sides_at = [&](double ratio) {
    return std::array{std::sqrt(part * ratio), std::sqrt(part / ratio)};
  };
  const auto is_close_call = [](double side) {
    return std::abs(side - std::floor(side) - 0.5) <= side * FLT_EPSILON;
  };
  auto sides = sides_at(std::exp(static_cast<double>(power)));
  if (is_close_call(sides[0]) || is_close_call(sides[1])) sides = sides_at(draws.exp(power));
  return {std::nearbyint(sides[0]), std::nearbyint(sides[1])};
}

}  // namespace tfs::images
