#include "rules/error/report.h"

#include <spdlog/fmt/fmt.h>

#include <functional>
#include <map>
#include <sstream>

#include "base/text.h"
#include "check/rule.h"
#include "report/crash_line.h"
#include "report/report.h"
#include "report/value_text.h"

namespace simple_trace::rules::error {
namespace {

using recording::ProcessExit;

constexpr size_t kFirstMessageLines = 2;
constexpr size_t kLastMessageLines = 4;
constexpr size_t kMaxMessageInHeading = 200;

void add_exception(Finding& finding, const ExceptionEvent& exception) {
  std::vector<std::string> lines;
  std::istringstream text(exception.type + (exception.message.empty() ? "" : ": ") +
                          exception.message);
  for (std::string line; std::getline(text, line);) {
    if (!trimmed(line).empty()) lines.push_back(line);
  }
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i < kFirstMessageLines || i + kLastMessageLines >= lines.size()) {
      finding.add(i == 0 ? "error" : "", lines[i]);
    } else if (i == kFirstMessageLines) {
      finding.add("", "...");
    }
  }
}

// "`Net.bias` is [3] but its `exp_avg` is [16,8]", if an optimizer's op has such a pair.
std::string mismatched_state(const Call& call, Finding& finding) {
  if (call.where.phase != Phase::Optimizer) return "";
  std::map<uint32_t, const TensorInfo*> owners;  // each parameter, or else its gradient
  std::vector<const TensorInfo*> states;
  for (const Value& value : call.arguments) {
    const TensorInfo& tensor = value.tensor;
    if (value.kind != Value::Kind::Tensor || tensor.parameter.empty()) continue;
    if (tensor.role.empty() || tensor.role.text() == kGradientRole) {
      owners.try_emplace(tensor.parameter.id(), &tensor);
    } else if (!tensor.shape.empty()) {
      states.push_back(&tensor);
    }
  }
  const auto traits_of = [](const TensorInfo& tensor) {
    return std::array{shape_text(tensor), "on " + std::string(tensor.device.text()),
                      std::string(tensor.dtype.text())};
  };
  for (const TensorInfo* state : states) {
    const auto owner = owners.find(state->parameter.id());
    if (owner == owners.end()) continue;
    const auto of_owner = traits_of(*owner->second);
    const auto of_state = traits_of(*state);
    const auto [is, but] = std::ranges::mismatch(of_owner, of_state);
    if (is == of_owner.end()) continue;
    finding.add_parameter(state->parameter);
    return fmt::format("`{}` is {} but its `{}` is {}", state->parameter.text(), *is,
                       state->role.text(), *but);
  }
  return "";
}

// `what` is like "ended the program".
void explain_op(Finding& finding, const ExceptionEvent& exception, const Failure& failure,
                bool synced, std::string_view what) {
  std::string reason = mismatched_state(failure.innermost, finding);
  if (reason.empty() && failure.outermost) reason = mismatched_state(*failure.outermost, finding);
  const std::string op = op_title(failure.innermost, failure.outermost);
  if (reason.empty()) {
    const std::string& error = failure.innermost.error;
    reason = prefix(error.empty() ? first_line(exception.message) : error, kMaxMessageInHeading);
  } else {
    finding.add(
        "cause",
        "the optimizer's state does not fit the parameter: either that has changed since, or "
        "load_state_dict(), which goes by order and not by name, gave it another's");
  }
  const bool is_wrapped = exception.message.find(failure.start_of_error()) == std::string::npos;
  finding.message =
      is_wrapped ? fmt::format("{} {}, after {} raised: {}", exception.type, what, op, reason)
                 : fmt::format("{} in {} {}: {}", exception.type, op, what, reason);
  failure.describe(finding, synced);
  if (!is_wrapped) return;
  finding.calls.push_back({exception.raising, /*returned=*/false});
  add_sources(finding, "raised", *exception.raising.where.site);
}

// Shows a node by the call that made it, as a backward op is shown.
void add_forward_call(Finding& finding, const Call& forward, std::string_view name) {
  finding.calls.push_back({forward});
  if (forward.thread.rank != process::kNoRank)
    finding.add("rank", std::to_string(forward.thread.rank));
  finding.add(name, fmt::format("by {}{}, for {}", op_title(forward),
                                step_text(forward.where, " in "), forward.where.node.text()));
  finding.add("module", forward.where.site->module.text());
  finding.add("label", label_text(forward.where));
  add_sources(finding, "line", *forward.where.site);
}

