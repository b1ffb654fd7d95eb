#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/escaping.h"
#include "event/call.h"
#include "stats/tensor_stats.h"

// How values read in the text trace.
namespace simple_trace {

// f32[8,4]@cpu norm=3.1416 min=-1 max=1 mean=0.25
void append_tensor(std::string& out, const TensorInfo& tensor, stats::Wanted shown);
// Parts of that, each after a space. The second has the counts of NaN and Inf.
void append_finite_stats(std::string& out, const TensorInfo& tensor);
void append_non_finite(std::string& out, const TensorInfo& tensor);
void append_hash(std::string& out, const TensorInfo& tensor);
// A value other than a list, without its name.
void append_item(std::string& out, const Value& value, stats::Wanted shown);
// f32[8,4]@cpu, dim=[0, 1], keepdim=False
void append_values(std::string& out, const Values& values, stats::Wanted shown);
// step=0 phase=forward module=Net.fc at=model.py:12 caller=train.py:40
void append_where(std::string& out, const Where& where);

// The same as strings of their own, with all statistics.
std::string values_text(const Values& values);
std::string dtype_text(const TensorInfo& tensor);
std::string shape_text(const TensorInfo& tensor);
std::string duration_text(int64_t nanoseconds);  // 12.3us
std::string bytes_text(int64_t bytes);           // 1.5 MB, with units of 1024
std::string where_text(const Where& where);
// model.py:12
std::string source_line(Symbol file, int line);
// library.py:12, from train.py:40
std::string lines_text(const Site& site);

}  // namespace simple_trace
