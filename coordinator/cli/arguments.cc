#include "coordinator/cli/arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/status.h"

namespace quire {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 8>
    kAbbreviations = {{
        {"-tp", "--tensor-parallel-size"},
        {"-dp", "--data-parallel-size"},
        {"-pp", "--pipeline-parallel-size"},
        {"-ep", "--enable-expert-parallel"},
        {"-sc", "--speculative-config"},
        {"-cc", "--compilation-config"},
        {"-O", "--optimization-level"},
        {"--device-memory-utilization", "--gpu-memory-utilization"},
    }};

// Negative numbers and text such as "- item" or "---" are values.
bool IsFlag(std::string_view word) {
  const size_t dashes = word.find_first_not_of('-');
  return (dashes == 1 || dashes == 2) && absl::ascii_isalpha(word[dashes]);
}

Argument ReadFlag(std::string word) {
  if (word.starts_with("-O") && word.size() > 2 && word[2] != '=')
    word.insert(2, "=");
  Argument argument;
  if (const size_t equals = word.find('='); equals != std::string::npos) {
    argument.values = {word.substr(equals + 1)};
    argument.attached = true;
    word.resize(equals);
  }
  // What follows a dot is a JSON key, and keeps its underscores.
  const size_t dot = std::min(word.find('.'), word.size());
  std::string name = word.substr(0, dot);
  std::ranges::replace(name, '_', '-');
  for (const auto& [abbreviation, full] : kAbbreviations) {
    if (name == abbreviation) name = full;
  }
  argument.flag = name + word.substr(dot);
  return argument;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t substitution = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({substitution, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::vector<Argument> SplitArguments(std::span<const std::string> words) {
  std::vector<Argument> arguments(1);
  for (const std::string& word : words) {
    if (arguments.back().flag != "--" && (word == "--" || IsFlag(word))) {
      arguments.push_back(ReadFlag(word));
    } else {
      arguments.back().values.push_back(word);
    }
  }
  return arguments;
}

std::vector<std::string> JoinArguments(std::span<const Argument> arguments) {
  std::vector<std::string> words;
  for (const Argument& argument : arguments) {
    if (!argument.flag.empty()) words.push_back(argument.flag);
    std::span<const std::string> values = argument.values;
    // CLI11 would read "--flag=" as "--flag", and take the next word.
    if (argument.attached && !values.front().empty()) {
      words.back() += "=" + values.front();
      values = values.subspan(1);
    }
    words.insert(words.end(), values.begin(), values.end());
  }
  return words;
}

std::optional<int64_t> ParseCount(std::string_view text) {
  if (int64_t count = 0; absl::SimpleAtoi(ToAbsl(text), &count)) return count;
  if (text.empty()) return std::nullopt;
  const size_t suffix = std::string_view("kmgKMG").find(text.back());
  text.remove_suffix(1);
  double number = 0;
  if (suffix == std::string_view::npos ||
      text.find_first_not_of("0123456789.") != std::string_view::npos ||
      !absl::SimpleAtod(ToAbsl(text), &number)) {
    return std::nullopt;
  }
  number *= std::pow(suffix < 3 ? 1000 : 1024, suffix % 3 + 1);
  if (number > 0x1p53) return std::nullopt;
  return std::llround(number);
}

std::optional<std::string> Nearest(std::string_view word,
                                   std::span<const std::string> candidates) {
  std::optional<std::string> nearest;
  size_t least = word.size() / 2 + 1;
  for (const std::string& candidate : candidates) {
    const size_t distance = word.size() > 4 && candidate.starts_with(word)
                                ? 2
                                : EditDistance(word, candidate);
    if (distance < least) {
      least = distance;
      nearest = candidate;
    }
  }
  return nearest;
}

}  // namespace quire