std::string brief_location(const Call& call) {
  return location_text(*call.op, call.where);
}

void explain_overwrite(Finding& finding, const ExceptionEvent& exception) {
  add_forward_call(finding, *exception.forward, "saved");
  std::string tensor = "a tensor";
  std::string overwritten = "something that was not traced overwrote it";
  if (const auto& writer = exception.overwriter) {
    overwritten = brief_location(*writer) + " overwrote it";
    finding.calls.push_back({*writer});
    finding.add("changed", fmt::format("by {} in step {}, {}", op_title(*writer),
                                       writer->where.step, writer->where.phase_name()));
    finding.add("module", writer->where.site->module.text());
    finding.add("label", label_text(writer->where));
    add_sources(finding, "line", *writer->where.site);
    for (const Value& saved : writer->arguments) {
      std::string text;
      append_tensor(text, saved.tensor, {});
      finding.add("tensor", text);
      if (!saved.tensor.parameter.empty()) tensor = "`" + parameter_text(saved.tensor) + "`";
      finding.add_parameter(saved.tensor.parameter);
    }
  }
  finding.message = fmt::format("The backward pass needs {} as it was saved by {}, but {}", tensor,
                                brief_location(*exception.forward), overwritten);
}

// For an exception that came out of a backward pass, though no op raised it.
bool explain_node(Finding& finding, const ExceptionEvent& exception, std::string_view what) {
  const Call& forward = *exception.forward;
  const Where& raising = exception.raising.where;
  if (exception.says("modified by an inplace operation")) {
    explain_overwrite(finding, exception);
  } else if (exception.says("backward through the graph a second time")) {
    finding.message =
        fmt::format("The backward pass went a second time through the graph of step {}, from {}",
                    forward.where.step, brief_location(forward));
    finding.add(
        "cause",
        "an earlier backward pass freed it: detach() the tensor that leads there, compute it "
        "again, or pass retain_graph=True the first time");
    add_forward_call(finding, forward, "made");
  } else if (raising.phase == Phase::Backward) {
    finding.message =
        fmt::format("{} in {} {}: {}", exception.type, forward.where.node.text(), what,
                    prefix(first_line(exception.message), kMaxMessageInHeading));
    add_forward_call(finding, forward, "made");
  } else {
    return false;
  }
  finding.calls.push_back({exception.raising, /*returned=*/false});
  finding.add("raised", fmt::format("in step {}, backward", raising.step));
  add_sources(finding, "line", *raising.site);
  return true;
}

void add_unused_parameters(Finding& finding, const Call& raising) {
  std::vector<Symbol> names;
  for (const Value& unused : raising.arguments) {
    if (!unused.tensor.parameter.empty()) names.push_back(unused.tensor.parameter);
  }
  if (names.empty()) return;
  finding.add("cause", parameters_then(names, "got no gradient", "got no gradient") +
                           " in the last backward pass, and DDP waited for one");
  add_parameters(finding, names);
  finding.add("fix",
              "Remove or freeze what the loss does not use, or pass find_unused_parameters=True.");
}

std::string_view what_it_ended(const ExceptionEvent& exception, bool is_child) {
  switch (exception.reach) {
    case ExceptionEvent::Reach::Block: return "ended the traced block";
    case ExceptionEvent::Reach::Task: return "was not caught";
    case ExceptionEvent::Reach::Thread: return "ended a thread";
    default: return is_child ? "ended a child process" : "ended the program";
  }
}

}  // namespace

