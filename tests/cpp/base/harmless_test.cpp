// The program's descriptors, files and signals come to no harm.

#include <fcntl.h>
#include <sys/mman.h>

#include <cfenv>
#include <thread>

#include "base/own_file.h"
#include "catch.h"
#include "pretend_program.h"
#include "recording/files/names.h"
#include "scratch_folder.h"
#include "stats/measure.h"

namespace simple_trace {
namespace {

std::vector<int> descriptors_for(const std::string& path) {
  std::vector<int> found;
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    const auto link = "/proc/self/fd/" + std::to_string(descriptor);
    if (identity_of(link) == identity_of(path)) found.push_back(descriptor);
  }
  return found;
}

int create_with(const std::string& path, std::string_view text) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
  must(write(descriptor, text.data(), text.size()) == std::ssize(text));
  return descriptor;
}

// Memory of a file that has been cut since it was mapped.
char* cut_mapping(const std::string& path, size_t bytes) {
  const int descriptor = create_with(path, std::string(bytes, 'x'));
  void* memory = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  must(ftruncate(descriptor, static_cast<off_t>(bytes / 2)) == 0);
  return static_cast<char*>(memory);
}

void set_handler(void (*handler)(int), struct sigaction* before = nullptr) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_NODEFER;
  sigaction(SIGBUS, &action, before);
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace

