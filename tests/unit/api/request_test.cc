// Parsing and validation, from a request's body to the engine's request.

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/status.h"
#include "coordinator/api/request/openai_request.h"
#include "coordinator/api/request/request_fields.h"
#include "coordinator/api/validation.h"

namespace quire {
namespace {

constexpr ModelLimits kLimits = {.vocab_size = 100, .max_model_len = 32};

// `members` may replace the prompt, with token ids.
absl::StatusOr<GenerationRequest> Resolve(
    std::string_view members, const GenerationDefaults& defaults = {}) {
  QUIRE_ASSIGN_OR_RETURN(
      const OpenAiRequest parsed,
      ParseCompletionRequest(Concat(R"({"prompt": [1, 2, 3, 4])",
                                    members.empty() ? "" : ",", members, "}")));
  const ApiRequest& request = parsed.request;
  QUIRE_ASSIGN_OR_RETURN(GenerationRequest resolved,
                         ResolveOptions(request, defaults, kLimits));
  QUIRE_RETURN_IF_ERROR(ResolvePrompt(
      request, defaults, kLimits,
      std::get<std::vector<int32_t>>(request.prompts[0]), resolved));
  return resolved;
}

std::string ListOf(int count, std::string_view element) {
  std::string list = Concat("[", element);
  for (int i = 1; i < count; ++i) list += Concat(",", element);
  return list + "]";
}

std::string ObjectOf(int count) {
  std::string object = R"({"0":1)";
  for (int i = 1; i < count; ++i) object += Concat(",\"", i, "\":1");
  return object + "}";
}

void ExpectNamed(const absl::Status& status, std::string_view field) {
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << field << ": " << status;
  EXPECT_TRUE(ToStd(status.message()).starts_with(Concat(field, ": ")))
      << field << ": " << status;
}

TEST(RequestTest, ABadValueIsRefusedByName) {
  const std::pair<std::string_view, std::vector<std::string>> cases[] = {
      {"prompt",
       {"null", "7", "[]", "[1.5]", "[-1]", "[100]", "[4294967297]", "[1,[2]]",
        "[{}]", ListOf(32, "1"), ListOf(kMaxChoices + 1, "[1]")}},
      {"model", {"3"}},
      {"temperature", {"-0.1", "1e39", R"("1")", "true"}},
      {"top_k", {"-2", "0.5"}},
      {"top_p", {"0", "1.01"}},
      {"min_p", {"-1", "2"}},
      {"repetition_penalty", {"0"}},
      {"frequency_penalty", {"2.1"}},
      {"presence_penalty", {"-2.1"}},
      {"seed", {"9223372036854775808", "1e30", "[]"}},
      {"n", {"0", "1025", "4294967297"}},
      {"best_of", {"2"}},
      {"max_tokens", {"0", "-1", "29", "9223372036854775807"}},
      {"max_completion_tokens", {"29"}},
      {"min_tokens", {"-1", "29"}},
      {"stop",
       {R"("")", "1", R"(["a", 1])", ListOf(65, R"("a")"),
        Concat("\"", std::string(1025, 'a'), "\"")}},
      {"stop_token_ids", {"[100]", "1", ListOf(257, "1")}},
      {"logit_bias",
       {"[]", R"({"a": 1})", R"({"100": 1})", R"({"1": "x"})", ObjectOf(1025)}},
      {"logprobs", {"-1", "21", "true"}},
      {"prompt_logprobs", {"21"}},
      {"truncate_prompt_tokens", {"0", "-2"}},
      {"truncation_side", {R"("up")"}},
      {"stream", {"1"}},
      {"stream_options", {"true", R"({"include_usage": 1})"}},
      {"request_id", {Concat("\"", std::string(257, 'a'), "\"")}},
      {"response_format", {R"({"type": "json_schema"})", "3"}},
      {"structured_outputs", {R"({"regex": "a"})"}},
      {"bad_words", {R"(["a"])"}},
      {"use_beam_search", {"true"}},
      {"suffix", {R"("a")"}},
  };
  for (const auto& [field, values] : cases) {
    for (const std::string& value : values) {
      SCOPED_TRACE(value.substr(0, 40));
      ExpectNamed(Resolve(Concat("\"", field, "\":", value)).status(), field);
    }
  }
}

TEST(RequestTest, ABadChatIsRefusedByName) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"messages", "null"},
      {"messages", R"("hello")"},
      {"tools", "{}"},
      {"tools", "[1]"},
      {"tools", R"([{"function": 1}])"},
      {"tools", R"([{"type": "custom", "function": {"name": "f"}}])"},
      {"tool_choice", R"("sometimes")"},
      {"tool_choice", R"({"type": "function", "function": {"name": "f"}})"},
      {"chat_template", R"("{{ 1 }}")"},
      {"chat_template_kwargs", "[]"},
      {"logprobs", "1"},
      {"top_logprobs", "2"},
      {"echo", "true"},
  };
  for (const auto& [field, value] : cases) {
    ExpectNamed(ParseChatRequest(
                    Concat(R"({"messages": [], ")", field, "\":", value, "}"))
                    .status(),
                field);
  }
}

TEST(RequestTest, OptionsThatAskForNothingAreAccepted) {
  EXPECT_TRUE(Resolve(R"("use_beam_search": false, "bad_words": [],
      "suffix": "", "best_of": 1, "response_format": {"type": "text"},
      "stop": [], "max_tokens": 28.0, "top_k": -1, "whatever": {})")
                  .ok());
}