std::vector<const Failure*> sources_of(const ExceptionEvent& exception,
                                       const std::deque<Failure>& raised) {
  const Where& raising = exception.raising.where;
  const auto is_there = [&](const Failure* failure) {
    const Site& site = *failure->innermost.where.site;
    return site.file == raising.site->file && site.line == raising.site->line;
  };
  const auto fits = [&](const Failure& failure) {
    const Call& call = failure.innermost;
    if (call.time_ns > exception.raising.time_ns) return false;
    std::string_view error = failure.start_of_error();
    // Older versions of torch put the type before the message of a Python kernel's exception.
    if (const std::string type = exception.type + ": "; error.starts_with(type))
      error.remove_prefix(type.size());
    if (!error.empty()) return exception.says(error);
    return call.thread.pid == exception.raising.thread.pid && !failure.went_on &&
           (is_there(&failure) ||
            (call.where.phase == Phase::Backward && raising.phase == Phase::Backward));
  };
  std::vector<const Failure*> sources;
  for (const Failure& failure : raised) {
    if (fits(failure)) sources.push_back(&failure);
  }
  // A handler may try again in smaller parts, and then raise the first error once more.
  if (std::ranges::any_of(sources, is_there)) std::erase_if(sources, std::not_fn(is_there));
  return sources;
}

const Failure* raised_in_step(const Where& where, const std::deque<Failure>& raised) {
  const bool is_recent = !raised.empty() && raised.front().innermost.where.step == where.step;
  return is_recent ? &raised.front() : nullptr;
}

Finding exception_finding(const ExceptionEvent& exception, const Failure* failure,
                          const std::deque<Failure>& raised, ErrorContext context) {
  Finding finding{.title = "Error", .message = {}};
  const std::string_view what = what_it_ended(exception, context.is_child);
  add_exception(finding, exception);
  if (failure != nullptr) {
    explain_op(finding, exception, *failure, context.synced, what);
  } else if (!exception.forward || !explain_node(finding, exception, what)) {
    const Site& site = *exception.raising.where.site;
    const std::string line = source_line(site.file, site.line);
    finding.message =
        fmt::format("{}{}{} {}{}{}", exception.type, line.empty() ? "" : " at ",
                    line.substr(line.rfind('/') + 1), what, exception.message.empty() ? "" : ": ",
                    prefix(first_line(exception.message), kMaxMessageInHeading));
    finding.calls.push_back({exception.raising, /*returned=*/false});
    add_unused_parameters(finding, exception.raising);
    add_location(finding, exception.raising);
    const Failure* earlier = raised_in_step(exception.raising.where, raised);
    if (earlier != nullptr && earlier->innermost.time_ns <= exception.raising.time_ns) {
      const Call& call = earlier->innermost;
      finding.add("before", fmt::format("{} raised: {}", brief_location(call), call.message()));
      finding.calls.push_back({call, /*returned=*/false});
    }
  }
  return finding;
}

Finding earlier_error_finding(const Failure& failure, bool synced) {
  Finding finding{.title = "Error",
                  .message = fmt::format("{} raised in the last step, and more ops ran: {}",
                                         op_title(failure.innermost, failure.outermost),
                                         prefix(failure.innermost.message(), kMaxMessageInHeading)),
                  .certain = false};
  failure.describe(finding, synced);
  return finding;
}

Finding death_finding(const ProcessExit& exit, const Failure* failure, const model::LastCall& last,
                      bool synced) {
  Finding finding{.title = "Error", .message = exit.is_helper ? "A worker " : "The process "};
  if (exit.kind == ProcessExit::Kind::Crashed) {
    finding.message += fmt::format("crashed with {}", signal_name(exit.number));
  } else if (exit.kind == ProcessExit::Kind::Killed) {
    finding.message += "was killed";
    finding.add("cause",
                "it left no word, as after SIGKILL, SIGTERM, running out of memory or a "
                "stack overflow");
  } else if (exit.kind == ProcessExit::Kind::Exited) {
    finding.message += fmt::format("exited with status {}", exit.number);
  } else {
    finding.message = "The recording ends";
  }
  if (failure != nullptr) {
    const Call& call = failure->innermost;
    finding.message += fmt::format(fmt::runtime(call.raised ? " after {} raised" : " in {}"),
                                   op_title(call, failure->outermost));
    if (call.raised) finding.add("error", call.message());
    failure->describe(finding, synced);
  } else if (const Call* call = last.call()) {
    finding.message += (call->op->is(Op::kCollective) ? " after it had started "
                                                      : ", outside any traced op; the last was ") +
                       op_title(*call);
    finding.calls.push_back({*call});
    add_location(finding, *call);
  }
  return finding;
}

}  // namespace simple_trace::rules::error
