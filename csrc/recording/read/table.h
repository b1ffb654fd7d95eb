#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/symbol.h"
#include "recording/read/columns.h"

namespace simple_trace::recording {

// Reads recordings one after another, as batches with a row for each call. docs/tables.md lists the
// columns. Within a recording, the rows are in the order in which the calls began.
class TableReader {
 public:
  explicit TableReader(std::vector<std::filesystem::path> paths);
  ~TableReader();

  // Fills the columns afresh, and returns their number of rows, which is 0 at the end.
  size_t next_batch();
  [[nodiscard]] std::span<Column> columns() { return columns_; }
  // About the recordings that have been read to their end.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  struct Row;
  struct Rows;

  void add(std::span<const Row> rows);
  std::string_view as_utf8(Symbol symbol);

  std::vector<std::filesystem::path> paths_;
  size_t next_path_ = 0;
  std::unique_ptr<Rows> rows_;
  Symbol path_;
  std::vector<Row> chunk_;
  std::vector<Column> columns_;
  std::vector<Symbol> valid_texts_;  // by the id of a symbol that may not be UTF-8
  std::vector<std::string> warnings_;
};

}  // namespace simple_trace::recording
