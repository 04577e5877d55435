#include "common/hub/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"

namespace quire {

ProgressBar::ProgressBar(std::string name, int64_t total_bytes)
    : name_(std::move(name)),
      total_bytes_(total_bytes),
      terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (drawn_ && terminal_) std::fputc('\n', stderr);
}

void ProgressBar::Update(int64_t bytes) {
  if (first_bytes_ < 0 || bytes < first_bytes_) first_bytes_ = bytes;
  const Clock::time_point now = Clock::now();
  if (now < next_draw_ && !(drawn_ && bytes == total_bytes_)) return;
  next_draw_ = now + std::chrono::milliseconds(terminal_ ? 100 : 10'000);
  drawn_ = true;

  constexpr int kWidth = 20;
  const double fraction =
      static_cast<double>(bytes) / std::max<int64_t>(total_bytes_, 1);
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const std::string bar(static_cast<size_t>(fraction * kWidth), '#');
  absl::FPrintF(stderr, "%s%.32s [%-*s] %.0f/%.0f MB %.0f MB/s%s",
                terminal_ ? "\r" : "", name_, kWidth, bar, bytes / 1e6,
                total_bytes_ / 1e6, (bytes - first_bytes_) / 1e6 / seconds,
                terminal_ ? "\033[K" : "\n");
}

}  // namespace quire
