#include <spdlog/fmt/fmt.h>

#include <cstring>
#include <random>
#include <set>
#include <sstream>

#include "catch.h"
#include "fuzz/read_everything.h"
#include "recording/value_codec.h"
#include "recording/write/recorder.h"
#include "report/text_trace.h"
#include "scratch_folder.h"
#include "session/destination.h"

namespace simple_trace::recording {
namespace {

constexpr Details kEverything{true, {true, true}, true, true, true};
using Lines = std::vector<std::string>;

std::string event_line(const Call& call, bool begins) {
  std::string line = std::to_string(call.time_ns);
  (begins ? append_call_line : append_step_out_line)(line, call, {kEverything});
  for (const Value& value : begins ? call.arguments : call.results) {
    if (value.kind == Value::Kind::Tensor)
      line += " " + std::to_string(value.tensor.storage) + parameter_text(value.tensor);
  }
  for (const Value& value : call.results) {
    const auto& rows = value.tensor.stats.rows;
    if (!begins && value.kind == Value::Kind::Tensor && rows)
      line += fmt::format(" {} rows to {}", rows->size(), rows->back()[3]);
  }
  line += fmt::format("{} {}", call.group.name.text(), call.group.ordinal);
  return line;
}

// Ready only once it has been asked a few times.
struct SlowFigures final : PendingStats {
  stats::TensorStats stats;
  mutable int asked = 0;

  [[nodiscard]] bool ready() const override { return ++asked > 3; }
  void wait(stats::Wait /*how*/) const override {}
  [[nodiscard]] stats::TensorStats get() const override { return stats; }
};

// Records random trees of calls, and keeps the lines that they should read back as.
class RandomProgram {
 public:
  RandomProgram(const std::string& path, uint64_t keep, bool late)
      : recorder_(std::make_shared<BlockFile>(Destination::named(path)->open_file(), keep), {1, 2},
                  kEverything),
        late_(late) {}

  ~RandomProgram() { recorder_.end_thread(); }
  RandomProgram(const RandomProgram&) = delete;
  RandomProgram& operator=(const RandomProgram&) = delete;