TEST(RequestTest, TheBodyIsBounded) {
  const auto parse = [](const std::string& value) {
    return ParseDetokenizeRequest(R"({"tokens": [], "x": )" + value + "}")
        .status();
  };
  const auto nested = [](int depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  EXPECT_TRUE(parse(nested(kMaxJsonDepth - 1)).ok());
  EXPECT_TRUE(parse(R"("\")" + nested(1000) + "\"").ok());
  EXPECT_TRUE(parse(ObjectOf(kMaxJsonMembersPerObject)).ok());
  ExpectNamed(parse(nested(kMaxJsonDepth)), "body");
  ExpectNamed(parse(ObjectOf(kMaxJsonMembersPerObject + 1)), "body");
  ExpectNamed(parse(ListOf(kMaxJsonMembers / 8, ObjectOf(8))), "body");
  ExpectNamed(parse("1e999"), "body");
  ExpectNamed(parse(R"("\ud800")"), "body");
  ExpectNamed(ParseDetokenizeRequest("[]").status(), "body");
  EXPECT_TRUE(ParseDetokenizeRequest("\xEF\xBB\xBF{\"tokens\": []}\r\n").ok());
}

TEST(RequestTest, TheRequestWinsOverDefaultsEvenWithZero) {
  const GenerationDefaults defaults = {
      .sampling = {.temperature = 0.5, .top_k = 7, .top_p = 0.25}};
  const SamplingParams sampling =
      Resolve(R"("temperature": 0, "top_k": 0, "top_p": null)", defaults)
          ->sampling;
  EXPECT_EQ(sampling.temperature, 0);
  EXPECT_EQ(sampling.top_k, 0);
  EXPECT_EQ(sampling.top_p, 0.25F);
  EXPECT_EQ(sampling.repetition_penalty, 1);
}

TEST(RequestTest, ExtremeValuesStayUsable) {
  const SamplingParams sampling =
      Resolve(R"("top_p": 1e-300, "top_k": 99999999999,
                 "logit_bias": {"5": -1e300, "05": 1e300})")
          ->sampling;
  EXPECT_GT(sampling.top_p, 0);
  EXPECT_EQ(sampling.top_k, 0);
  ASSERT_EQ(sampling.logit_bias.size(), 1);
  EXPECT_EQ(sampling.logit_bias[0].bias, 100);
}

TEST(RequestTest, OnlyAnAbsentSeedVaries) {
  EXPECT_EQ(Resolve(R"("seed": 0)")->sampling.seed, 0);
  EXPECT_NE(Resolve("")->sampling.seed, Resolve("")->sampling.seed);
}

TEST(RequestTest, MaxTokensHasOneOrderOfPrecedence) {
  EXPECT_EQ(Resolve("")->max_tokens, 16);
  EXPECT_EQ(Resolve(R"("min_tokens": 20)")->max_tokens, 20);
  EXPECT_EQ(Resolve(R"("prompt":)" + ListOf(30, "1"))->max_tokens, 2);
  EXPECT_EQ(Resolve(R"("max_tokens": 0, "echo": true)")->max_tokens, 0);
  GenerationDefaults defaults = {.max_tokens = 5};
  EXPECT_EQ(Resolve("", defaults)->max_tokens, 5);
  EXPECT_EQ(Resolve(R"("max_tokens": 9)", defaults)->max_tokens, 9);
  defaults.max_tokens_is_cap = true;
  EXPECT_EQ(Resolve(R"("max_tokens": 9)", defaults)->max_tokens, 5);
}

TEST(RequestTest, APromptIsTruncatedOnlyOnRequest) {
  using Ids = std::vector<int32_t>;
  EXPECT_EQ(Resolve(R"("truncate_prompt_tokens": 2)")->prompt, (Ids{3, 4}));
  EXPECT_EQ(
      Resolve(R"("truncate_prompt_tokens": 2, "truncation_side": "right")")
          ->prompt,
      (Ids{1, 2}));
  EXPECT_EQ(
      Resolve(R"("truncate_prompt_tokens": -1, "max_tokens": 29)")->prompt,
      (Ids{2, 3, 4}));
}

TEST(RequestTest, AnyValueInAnyFieldGetsAStatus) {
  const std::vector<std::string_view> fields = {
      "prompt", "messages",    "tools",          "tool_choice",
      "stop",   "logit_bias",  "stream_options", "response_format",
      "n",      "documents",   "tokens",         "chat_template_kwargs",
      "suffix", "temperature", "logprobs",       "reasoning_effort"};
  const std::vector<std::string_view> values = {
      "null", "true", "-1",   "1e308", R"("none")",         "[]",
      "{}",   "[1]",  "[[]]", "[{}]",  R"({"type": null})", R"(["a", null])"};
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string body = R"({"prompt": "a", "messages": [])";
    for (int i = 0; i < 3; ++i) {
      body += Concat(",\"", fields[random() % fields.size()],
                     "\":", values[random() % values.size()]);
    }
    body += "}";
    for (const absl::Status& status :
         {ParseCompletionRequest(body).status(),
          ParseChatRequest(body).status(), ParseTokenizeRequest(body).status(),
          ParseDetokenizeRequest(body).status()}) {
      ASSERT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << body;
    }
  }
}

}  // namespace
}  // namespace quire
