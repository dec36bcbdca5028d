#pragma once

#include <string>
#include <string_view>

#include "fp8check/report.h"

namespace fp8check {

// The name of the case, never run, that stands for all that an interrupted run did not reach.
constexpr std::string_view kUnfinished = "unfinished";

std::string_view name_of(Status status);
std::string_view name_of(Method method);
std::string_view name_of(RanOn ran_on);

// The kinds of fault, with "perhaps" before each that is not confirmed.
std::string diagnosis_of(const Verdict& verdict);

// A failure that no known-failures file expects, or a pass that one does not.
bool is_surprise(const Verdict& verdict);

// A table's row as "FILE:LINE KERNEL"; empty for any other case.
std::string row_of(const Verdict& verdict);

// The name, the method, how much is wrong, and the diagnosis.
std::string headline(const Verdict& verdict);

// Printable lines, indented, with all else that is known of a case.
std::string details_of(const Verdict& verdict);

// What was tested and where; how many cases ended how; and the verdict in capitals.
std::string subject_of(const Report& report);
std::string totals_of(const Report& report);
std::string_view outcome_of(const Report& report);

// The first few faults that its unexpected failures name, as diagnosis_of() writes them.
std::string likeliest_of(const Report& report);

// What follows "passes with": the keys, and their cost. Empty if none were found.
std::string passing_keys_of(const Report& report);

// The report's, with fp8check's own; and the same in one line.
std::map<std::string, std::string> versions_of(const Report& report);
std::string versions_line(const Report& report);

// One line of valid UTF-8, fit for a terminal, a CI log or XML. Whatever else it held, or would
// steer those, is written as escapes.
std::string printable(std::string_view text);

// The text, with a reference such as &#60; for each character that is in `special`.
std::string with_references(std::string_view text, std::string_view special);

// For an element or attribute of XML or HTML: any text, and lines that are printable already.
std::string xml_text(std::string_view text);
std::string xml_lines(std::string_view lines);

// The text, cut short with "..." if it has over `most` bytes.
std::string shortened(std::string_view text, size_t most);

std::string counted(size_t count, std::string_view noun);

}  // namespace fp8check