  void run_op(uint32_t depth = 0) {
    Call call;
    call.op = &Op::intern(name("op"), Symbol("CPU"), 0);
    call.thread = thread_;
    call.index = calls_++;
    call.depth = depth;
    call.time_ns = clock_ += static_cast<int64_t>(noise_() % 20'000);
    call.where = {Phase::Backward, pick(3), &Site::intern({name("Net."), name("ü.py"), 7}),
                  name("label")};
    if (pick(4) == 0)
      call.where.forward = &Site::intern({{}, name("cell"), 3, {}, 0, name("y = ")});
    if (pick(8) == 0) call.group = {name("group"), Symbol("0:2:1,."), calls_};
    add_values(call.arguments, false);
    top_level_lines.emplace_back(CallId::of(call),
                                 depth == 0 ? lines.size() : top_level_lines.back().second);
    lines.push_back(event_line(call, true));
    recorder_.call_into(call);
    while (depth < 4 && pick(5) < 2) run_op(depth + 1);
    add_values(call.results, true);
    call.duration_ns = (clock_ += pick(1000)) - call.time_ns;
    call.raised = pick(20) == 0;
    call.error = call.raised ? "it broke" : "";
    lines.push_back(event_line(call, false));
    recorder_.step_out(call);
  }

  // Runs the same ops again, but for a few that come and go, with other storages and times.
  void run_step(int ops) {
    for (int i = 0; i < ops; ++i) {
      random_.seed(noise_() % 50 == 0 ? noise_() : i);
      run_op();
    }
  }

  // As when a thread ends, and another continues its stream.
  void change_thread(int32_t tid) {
    recorder_.flush();
    recorder_.serve(thread_ = {1, tid});
    calls_ = 0;
  }

  Lines lines;
  std::vector<std::pair<CallId, size_t>> top_level_lines;  // where each call's outermost one begins

 private:
  int64_t pick(uint64_t below) { return static_cast<int64_t>(random_() % below); }
  Symbol name(const std::string& stem) { return Symbol(stem + std::to_string(pick(4))); }

  void add_values(Values& values, bool with_stats) {
    if (pick(2) == 0)
      values.add(Value::Kind::Float, name("eps")).real = pick(2) == 0 ? -INFINITY : 1e-5;
    if (pick(4) == 0) values.add(Value::Kind::String, name("mode")).text = "mean";
    values.add(Value::Kind::List, name("size")).integer = pick(3);
    for (int64_t i = values[values.size() - 1].integer; i > 0; --i) {
      values.add(Value::Kind::Int).integer = pick(2) == 0 ? INT64_MIN : -1;
    }
    TensorInfo& tensor = values.add(Value::Kind::Tensor).tensor;
    tensor = {.dtype = name("float"),
              .device = name("cuda:"),
              .shape = {pick(3), kUnknownSize},
              .storage = pick(3) == 0 ? noise_() % 300 : pick(300)};
    if (pick(3) == 0) std::tie(tensor.parameter, tensor.role) = std::pair{name("Net.w"), name("m")};
    if (!with_stats) return;
    tensor.stats = {stats::Summary{.norm = static_cast<double>(pick(99)), .nan = pick(2)},
                    random_()};
    if (pick(30) == 0) {
      tensor.stats.rows = std::make_shared<stats::Rows>(
          1 + pick(150), stats::RowSums{0, 0, 0, static_cast<float>(pick(99))});
    }
    if (!late_) return;
    auto slow = std::make_shared<SlowFigures>();
    slow->stats = tensor.stats;
    tensor.late = slow;
  }

  Recorder recorder_;
  bool late_;
  ThreadId thread_{1, 2};
  std::mt19937_64 random_{4};
  std::mt19937_64 noise_{5};
  uint64_t calls_ = 0;
  int64_t clock_ = 1'700'000'000'000'000'000;
};

// A `keep` that is never reached makes the blocks small.
Lines record(const std::string& path, int ops, uint64_t keep, bool late = false) {
  RandomProgram program(path, keep, late);
  for (int i = 0; i < ops; ++i) program.run_op();
  return program.lines;
}

struct ReadBack {
  Lines lines;
  Lines warnings;
};

ReadBack read_back(const std::string& path, std::optional<CallId> from_call = std::nullopt) {
  Reader reader(path, {.from_call = from_call, .wants_rows = true});
  ReadBack read;
  while (const ReadEvent* event = reader.next()) {
    const bool begins = event->kind == ReadEvent::Kind::CallInto;
    if (begins || event->kind == ReadEvent::Kind::StepOut)
      read.lines.push_back(event_line(*event->call, begins));
  }
  read.warnings = reader.warnings();
  return read;
}

std::string contents_of(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

}  // namespace

TEST_CASE("a recording reads back exactly, whenever its statistics arrived") {
  const bool late = GENERATE(false, true);
  const ScratchFolder folder;
  const Lines written = record(folder / "run.trace", 400, 480 << 10, late);
  const ReadBack read = read_back(folder / "run.trace");
  CHECK(read.lines == written);
  CHECK(read.warnings.empty());
  CHECK(std::filesystem::file_size(folder / "run.trace") > 8 * uintmax_t{kMinSlotSize});
}

TEST_CASE("reading from a call skips earlier blocks, and gives what encloses it in full") {
  const int threads = GENERATE(1, 3);
  const ScratchFolder folder;
  auto program = std::make_unique<RandomProgram>(folder / "run.trace", 480 << 10, threads == 1);
  for (int thread = 0; thread < threads; ++thread) {
    program->change_thread(2 + thread);
    for (int i = 0; i < 400 / threads; ++i) program->run_op();
  }
  const Lines written = program->lines;
  const auto top_level_lines = program->top_level_lines;
  program.reset();
  for (size_t i = 0; i < top_level_lines.size(); i += 7) {
    const auto [call, line] = top_level_lines[i];
    const auto wanted = std::span(written).subspan(line);
    const Lines read = read_back(folder / "run.trace", call).lines;
    CAPTURE(call.thread.tid, call.index);
    REQUIRE(read.size() >= wanted.size());
    REQUIRE(std::ranges::equal(std::span(read).last(wanted.size()), wanted));
    if (threads == 1) REQUIRE(read.size() - wanted.size() < written.size() / 3);
  }
}

TEST_CASE("a program that nearly repeats itself reads back exactly") {
  const int ops_in_step = GENERATE(1, 30);
  const ScratchFolder folder;
  Lines written;
  {
    RandomProgram program(folder / "run.trace", GENERATE(0, 3 << 20), /*late=*/false);
    for (int step = 0; step < 1200 / ops_in_step; ++step) program.run_step(ops_in_step);
    written = program.lines;
  }
  const ReadBack read = read_back(folder / "run.trace");
  CHECK(read.lines == written);
  CHECK(read.warnings.empty());
}

TEST_CASE("operands read back when a block holds more than its history does") {
  const ScratchFolder folder;
  Call call{.op = &Op::intern(Symbol("aten::cat"), Symbol("CPU"), 0), .thread = {1, 2}};
  Lines written;
  {
    Recorder recorder(
        std::make_shared<BlockFile>(Destination::named(folder / "run.trace")->open_file(), 0),
        call.thread, kEverything);
    for (uint64_t i = 0; i < 999; ++i) call.arguments.add(Value::Kind::Tensor).tensor.storage = i;
    for (; call.index < 200; ++call.index) {
      call.arguments[call.index].tensor.storage = 1000 + call.index % 70;
      written.push_back(event_line(call, true));
      recorder.call_into(call);
      written.push_back(event_line(call, false));
      recorder.step_out(call);
    }
  }
  CHECK(read_back(folder / "run.trace").lines == written);
}

TEST_CASE("statistics read back with what a device could not give") {
  const stats::Summary some{.norm = 2, .nan = 1, .uncounted = true};
  for (const stats::TensorStats& stats : {stats::TensorStats{.summary = some, .hash = 7},
                                          {.unwritten = some},
                                          {.gap = stats::Gap::DeviceError}}) {
    ByteWriter out;
    encode_stats(out, stats);
    ByteReader in(out.view());
    const stats::TensorStats read = decode_stats(in);
    CHECK((in.empty() && read.gap == stats.gap && read.hash == stats.hash));
    for (const auto& [back, written] :
         {std::pair{read.summary, stats.summary}, {read.unwritten, stats.unwritten}}) {
      REQUIRE(back.has_value() == written.has_value());
      CHECK((!back || (back->norm == 2 && back->nan == 1 && back->uncounted)));
    }
  }
}

TEST_CASE("a file cut at any byte gives all that came before, with a warning") {
  const ScratchFolder folder;
  const std::string path = folder / "run.trace";
  const Lines written = record(path, 30, 256 << 10);
  size_t before = written.size();
  REQUIRE(std::filesystem::file_size(path) > kMinSlotSize);
  for (size_t size = std::filesystem::file_size(path); size-- > 0;) {
    // Every byte around the headers, and a sample between them.
    if ((size + 100) % kMinSlotSize > 500 && size % 13 != 0) continue;
    std::filesystem::resize_file(path, size);
    const ReadBack read = read_back(path);
    CAPTURE(size);
    REQUIRE((read.lines.size() <= before && read.lines.size() + 1 >= before));
    REQUIRE(std::equal(read.lines.begin(), read.lines.end(), written.begin()));
    REQUIRE((read.warnings.size() == 1 && contains(read.warnings[0], "cut short")));
    before = read.lines.size();
  }
  CHECK(before == 0);
}

TEST_CASE("a damaged block is skipped and counted, and the rest is right") {
  const size_t into_block = GENERATE(0, 5, 30, 2000);
  const ScratchFolder folder;
  const Lines written = record(folder / "run.trace", 150, 256 << 10);
  std::string bytes = contents_of(folder / "run.trace");
  bytes[FileHeader::kSizeWithManifest + 2 * size_t{kMinSlotSize} + into_block] ^= 0x10;
  std::ofstream(folder / "damaged") << bytes;

  const ReadBack read = read_back(folder / "damaged");
  CHECK((read.warnings.size() == 1 && contains(read.warnings[0], "skipped 1 damaged block:")));
  CHECK(read.lines.size() < written.size());
  CHECK(read.lines.size() > written.size() * 2 / 3);
  CHECK(read.lines.back() == written.back());
  const std::set<std::string> real(written.begin(), written.end());
  // The statistics of the first step-out after the gap may have gone with the block.
  CHECK(std::ranges::count_if(read.lines, [&](const auto& line) { return !real.contains(line); }) <=
        1);
}

TEST_CASE("a call too large for a block loses only the end of its list") {
  const ScratchFolder folder;
  const std::string path = folder / "run.trace";
  Call call;
  call.op = &Op::intern(Symbol("aten::cat"), Symbol("CPU"), 0);
  call.arguments.add(Value::Kind::List).integer = 100'000;
  for (uint64_t i = 0; i < 100'000; ++i)
    call.arguments.add(Value::Kind::Tensor).tensor.storage = i << 40;
  {
    Recorder recorder(std::make_shared<BlockFile>(Destination::named(path)->open_file(), 0), {},
                      kEverything);
    recorder.call_into(call);
    recorder.step_out(call);
  }
  const Lines lines = read_back(path).lines;
  CHECK((lines.size() == 2 && contains(lines[0], "[]@, ...]")));
}

TEST_CASE("random damage that passes the checksum never breaks a reader") {
  const ScratchFolder folder;
  record(folder / "run.trace", 20, 0, /*late=*/true);
  const std::string sound = contents_of(folder / "run.trace");
  constexpr size_t kRecords = FileHeader::kSizeWithManifest + sizeof(BlockHeader);
  BlockHeader header;
  std::memcpy(static_cast<void*>(&header), &sound[FileHeader::kSizeWithManifest], sizeof(header));
  std::mt19937_64 random(5);
  size_t events = 0;
  for (int round = 0; round < 150; ++round) {
    std::string bytes = sound;
    bytes[kRecords + random() % header.used] = static_cast<char>(random());
    header.checksum = XXH3_64bits(&bytes[kRecords], header.used);
    std::memcpy(&bytes[FileHeader::kSizeWithManifest], &header, sizeof(header));
    std::ofstream(folder / "damaged") << bytes;
    events += read_everything(folder / "damaged");
  }
  CHECK(events > 150 * size_t{20});
}

TEST_CASE("the seeds and findings of fuzzing are read without a fault") {
  size_t inputs = 0;
  for (const auto& input : std::filesystem::directory_iterator(SIMPLE_TRACE_FIXTURES "/fuzz")) {
    CHECK_NOTHROW(read_everything(input.path()));
    ++inputs;
  }
  CHECK(inputs > 0);
}

}  // namespace simple_trace::recording