TEST_CASE("a file that takes the tracer's descriptor is neither written nor closed") {
  const ScratchFolder folder;
  const std::string output = folder / GENERATE("run.trace", "run.txt");
  const std::string users = GENERATE(false, true) ? output : folder / "checkpoint";
  std::ofstream(folder / "checkpoint") << "weights\n";
  REQUIRE(run_process([&] {
            enable_simple_trace({.output = output});
            run_op("op");
            const int number = descriptors_for(output).at(0);
            closefrom(3);
            dup2(open(users.c_str(), users == output ? O_RDONLY : O_RDWR), number);
            run_ops("op", 40'000);
            must(using_simple_trace());
            disable_simple_trace();
            must(fcntl(number, F_GETFD) == 0);
          }) == 0);
  CHECK(read_lines(folder / "checkpoint") == std::vector<std::string>{"weights"});
  CHECK((output.ends_with("txt") ? read_lines(output).size() / 2 : ops_in(output).at("op")) ==
        40'001);
}

TEST_CASE("one of the tracer's files is not taken for another that had its number") {
  const ScratchFolder folder;
  OwnFile first(folder / "first", O_WRONLY | O_CREAT);
  const int number = first.descriptor();
  close(number);
  OwnFile second(folder / "second", O_WRONLY | O_CREAT);
  REQUIRE(second.descriptor() == number);
  first.write_at(0, "one\n", 4);
  CHECK(first.size() == 4);
  CHECK(second.size() == 0);
}

TEST_CASE("the tracer holds none of the standard descriptors") {
  const ScratchFolder folder;
  const std::string output = folder / GENERATE("run.trace", "run.txt");
  CHECK(run_process([&] {
          for (const int descriptor : {0, 1, 2}) close(descriptor);
          enable_simple_trace({.output = output});
          run_op("op");
          std::optional<recording::Reader> reader;
          if (output.ends_with("trace")) reader.emplace(output);
          must(descriptors_for(output).at(0) > 2);
        }) == 0);
}

TEST_CASE("a file that takes a closed console's number gets no trace and no message") {
  const ScratchFolder folder;
  const char* output = GENERATE("stdout", "stderr", "/dev/stdout");
  REQUIRE(run_process([&] {
            enable_simple_trace({.output = output});
            for (const int descriptor : {1, 2}) {
              close(descriptor);
              must(create_with(folder / std::to_string(descriptor), "data\n") == descriptor);
            }
            run_op("op");
            must(!using_simple_trace());
          }) == 0);
  for (const char* name : {"1", "2"})
    CHECK(read_lines(folder / name) == std::vector<std::string>{"data"});
}

TEST_CASE("a redirection of the console is followed") {
  const ScratchFolder folder;
  REQUIRE(run_process([&] {
            must(freopen((folder / "before").c_str(), "w", stdout) != nullptr);
            enable_simple_trace();
            run_op("op");
            dup2(create_with(folder / "after", ""), 1);
            run_op("op");
          }) == 0);
  for (const char* name : {"before", "after"}) CHECK(read_lines(folder / name).size() == 2);
}

TEST_CASE("cutting or rewriting a recording ends only the tracing, and spares what was written") {
  const ScratchFolder folder;
  const std::string path = folder / "run.trace";
  const size_t size = GENERATE(0, 10, 600'000);
  const bool blocks_signals = GENERATE(false, true);
  REQUIRE(run_process([&] {
            close(2);
            enable_simple_trace({.output = path});
            run_op("op");
            set_handler([](int /*signal*/) { _exit(7); });
            sigset_t all;
            sigfillset(&all);
            if (blocks_signals) pthread_sigmask(SIG_BLOCK, &all, nullptr);
            close(create_with(path, std::string(size, 'x')));
            run_ops("op", 3);
            must(!using_simple_trace());
            enable_simple_trace({.output = path});
            run_op("again");
          }) == 0);
  const std::vector<files::FileNames::Found> all = files::FileNames(path).list();
  REQUIRE(all.size() == (size > 0 ? 2 : 1));
  for (const files::FileNames::Found& file : all) {
    if (file.path == path && size > 0) {
      CHECK((read_lines(path) == std::vector{std::string(size, 'x')}));
    } else {
      CHECK(ops_in(file.path) == std::map<std::string, int>{{"again", 1}});
    }
  }
}

TEST_CASE("the program's own faults go to its own handlers, in their order") {
  const ScratchFolder folder;
  static struct sigaction before;
  static int calls;
  // As Python's faulthandler does, it puts back the handler before it and raises the signal again.
  const auto pass_on = [](int signal) {
    must(++calls == 1);
    sigaction(signal, &before, nullptr);
    (void)raise(signal);
  };
  const bool has_first_handler = GENERATE(false, true);
  const bool is_sent = GENERATE(false, true);
  const int status = run_process([&] {
    if (has_first_handler) set_handler([](int /*signal*/) { _exit(40 + calls); });
    enable_simple_trace({.output = folder / "run.trace"});
    run_op("op");
    set_handler(pass_on, &before);
    run_op("op");
    if (is_sent) (void)raise(SIGBUS);
    _exit(*static_cast<volatile char*>(cut_mapping(folder / "data", 1 << 20) + (1 << 20) - 1));
  });
  CHECK(status == (has_first_handler ? 41 : -SIGBUS));
}

TEST_CASE("measuring memory that is gone throws, and leaves the thread as it was") {
  const ScratchFolder folder;
  const bool is_unmapped = GENERATE(false, true);
  const int status = run_process([&] {
    constexpr int64_t kBytes = 1 << 20;
    char* memory = cut_mapping(folder / "data", kBytes);
    if (is_unmapped) mprotect(memory, kBytes, PROT_NONE);
    const std::array sizes{kBytes};
    const std::array strides{int64_t{1}};
    std::fesetround(FE_UPWARD);
    int faults = 0;
    for (int i = 0; i < 2; ++i) {
      try {
        stats::measure({.data = memory,
                        .scalar = stats::Scalar::UInt8,
                        .sizes = sizes,
                        .strides = strides,
                        .may_be_gone = true},
                       {true, true});
      } catch (const stats::MemoryGone&) {
        ++faults;
      }
    }
    const volatile float one = 1;
    must(faults == 2 && std::fegetround() == FE_UPWARD && one + 1e-20F > 1);
  });
  CHECK(status == 0);
}

TEST_CASE("past its quota a name is replaced by one that says so, and known names stay") {
  const int status = run_process([] {
    const auto label = [](int number) {
      return Symbol::from_program(Symbol::Kind::Label, "request " + std::to_string(number));
    };
    for (int i = 0; i < 50'000; ++i) label(i);
    must(label(50'000).text() == "(too many labels)" && label(7).text() == "request 7");
    must(Symbol::from_program(Symbol::Kind::File, "late.py").text() == "late.py");
  });
  CHECK(status == 0);
}

}  // namespace simple_trace
