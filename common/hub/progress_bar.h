#ifndef QUIRE_COMMON_HUB_PROGRESS_BAR_H_
#define QUIRE_COMMON_HUB_PROGRESS_BAR_H_

#include <chrono>
#include <cstdint>
#include <string>

namespace quire {

// Shows one download on stderr: as a bar on a terminal, and otherwise as a line
// every ten seconds. Small files that arrive at once show nothing.
class ProgressBar {
 public:
  ProgressBar(std::string name, int64_t total_bytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Update(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::string name_;
  int64_t total_bytes_;
  int64_t first_bytes_ = -1;  // Where a resumed download began.
  bool terminal_;
  bool drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_ = start_ + std::chrono::milliseconds(200);
};

}  // namespace quire

#endif  // QUIRE_COMMON_HUB_PROGRESS_BAR_H_
