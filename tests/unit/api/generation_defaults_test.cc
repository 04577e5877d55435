#include "coordinator/api/generation_defaults.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "common/status.h"

namespace quire {
namespace {

class GenerationDefaultsTest : public testing::Test {
 public:
  ~GenerationDefaultsTest() override { std::filesystem::remove_all(root); }

  std::string WriteConfig(const std::string& name,
                          const std::string& text) const {
    const std::string folder = root + "/" + name;
    std::filesystem::create_directories(folder);
    std::ofstream(folder + "/generation_config.json") << text;
    return folder;
  }

  std::string root = Concat(testing::TempDir(), "quire-defaults-", getpid());
  FrontendOptions options = {
      .model_dir =
          WriteConfig("model",
                      "\xEF\xBB\xBF"
                      R"({"temperature": 0.5, "top_k": 20, "top_p": null,
                                   "max_new_tokens": 9, "eos_token_id": [1, 2]})"
                      "\r\n")};
};

TEST_F(GenerationDefaultsTest, TheOverrideWinsOverTheModel) {
  options.override_generation_config = R"({"top_k": 0, "eos_token_id": 3})";
  const GenerationDefaults defaults = *GenerationDefaults::Load(options);
  EXPECT_EQ(defaults.sampling.temperature, 0.5);
  EXPECT_EQ(defaults.sampling.top_k, 0);
  EXPECT_FALSE(defaults.sampling.top_p);
  EXPECT_EQ(defaults.max_tokens, 9);
  EXPECT_FALSE(defaults.max_tokens_is_cap);
  EXPECT_EQ(defaults.eos_tokens, (std::vector<int32_t>{1, 2, 3}));
}

TEST_F(GenerationDefaultsTest, AnotherSourceKeepsOnlyTheEndTokens) {
  for (const std::string& source :
       {std::string("vllm"), WriteConfig("own", R"({"max_new_tokens": 4})")}) {
    options.generation_config = source;
    const GenerationDefaults defaults = *GenerationDefaults::Load(options);
    EXPECT_FALSE(defaults.sampling.temperature);
    EXPECT_EQ(defaults.max_tokens_is_cap, source != "vllm");
    EXPECT_EQ(defaults.eos_tokens, (std::vector<int32_t>{1, 2}));
  }
}

TEST_F(GenerationDefaultsTest, OnlyTheModelsOwnFileMayBeAbsent) {
  options.model_dir = root;
  EXPECT_TRUE(GenerationDefaults::Load(options).ok());
  options.generation_config = root;
  EXPECT_FALSE(GenerationDefaults::Load(options).ok());
}

TEST_F(GenerationDefaultsTest, ABadDefaultIsRefusedAtStartUp) {
  for (const char* field : {"top_p", "max_new_tokens", "repetition_penalty"}) {
    options.override_generation_config = Concat("{\"", field, "\": 0}");
    const absl::Status status = GenerationDefaults::Load(options).status();
    EXPECT_NE(status.ToString().find(field), std::string::npos) << status;
  }
}

}  // namespace
}  // namespace quire
