// Steps that decide which other steps run. The automatic augmentations are built from these.
#pragma once

#include <tuple>

#include "plan.h"

namespace tfs::images {

inline Step sequence(std::vector<Step> steps) {
  return {[steps = std::move(steps)](Draws& draws, Plan& plan) {
    for (const Step& step : steps) step.draw(draws, plan);
  }};
}

// Runs `step` if torch.rand() is less than `threshold`, and else `otherwise`, if there is one.
inline Step sometimes(double threshold, Step step, std::optional<Step> otherwise) {
  return {[=](Draws& draws, Plan& plan) {
    if (draws.unit() < threshold) {
      step.draw(draws, plan);
    } else if (otherwise) {
      otherwise->draw(draws, plan);
    }
  }};
}

// Runs the step that torch.randint picks.
inline Step one_of(std::vector<Step> steps) {
  require(!steps.empty(), "there is no step to pick");
  return {[steps = std::move(steps)](Draws& draws, Plan& plan) {
    steps.at(draws.below(static_cast<int32_t>(steps.size()))).draw(draws, plan);
  }};
}

// Runs the step that `Draws::choose` picks.
inline Step weighted(std::vector<Step> steps, std::vector<double> weights, bool by_python) {
  return {[=](Draws& draws, Plan& plan) {
    steps.at(draws.choose(weights, by_python)).draw(draws, plan);
  }};
}

// A threshold as in `sometimes`, and a step with a negative and with a positive magnitude.
using SignedStep = std::tuple<double, Step, Step>;

// A sub-policy of AutoAugment in version 1, which draws both chances and then both signs.
inline Step sub_policy(std::array<SignedStep, 2> steps) {
  return {[=](Draws& draws, Plan& plan) {
    const float chances[] = {draws.unit(), draws.unit()};
    const int32_t signs[] = {draws.below(2), draws.below(2)};
    for (size_t i = 0; i < steps.size(); ++i) {
      const auto& [threshold, negative, positive] = steps[i];
      if (chances[i] < threshold) (signs[i] ? positive : negative).draw(draws, plan);
    }
  }};
}

}  // namespace tfs::images
