// Tables of cells, as programs, spreadsheets and people save them.
#include "sweep/tables/readers.h"

namespace fp8check::tables {
namespace {

constexpr std::string_view kSeparators = ",;\t ";
constexpr size_t kMostColumns = 256;

std::string trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t");
  if (first == std::string_view::npos) return "";
  return std::string(text.substr(first, text.find_last_not_of(" \t") + 1 - first));
}

// Reads one record after another.
struct Cursor {
  std::string_view text;
  size_t at = 0;
  int64_t line = 1;

  [[nodiscard]] bool done() const { return at >= text.size(); }

  // Empty if a quote is not closed, or text follows it.
  std::optional<Names> record(char separator) {
    Names cells;
    do {
      skip_blanks(separator == '\t' ? " " : " \t");
      std::string cell;
      const bool has_quotes = take('"');
      if (has_quotes && !read_quoted(cell)) return std::nullopt;
      std::string bare;
      while (!done() && text[at] != separator && line_end_at(text, at) == 0) bare += text[at++];
      if (has_quotes && !trimmed(bare).empty()) return std::nullopt;
      cells.push_back(trimmed(cell + bare));
    } while (take(separator));
    at += line_end_at(text, at);
    ++line;
    return cells;
  }

 private:
  bool take(char letter) {
    const bool found = !done() && text[at] == letter;
    at += found ? 1 : 0;
    return found;
  }
  void skip_blanks(std::string_view blanks) {
    at = std::min(text.find_first_not_of(blanks, at), text.size());
  }
  bool read_quoted(std::string& cell) {
    while (!done()) {
      if (take('"') && (done() || text[at] != '"')) return true;
      line += line_end_at(text, at) == 1 ? 1 : 0;
      cell += text[at++];
    }
    return false;
  }
};

std::string letters_of(std::string_view name) {
  std::string letters = lower_case(name);
  std::erase_if(letters, [](char letter) { return letter == ' ' || letter == '_'; });
  return letters;
}

size_t filled_length(const Names& cells) {
  size_t length = cells.size();
  while (length > 0 && cells[length - 1].empty()) --length;
  return length;
}

bool looks_like_a_row(const Names& cells) {
  return std::ranges::count_if(cells, [](const std::string& cell) {
           return !cell.empty() && cell.find_first_not_of("0123456789") == std::string::npos;
         }) >= 3;
}

// As where two tables were joined.
bool is_header_again(Names cells, const Names& columns) {
  cells.resize(filled_length(cells));
  return std::ranges::equal(cells, columns, {}, letters_of, letters_of);
}

std::vector<Record> read_records(const Source& source, const Csv& csv, Cursor cursor,
                                 char separator) {
  std::set<std::string> seen;
  for (const std::string& column : csv.columns) {
    if (column.empty() || seen.insert(column).second) continue;
    source.refuse(csv.header_line, "there are two columns '{:.40}'", column);
  }
  // aiter leaves off the last cell, `_tag`, where it is empty.
  const size_t least = csv.columns.size() - (csv.columns.back() == "_tag" ? 1 : 0);
  std::vector<Record> records;
  while (!cursor.done()) {
    const int64_t line = cursor.line;
    std::optional<Names> cells = cursor.record(separator);
    if (!cells) source.refuse(line, "a quote is not closed at the end of its cell");
    const bool comment = cells->front().starts_with('#') && cells->size() < least;
    if (filled_length(*cells) == 0 || comment || is_header_again(*cells, csv.columns)) continue;
    if (cells->size() < least || filled_length(*cells) > csv.columns.size()) {
      source.refuse(line, "the header has {} cells, but this row has {}", csv.columns.size(),
                    cells->size());
    }
    cells->resize(csv.columns.size());
    Keys& named = records.emplace_back(Record{line, {}}).cells;
    for (size_t i = 0; i < cells->size(); ++i) {
      if (!csv.columns[i].empty()) named[csv.columns[i]] = (*cells)[i];
    }
  }
  return records;
}

}  // namespace

std::optional<Csv> read_csv(const Source& source, const Names& known,
                            const std::function<bool(const Names&)>& is_header) {
  Keys spellings;
  for (const std::string& name : known) spellings.try_emplace(letters_of(name), name);
  const std::string_view text = source.text;
  std::map<char, int64_t> early_rows;  // the first line that is one, by its separator
  for (Cursor cursor{text}; !cursor.done();) {
    const size_t end = std::min(text.find_first_of("\r\n", cursor.at), text.size());
    const Cursor next{text, end + line_end_at(text, end), cursor.line + 1};
    for (const char separator : kSeparators) {
      Names cells = Cursor{text.substr(0, end), cursor.at}.record(separator).value_or(Names());
      cells.resize(filled_length(cells));
      if (looks_like_a_row(cells)) early_rows.try_emplace(separator, cursor.line);
      if (cells.size() > kMostColumns) continue;
      for (std::string& cell : cells) {
        const auto spelling = spellings.find(letters_of(cell));
        if (spelling != spellings.end()) cell = spelling->second;
      }
      // A title may mention the columns, among other words.
      const auto is_known = [&](const auto& cell) { return spellings.contains(letters_of(cell)); };
      if (!is_header(cells) || (separator == ' ' && !std::ranges::all_of(cells, is_known)))
        continue;
      if (early_rows.contains(separator)) {
        source.refuse(early_rows[separator], "this row comes before the header, on line {}",
                      cursor.line);
      }
      Csv csv{cursor.line, cells, {}};
      csv.records = read_records(source, csv, next, separator);
      return csv;
    }
    cursor = next;
  }
  return std::nullopt;
}

}  // namespace fp8check::tables
