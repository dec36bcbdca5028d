#include "run/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "io/file.h"
#include "io/text.h"

namespace fp8check {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";
constexpr size_t kNarrowTerminal = 76;

}  // namespace

Progress::Progress(int output, std::function<Clock::time_point()> now)
    : output_(output), now_(std::move(now)) {}

void Progress::show(size_t done, size_t total, const std::string& name, size_t failed) {
  if (is_terminal_) {
    const std::string line = printable(fmt::format("[{}/{}] {}", done + 1, total, name));
    write_all(output_, std::string(kEraseLine) + shortened(line, kNarrowTerminal));
    is_shown_ = true;
    return;
  }
  const Clock::time_point now = now_();
  if (now - last_ < kInterval) return;
  last_ = now;
  write_all(output_,
            fmt::format("fp8check: {} of {} done after {} s{}; now at {}\n", done, total,
                        std::chrono::duration_cast<std::chrono::seconds>(now - start_).count(),
                        failed > 0 ? fmt::format(", and {} failed", failed) : "", printable(name)));
}

void Progress::observe(const Report& so_far, size_t total, const std::string& name) {
  if (name.empty()) return clear();
  show(so_far.cases.size(), total, name,
       std::ranges::count(so_far.cases, Status::fail, &Verdict::status));
}

void Progress::clear() {
  if (std::exchange(is_shown_, false)) write_all(output_, kEraseLine);
}

}  // namespace fp8check
