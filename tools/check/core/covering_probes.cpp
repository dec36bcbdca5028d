#include "core/covering_probes.h"

#include <algorithm>

#include "core/covering.h"

namespace fp8check {
namespace {

// Every kind of probe runs at these shapes, so they are thinner than those for pairs.
constexpr double kMostElementsOfThinShapes = 0x1p22;
constexpr double kMostElementsAtQuick = 0x1p18;
// Beyond this, one call costs more than a case does otherwise.
constexpr double kMostElementsRunAgain = 0x1p17;

class CoveringProbes {
 public:
  CoveringProbes(const Plan& plan, const ProbeTable& table, uint64_t seed)
      : plan_(plan), table_(table), random_(seed) {}

  Probes make(const Probes& listed) {
    for (const DimensionGroup& group : classes_.groups) {
      if (group.cells.empty()) return {};  // the limits leave nothing of production's range
    }
    add_each_class(kMostElementsAtQuick, kMostElementsAtQuick, 0);
    if (plan_.level > Level::quick) {
      add_every_kind(listed);
      add_each_pair(0, cap_, 3);
    }
    add_exempt_shapes();
    if (plan_.level == Level::thorough) add_each_pair(cap_, thorough_cap_, 4);
    return std::move(all_);
  }

 private:
  [[nodiscard]] Probes probes_at(const Shape& shape) const {
    Probes probes = table_.unlisted_at(shape);
    std::erase_if(probes, [&](const Probe& probe) {
      return (probe.has_nan && !plan_.supports.nan) || plan_.supports.waived.contains(probe.kind);
    });
    return probes;
  }

  void add(Probe probe, bool only_once) {
    probe.only_once = only_once;
    if (probe.optional.empty() && plan_.signature.length_in(probe.shape, "M") > kMostBlocksAlongY) {
      probe.optional =
          "this case has more rows than a grid has blocks along y or z; if the kernel takes fewer, "
          "say supports={\"M\": range(1, 65536)} or --supports M=1..65535";
    }
    note_covered(probe);
    all_.push_back(std::move(probe));
  }

  // Returns whether its kind was new to any of its classes.
  bool note_covered(const Probe& probe) {
    bool is_new = false;
    for (const size_t index : classes_.classes_of(probe.shape)) {
      if (classes_.classes[index].crosses) is_new |= covered_.emplace(probe.kind, index).second;
    }
    return is_new;
  }

  // One probe of each of these kinds, or else of the lead kinds, or else the first that there is.
  void add_lead(const Shape& shape, double most_run_again, std::set<std::string> kinds = {}) {
    const Probes probes = probes_at(shape);
    if (kinds.empty()) {
      for (const Probe& probe : probes) {
        if (std::ranges::count(covering_.lead, probe.kind) > 0) kinds.insert(probe.kind);
      }
      if (kinds.empty() && !probes.empty()) kinds.insert(probes.front().kind);
    }
    for (const Probe& probe : probes) {
      if (kinds.erase(probe.kind) > 0) add(probe, size_.largest(shape) > most_run_again);
    }
  }

  // These probes get every run: with strides, on other data and so on. Returns their shapes.
  // A class with no shape within `limit` gets its smallest, unless that passes `most`.
  std::vector<Shape> add_each_class(double limit, double most, uint64_t stream) {
    std::vector<Shape> shapes = design_.for_each_class(limit, random_.fork(stream));
    std::erase_if(shapes, [&](const Shape& shape) { return size_.largest(shape) > most; });
    for (const Shape& shape : shapes) add_lead(shape, kMostElements);
    return shapes;
  }

  // The kind of probe is one more factor. A kind that needs more room than the thin shape of a
  // class has, such as two blocks of K, gets a wider one.
  void add_every_kind(const Probes& listed) {
    for (const Probe& probe : listed) note_covered(probe);
    std::vector<Shape> shapes = add_each_class(kMostElementsOfThinShapes, thorough_cap_, 1);
    std::ranges::move(design_.for_each_class(kMostElements, random_.fork(2)),
                      back_inserter(shapes));
    Random random = random_.fork(5);
    for (const Shape& shape : shapes) {
      if (size_.largest(shape) > kMostElements) continue;
      const Probes probes = probes_at(shape);
      for (auto first = probes.begin(); first != probes.end();) {
        const auto end = std::find_if(
            first, probes.end(), [&](const Probe& probe) { return probe.kind != first->kind; });
        const Probe& probe = first[random.below(end - first)];
        const bool seeks_races =
            probe.kind == "realistic" && size_.largest(shape) <= kMostElementsRunAgain;
        if (note_covered(probe)) add(probe, !seeks_races);
        first = end;
      }
    }
  }

  void add_each_pair(double from, double limit, uint64_t stream) {
    for (const Shape& shape : design_.for_each_pair(from, limit, random_.fork(stream))) {
      add_lead(shape, kMostElementsRunAgain);
    }
  }

  void add_exempt_shapes() {
    for (const ShapeList& list : covering_.exempt) {
      if (plan_.level < std::max(list.from, Level::standard)) continue;
      for (const Shape& shape : list.shapes) {
        add_lead(plan_.fit(shape), kMostElementsRunAgain, list.kinds);
      }
    }
  }

  const Plan& plan_;
  const ProbeTable& table_;
  const Covering& covering_ = table_.covering;
  const LengthClasses classes_{plan_, covering_};
  const ShapeSize size_{plan_, covering_};
  CoveringDesign design_{classes_, size_};
  // Limits may fix a model's weights at more than a cap. The other dimensions still vary then.
  const double least_ = size_.largest(plan_.fit(Shape(classes_.rank, 1)));
  const double cap_ = std::max(kMostElements, least_);
  const double thorough_cap_ = std::max(covering_.thorough_cap, 4 * least_);
  Random random_;
  std::set<std::pair<std::string, size_t>> covered_;  // kinds of probe, with classes
  Probes all_;
};

}  // namespace

Probes covering_probes(const Plan& plan, const ProbeTable& table, const Probes& listed,
                       uint64_t seed) {
  return CoveringProbes(plan, table, seed).make(listed);
}

}  // namespace fp8check
