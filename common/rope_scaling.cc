#include "common/rope_scaling.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <string>
#include <string_view>

#include "common/status.h"

// Frequencies are computed in float32, operation by operation as transformers
// does: at position 100,000, one unit in their last place is 0.01 radians.

namespace quire {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Positions per radian for pair `i`.
float Period(double theta, int dim, int i) {
  const float exponent = static_cast<float>(2 * i) / static_cast<float>(dim);
  return std::pow(static_cast<float>(theta), exponent);
}

ScaledRope Unscaled(const JsonField& /*settings*/,
                    const RopeGeometry& geometry) {
  ScaledRope result{.covered_positions = 1.0 * geometry.max_positions};
  for (int i = 0; i < geometry.dim / 2; ++i) {
    result.rope.frequencies.push_back(1 /
                                      Period(geometry.theta, geometry.dim, i));
  }
  return result;
}

double ReadFactor(const JsonField& settings,
                  std::optional<double> fallback = {}) {
  const double factor = settings["factor"].Number(fallback);
  if (factor >= 1) return factor;
  settings["factor"].Fail(Concat("must be at least 1, not ", factor));
  return 1;
}

ScaledRope Linear(const JsonField& settings, const RopeGeometry& geometry) {
  const double factor = ReadFactor(settings);
  ScaledRope result = Unscaled(settings, geometry);
  for (float& frequency : result.rope.frequencies) {
    frequency /= static_cast<float>(factor);
  }
  result.covered_positions *= factor;
  return result;
}

// Static, as in vLLM: every position uses the base of the longest sequence.
ScaledRope Dynamic(const JsonField& settings, const RopeGeometry& geometry) {
  const double factor = ReadFactor(settings);
  RopeGeometry stretched = geometry;
  stretched.theta *= std::pow(factor * factor - (factor - 1),
                              geometry.dim / (geometry.dim - 2.0));
  ScaledRope result = Unscaled(settings, stretched);
  result.covered_positions *= factor;
  return result;
}

ScaledRope Llama3(const JsonField& settings, const RopeGeometry& geometry) {
  const auto factor = static_cast<float>(ReadFactor(settings));
  const auto low =
      static_cast<float>(settings["low_freq_factor"].PositiveNumber());
  const auto high =
      static_cast<float>(settings["high_freq_factor"].PositiveNumber());
  if (high < low) settings["high_freq_factor"].Fail("is below low_freq_factor");
  const auto original = static_cast<float>(geometry.original_positions);
  ScaledRope result = Unscaled(settings, geometry);
  for (float& frequency : result.rope.frequencies) {
    const float wavelength = (1 / frequency) * static_cast<float>(kTurn);
    if (wavelength > original / low) {
      frequency /= factor;
    } else if (wavelength > original / high) {
      const float smooth = ((1 / wavelength) * original - low) / (high - low);
      frequency = (1 - smooth) * frequency / factor + smooth * frequency;
    }
  }
  return result;
}

double YarnAttentionFactor(const JsonField& settings, double factor) {
  const auto gain = [factor](double k) {
    return 1 + 0.1 * k * std::log(factor);
  };
  const double mscale = settings["mscale"].Number(0);
  const double all_dim = settings["mscale_all_dim"].Number(0);
  return settings["attention_factor"].PositiveNumber(
      mscale != 0 && all_dim != 0 ? gain(mscale) / gain(all_dim) : gain(1));
}

ScaledRope Yarn(const JsonField& settings, const RopeGeometry& geometry) {
  const double original = geometry.original_positions;
  // Only an explicit null asks for the ratio, so a forgotten factor is caught.
  const double factor =
      settings["factor"].is_null()
          ? ReadFactor(settings, geometry.max_positions / original)
          : ReadFactor(settings);
  // The pair that turns `turns` times over the original context.
  const auto pair_with = [&](double turns) {
    return geometry.dim * std::log(original / (turns * kTurn)) /
           (2 * std::log(geometry.theta));
  };
  double low = pair_with(settings["beta_fast"].PositiveNumber(32));
  double high = pair_with(settings["beta_slow"].PositiveNumber(1));
  if (high < low) settings["beta_fast"].Fail("is below beta_slow");
  if (settings["truncate"].Bool(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, geometry.dim - 1.0);
  if (low == high) high += 0.001;

  ScaledRope result{.covered_positions = std::max<double>(
                        geometry.max_positions, original * factor)};
  result.rope.attention_factor =
      static_cast<float>(YarnAttentionFactor(settings, factor));
  for (int i = 0; i < geometry.dim / 2; ++i) {
    const float period = Period(geometry.theta, geometry.dim, i);
    const float ramp = (static_cast<float>(i) - static_cast<float>(low)) /
                       static_cast<float>(high - low);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    result.rope.frequencies.push_back(
        1 / (static_cast<float>(factor) * period) * (1 - kept) +
        1 / period * kept);
  }
  return result;
}

struct RopeKind {
  std::string_view name;
  ScaledRope (*scale)(const JsonField&, const RopeGeometry&);
  std::string_view keys;  // Each between spaces.
};

// M-RoPE's keys are harmless: for text, its three axes are equal.
constexpr std::string_view kCommonKeys =
    " rope_type type rope_theta partial_rotary_factor finetuned"
    " original_max_position_embeddings mrope_section mrope_interleaved ";

// Some published configs have attn_factor, which transformers and vLLM ignore.
constexpr std::array<RopeKind, 5> kKinds = {{
    {"default", Unscaled, ""},
    {"linear", Linear, " factor "},
    {"dynamic", Dynamic, " factor "},
    {"llama3", Llama3, " factor low_freq_factor high_freq_factor "},
    {"yarn", Yarn,
     " factor beta_fast beta_slow truncate attention_factor mscale"
     " mscale_all_dim attn_factor "},
}};

void RefuseOtherKeys(const JsonField& settings, const RopeKind& kind) {
  const std::string known = Concat(kCommonKeys, kind.keys);
  for (const std::string& key : settings.Keys()) {
    const JsonField field = settings[key];
    if (!field.present() ||
        known.find(Concat(" ", key, " ")) != std::string::npos) {
      continue;
    }
    if (key == "factor" && field.Number() == 1) continue;
    field.Fail(Concat("is not a setting of rope_type \"", kind.name, "\""));
  }
}

}  // namespace

ScaledRope ScaleRope(const JsonField& settings, const RopeGeometry& geometry) {
  const JsonField type = settings["rope_type"].Or(settings["type"]);
  const auto* kind =
      std::ranges::find(kKinds, type.String("default"), &RopeKind::name);
  if (kind == kKinds.end()) {
    type.Fail(Concat(type.Excerpt(),
                     " is not implemented; the kinds are "
                     "default, linear, dynamic, llama3 and yarn"));
    return {};
  }
  RefuseOtherKeys(settings, *kind);
  ScaledRope result = kind->scale(settings, geometry);
  const auto usable = [](float value) {
    return std::isfinite(value) && value > 0;
  };
  if (!usable(result.rope.attention_factor) ||
      !std::ranges::all_of(result.rope.frequencies, usable)) {
    settings.Fail("gives frequencies outside the range of float32");
  }
  return result;
}

}  // namespace quire
