#include <gtest/gtest.h>

#include <vector>

#include "coordinator/cache/block_pool.h"
#include "coordinator/cache/key_chain.h"

namespace quire {
namespace {

using Ids = std::vector<int32_t>;

std::vector<BlockKey> Keys(const Ids& tokens, std::string_view adapter = "",
                           std::string_view salt = "") {
  KeyChain chain(adapter, salt);
  chain.Extend(tokens, 2);
  return {chain.keys().begin(), chain.keys().end()};
}

// Computes a sequence's blocks, and leaves them held.
Ids Fill(BlockPool& pool, const std::vector<BlockKey>& keys) {
  Ids blocks;
  for (const BlockKey& key : keys) {
    pool.Publish(blocks.emplace_back(pool.Allocate()), key);
  }
  return blocks;
}

TEST(KeyChainTest, KeysCoverWholeBlocksAndAllThatPrecedesThem) {
  const auto keys = Keys({1, 2, 3, 4, 5});
  ASSERT_EQ(keys.size(), 2U);
  EXPECT_EQ(keys[0], Keys({1, 2, 9, 9})[0]);
  EXPECT_NE(keys[1], Keys({9, 9, 3, 4})[1]);
  EXPECT_NE(keys[1], Keys({3, 4})[0]);
}

TEST(KeyChainTest, ExtendingInStepsGivesTheSameKeys) {
  KeyChain chain;
  for (const Ids& tokens : {Ids{1, 2, 3}, Ids{1}, Ids{1, 2, 3, 4}}) {
    chain.Extend(tokens, 2);
  }
  ASSERT_EQ(chain.keys().size(), 2U);
  EXPECT_EQ(chain.keys()[1], Keys({1, 2, 3, 4})[1]);
}

TEST(KeyChainTest, AdapterAndSaltSeparateEqualTokens) {
  EXPECT_NE(Keys({1, 2}), Keys({1, 2}, "a", ""));
  EXPECT_NE(Keys({1, 2}), Keys({1, 2}, "", "a"));
  EXPECT_NE(Keys({1, 2}, "ab", "c"), Keys({1, 2}, "a", "bc"));
}

TEST(BlockPoolTest, ASharedBlockIsHeldUntilItsLastHolderLeaves) {
  BlockPool pool(4);
  const Ids blocks = Fill(pool, Keys({1, 2, 3, 4}));
  const Ids shared = pool.Find(Keys({1, 2, 9, 9}));
  ASSERT_EQ(shared, Ids{blocks[0]});
  pool.Hold(shared);
  pool.Release(blocks);
  EXPECT_EQ(pool.num_held(), 1);
  pool.Release(shared);
  EXPECT_EQ(pool.num_available(), 4);
  EXPECT_EQ(pool.Find(Keys({1, 2, 3, 4})), blocks);
}

TEST(BlockPoolTest, EvictsEmptyBlocksThenTheEndOfTheLeastRecentlyUsed) {
  BlockPool pool(5);
  const auto first = Keys({1, 2, 3, 4});
  const auto second = Keys({5, 6, 7, 8});
  const Ids first_blocks = Fill(pool, first);
  const Ids second_blocks = Fill(pool, second);
  pool.Release(first_blocks);
  pool.Release(second_blocks);
  pool.Hold(first_blocks);
  pool.Release(first_blocks);

  EXPECT_EQ(pool.Allocate(), 4);
  EXPECT_EQ(pool.Allocate(), second_blocks[1]);
  EXPECT_EQ(pool.Find(second), Ids{second_blocks[0]});
  EXPECT_EQ(pool.Find(first), first_blocks);
}

TEST(BlockPoolTest, ADuplicateIsNotCachedAndIsReusedFirst) {
  BlockPool pool(8);
  const Ids original = Fill(pool, Keys({1, 2}));
  const Ids duplicate = Fill(pool, Keys({1, 2}));
  pool.Release(duplicate);
  EXPECT_EQ(pool.Allocate(), duplicate[0]);
  EXPECT_EQ(pool.Find(Keys({1, 2})), original);
}

TEST(BlockPoolTest, EvictIdleSparesHeldBlocks) {
  BlockPool pool(4);
  const Ids held = Fill(pool, Keys({1, 2}));
  pool.Release(Fill(pool, Keys({3, 4})));
  pool.EvictIdle();
  EXPECT_EQ(pool.Find(Keys({1, 2})), held);
  EXPECT_EQ(pool.Find(Keys({3, 4})), Ids{});
  EXPECT_EQ(pool.num_available(), 3);
}

}  // namespace
}  // namespace quire
