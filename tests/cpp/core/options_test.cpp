#include "trace/options.h"

#include "catch.h"
#include "scratch_folder.h"
#include "trace/filter.h"

namespace simple_trace {
namespace {

std::string complaint_about(std::string_view request) {
  try {
    parse_request(request);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "accepted";
}

Options options_of(std::string_view request) {
  return parse_request(request).options.value();
}

bool passes_filter(std::string_view request, std::string_view name, uint16_t traits = 0) {
  Call call;
  call.op = &Op::intern(Symbol(name), Symbol("CPU"), traits);
  Globs globs(options_of(request));
  return Filter(globs).shows(call);
}

}  // namespace

TEST_CASE("on and off are understood in any spelling") {
  for (const char* on : {"1", "ON", " True ", "on,", "Shapes"}) CHECK(parse_request(on).options);
  for (const char* off : {"0", "Off", "FALSE", "", " , ", "norms,off"}) {
    CHECK_FALSE(parse_request(off).options);
  }
  CHECK(parse_request(" HELP ").help);
}

TEST_CASE("names lose their case and spaces, while paths and globs keep theirs") {
  const Options options = options_of(
      " NORMS , Depth = 2,output= Läufe/My Run.txt ,op=aten::mm, OP=My::*,skip=Views,format=IPEX");
  CHECK(options.norms);
  CHECK(options.depth == 2);
  CHECK(options.output == "Läufe/My Run.txt");
  CHECK(options.op == std::vector<std::string>{"aten::mm", "My::*"});
  CHECK(options.skip == std::vector<std::string>{"views"});
  CHECK(options.format == "ipex");
  CHECK(option_items(parse_options(option_items(options))) == option_items(options));
}

TEST_CASE("a mistake is named together with its remedy") {
  CHECK(contains(complaint_about("norm"), "did you mean 'norms'?"));
  CHECK(contains(complaint_about("shape"), "did you mean 'shapes'?"));
  CHECK(contains(complaint_about("ouput=x"), "did you mean 'output'?"));
  CHECK(contains(complaint_about("format=ipx"), "did you mean 'ipex'?"));
  CHECK(contains(complaint_about("depth=0"), "from 1 up"));
  CHECK(contains(complaint_about("depth=99999999999999999999"), "whole number"));
  CHECK(contains(complaint_about("depth"), "as in depth=N"));
  CHECK(contains(complaint_about("norms=maybe"), "use 1 or 0"));
  CHECK(contains(complaint_about("depth=1,depth=2"), "takes one value"));
  CHECK(contains(complaint_about("output=a.JSON"), "'output'"));
  CHECK(complaint_about("op=" + std::string(1 << 20, 'x')).size() < 500);
  CHECK_THROWS_AS(normalised({.depth = -1}), std::invalid_argument);
}

TEST_CASE("a glob may leave out an op's overload and namespace") {
  CHECK(passes_filter("op=aten::add", "aten::add.Tensor"));
  CHECK(passes_filter("op=add.Tensor", "aten::add.Tensor"));
  CHECK(passes_filter("op=mm,op=aten::add*", "aten::addmm"));
  CHECK_FALSE(passes_filter("op=aten::add", "aten::addmm"));
  CHECK_FALSE(passes_filter("op=aten::*,skip=*mm", "aten::addmm"));
  CHECK_FALSE(passes_filter("skip=views", "aten::t", Op::kView));
  CHECK(passes_filter("skip=views", "aten::mm"));
}

}  // namespace simple_trace
