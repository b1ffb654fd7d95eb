#include "base/mailbox.h"

#include "catch.h"
#include "pretend_program.h"

namespace simple_trace {
namespace {

TEST_CASE("a parent reads the newest messages of its workers, and none that is too long") {
  const int status = run_process([] {
    mailbox::open();
    const int worker = run_process([] {
      for (int i = 0; i < 300; ++i) mailbox::post(mailbox::Topic::WorkerOutput, std::to_string(i));
      mailbox::post(mailbox::Topic::WorkerOutput, std::string(5000, 'x'));
    });
    must(worker == 0);
    const std::vector<std::string> messages = mailbox::read(mailbox::Topic::WorkerOutput);
    must(messages.size() == 256 && messages.front() == "44" && messages.back() == "299");
  });
  CHECK(status == 0);
}

}  // namespace
}  // namespace simple_trace
