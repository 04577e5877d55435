// Equality with `tokenizers` is tested in tests/text. These are the limits, the
// refusals and the accessors.

#include "coordinator/text/tokenizer.h"

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "coordinator/text/detokenizer.h"
#include "coordinator/text/strings.h"

namespace quire {
namespace {

using Ids = std::vector<int32_t>;

constexpr std::string_view kSmall = R"({
  "added_tokens": [{"content": "<s>", "special": true}],
  "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
  "pre_tokenizer": null,
  "post_processor": null,
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"}, {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "byte_fallback": true, "dropout": null,
    "vocab": {"▁": 0, "a": 1, "▁a": 2, "aa": 3, "<0xC3>": 4, "<0xA9>": 5},
    "merges": ["a a", ["▁", "a"]]}})";

std::unique_ptr<Tokenizer> Small() {
  return Tokenizer::FromJson(
             kSmall,
             TokenizerConfig::FromJson(R"({"bos_token": "<s>"})").value())
      .value();
}

TEST(TokenizerTest, DescribesTokens) {
  const auto tokenizer = Small();
  EXPECT_EQ(tokenizer->vocab_size(), 7);
  EXPECT_EQ(tokenizer->bos_id(), 6);
  EXPECT_EQ(tokenizer->eos_id(), std::nullopt);
  EXPECT_TRUE(tokenizer->IsSpecial(6));
  EXPECT_EQ(tokenizer->TokenSpelling(2), "▁a");
  EXPECT_EQ(tokenizer->TokenBytes(2), " a");
  EXPECT_EQ(tokenizer->TokenBytes(4), "\xC3");
  EXPECT_EQ(tokenizer->FindToken("<0xA9>"), 5);
  EXPECT_EQ(tokenizer->Decode(Ids{-1, 2, 7, INT32_MAX, 2}, false), "a a");
}

TEST(TokenizerTest, NamesWhatItRefuses) {
  struct Case {
    const char* from;
    const char* to;
    const char* message;
  };
  for (const auto& [from, to, message] : std::vector<Case>{
           {R"("BPE")", R"("Unigram")", "model: 'Unigram' is not supported"},
           {R"("dropout": null)", R"("dropout": 0.1)", "dropout"},
           {R"("dropout": null)", R"("end_of_word_suffix": "</w>")",
            "end_of_word_suffix"},
           {R"("normalizer": {"type": "Replace")",
            R"("normalizer": {"type": "Precompiled")",
            "normalizer: 'Precompiled'"},
           {R"("pre_tokenizer": null)",
            R"("pre_tokenizer": {"type": "Whitespace"})",
            "pre_tokenizer: 'Whitespace'"},
           {R"("post_processor": null)",
            R"("post_processor": {"type": "BertProcessing"})",
            "BertProcessing"},
           {R"("Fuse")", R"("CTC")", "decoder: 'CTC'"},
           {R"({"String": " "})", R"({"Regex": "("})",
            "bad regular expression"},
           {R"("a a")", R"("a b")", "the merge of 'a' and 'b'"},
           {R"("a a")", "7", "merge 0 is not a pair"},
           {R"("aa": 3)", R"("aa": 4000000000)", "token id"},
           {"]]}}", "]]}", "not valid JSON"},
       }) {
    const absl::Status status =
        Tokenizer::FromJson(ReplaceAll(kSmall, from, to)).status();
    EXPECT_TRUE(Contains(status.ToString(), message)) << to << ": " << status;
  }
  EXPECT_TRUE(Contains(Tokenizer::Load("nowhere").status().ToString(),
                       "nowhere/tokenizer.json"));
  EXPECT_FALSE(Small()->Encode("a\xC3", false).ok());
}

// Anything quadratic or recursive would not get through these.
TEST(TokenizerTest, EncodesVeryLongRuns) {
  const auto tiny = Tokenizer::Load(QUIRE_TEST_DATA "/tiny/target").value();
  for (const std::string_view unit :
       {"a", " ", " \n", "7", "<|im_", "\u0323\u0301"}) {
    std::string text;
    while (text.size() < 1'000'000) text += unit;
    const std::string decoded =
        tiny->Decode(tiny->Encode(text, true).value(), false);
    EXPECT_EQ(decoded.size(), text.size()) << unit;
  }
  EXPECT_EQ(Small()->Encode(std::string(1'000'000, 'a'), false).value(),
            Ids(500'000, 3));
}

TEST(TokenizerTest, StopsAPatternThatBacktracksWithoutEnd) {
  const auto tokenizer =
      Tokenizer::FromJson(
          ReplaceAll(kSmall, R"({"String": " "})", R"({"Regex": "(a|aa)+$"})"))
          .value();
  EXPECT_FALSE(tokenizer->Encode(std::string(100, 'a') + "b", false).ok());
}

TEST(DetokenizerTest, EmitsWholeCharactersAndStripsOneSpacePerText) {
  const auto tokenizer = Small();
  Detokenizer stream(*tokenizer, Ids{6}, /*skip_special_tokens=*/true);
  for (const auto& [id, text] :
       std::vector<std::pair<int, const char*>>{{2, "a"},
                                                {2, " a"},
                                                {4, ""},
                                                {6, ""},
                                                {5, "é"},
                                                {5, "\uFFFD"},
                                                {4, ""},
                                                {1, "\uFFFDa"},
                                                {4, ""}}) {
    EXPECT_EQ(stream.Push(id), text);
  }
  EXPECT_EQ(stream.Finish(), "\uFFFD");
  EXPECT_EQ(Detokenizer(*tokenizer, Ids{1}, true).Push(2), " a");
  EXPECT_EQ(Detokenizer(*tokenizer, Ids{1, 4}, true).Push(5), "é");
  EXPECT_EQ(Detokenizer(*tokenizer, {}, false).Push(6), "<s>");
}

}  // namespace
}  // namespace quire
