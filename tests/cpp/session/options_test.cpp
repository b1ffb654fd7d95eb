#include "session/options.h"

#include "catch.h"
#include "scratch_folder.h"
#include "session/filter.h"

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
  CHECK_THROWS_AS(normalised(Options{.depth = -1}), std::invalid_argument);
}

TEST_CASE("lists, quotes and Python's names for ops mean what the clean form does") {
  const auto [typed, clean] = GENERATE(table<const char*, const char*>({
      {"rank=0,1", "rank=0,rank=1"},
      {"Check = RAISE , Norms\r\n", "check=raise,norms"},
      {R"("check", 'norms')", "check,norms"},
      {R"('check=raise',"output=my run.trace")", "check=raise,output=my run.trace"},
      {R"("check="raise",output="a,b.trace"")", "check=raise,output='a,b.trace'"},
      {R"(" check ")", "check"},
      {R"("on")", "1"},
      {"\ufeff\u201ccheck,norms\u201d", "check,norms"},
      {"check=\u2018raise\u2019,\u00a0norms", "check=raise,norms"},
      {"output=it\u2019s.trace", "output=\"it\u2019s.trace\""},
      {"rank=1, 0,norms", "rank=1,rank=0,norms"},
      {"rank=[0,2]", "rank=0,rank=2"},
      {"rank=0-2,5", "rank=0,rank=1,rank=2,rank=5"},
      {"rank=2,on", "rank=2"},
      {"op=mm,add,shapes", "op=mm,op=add,shapes"},
      {"op='mm, where',depth=1", "op=mm,op=where,depth=1"},
      {"op=mm,1", "op=mm"},
      {"module=0,1,h.3", "module=0,module=1,module=h.3"},
      {"phase=forward,Backward", "phase=forward,phase=backward"},
      {"skip=views,detach", "skip=views,skip=detach"},
      {"output=\"run.trace\"", "output=run.trace"},
      {"\"norms,output=run.trace\"", "norms,output=run.trace"},
  }));
  CAPTURE(typed);
  CHECK(option_items(options_of(typed)) == option_items(options_of(clean)));
}

TEST_CASE("a path or a glob keeps its own punctuation") {
  CHECK(options_of("output = 'a, b norms' ,norms").output == "a, b norms");
  CHECK(options_of("output=Ann's runs/lr=1 b.txt,norms").output == "Ann's runs/lr=1 b.txt");
  CHECK(options_of("module=h.[0,1]").module == std::vector<std::string>{"h.[0,1]"});
  CHECK(normalised(Options{.op = {"mm,add"}}).op == std::vector<std::string>{"mm", "add"});
}

TEST_CASE("what is ambiguous is refused with its cause") {
  for (const char* typed : {"output=run.trace norms", "output=run.txt depth=2", "norms shapes",
                            "output=run.trace nroms", "norms;shapes", "norms output=run.trace",
                            "op=mm add", "depth=2 norms"}) {
    CAPTURE(typed);
    CHECK(contains(complaint_about(typed), "comma"));
  }
  CHECK(contains(complaint_about("output=a,b.trace"), "put the path in quotes"));
  CHECK(contains(complaint_about("output='run.trace"), "not closed"));
  CHECK(contains(complaint_about("steps=1,0"), "one range"));
  CHECK(contains(complaint_about("rank=0-99999999"), "at most"));
}

TEST_CASE("each glob that matched nothing is named, or else that they did together") {
  const auto complaints = [](std::string_view request) {
    Globs globs(options_of(request));
    Call call;
    call.op = &Op::intern(Symbol("aten::mm"), Symbol("CPU"), 0);
    call.depth = 1;
    Filter(globs).shows(call);
    return globs.complaints("here");
  };
  using Lines = std::vector<std::string>;
  CHECK(complaints("op=mm,m*,skip=views").empty());
  CHECK(complaints("op=mm,nn,module=x") ==
        Lines{"op='nn' matched nothing here", "module='x' matched nothing here"});
  CHECK(complaints("op=mm,depth=1") == Lines{"the filters together matched nothing here"});
  CHECK(Globs(options_of("op=mm")).complaints("in a launcher").empty());
}

TEST_CASE("an op may be spelt as in Python") {
  for (const char* request : {"op=aten.mm", "op=torch.ops.aten.mm.default", "op=aten::mm.default",
                              "op=torch.mm", "op=aten.*", "op=torch.Tensor.mm"}) {
    CAPTURE(request);
    CHECK(passes_filter(request, "aten::mm"));
    CHECK_FALSE(passes_filter(request, "other::addmm"));
  }
  CHECK(passes_filter("op=torch.ops.mylib.f.out", "mylib::f.out"));
  CHECK_FALSE(passes_filter("op=aten.mm.default", "aten::mm.out"));
  CHECK_FALSE(passes_filter("op=t*", "aten::mm"));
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
