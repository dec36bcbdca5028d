#include "run/paths.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "core/contract.h"
#include "io/file.h"
#include "report/conditions.h"
#include "run/shape_space.h"

namespace fp8check {
namespace {

// The budget is in work and not in time, so that one seed gives the same cases on any machine that
// takes the same paths. It is by level. Elements are counted as ShapeSize::cost() does.
constexpr std::array<int64_t, 3> kMostExtraCases{200, 1000, 20'000};
constexpr std::array<int64_t, 3> kMostExtraElements{1 << 26, 1 << 29, int64_t{1} << 34};

constexpr const char* kRacingProbe = "realistic";
constexpr double kCostOfRaces = 4;  // in cases
constexpr double kMostElementsCalledAgain = 0x1p20;

// The set of paths that a shape takes, by its number.
using Route = int;
constexpr Route kNoRoute = -1;  // the kernel refused the shape, or crashed

// Two shapes on different routes.
using Bracket = std::pair<Shape, Shape>;

struct ReachedPath {
  std::set<Shape> shapes;
  std::map<std::string, double> shortfalls;  // the least at which it has had each kind of probe
  double wanted = 0;                         // the greatest that is good enough
  bool is_queued = false;
  std::deque<PlannedCase> lacking;  // a case of each kind that it has not had
  std::deque<PlannedCase> further;  // the other cases of those kinds
  double spent = 0;                 // as a share of the budget

  [[nodiscard]] bool has_had(const std::string& kind) const {
    const auto found = shortfalls.find(kind);
    return found != shortfalls.end() && found->second <= wanted;
  }
};

class PathSearch {
 public:
  PathSearch(const Request& request, const Report& report, const ExtraCaseRunner& run)
      : request_(request), report_(report), run_(run), space_(request) {
    const auto level = static_cast<size_t>(request.level);
    used_ = {"paths", 0, kMostExtraCases[level], 0, kMostExtraElements[level]};
    request_.level = std::min(request.level, Level::standard);  // `thorough` only repeats it
    request_.checkpoint.clear();
    request_.supports.waived.clear();  // plan() would make the whole plan to check their names
    waived_ = request.supports.waived;
  }

  void note(const PlannedCase& planned, bool raced, const Verdict& verdict) {
    raced_by_name_[planned.name] = raced;
    if (planned.shape.empty() || std::ranges::min(planned.shape) < 1) return;
    Route& route = routes_.try_emplace(planned.shape, kNoRoute).first->second;
    std::set<std::string> names;
    for (const PathRun& path : verdict.paths) names.insert(path.name);
    if (route == kNoRoute && !names.empty()) {
      route = numbers_.try_emplace(names, static_cast<Route>(numbers_.size())).first->second;
    }
    const bool counts =
        verdict.status != Status::skipped && (raced || planned.probe != kRacingProbe);
    const double shortfall = space_.shortfall(planned.shape);
    for (const std::string& name : names) {
      ReachedPath& path = paths_[name];
      path.shapes.insert(planned.shape);
      if (!counts) continue;
      double& least = path.shortfalls.try_emplace(planned.probe, shortfall).first->second;
      least = std::min(least, shortfall);
    }
  }

  // Each step may use the budget up to its share, so that the later ones get theirs.
  FollowUp search() {
    bracket_switches();
    find_switches(0.4);
    give_probes(0.85, &ReachedPath::lacking);
    close_thresholds();
    find_switches(0.95);
    give_probes(1, &ReachedPath::lacking);
    find_switches(1);
    give_probes(1, &ReachedPath::further);
    close_thresholds();
    for (const Bracket& bracket : brackets_) {
      if (found_.contains(routes_of(bracket))) continue;
      used_.left["changes of path that were not located"].push_back(
          fmt::format("{} to {}", shape_text(bracket.first), shape_text(bracket.second)));
    }
    for (const auto& [name, path] : paths_) {
      Names kinds;
      for (const PlannedCase& planned : path.lacking) {
        if (!path.has_had(planned.probe)) kinds.push_back(planned.probe);
      }
      if (kinds.empty()) continue;
      used_.left["paths that lack some probes"].push_back(
          fmt::format("{}: {}", name, fmt::join(kinds, ", ")));
    }
    return used_;
  }

 private:
  [[nodiscard]] Request request_at(const Shape& shape) const {
    Request request = request_;
    request.shapes = {shape_text(shape)};
    return request;
  }

  // Those that --shape plans at this very shape. Some kinds choose their own.
  [[nodiscard]] std::vector<PlannedCase> cases_at(const Shape& shape) const {
    auto cases =
        read_as([&] { return plan(request_at(shape)); }).value_or(std::vector<PlannedCase>());
    std::erase_if(cases, [&](const PlannedCase& planned) {
      return planned.shape != shape || waived_.contains(planned.probe);
    });
    std::ranges::stable_partition(
        cases, [&](const PlannedCase& planned) { return space_.is_lead(planned.probe); });
    return cases;
  }

  [[nodiscard]] double cost_of(const PlannedCase& planned) const {
    return space_.size().cost(planned.shape) * (planned.probe == kRacingProbe ? kCostOfRaces : 1);
  }

  // Of the budget, in whichever of cases and elements is the scarcer.
  [[nodiscard]] double share_of(int64_t cases, double elements) const {
    return std::max(static_cast<double>(cases) / static_cast<double>(used_.most_cases),
                    elements / static_cast<double>(used_.most_elements));
  }

  [[nodiscard]] bool affords(double cost, double share) const {
    return !stopped_ &&
           share_of(used_.cases + 1, static_cast<double>(used_.elements) + cost) <= share;
  }

  // A case that has run is not run again, unless it has yet to have the runs for races.
  bool run(const PlannedCase& planned) {
    const bool races = planned.probe == kRacingProbe;
    ExtraCase extra{planned, request_at(planned.shape), planned.name};
    std::string& name = extra.planned.name;
    if (races && raced_by_name_.contains(name) && !raced_by_name_.at(name)) name += "-races";
    if (raced_by_name_.contains(name)) return false;
    std::optional<Case> made = read_as(planned.make);
    if (!made) return false;  // that the probe cannot be built here is no fault of the kernel's
    made->name = name;
    made->optional = space_.why_optional(planned.shape);
    made->effort = {
        .seeks_races = races,
        .only_once = !races && space_.size().largest(planned.shape) > kMostElementsCalledAgain};
    extra.planned.make = [inputs = std::move(*made)] { return inputs; };
    stopped_ = !run_(extra);
    ++used_.cases;
    used_.elements += std::llround(cost_of(planned));
    note(extra.planned, races, report_.cases.back());
    return true;
  }

  // Runs the general probe at a shape that is new. Empty if the share does not allow that.
  std::optional<Route> route_at(const Shape& shape, double share) {
    if (routes_.contains(shape)) return routes_.at(shape);
    if (space_.size().largest(shape) > kMostElements ||
        !affords(space_.size().cost(shape), share)) {
      return std::nullopt;
    }
    if (const std::vector<PlannedCase> cases = cases_at(shape); !cases.empty()) {
      if (!affords(cost_of(cases.front()), share)) return std::nullopt;
      run(cases.front());
    }
    return routes_.try_emplace(shape, kNoRoute).first->second;
  }

  [[nodiscard]] std::pair<Route, Route> routes_of(const Bracket& bracket) const {
    return std::minmax(routes_.at(bracket.first), routes_.at(bracket.second));
  }

  // For each route, the best two shapes to start from towards each of its nearest routes: near each
  // other, aligned alike, cheap and not degenerate. Each route's nearest comes first.
  void bracket_switches() {
    constexpr size_t kMostNeighbours = 6;
    struct Site {
      const Shape* shape;
      Route route;
      double penalty;
      std::vector<double> place{};
    };
    std::vector<Site> sites;
    for (const auto& [shape, route] : routes_) {
      if (route == kNoRoute) continue;
      Site& site = sites.emplace_back(Site{&shape, route, space_.penalty(shape)});
      for (const int64_t length : shape) {
        site.place.push_back(std::log2(length));
        site.place.push_back(std::log2(alignment_of(length)) / 2);
      }
    }
    using Start = std::tuple<double, const Site*, const Site*>;
    std::vector<std::map<Route, Start>> starts(numbers_.size());
    for (const Site& one : sites) {
      for (const Site& other : sites) {
        if (one.route == other.route || one.place.size() != other.place.size()) continue;
        double distance = (one.penalty + other.penalty) / 2;
        for (size_t i = 0; i < one.place.size(); ++i)
          distance += std::abs(one.place[i] - other.place[i]);
        const Start start{distance, &one, &other};
        Start& best = starts[one.route].try_emplace(other.route, start).first->second;
        best = std::min(best, start);
      }
    }
    std::vector<std::pair<size_t, Start>> ranked;
    for (const auto& own : starts) {
      std::set<Start> nearest;
      for (const auto& entry : own) nearest.insert(entry.second);
      size_t rank = 0;
      for (const Start& start : nearest) {
        if (rank < kMostNeighbours) ranked.emplace_back(rank++, start);
      }
    }
    std::ranges::sort(ranked);
    std::set<std::pair<Route, Route>> seen;
    for (const auto& entry : ranked) {
      const Bracket bracket{*std::get<1>(entry.second)->shape, *std::get<2>(entry.second)->shape};
      if (seen.insert(routes_of(bracket)).second) brackets_.push_back(bracket);
    }
  }

  // Halves a bracket, and returns the parts that still hold a switch. Empty if it cannot afford to.
  std::optional<std::vector<Bracket>> split(const Bracket& bracket, double share) {
    const auto& [from, to] = bracket;
    std::vector<Bracket> parts;
    if (found_.contains(routes_of(bracket))) return parts;
    for (const Shape& middle :
         {space_.between(from, to).value_or(Shape()), space_.halfway(from, to).value_or(Shape())}) {
      if (middle.empty()) continue;
      const auto known = static_cast<Route>(numbers_.size());
      const std::optional<Route> route = route_at(middle, share);
      if (!route) return std::nullopt;
      const bool is_third = *route != routes_.at(from) && *route != routes_.at(to);
      // At a length less aligned than both ends, a known route or a refusal is for the remainder.
      bool is_ragged = false;
      for (size_t axis = 0; axis < from.size(); ++axis) {
        is_ragged = is_ragged || alignment_of(middle[axis]) <
                                     std::min(alignment_of(from[axis]), alignment_of(to[axis]));
      }
      if (*route == kNoRoute || (is_third && *route < known && is_ragged)) continue;
      if (*route != routes_.at(from)) parts.emplace_back(from, middle);
      if (*route != routes_.at(to)) parts.emplace_back(middle, to);
      return parts;
    }
    found_.insert(routes_of(bracket));
    return parts;
  }

  // One bracket may hold any number of paths, so after some cases the others have their turn.
  void find_switches(double share) {
    constexpr int64_t kCasesInATurn = 32;
    std::deque<Bracket> unaffordable;
    while (!brackets_.empty()) {
      std::vector<Bracket> stack{brackets_.front()};
      brackets_.pop_front();
      for (const int64_t end = used_.cases + kCasesInATurn; !stack.empty() && used_.cases < end;) {
        const Bracket bracket = stack.back();
        stack.pop_back();
        const std::optional<std::vector<Bracket>> parts = split(bracket, share);
        if (!parts) unaffordable.push_back(bracket);
        if (parts) stack.insert(stack.end(), parts->begin(), parts->end());
      }
      brackets_.insert(brackets_.end(), stack.begin(), stack.end());
    }
    brackets_ = unaffordable;
  }

  [[nodiscard]] Shape best_shape_of(const ReachedPath& path) const {
    return std::ranges::min(path.shapes, {}, [&](const Shape& at) { return space_.penalty(at); });
  }

  // A path that was seen at few shapes may well be taken at a better one.
  void seek_better_shape(ReachedPath& path, double share) {
    constexpr size_t kFewShapes = 8;
    if (path.shapes.size() > kFewShapes) return;
    for (size_t axis = 0; axis < best_shape_of(path).size(); ++axis) {
      const Shape best = best_shape_of(path);
      const std::optional<Shape> other = space_.with_ordinary(best, axis);
      if (other && space_.penalty(*other) < space_.penalty(best) - 1) route_at(*other, share);
    }
  }

  // The runs for races come first. The other kinds start at another place for each path, so that
  // if each gets only a few, every kind still meets some.
  void queue_probes(ReachedPath& path, size_t turn) {
    constexpr double kMostElementsOfFurtherCases = 0x1p20;
    const Shape shape = best_shape_of(path);
    path.is_queued = true;
    path.wanted = space_.shortfall(shape) + 1;
    std::set<std::string> kinds;
    for (PlannedCase& planned : cases_at(shape)) {
      if (path.has_had(planned.probe)) continue;
      if (kinds.insert(planned.probe).second) {
        path.lacking.push_back(std::move(planned));
      } else if (space_.size().largest(shape) <= kMostElementsOfFurtherCases) {
        path.further.push_back(std::move(planned));
      }
    }
    if (path.lacking.empty()) return;
    std::ranges::rotate(path.lacking,
                        path.lacking.begin() + static_cast<ptrdiff_t>(turn % path.lacking.size()));
    std::ranges::stable_partition(
        path.lacking, [](const PlannedCase& planned) { return planned.probe == kRacingProbe; });
  }

  // The next case always goes to the path that will then have had the least of the budget.
  void give_probes(double share, std::deque<PlannedCase> ReachedPath::*queue) {
    const double spent = share_of(used_.cases, static_cast<double>(used_.elements));
    for (size_t queued = 0; !stopped_;) {
      while (queued != paths_.size()) {  // any case may reach a new path
        queued = paths_.size();
        size_t turn = 0;
        for (auto& [name, path] : paths_) {
          ++turn;
          if (path.is_queued) continue;
          seek_better_shape(path, spent + (share - spent) / 4);
          queue_probes(path, turn);
        }
      }
      ReachedPath* next = nullptr;
      double least = INFINITY;
      for (auto& [name, path] : paths_) {
        while (!path.lacking.empty() && path.has_had(path.lacking.front().probe)) {
          path.lacking.pop_front();
        }
        // Where the runs for races are too dear, another kind may not be.
        std::deque<PlannedCase>& cases = path.*queue;
        if (cases.size() > 1 && !affords(cost_of(cases[0]), share) &&
            affords(cost_of(cases[1]), share)) {
          std::swap(cases[0], cases[1]);
        }
        if (cases.empty() || !affords(cost_of(cases.front()), share)) continue;
        const double after = path.spent + share_of(1, cost_of(cases.front()));
        if (after >= least) continue;
        least = after;
        next = &path;
      }
      if (next == nullptr) return;
      const PlannedCase planned = (next->*queue).front();
      (next->*queue).pop_front();
      if (run(planned)) next->spent = least;
    }
  }

  // Moves the cheapest failure to the threshold, and then across it. Returns whether a case ran.
  bool narrow(const OpenThreshold& open) {
    std::multimap<double, size_t> by_penalty;
    for (const size_t i : open.cases) by_penalty.emplace(space_.penalty(report_.cases[i].shape), i);
    std::set<Names> tried;  // a kind that --shape does not plan is of no use here
    for (const auto& entry : by_penalty) {
      const Verdict failure = report_.cases[entry.second];
      const auto dimensions = space_.signature().dimensions_of(failure.shape);
      const size_t axis =
          std::ranges::find(dimensions, open.dimension, &Dimension::name) - dimensions.begin();
      if (axis == dimensions.size()) continue;
      const std::optional<Shape> edge = space_.with(failure.shape, axis, open.failed);
      if (!edge || !tried.insert(failure.probes).second) continue;
      Shape beyond = *edge;
      beyond[axis] = open.passed;
      for (const std::optional<Shape>& shape : {edge, space_.between(*edge, beyond)}) {
        if (!shape || space_.size().largest(*shape) > kMostElements) continue;
        for (const PlannedCase& planned : cases_at(*shape)) {
          if (!failure.probes.empty() && planned.probe != failure.probes.front()) continue;
          if (!affords(cost_of(planned), 1)) return false;
          if (run(planned)) return true;
          break;
        }
      }
    }
    return false;
  }

  // Each case may change the rule, so it is found anew.
  void close_thresholds() {
    constexpr int kMostSteps = 40;
    for (bool ran = true; ran && !stopped_ && steps_ < kMostSteps; steps_ += ran ? 1 : 0) {
      ran = false;
      for (const FailureRule& rule : failure_rules(report_)) {
        for (const OpenThreshold& open : rule.open) ran = ran || narrow(open);
      }
    }
  }

  Request request_;
  const Report& report_;
  const ExtraCaseRunner& run_;
  ShapeSpace space_;
  std::set<std::string> waived_;
  FollowUp used_;
  bool stopped_ = false;
  int steps_ = 0;  // towards thresholds

  std::map<std::string, bool> raced_by_name_;  // of every case that has run
  std::map<std::set<std::string>, Route> numbers_;
  std::map<Shape, Route> routes_;
  std::map<std::string, ReachedPath> paths_;
  std::deque<Bracket> brackets_;
  std::set<std::pair<Route, Route>> found_;  // switches
};

}  // namespace

FollowUp follow_paths(const Request& request, std::span<const PlannedCase> planned,
                      const std::set<std::string>& raced, const Report& report,
                      const ExtraCaseRunner& run) {
  PathSearch search(request, report, run);
  for (size_t i = 0; i < planned.size(); ++i) {
    search.note(planned[i], raced.contains(planned[i].name), report.cases[i]);
  }
  return search.search();
}

}  // namespace fp8check
